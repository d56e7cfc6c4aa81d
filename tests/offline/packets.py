"""Builds the packets of test flows with scapy."""

import ipaddress
import struct
from dataclasses import dataclass, replace

from scapy.layers.inet import ICMP, IP, TCP, UDP, fragment
from scapy.layers.inet6 import (
    ICMPv6DestUnreach,
    ICMPv6PacketTooBig,
    IPv6,
    IPv6ExtHdrFragment,
    fragment6,
)
from scapy.layers.l2 import GRE
from scapy.layers.sctp import SCTP

PROTOCOLS = ("tcp", "udp", "sctp")
FAMILIES = (4, 6)
VIP = {4: "192.0.2.10", 6: "2001:db8::10"}
ROUTER = {4: "203.0.113.1", 6: "2001:db8:f::1"}
PORT = 80
IP_HEADER = {4: 20, 6: 40}

DATA, INIT, INIT_ACK, HEARTBEAT, ABORT, COOKIE_ECHO, SHUTDOWN_COMPLETE, AUTH = (
    0, 1, 2, 4, 6, 10, 14, 15,
)  # fmt: skip


def client_address(family, number):
    return str(ipaddress.ip_address({4: "198.18.0.1", 6: "2001:db8:c::1"}[family]) + number)


def ip(source, destination, ttl=64, tos=0, df=False):
    if ":" in source:
        return IPv6(src=source, dst=destination, hlim=ttl, tc=tos)
    return IP(src=source, dst=destination, ttl=ttl, tos=tos, flags="DF" if df else 0)


def padded(data):
    return data + bytes(-len(data) % 4)


def chunk(kind, value=b"", flags=0):
    return padded(struct.pack("!BBH", kind, flags, 4 + len(value)) + value)


def parameter(kind, value):
    return padded(struct.pack("!HH", kind, 4 + len(value)) + value)


def init_chunk(tag, addresses=(), kind=INIT):
    packed = [ipaddress.ip_address(address).packed for address in addresses]
    listed = b"".join(parameter(5 if len(address) == 4 else 6, address) for address in packed)
    cookie = parameter(7, b"a cookie") if kind == INIT_ACK else b""
    return chunk(kind, struct.pack("!IIHHI", tag, 65536, 2, 2, 1) + listed + cookie)


