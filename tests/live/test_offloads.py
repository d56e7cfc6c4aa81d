"""Kernel interfaces with their default offloads. All other tests run on such veths too."""

import fcntl
import os
import random
import select
import socket
import struct

import pytest
from scapy.layers.inet import IP, TCP, UDP
from scapy.layers.l2 import Dot1Q, Ether
from scapy.layers.sctp import SCTP
from scapy.layers.vxlan import VXLAN
from scapy.utils import checksum

from offline.packets import AUTH, DATA, VIP, chunk, client_address, ip, unwrap
from offline.scene import GATEWAY_MAC, OWN_MAC, TUNNELS, config, network, service
from rig import PATIENCE, campus, echo, wait_for
from rig.addressing import addresses
from rig.echo import Tcp, Udp
from rig.lab import Host, Lab

BULK = random.Random(1).randbytes(300_000)
UDP_SEGMENT = 103
TUNSETIFF, TAP_WITH_NOTES = 0x400454CA, 0x5002
# The kinds of large segment in `struct virtio_net_hdr`.
TCP_SEGMENT, UDP_TO_FRAGMENT, UDP_BATCH = {4: 1, 6: 4}, 3, 5
CHECKSUM_AT = {TCP: 16, UDP: 6, SCTP: 8}

both_families = pytest.mark.parametrize("family", [4, 6], ids=["ipv4", "ipv6"])


def pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def carries_large_segments(client, vip):
    assert Tcp(client, vip).echo(BULK) == BULK
    flow = Udp(client, vip)
    # One batch is shorter than the MTU, and so looks like a single datagram.
    for size, length in ((1200, 30_001), (100, 450)):
        flow.socket.setsockopt(socket.SOL_UDP, UDP_SEGMENT, size)
        flow.socket.send(BULK[:length])
        expected = pieces(BULK[:length], size)
        echoed = [flow.socket.recv(65536).partition(b"\n")[2] for _ in expected]
        assert sorted(echoed) == sorted(expected)
    return True


def test_macvlan_siblings_reach_each_other_in_every_untunnelled_mode():
    class Siblings(campus.Campus):
        def connect(self, host, *own, **_):
            if not self.switch.interfaces:
                self.switch.interfaces.append("parent")
                self.switch.ip("link add parent up type veth peer beyond", "link set beyond up")
            self.switch.ip(f"link add eth0 link parent netns {host.path} type macvlan mode bridge")
            host.interfaces.append("eth0")
            host.add_addresses("eth0", own)
            host.ip("link set eth0 up")
            wait_for(lambda: "state UP" in host.ip("link show eth0"), "the macvlan to come up")

    with Siblings() as lab:
        settings = campus.config(["eth0"], networks=[campus.network()])
        balancer = lab.host("balancer").start_balancer(settings)
        for mode in campus.UNTUNNELED_MODES:
            lab.prepare(mode)
            balancer.put_service(campus.service(mode))
            for vip in addresses(campus.VIP):
                echo.wait_for_answer(lab.client, vip)
                assert carries_large_segments(lab.client, vip)
        assert balancer.port()["rx_dropped"] == 0


def test_segments_that_gro_has_merged_are_cut_again(site):
    # A veth merges only what its peer could not have sent as one segment.
    site.lab.switch.run("ethtool", "-K", site.lab.cable(site.machine), "tso", "off")
    site.machine.run("ethtool", "-K", "eth0", "gro", "on")
    balancer = site.machine.start_balancer(site.config())
    assert all(carries_large_segments(site.client, vip) for vip in site.vips)
    assert "truncated" not in {row["reason"] for row in balancer.get("drops")}


class Wire:
    """A tap, through which the balancer gets frames as the kernel would hand them to a card."""

    def __init__(self, lab):
        machine = Host("balancer", lab)
        machine.sysctl("ipv6/conf/default/disable_ipv6", 1)
        with machine.entered():
            self._tap = os.open("/dev/net/tun", os.O_RDWR)
        lab.callback(os.close, self._tap)
        fcntl.ioctl(self._tap, TUNSETIFF, struct.pack("16sH22x", b"tap0", TAP_WITH_NOTES))
        machine.ip("link set tap0 up")
        networks = [network(), network(name="tagged", vlan=7)]
        ports = [{"name": "tap0", "device": "tap0"}]
        settings = config(network="lan") | {"huge_pages": False, "ports": ports}
        self.balancer = machine.start_balancer(settings | {"networks": networks})
        self.balancer.wait_for_link()

    def use(self, mode="dsr", vlan=None):
        self.balancer.put_service(service(mode=mode, network="tagged" if vlan else "lan"))

    def send(self, packet, layer, kind=0, size=0, vlan=None):
        """The innermost `layer` has its checksum left unfinished."""
        link = Ether(src=GATEWAY_MAC, dst=OWN_MAC)
        frame = bytearray(bytes((link / Dot1Q(vlan=vlan) if vlan else link) / packet))
        transport = packet.getlayer(layer, packet.layers().count(layer))
        start, field = len(frame) - len(transport), CHECKSUM_AT[layer]
        seed = bytes(4)
        if layer is not SCTP:
            header = transport.underlayer
            domain = socket.AF_INET if header.version == 4 else socket.AF_INET6
            pseudo = socket.inet_pton(domain, header.src) + socket.inet_pton(domain, header.dst)
            pseudo += struct.pack("!HH", {TCP: 6, UDP: 17}[layer], len(transport))
            seed = struct.pack("!H", checksum(pseudo) ^ 0xFFFF)
        frame[start + field : start + field + len(seed)] = seed
        os.write(self._tap, struct.pack("BBHHHH", 1, kind, 0, size, start, field) + frame)

    def receive(self, count, vlan=None):
        """The next IP packets to backends."""
        packets = []
        while len(packets) < count:
            assert select.select([self._tap], [], [], PATIENCE)[0], f"only {len(packets)} came"
            frame = os.read(self._tap, 70_000)[10:]
            if frame[:5].hex(":") == "02:00:00:00:01":
                assert (Ether(frame).vlan if frame[12:14] == b"\x81\x00" else None) == vlan
                packets.append(frame[18 if vlan else 14 :])
        return packets


