"""A lab with a network on each side of the balancer.

    client -- network 3 -- router -- network 2 -- balancer -- network 1 -- red, green, neighbor
                                      outside                  inside

The router sends the VIPs to the balancer's own address. Inside, the default route is its gateway.
"""

import socket
import struct
from functools import partial
from typing import Any

from . import echo
from .addressing import ROUTER, addresses, default_routes, prefixes
from .balancer import Config
from .campus import BALANCER, CLIENT, PROTOCOLS, SERVERS
from .lab import Host, Lab

VIPS = ["192.0.2.10", "2001:db8::10"]
INSIDE, OUTSIDE, CLIENTS = 1, 2, 3
GATEWAY = 254
CLIENT_SUBNETS = ["10.3.0.0/24", "fd00:3::/64"]
BACKENDS = ("red", "green")

SOL_PACKET, PACKET_AUXDATA = 263, 8
# The kernel takes a frame's tag off, and puts its VLAN here.
AUXDATA = struct.Struct("16xH2x")


def networks(owner: str = "", outside: Config | None = None, inside: Config | None = None) -> Any:
    """The balancer's two, with further settings."""
    front = {"addresses": prefixes(BALANCER, OUTSIDE), "routes": default_routes(OUTSIDE)}
    back = {"addresses": prefixes(BALANCER), "gateway_addresses": addresses(GATEWAY)}
    return [
        {"name": f"{owner}outside", **front, **(outside or {})},
        {"name": f"{owner}inside", **back, **(inside or {})},
    ]


def service(mode: str, owner: str = "", servers: tuple[str, ...] = BACKENDS, **more: Any) -> Config:
    return {
        "name": f"{owner}echo",
        "network": f"{owner}outside",
        "backend_network": f"{owner}inside",
        "mode": mode,
        "vips": VIPS,
        "ports": [{"protocol": protocol, "port": echo.PORT} for protocol in PROTOCOLS],
        "backends": [{"name": name, "addresses": addresses(SERVERS[name])} for name in servers],
        **more,
    }


class TwoArms(Lab):
    """Without the balancer. The client echoes too, as the peer of egress."""

    def __init__(self, owner: str = "", inside_mtu: int = 1500, accept_vips: bool = True) -> None:
        super().__init__()
        self._inside_mtu = inside_mtu
        self.router = self.host("router", *prefixes(ROUTER, OUTSIDE), segment="outside")
        self.connect(self.router, *prefixes(ROUTER, CLIENTS), segment="clients")
        self.router.sysctl("ipv4/ip_forward", 1)
        self.router.sysctl("ipv6/conf/all/forwarding", 1)
        hops = zip(VIPS, addresses(BALANCER, OUTSIDE), strict=True)
        self.router.ip(*(f"route add {vip} via {via}" for vip, via in hops))
        self.client = self.host("client", *prefixes(CLIENT, CLIENTS), segment="clients")
        self.client.ip(*(f"route add default via {via}" for via in addresses(ROUTER, CLIENTS)))
        echo.serve(self.client, addresses(CLIENT, CLIENTS))
        self.neighbor = self._add_inside("neighbor", CLIENT)
        self.servers = {name: self._add_inside(name, SERVERS[name]) for name in BACKENDS}
        for name, server in self.servers.items():
            server.name = owner + name
            for version in (4, 6):
                server.sysctl(f"ipv{version}/ip_nonlocal_bind", 1)
            # Replies under dnat must pass the balancer, also those to a client on this link.
            hops = zip(addresses(CLIENT), addresses(GATEWAY), strict=True)
            server.ip(*(f"route add {neighbor} via {via}" for neighbor, via in hops))
            if accept_vips:
                server.accept_vips(VIPS)
            echo.serve(server, [*VIPS, *addresses(SERVERS[name])])

    def _add_inside(self, name: str, number: int) -> Host:
        host = self.host(name, *prefixes(number), segment="inside", mtu=self._inside_mtu)
        host.ip(*(f"route add default via {via}" for via in addresses(GATEWAY)))
        return host

    def attach(self, machine: Host) -> list[str]:
        """Gives it an interface outside and one inside."""
        outside = self.connect(machine, segment="outside")
        return [outside, self.connect(machine, segment="inside", mtu=self._inside_mtu)]

    def attach_by_trunk(self, machine: Host, vlans: dict[int, str]) -> str:
        """Gives it one interface with these segments as VLANs, which not every kernel can do."""
        switch = self.host("trunk", segment="trunk", mtu=1504)
        trunk = switch.tap()
        access: dict[int, socket.socket] = {}
        trunk.setsockopt(SOL_PACKET, PACKET_AUXDATA, 1)

        def tag(vlan: int) -> None:
            frame = access[vlan].recv(65536)
            trunk.send(frame[:12] + struct.pack("!HH", 0x8100, vlan) + frame[12:])

        def untag() -> None:
            frame, [(_, _, note)], *_ = trunk.recvmsg(65536, socket.CMSG_SPACE(AUXDATA.size))
            access[AUXDATA.unpack(note)[0]].send(frame)

        for vlan, segment in vlans.items():
            interface = self.connect(switch, segment=segment)
            switch.receive_as_from_a_wire(interface)
            access[vlan] = switch.tap(interface)
            echo.in_background(switch, access[vlan], partial(tag, vlan))
        echo.in_background(switch, trunk, untag)
        return self.connect(machine, segment="trunk", mtu=1504)