@dataclass(frozen=True)
class Flow:
    """One direction of a flow. For SCTP, `tag` is the receiver's and `own_tag` the sender's."""

    protocol: str
    source: str
    source_port: int
    destination: str
    port: int = PORT
    tag: int = 0x5E000000
    own_tag: int = 0xC1000000

    @property
    def family(self):
        return 6 if ":" in self.source else 4

    def endpoints(self):
        """Its source and destination, as `explain` takes them."""
        ends = (self.source, self.source_port), (self.destination, self.port)
        return [f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in ends]

    def but(self, **changes):
        return replace(self, **changes)

    def reversed(self):
        ends = (self.destination, self.port, self.source, self.source_port)
        return Flow(self.protocol, *ends, self.own_tag, self.tag)

    def seen_in(self, packet):
        """This flow with the addresses and ports that `packet` has."""
        source_port, port = struct.unpack("!HH", bytes(packet.payload)[:4])
        return self.but(
            source=packet.src, source_port=source_port, destination=packet.dst, port=port
        )

    def _over_ip(self, layer, payload, options, **fields):
        transport = layer(sport=self.source_port, dport=self.port, **fields)
        return ip(self.source, self.destination, **options) / transport / payload

    def tcp(self, flags, payload=b"", **options):
        return self._over_ip(
            TCP, payload, options, flags=flags, seq=1000, ack=2000 * ("A" in flags)
        )

    def sctp(self, chunks, tag=None, **options):
        return self._over_ip(SCTP, chunks, options, tag=self.tag if tag is None else tag)

    def init(self, addresses=(), **options):
        return self.sctp(init_chunk(self.own_tag, addresses), tag=0, **options)

    def cookie_echo(self):
        return self.sctp(chunk(COOKIE_ECHO, b"a cookie"))

    def heartbeat(self):
        return self.sctp(chunk(HEARTBEAT, parameter(1, b"path")))

    def first(self, **options):
        if self.protocol == "tcp":
            return self.tcp("S", **options)
        return self.init(**options) if self.protocol == "sctp" else self.data(**options)

    def opening(self):
        """What a client sends to open the flow."""
        return [self.first(), self.cookie_echo() if self.protocol == "sctp" else self.data()]

    def data(self, payload=b"twenty-four bytes of it.", **options):
        if self.protocol == "tcp":
            return self.tcp("PA", payload, **options)
        if self.protocol == "udp":
            return self._over_ip(UDP, payload, options)
        return self.sctp(chunk(DATA, struct.pack("!IHHI", 1, 0, 0, 0) + payload, 3), **options)

    def of_length(self, length, **options):
        """A data packet of this IP length, which for SCTP must be a multiple of 4."""
        filler = bytes(range(251)) * (length // 251 + 1)
        return self.data(filler[: length - len(self.data(b""))], **options)


def flow(protocol, family, number=0):
    serial = number + (family << 16)
    tags = {"tag": 0x5E000000 + serial, "own_tag": 0xC1000000 + serial}
    return Flow(protocol, client_address(family, number), 30000 + number, VIP[family], **tags)


def flows(each=1, protocols=PROTOCOLS, families=FAMILIES, start=0):
    """`each` flows of every protocol and family."""
    numbers = range(start, start + each)
    return [flow(p, family, n) for p in protocols for family in families for n in numbers]


def parse_ip(data):
    return IPv6(data) if data[0] >> 4 == 6 else IP(data)


def fragments(packet, identification, size=600):
    packet = parse_ip(bytes(packet))
    if packet.version == 4:
        packet.id = identification
        return fragment(packet, size)
    header = IPv6(src=packet.src, dst=packet.dst)
    marker = IPv6ExtHdrFragment(id=identification, nh=packet.nh)
    return fragment6(header / marker / packet.original[40:], size + 48)


def icmp_error(about, too_big=True, quote=None, sender=None):
    """What a router sends to the source of `about`, quoting at most `quote` bytes of it."""
    header = ip(sender or ROUTER[about.version], about.src)
    quoted = bytes(about)[:quote]
    if about.version == 6:
        kind = ICMPv6PacketTooBig(mtu=1280) if too_big else ICMPv6DestUnreach(code=4)
    else:
        kind = ICMP(type=3, code=4, nexthopmtu=1280) if too_big else ICMP(type=3, code=3)
    return header / kind / quoted


def unwrap(mode, data):
    """Checks a tunnel packet's headers, and gives the packet inside."""
    packet = parse_ip(data)
    protocol = packet.proto if packet.version == 4 else packet.nh
    assert (packet.len if packet.version == 4 else packet.plen + 40) == len(data)
    inner = data[IP_HEADER[packet.version] :]
    if mode == "gre":
        header, inner = inner[:4], inner[4:]
        assert (protocol, header) == (47, bytes(GRE(proto={4: 0x0800, 6: 0x86DD}[inner[0] >> 4])))
        return inner
    if mode == "gue":
        udp = packet[UDP]
        assert (protocol, udp.len) == (17, len(inner))
        fresh = ip(packet.src, packet.dst) / UDP(sport=udp.sport, dport=udp.dport) / inner[8:]
        optional = [0] if packet.version == 4 else []
        assert udp.chksum in [parse_ip(bytes(fresh))[UDP].chksum, *optional]
        inner = inner[8:]
        # Variant 1 of GUE has no header of its own.
        if inner[0] >> 6 == 1:
            return inner
        assert (inner[0], inner[2:4]) == (0, b"\0\0")
        protocol, inner = inner[1], inner[4:]
    assert protocol == {4: 4, 6: 41}[inner[0] >> 4]
    return inner