@pytest.fixture(scope="module")
def wire():
    with Lab() as lab:
        yield Wire(lab)


def header(family, number=0):
    """That of piece `number`."""
    made = ip(client_address(family, 0), VIP[family], df=True)
    if family == 4:
        made.id = (0xFFFE + number) & 0xFFFF
    return made


def tcp(offset, flags):
    sequence = (0xFFFF_F000 + offset) & 0xFFFF_FFFF
    return TCP(sport=4000, dport=80, seq=sequence, flags=flags, options=[("Timestamp", (1, 2))])


def tcp_pieces(data, size):
    parts = pieces(data, size)
    flags = ["AC", *["A"] * (len(parts) - 2), "APF"]
    return [tcp(n * size, flags[n]) / part for n, part in enumerate(parts)]


@both_families
@pytest.mark.parametrize(
    ("mode", "vlan"), [("dsr", None), ("dsr", 7), *((mode, None) for mode in TUNNELS)]
)
def test_large_segments_leave_as_a_card_would_have_cut_them(wire, family, mode, vlan):
    wire.use(mode, vlan)
    data, udp, sctp = BULK[:60_001], UDP(sport=4000, dport=80), SCTP(sport=4000, dport=80, tag=1)
    chunks = [chunk(DATA, part, 3) for part in pieces(BULK[:4000], 501)]
    bundles = [b"".join(pair) for pair in pieces(chunks, 2)]
    for layer, kind, size, whole, parts in (
        (TCP, TCP_SEGMENT[family], 1300, tcp(0, "ACPF") / data, tcp_pieces(data, 1300)),
        (UDP, UDP_BATCH, 999, udp / data, [udp / part for part in pieces(data, 999)]),
        (SCTP, 0, 0, sctp / b"".join(chunks), [sctp / bundle for bundle in bundles]),
        *((type(it), 0, 0, it / chunks[0], [it / chunks[0]]) for it in (tcp(0, "A"), udp, sctp)),
    ):
        wire.send(header(family) / whole, layer, kind, size, vlan)
        sent = wire.receive(len(parts), vlan)
        sent = [unwrap(mode, packet) for packet in sent] if mode in TUNNELS else sent
        assert sent == [bytes(header(family, n) / part) for n, part in enumerate(parts)]


def test_a_segment_may_fill_several_bursts(wire):
    wire.use()
    data = BULK[:60_000]
    wire.send(header(4) / tcp(0, "ACPF") / data, TCP, TCP_SEGMENT[4], 100)
    assert b"".join(bytes(IP(it)[TCP].payload) for it in wire.receive(600)) == data


def test_authenticated_sctp_chunks_stay_with_their_auth(wire):
    wire.use()
    sctp = SCTP(sport=4000, dport=80, tag=1)
    bundles = [chunk(AUTH, bytes(24)) + chunk(DATA, BULK[n:700], 3) * 2 for n in range(3)]
    wire.send(header(6) / sctp / b"".join(bundles), SCTP)
    assert wire.receive(3) == [bytes(header(6) / sctp / bundle) for bundle in bundles]


@both_families
@pytest.mark.parametrize("has_checksum", [False, True])
def test_a_segment_in_a_clients_own_udp_tunnel_is_cut_with_it(wire, family, has_checksum):
    wire.use()

    def wrapped(number, segment):
        udp = UDP(sport=4000, dport=80, chksum=None if has_checksum else 0)
        link = Ether(src=GATEWAY_MAC, dst=GATEWAY_MAC)
        return header(4, number) / udp / VXLAN(vni=1) / link / header(family, number) / segment

    data = BULK[:5000]
    wire.send(wrapped(0, tcp(0, "ACPF") / data), TCP, TCP_SEGMENT[family], 1300)
    assert wire.receive(4) == [bytes(wrapped(*it)) for it in enumerate(tcp_pieces(data, 1300))]


def test_a_segment_that_the_kernel_withholds_is_counted_and_stops_nothing(wire):
    wire.use()
    before = wire.balancer.port()["rx_dropped"]
    udp = header(4) / UDP(sport=4000, dport=80)
    wire.send(udp / BULK[:5000], UDP, UDP_TO_FRAGMENT, 1000)
    wire.send(udp / b"next", UDP)
    assert wire.receive(1) == [bytes(udp / b"next")]
    wait_for(lambda: wire.balancer.port()["rx_dropped"] == before + 1, "the drop to be counted")
