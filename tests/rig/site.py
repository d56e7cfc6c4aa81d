"""The usual lab: a client, three DSR servers and a place for the balancer, on one segment."""

from typing import Any

from . import addressing, echo
from .balancer import Config
from .lab import Host, Lab

SERVERS = ("red", "green", "blue")


class Site:
    """Segment `number` is 10.N.0.0/24 and fd00:N::/64. The VIPs are host 100 of each."""

    def __init__(self, lab: Lab, number: int = 1, mtu: int = 1500) -> None:
        self.lab = lab
        self.number = number
        self.segment = f"lan{number}"
        self.vips = self.addresses(100)

        def add(name: str, *prefixes: str) -> Host:
            return lab.host(f"{name}{number}", *prefixes, segment=self.segment, mtu=mtu)

        self.client = add("client", *self.prefixes(10))
        # Its eth0 is for the balancer, or for whatever carries frames to it.
        self.machine = add("balancer")
        self.servers: dict[str, Host] = {}
        for index, name in enumerate(SERVERS):
            self.servers[name] = server = add(name, *self.prefixes(11 + index))
            server.name = name
            server.accept_vips(self.vips)
            echo.serve(server, self.vips)

    def addresses(self, host: int) -> list[str]:
        return addressing.addresses(host, self.number)

    def prefixes(self, host: int) -> list[str]:
        return addressing.prefixes(host, self.number)

    def network(self, **more: Any) -> Config:
        return {"name": self.segment, "addresses": self.prefixes(2), **more}

    def service(self, *servers: str, draining: str | None = None, **more: Any) -> Config:
        """TCP and UDP port 80 and SCTP port 7, on `servers` or else on all."""
        backends = [
            {
                "name": name,
                "addresses": self.addresses(11 + SERVERS.index(name)),
                "state": "draining" if name == draining else "ready",
            }
            for name in servers or SERVERS
        ]
        ports = [("tcp", echo.PORT), ("udp", echo.PORT), ("sctp", 7)]
        return {
            "name": f"echo{self.number}",
            "network": self.segment,
            "vips": self.vips,
            "ports": [{"protocol": protocol, "port": port} for protocol, port in ports],
            "backends": backends,
            **more,
        }

    def config(self, device: str = "eth0", **more: Any) -> Config:
        return {
            "huge_pages": False,
            "connections": 10_000,
            "ports": [{"name": "uplink", "device": device}],
            "networks": [self.network()],
            "services": [self.service()],
            **more,
        }
