"""The routed lab with its backends on a second arm, which only the replicas lead to.

    client -- 10.2.0.0/24 -- router -- 10.1.0.0/24 -- replicas -- 10.3.0.0/24 -- backends

The client is also the peer that backends dial. Each mode has VIPs and backends of its own.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from . import echo
from .addressing import addresses, default_routes, prefixes
from .balancer import Config
from .lab import Host, Lab
from .routed import Replica, Routed

INSIDE = 3
GATEWAYS = addresses(254, INSIDE)
NAT_ADDRESSES = [*addresses(50, INSIDE), *addresses(51, INSIDE)]
PEERS = addresses(10, network=2)
MODES = ("dsr", "full-nat", "dnat")
# A replica's interface on each arm. Its eth1 is for flow sync.
INTERFACES = {"outside": "eth0", "inside": "eth2"}


def vips(mode: str, announce: str) -> list[str]:
    host = 100 + MODES.index(mode)
    return addresses(host) if announce == "arp" else [f"192.0.2.{host}", f"2001:db8::{host}"]


class TwoArms(Routed):
    def __init__(self, lab: Lab) -> None:
        super().__init__(lab)
        echo.serve(self.client, PEERS)
        # While a VIP has no route, its clients are to try again and not to be refused.
        self.router.ip("route add blackhole 192.0.2.0/24", "route add blackhole 2001:db8::/64")
        for _ in range(2):
            lab.connect(self.add_replica().host, segment="backends")
        # By mode, and then by the last number of their addresses.
        self.pools = {
            mode: {host: self._add_backend(mode, host) for host in (11 + 2 * at, 12 + 2 * at)}
            for at, mode in enumerate(MODES)
        }

    def _add_backend(self, mode: str, number: int) -> Host:
        host = self.lab.host(f"b{number}", *prefixes(number, INSIDE), segment="backends")
        own = addresses(number, INSIDE)
        if mode == "dsr":
            own = [*vips(mode, "arp"), *vips(mode, "bgp")]
            host.accept_vips(own)
        echo.serve(host, own)
        # Only announcements can tell it that a gateway has moved.
        for family in ("ipv4", "ipv6"):
            host.sysctl(f"{family}/neigh/eth0/base_reachable_time_ms", 3_600_000)
            host.sysctl(f"{family}/neigh/eth0/delay_first_probe_time", 3600)
        return host

    def route_backends(self, announce: str) -> None:
        """Everything goes by way of the gateway addresses, and under dsr from the VIP."""
        for mode, pool in self.pools.items():
            for host in pool.values():
                host.ip("neighbor flush all")
                for via, vip in zip(GATEWAYS, vips(mode, announce), strict=True):
                    source = f"src {vip}" if mode == "dsr" else ""
                    host.ip(f"route replace default via {via} {source}")

    def two_arm_service(self, mode: str, announce: str) -> Config:
        return {
            "name": mode,
            "mode": mode,
            "network": "outside",
            "backend_network": "inside",
            "vips": vips(mode, announce),
            "ports": [{"protocol": protocol, "port": echo.PORT} for protocol in ("tcp", "udp")],
            "egress": {"to": PEERS},
            "backends": [
                {"name": host.name, "addresses": addresses(number, INSIDE)}
                for number, host in self.pools[mode].items()
            ],
        }

    def config(self, replica: Replica, announce: str, modes: list[str], **more: Config) -> Config:
        flat = {"addresses": prefixes(2 + replica.number), "routes": default_routes()}
        outside = replica.network() if announce == "bgp" else flat
        inside = {
            "addresses": prefixes(2 + replica.number, INSIDE),
            "announce": "none",
            "gateway_addresses": GATEWAYS,
            "nat_addresses": NAT_ADDRESSES,
        }
        return replica.config(
            *(self.two_arm_service(mode, announce) for mode in modes),
            ports=[{"name": arm, "device": device} for arm, device in INTERFACES.items()],
            networks=[
                network | {"name": arm, "port": arm}
                for arm, network in zip(INTERFACES, (outside, inside), strict=True)
            ],
            **more,
        )

    @staticmethod
    def neighbors(host: Host) -> dict[str, Config]:
        return {row["dst"]: row for row in json.loads(host.run("ip", "-json", "neighbor"))}

    @contextmanager
    def broken(self, replica: Replica, arm: str, how: str) -> Iterator[None]:
        """`how` is `unplugged`, or `cut` for a link that stays up and leads nowhere."""
        cable = self.lab.cable(replica.host, INTERFACES[arm])
        segment = "backends" if arm == "inside" else "inside"
        fault, repair = {"unplugged": ("down", "up"), "cut": ("nomaster", f"master {segment}")}[how]
        self.lab.switch.ip(f"link set {cable} {fault}")
        try:
            yield
        finally:
            self.lab.switch.ip(f"link set {cable} {repair}")
