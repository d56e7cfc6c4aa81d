"""Scripts packets, waits and changes of configuration, and plays them with `sidelane replay`."""

import json
import struct
import subprocess
from collections import defaultdict

from scapy.utils import RawPcapReader

from offline.packets import PORT, PROTOCOLS, VIP, parse_ip
from rig import binary

MODES = ("dsr", "ipip", "gre", "gue", "dnat", "full-nat")
TUNNELS = ("ipip", "gre", "gue")
NATS = ("dnat", "full-nat")
OWN = {4: "10.1.0.2", 6: "fd00:1::2"}
GATEWAY = {4: "10.1.0.1", 6: "fd00:1::1"}
OWN_MAC = "02:00:00:00:00:01"
GATEWAY_MAC = "02:00:00:00:00:fe"
START = 1_700_000_000 * 10**6


def sidelane(*arguments, stdin=b"", status=0):
    """`stdin` is bytes, text, or a configuration, which goes as JSON."""
    stdin = json.dumps(stdin) if isinstance(stdin, dict) else stdin
    stdin = stdin.encode() if isinstance(stdin, str) else stdin
    command = [binary("sidelane"), *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=120)
    done.stderr = done.stderr.decode()
    assert done.returncode == status, done.stderr
    return done


def backend_address(number, family):
    return {4: f"10.1.0.{11 + number}", 6: f"fd00:1::{11 + number}"}[family]


def backend_mac(number):
    return f"02:00:00:00:01:{number:02x}"


def backend(number, **settings):
    addresses = [backend_address(number, 4), backend_address(number, 6)]
    return {"name": f"b{number}", "addresses": addresses} | settings


def backends(numbers, **settings):
    return [backend(number, **settings) for number in numbers]


# After a start with backend 0 alone, a remembered flow goes to it and a forgotten one to backend 1.
DRAINED = [backend(0, state="draining"), backend(1)]


def network(**settings):
    """A dual-stack network on which a frame's destination MAC tells which backend it is for."""
    known = [(GATEWAY[family], GATEWAY_MAC) for family in GATEWAY]
    known += [(backend_address(n, family), backend_mac(n)) for n in range(10) for family in OWN]
    return {
        "name": "lan",
        "mac": OWN_MAC,
        "addresses": [f"{OWN[4]}/24", f"{OWN[6]}/64"],
        "routes": [{"to": "0.0.0.0/0", "via": GATEWAY[4]}, {"to": "::/0", "via": GATEWAY[6]}],
        "neighbors": [{"address": address, "mac": mac} for address, mac in known],
    } | settings


def ports(port=PORT, **settings):
    return [{"protocol": protocol, "port": port} | settings for protocol in PROTOCOLS]


def service(**settings):
    usual = {"name": "web", "vips": [*VIP.values()], "ports": ports()}
    return usual | {"backends": backends(range(4))} | settings


def config(lan=None, connections=20_000, **settings):
    """One network with one service, which has these settings."""
    return {
        "connections": connections,
        "networks": [lan or network()],
        "services": [service(**settings)],
    }


def ethernet(packet, vlan=None, source=GATEWAY_MAC, destination=OWN_MAC):
    data = bytes(packet)
    tag = b"" if vlan is None else struct.pack("!HH", 0x8100, vlan)
    ether_type = {0: b"\x08\x06", 4: b"\x08\x00", 6: b"\x86\xdd"}[data[0] >> 4]
    return bytes.fromhex((destination + source).replace(":", "")) + tag + ether_type + data


def pcap(records, link_type=1):
    """A pcap file of (microseconds, frame) pairs."""
    header = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 262144, link_type)
    return header + b"".join(
        struct.pack("<IIII", *divmod(time, 10**6), len(frame), len(frame)) + frame
        for time, frame in records
    )


def read_pcap(path):
    with RawPcapReader(str(path)) as reader:
        return [(meta.sec * 10**6 + meta.usec, frame) for frame, meta in reader]


class Sent:
    """A frame that the balancer sent."""

    def __init__(self, frame):
        self.frame = frame
        self.destination, self.source = frame[:6].hex(":"), frame[6:12].hex(":")
        tagged = frame[12:14] == b"\x81\x00"
        self.vlan = int.from_bytes(frame[14:16]) & 0xFFF if tagged else None
        self.data = frame[18 if tagged else 14 :]
        self.backend = frame[5] if self.destination == backend_mac(frame[5]) else None

    @property
    def ip(self):
        return parse_ip(self.data)


class Outcome:
    """Steps are what `Scene.send` gave. A frame belongs to the step that set it off."""

    def __init__(self, summary, records):
        self.summary = summary
        self.dropped = summary["dropped"]
        self.sent = [Sent(frame) for _, frame in records]
        self._by_step = defaultdict(list)
        for (time, _), sent in zip(records, self.sent, strict=True):
            self._by_step[time].append(sent)

    def after(self, *steps):
        return [sent for step in steps for sent in self._by_step[step]]

    def one(self, step):
        sent = self.after(step)
        assert len(sent) == 1, f"{len(sent)} frames; dropped: {self.dropped}"
        return sent[0]

    def backends(self, steps):
        return [self.one(step).backend for step in steps]


class Scene:
    def __init__(self, directory, configuration):
        self._directory = directory
        self._configs = [(None, configuration)]
        self._records = []
        self._now = START

    def send_frame(self, frame):
        self._records.append((self._now, frame))
        self._now += 10
        return self._now - 10

    def send(self, packet, **link):
        return self.send_frame(ethernet(packet, **link))

    def send_all(self, packets, **link):
        return [self.send(packet, **link) for packet in packets]

    def send_data(self, flows, **link):
        return self.send_all((flow.data() for flow in flows), **link)

    def open(self, flows, **link):
        """Opens the flows, and gives the step of each one's first packet."""
        return [self.send_all(flow.opening(), **link)[0] for flow in flows]

    def establish(self, flows, **link):
        """Opens the flows, and confirms them by a packet in a later second."""
        steps = self.open(flows, **link)
        self.wait(2)
        self.send_data(flows, **link)
        return steps

    def wait(self, seconds):
        self._now += int(seconds * 10**6)

    def change(self, configuration):
        assert self._records, "a change is timed from the first packet"
        self._configs.append(((self._now - self._records[0][0]) / 10**6, configuration))
        self._now += 10

    def play(self, *arguments):
        """Replays are repeatable, so a scene can be played, extended and played again."""
        for number, (time, configuration) in enumerate(self._configs):
            path = self._directory / f"config{number}.json"
            path.write_text(json.dumps(configuration))
            arguments += ("--config", path) if time is None else ("--change", f"{time:f}={path}")
        source, result = self._directory / "in.pcap", self._directory / "out.pcap"
        source.write_bytes(pcap(self._records))
        summary = json.loads(sidelane("replay", "--json", *arguments, source, result).stdout)
        records = read_pcap(result)
        assert (summary["received"], summary["sent"]) == (len(self._records), len(records))
        return Outcome(summary, records)


def choices(scene, configuration, packets):
    """The backend of each packet, or None where it is refused. `scene` is the fixture."""
    play = scene(configuration)
    steps = play.send_all(packets)
    return play.play().backends(steps)
