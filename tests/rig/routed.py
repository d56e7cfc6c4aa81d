"""A routed lab: a client, a BIRD router whose kernel does ECMP, replicas and backends.

    client -- 10.2.0.0/24 -- router -- 10.1.0.0/24 -- replicas (10.1.0.2 on), backends (.101 on)

IPv6 mirrors that in fd00:2::/64 and fd00:1::/64. Replicas also have an eth1 in 10.9.0.0/24.
"""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import binary, echo, wait_for
from .addressing import addresses, default_routes, prefixes
from .balancer import Balancer, Config
from .lab import Host, Lab
from .process import Command, Process

VIPS = ["192.0.2.10", "2001:db8::10"]
REPLICA_ASN = 64512
ROUTER_ASN = 64513
MOST_REPLICAS = 8

ROUTER = f"""
log stderr all;
router id 10.1.0.1;
protocol device {{ }}
protocol bfd {{ interface "*" {{ interval 100 ms; multiplier 5; }}; }}
protocol kernel {{ ipv4 {{ export all; }}; merge paths on; }}
protocol kernel {{ ipv6 {{ export all; }}; merge paths on; }}
template bgp downstream {{
  local as {ROUTER_ASN};
  passive on;
  bfd on;
  error wait time 1, 1;
  ipv4 {{ import all; export none; }};
  ipv6 {{ import all; export none; }};
}}
"""


class Replica:
    """A machine for one balancer and its BIRD. Only the balancer uses its eth0."""

    balancer: Balancer
    bird: Process | None = None

    def __init__(self, lab: Lab, number: int) -> None:
        self.number = number
        self.host = lab.host(f"replica{number}", segment="inside")
        self.addresses = addresses(2 + number)
        self.sync_address = f"10.9.0.{2 + number}"
        lab.connect(self.host, f"{self.sync_address}/24", segment="sync")

    def network(self, bfd_interval: str = "300ms", **more: Any) -> Config:
        """BFD is slow by default, so that a busy machine isn't taken for a dead one."""
        peers = [{"address": own, "asn": ROUTER_ASN, "bfd": True} for own in addresses(1)]
        return {
            "name": "inside",
            "addresses": prefixes(2 + self.number),
            "routes": default_routes(),
            "announce": "bgp",
            "bgp": {"local_asn": REPLICA_ASN, "bfd_interval": bfd_interval, "peers": peers},
            **more,
        }

    def config(self, *services: Config, **more: Any) -> Config:
        return {
            "huge_pages": False,
            "connections": 10_000,
            "ports": [{"name": "uplink", "device": "eth0"}],
            "networks": [self.network()],
            "services": list(services),
            **more,
        }

    def start(self, config: Config) -> Balancer:
        self.balancer = self.host.start_balancer(config)
        self.start_bird()
        return self.balancer

    def start_bird(self) -> None:
        """Ends the BIRD of an earlier balancer, since the two would share their ports."""
        if self.bird:
            self.bird.kill()
        self.bird = self.host.start(binary("sidelane"), "bird", "--socket", self.balancer.socket)


class Routed:
    def __init__(self, lab: Lab) -> None:
        self.lab = lab
        self.replicas: list[Replica] = []
        self.backends: dict[str, Host] = {}
        self.router = lab.host("router", *prefixes(1), segment="inside")
        lab.connect(self.router, *prefixes(1, network=2), segment="outside")
        self.router.sysctl("ipv4/ip_forward", 1)
        self.router.sysctl("ipv6/conf/all/forwarding", 1)
        # By addresses and ports.
        self.router.sysctl("ipv4/fib_multipath_hash_policy", 1)
        self.router.sysctl("ipv6/fib_multipath_hash_policy", 1)
        self.client = lab.host("client", *prefixes(10, network=2), segment="outside")
        self.client.ip(*(f"route add default via {via}" for via in addresses(1, network=2)))

        directory = Path(lab.enter_context(tempfile.TemporaryDirectory(prefix="sidelane-")))
        self._file, self._control = directory / "router.conf", directory / "router.ctl"
        sessions = [
            f"protocol bgp from downstream {{ neighbor {own} as {REPLICA_ASN}; }}\n"
            for number in range(MOST_REPLICAS)
            for own in addresses(2 + number)
        ]
        self._file.write_text(ROUTER + "".join(sessions))
        self.bird = self.router.start("bird", "-f", "-c", self._file, "-s", self._control)
        self.bird.wait_for_log("Started")

    def birdc(self, command: str) -> str:
        return self.router.run("birdc", "-s", self._control, command)

    def reconfigure(self, protocols: str) -> None:
        """Gives the router these in place of its sessions."""
        self._file.write_text(ROUTER + protocols)
        self.birdc("configure")

    def other_bird(self, address: str, session: str) -> Command:
        """The command that runs a further router, with one IPv4 session of these settings."""
        file = self._file.with_name(f"{address}.conf")
        file.write_text(
            f"router id {address}; protocol device {{ }} protocol bgp {{ local as {ROUTER_ASN}; "
            f"{session} ipv4 {{ import all; export none; }}; }}"
        )
        return ["bird", "-f", "-c", file, "-s", file.with_suffix(".ctl")]

    def add_replica(self) -> Replica:
        """Its balancer is not started yet."""
        self.replicas.append(Replica(self.lab, len(self.replicas)))
        return self.replicas[-1]

    def add_backend(self, vips: Iterable[str] = VIPS) -> Host:
        """Named b0, b1 and so on. It echoes on the VIPs, and on its own addresses for NAT."""
        number = len(self.backends)
        host = self.lab.host(f"b{number}", *prefixes(101 + number), segment="inside")
        host.ip(*(f"route add default via {via}" for via in addresses(1)))
        host.accept_vips(vips)
        echo.serve(host, [*vips, *addresses(101 + number)])
        self.backends[host.name] = host
        return host

    def service(self, *backends: str, **more: Any) -> Config:
        """TCP and UDP port 80 and SCTP port 7, on `backends` or else on all."""
        ports = [("tcp", echo.PORT), ("udp", echo.PORT), ("sctp", 7)]
        return {
            "name": "echo",
            "vips": VIPS,
            "ports": [{"protocol": protocol, "port": port} for protocol, port in ports],
            "backends": [
                {"name": name, "addresses": addresses(101 + int(name[1:]))}
                for name in backends or self.backends
            ],
            **more,
        }

    def next_hops(self, address: str) -> set[str]:
        """Where the router's kernel sends what is addressed to `address`."""
        family = "-6" if ":" in address else "-4"
        routes = json.loads(self.router.run("ip", family, "-json", "route", "show", address))
        hops = [hop for route in routes for hop in route.get("nexthops", [route])]
        return {hop["gateway"] for hop in hops if "gateway" in hop}

    def wait_for_routes(self, replicas: Iterable[Replica], vips: Iterable[str] = VIPS) -> None:
        """Until the router sends each VIP to exactly these replicas."""
        owns = [replica.addresses for replica in replicas]
        wanted = {vip: {own[":" in vip] for own in owns} for vip in vips}
        wait_for(lambda: {vip: self.next_hops(vip) for vip in wanted} == wanted, f"routes {wanted}")
