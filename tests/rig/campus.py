"""A lab for every forwarding mode, whose servers are set up by `sidelane-control host`.

    client  red  green  balancer        network 1, with the VIPs
       |     |     |       |
       +-----+--+--+-------+
              router --- visitor        network 2, through a narrow link
                +------- blue           network 3, through a narrow link

Network 4 can join the client, red and green again.
"""

import tempfile
from collections.abc import Sequence
from typing import Any

from . import binary, echo
from .addressing import ROUTER, address, addresses, default_routes, prefixes
from .balancer import Config
from .lab import Host, Lab

NAT_MODES = ("dnat", "full-nat")
TUNNEL_MODES = ("ipip", "gre", "gue")
UNTUNNELED_MODES = ("dsr", *NAT_MODES)
TARGET_PORT = 8080
NARROW_MTU = 1360
# Each host's number on its networks.
BALANCER, CLIENT, VIP = 2, 10, 100
SERVERS = {"red": 11, "green": 12, "blue": 13}
PROTOCOLS = ("tcp", "udp", "sctp")


def network(name: str = "lan", number: int = 1, **more: Any) -> Config:
    routes = default_routes(number)
    return {"name": name, "addresses": prefixes(BALANCER, number), "routes": routes, **more}


def service(
    mode: str,
    servers: Sequence[str] = ("red", "green"),
    versions: Sequence[int] = (4, 6),
    number: int = 1,
    **more: Any,
) -> Config:
    """Port 80 of every protocol, on network `number`. `versions` are those of the backends."""
    target = {"target_port": TARGET_PORT} if mode in NAT_MODES else {}

    def backend(name: str) -> Config:
        where = 3 if name == "blue" else number
        return {"name": name, "addresses": [address(it, SERVERS[name], where) for it in versions]}

    return {
        "name": "echo",
        "mode": mode,
        "vips": addresses(VIP, number),
        "ports": [{"protocol": protocol, "port": echo.PORT, **target} for protocol in PROTOCOLS],
        "backends": [backend(name) for name in servers],
        **more,
    }


def config(devices: Sequence[str], **more: Any) -> Config:
    """Each port has its device's name."""
    ports = [{"name": device, "device": device} for device in devices]
    return {"huge_pages": False, "connections": 10_000, "ports": ports, **more}


class Campus(Lab):
    """Starts as network 1, without the balancer. The servers' greetings have `owner` in front."""

    def __init__(self, mtu: int = 1500, owner: str = "") -> None:
        super().__init__()
        self._owner = owner
        self._state = self.enter_context(tempfile.TemporaryDirectory())
        self.client = self.host("client", *prefixes(CLIENT), mtu=mtu)
        self.servers: dict[str, Host] = {}
        for name in ("red", "green"):
            self._add_server(name, 1, "lan", mtu)

    def _add_server(self, name: str, number: int, segment: str, mtu: int = 1500) -> Host:
        server = self.host(name, *prefixes(SERVERS[name], number), segment=segment, mtu=mtu)
        server.name = self._owner + name
        for version in (4, 6):
            server.sysctl(f"ipv{version}/ip_nonlocal_bind", 1)
        echo.serve(server, addresses(VIP))
        echo.serve(server, addresses(SERVERS[name], number), TARGET_PORT)
        self.servers[name] = server
        return server

    def add_router(self) -> None:
        """Adds the visitor and blue too. Only the way towards them is narrow."""
        self.router = self.host("router", *prefixes(ROUTER))
        self.router.sysctl("ipv4/ip_forward", 1)
        self.router.sysctl("ipv6/conf/all/forwarding", 1)
        self.visitor = self.host("visitor", *prefixes(CLIENT, 2), segment="outside")
        blue = self._add_server("blue", 3, "annex")
        for number, segment, host in ((2, "outside", CLIENT), (3, "annex", SERVERS["blue"])):
            interface = self.connect(self.router, *prefixes(ROUTER, number), segment=segment)
            route = f"dev {interface} mtu lock {NARROW_MTU}"
            self.router.ip(*(f"route add {each} {route}" for each in addresses(host, number)))
        for each in (self.client, self.visitor, *self.servers.values()):
            gateways = addresses(ROUTER, {self.visitor: 2, blue: 3}.get(each, 1))
            each.ip(*(f"route add default via {gateway}" for gateway in gateways))

    def add_second_network(self) -> None:
        self.connect(self.client, *prefixes(CLIENT, 4), segment="second")
        for name, server in self.servers.items():
            self.connect(server, *prefixes(SERVERS[name], 4), segment="second")

    def prepare(
        self, mode: str, servers: Sequence[str] = ("red", "green"), ports: Sequence[int] = ()
    ) -> None:
        """Sets the servers up for a mode, in place of the last. dnat also serves `ports`."""
        for server in map(self.servers.__getitem__, servers):
            flags = ["--mode", mode]
            for interface, number in zip(server.interfaces, (1, 4), strict=False):
                flags += [f"--vip={interface}={vip}" for vip in addresses(VIP, number)]
            if mode == "dnat":
                served = (TARGET_PORT, *ports)
                flags += [f"--port={protocol}/{port}" for protocol in PROTOCOLS for port in served]
            elif mode == "full-nat":
                flags = ["--undo"]
            server.run(binary("sidelane-control"), "host", "--state-dir", self._state, *flags)


def learned_mtus(host: Host, version: int) -> set[int]:
    """The path MTUs that ICMP has taught the host."""
    words = host.run("ip", f"-{version}", "route", "show", "cache", "table", "all").split()
    return {int(words[at + 1]) for at, word in enumerate(words) if word == "mtu"}


def forget_mtus(host: Host) -> None:
    host.sysctl("ipv4/route/flush", 1)
    host.run("ip", "-6", "route", "flush", "cache", "table", "all")
