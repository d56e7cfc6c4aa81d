"""Other projects' captures, replayed in every mode with their server as the VIP.

They are not part of this repository: $SIDELANE_SHARED/captures holds them. tshark reads all
inputs in one run and all outputs in another, since it is slow to start.
"""

import os
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest
from scapy.utils import RawPcapReader

from offline.packets import unwrap
from offline.scene import MODES, NATS, Sent, config, ethernet, network, pcap, ports, sidelane

# Each capture's file name, its VIPs, and the VLAN on which they are served.
SERVERS = {
    "frag4-udp-first-comes-last.pcap": (["224.0.2.2"], 19),
    "frag4-udp.pcap": (["192.168.1.1"], None),
    "frag6-dns-orphan.pcap": (["2607:f740:b::f93"], None),
    "frag6-udp.pcap": (["1000::1:c0a8:101"], None),
    "gtpu.pcap": (["79.188.154.91"], None),
    "icmp4-frag-needed-tcp.pcap": (["74.53.140.153"], None),
    "icmp4-frag-needed-tcp.pcap at the end that gets the errors": (["10.10.1.4"], None),
    "icmp4-port-unreachable-udp.pcap": (["192.168.1.1"], None),
    "icmp6-too-big-udp.pcap": (["fe80::beef"], None),
    "ip4-options.pcap": (["10.0.0.6"], None),
    "ip6-extension-headers.pcapng": (
        ["2001:4b98:dc0:41:216:3eff:fece:1902", "2200::240:2:0:0:4"],
        None,
    ),
    "qinq-88a8-arp.pcap": (["172.21.79.100"], None),
    "sctp4-echo.pcap": (["192.168.170.56"], None),
    "sctp4-multihomed-client.pcap": (["203.255.252.194"], None),
    "sctp4-three-ports-cooked.pcap": (["192.168.1.143"], None),
    "tcp4-bgp-cooked.pcapng": (["192.168.10.17"], None),
    "tcp4-big-endian.pcap": (["10.1.1.10"], None),
    "tcp4-nanosecond-cooked.pcap": (["137.116.81.94"], None),
    "tcp4-telnet.pcap": (["192.168.1.2"], None),
    "tcp6-telnet.pcap": (["1000::1:c0a8:102"], None),
    "udp4-dns.pcap": (["209.87.249.18"], None),
    "udp6-dns-raw-ip.pcap": (["2620:fe::fe"], None),
    "vlan-none-single-double.pcap": (["192.150.187.43"], 42),
}
TRANSPORTS = ("tcp", "udp", "sctp")
CHECKED = ("ip", *TRANSPORTS, "icmp", "icmpv6")
FIELDS = [
    "frame.interface_id",
    "frame.time_epoch",
    "frame.protocols",
    "vlan.id",
    *("ip.src", "ip.dst", "ip.ttl", "ip.frag_offset", "ip.flags.mf"),
    *("ipv6.src", "ipv6.dst", "ipv6.hlim", "ipv6.fraghdr.ident"),
    *(f"{protocol}.{end}port" for protocol in TRANSPORTS for end in ("src", "dst")),
    *(f"{protocol}.checksum.status" for protocol in CHECKED),
]


class Frame:
    """What tshark says of a frame. A field has a value for each header, the outermost first."""

    def __init__(self, line):
        values = ([v for v in field.split(",") if v] for field in line.split("\t"))
        self.fields = dict(zip(FIELDS, values, strict=True))
        self.time = int(self.first("frame.time_epoch").replace(".", "")) // 1000
        self.layers = self.first("frame.protocols").split(":")
        self.bad = {p for p in CHECKED if "0" in self.fields[f"{p}.checksum.status"]}
        self.is_error = bool({"icmp", "icmpv6"} & set(self.layers))

    def first(self, *names):
        return next((value for name in names for value in self.fields[name]), None)

    def flow(self):
        """The client's end and the service's port. The fragments here are all of one flow."""
        if self.first("ipv6.fraghdr.ident") or {"1", "True"} & {self.first("ip.flags.mf")}:
            return "fragments"
        if self.first("ip.frag_offset") not in (None, "0"):
            return "fragments"
        protocol = next((layer for layer in self.layers if layer in TRANSPORTS), None)
        if protocol is None:
            return None
        ends = [self.first(f"{protocol}.{end}port") for end in ("src", "dst")]
        if self.is_error:
            return (protocol, (self.fields["ip.dst"] or self.fields["ipv6.dst"])[-1], *ends[::-1])
        return (protocol, self.first("ip.src", "ipv6.src"), *ends)


