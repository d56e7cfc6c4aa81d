"""Scripted flows of every kind through a balancer with a state directory.

`PYTHONPATH=tests python tests/live/stored_state.py FILE` records a new format's archive, as root.
The archives of released formats must never be recorded again.
"""

import json
import struct
import sys
import tarfile
import tempfile
import time
import uuid
import zlib
from pathlib import Path

from offline import packets, scene
from rig.lab import Lab

IP_PROTOCOL_AT = {b"\x08\x00": 23, b"\x86\xdd": 20}
TCP_UDP_SCTP = (6, 17, 132)
NAT_VIP = {4: "192.0.2.11", 6: "2001:db8::11"}


def services(backends):
    listed = scene.backends(backends)
    nat = {"mode": "full-nat", "vips": [*NAT_VIP.values()], "ports": scene.ports(target_port=8080)}
    return [
        scene.service(name="direct", backends=listed, multihoming=True),
        scene.service(name="translated", backends=listed, association_group="core", **nat),
    ]


def config(**more):
    return {
        "huge_pages": False,
        "connections": 200,
        "ports": [{"name": "wire", "device": "eth0"}],
        "networks": [scene.network(announce="none")],
        "services": services(range(2)),
        **more,
    }


class Bench(Lab):
    """A balancer's machine, and a tester that sends it frames and sees all that it sends."""

    def __init__(self):
        super().__init__()
        self.machine = self.host("balancer")
        self._wire = self.host("tester").tap()
        # As a hub, it passes on frames for any MAC.
        self.switch.ip("link set lan type bridge ageing_time 0")

    def start(self, configuration, directory, wait=True):
        arguments = ["--state-dir", directory]
        return self.machine.start_balancer(configuration, wait=wait, arguments=arguments)

    def exchange(self, frame):
        """What the balancer makes of a frame."""
        self._wire.send(frame)
        while True:
            sent = self._wire.recv(2000)
            at = IP_PROTOCOL_AT.get(sent[12:14])
            if at and sent[at] in TCP_UDP_SCTP:
                return sent

    def open_flows(self, balancer):
        """Opens flows and then adds backends, so that only their entries can keep them in place.

        Returns frames that belong to them, and what each must become.
        """
        direct = packets.flows(4)
        translated = [
            flow.but(destination=NAT_VIP[flow.family]) for flow in packets.flows(4, start=4)
        ]
        probes = []
        for flow in direct + translated:
            for packet in flow.opening():
                arrived = packets.parse_ip(self.exchange(scene.ethernet(packet))[14:])
            probes.append(flow.data())
            if flow in translated:
                probes.append(flow.seen_in(arrived).reversed().data())
        frames = [scene.ethernet(packet) for packet in probes]
        # A second later, traffic confirms them, and they outlast the slowest test.
        time.sleep(1)
        expected = [(frame, self.exchange(frame)) for frame in frames]

        # Nothing but its tag ties a path that has not been used yet to its association.
        for flow in (flow for flow in direct if flow.protocol == "sctp"):
            other = packets.client_address(flow.family, 100 + flow.source_port % 100)
            frame = scene.ethernet(flow.but(source=other).heartbeat())
            backend = self.exchange(scene.ethernet(flow.data()))[:6]
            expected.append((frame, backend + frame[:6] + frame[12:]))
        balancer.call("PATCH", "services", {"put": services(range(10))})
        return expected

    def strays(self, expected):
        """How many of the frames become something else."""
        return sum(self.exchange(frame) != outcome for frame, outcome in expected)


def sealed(words, key=bytes(24)):
    content = struct.pack(f"<{len(words)}Q", *words)
    return content + struct.pack("<Q", zlib.crc32(key + content))


def overwrite(file, offset, content):
    with file.open("r+b") as opened:
        opened.seek(offset)
        opened.write(content)


def set_boot(directory, boot_id):
    header = directory / "sidelane.header"
    key = struct.unpack("<3Q", header.read_bytes()[24:48])
    overwrite(header, 24, sealed([*key, *divmod(boot_id, 2**64)]))


def backdate(directory, seconds=0, on_machine=0):
    """Makes it state of this boot, whose balancer stopped so long ago.

    `seconds` are on the entries' clock, and `on_machine` on the machine's.
    """
    set_boot(directory, uuid.UUID(Path("/proc/sys/kernel/random/boot_id").read_text().strip()).int)
    header = directory / "sidelane.header"
    content = header.read_bytes()
    engine = max(struct.unpack_from("<Q", content, offset)[0] for offset in (80, 104))
    now = int((time.clock_gettime(time.CLOCK_BOOTTIME) - on_machine) * 1000)
    overwrite(header, 72, 2 * sealed([now, engine + seconds * 1000], content[24:48]))


def rewrite_journal(directory, edit):
    journal, key = (
        directory / "sidelane.journal",
        (directory / "sidelane.header").read_bytes()[24:48],
    )
    content = journal.read_bytes()
    lines = content[8 : 8 + struct.unpack_from("<I", content)[0]].splitlines()
    text = "".join(json.dumps(edit(json.loads(line))) + "\n" for line in lines).encode()
    overwrite(journal, 0, struct.pack("<II", len(text), zlib.crc32(key + text)) + text)


def record(archive):
    with Bench() as bench, tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        directory = Path(name)
        balancer = bench.start(config(), directory)
        expected = [(frame.hex(), outcome.hex()) for frame, outcome in bench.open_flows(balancer)]
        facts = {"file": config(), "services": services(range(10)), "frames": expected}
        balancer.kill()
        (directory / "facts.json").write_text(json.dumps(facts))
        with tarfile.open(archive, "x:xz") as packed:
            for file in sorted(directory.iterdir()):
                packed.add(file, file.name)


if __name__ == "__main__":
    record(sys.argv[1])