def tshark(capture):
    options = [f"{protocol}.check_checksum:TRUE" for protocol in ("ip", "tcp", "udp")]
    command = ["tshark", "-n", "-r", "-", "-T", "fields", "-o", "sctp.checksum:CRC-32c"]
    command += [f"-o{option}" for option in options] + [f"-e{field}" for field in FIELDS]
    done = subprocess.run(command, input=capture, capture_output=True, check=True, timeout=120)
    return [Frame(line) for line in done.stdout.decode().splitlines()]


@pytest.fixture(scope="module")
def folder():
    if "SIDELANE_SHARED" not in os.environ:
        pytest.skip("SIDELANE_SHARED does not name the folder that holds captures/")
    return Path(os.environ["SIDELANE_SHARED"]) / "captures"


@pytest.fixture(scope="module")
def inputs(folder):
    command = ["mergecap", "-a", "-I", "none", "-w", "-", *(folder / n.split()[0] for n in SERVERS)]
    by_interface = defaultdict(list)
    for frame in tshark(subprocess.run(command, capture_output=True, check=True).stdout):
        by_interface[frame.first("frame.interface_id")].append(frame)
    return dict(zip(SERVERS, by_interface.values(), strict=True))


def replay(folder, name, mode, directory):
    capture = folder / name.split()[0]
    vips, vlan = SERVERS[name]
    configuration = config(network(vlan=vlan, mtu=9216), mode=mode, vips=vips, ports=ports("any"))
    result = directory / "out.pcap"
    sidelane("replay", "--config", "-", capture, result, stdin=configuration)
    with RawPcapReader(str(result)) as reader:
        unit = 1000 if reader.nano else 1
        return [(meta.sec * 10**6 + meta.usec // unit, Sent(frame)) for frame, meta in reader]


@pytest.fixture(scope="module")
def outputs(folder, tmp_path_factory):
    """For each capture and mode: what was sent, with what tshark says of it."""
    directory = tmp_path_factory.mktemp("captures")
    sent = {(n, mode): replay(folder, n, mode, directory) for n in SERVERS for mode in MODES}

    def readable(mode, each):
        # tshark has no GUE dissector.
        tunneled = mode == "gue" and each.backend is not None
        return ethernet(unwrap(mode, each.data)) if tunneled else each.frame

    records = [(t, readable(mode, each)) for (_, mode), run in sent.items() for t, each in run]
    frames = iter(tshark(pcap(records)))
    return {case: [(each, next(frames)) for _, each in run] for case, run in sent.items()}


def test_every_capture_has_a_row(folder):
    assert {path.name for path in folder.glob("*.pcap*")} <= set(SERVERS)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", SERVERS)
def test_flows_keep_one_backend_and_checksums_stay_good(inputs, outputs, name, mode):
    vips, vlan = SERVERS[name]
    flows_at, bad_at, expected = defaultdict(set), defaultdict(set), 0
    for frame in inputs[name]:
        on_network = frame.fields["vlan.id"] == ([str(vlan)] if vlan else [])
        if not (on_network and frame.first("ip.dst", "ipv6.dst") in vips and frame.flow()):
            continue
        # NAT cannot pass an error about a flow that it never saw, a last hop, or a source route.
        unknown = frame.is_error and not any(frame.flow() in seen for seen in flows_at.values())
        expired = frame.first("ip.ttl", "ipv6.hlim") == "1"
        expected += not (mode in NATS and (unknown or expired or "ipv6.routing" in frame.layers))
        flows_at[frame.time].add(frame.flow())
        bad_at[frame.time] |= frame.bad

    chosen = defaultdict(set)
    forwarded = [(sent, frame) for sent, frame in outputs[name, mode] if sent.backend is not None]
    for sent, frame in forwarded:
        if len(flows_at[frame.time]) == 1:
            chosen[next(iter(flows_at[frame.time]))].add(sent.backend)
        assert frame.bad <= bad_at[frame.time], frame.time
    assert len(forwarded) == expected
    assert expected > 0 or mode in NATS or name == "qinq-88a8-arp.pcap"
    assert {flow: backends for flow, backends in chosen.items() if len(backends) > 1} == {}
