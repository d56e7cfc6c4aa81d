"""Replicas on one segment with their client and servers, and ways to make them fail."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from . import echo, wait_for
from .balancer import Balancer, Config
from .lab import Lab
from .process import Command
from .site import SERVERS, Site


class Replica:
    """Its MAC is fixed, and with it the addresses that it wins."""

    balancer: Balancer

    def __init__(self, site: "Flat", number: int) -> None:
        self.site = site
        self.number = number
        self.host = site.lab.host(f"replica{number}", segment=site.segment)
        self.mac = f"02:00:00:00:aa:{number:02x}"
        self.sync_address = f"10.9.0.{2 + number}"
        self.host.ip(f"link set eth0 address {self.mac}")

    def start(
        self, *services: Config, network: Config | None = None, arguments: Command = (), **more: Any
    ) -> Balancer:
        own = {"addresses": self.site.prefixes(2 + self.number), **(network or {})}
        config = self.site.config(networks=[self.site.network(**own)], services=services, **more)
        self.balancer = self.host.start_balancer(config, arguments=arguments)
        return self.balancer

    def start_with_sync(self, secret: Path, *services: Config, **more: Any) -> Balancer:
        """Flow sync has a segment of its own."""
        peers = [other.sync_address for other in self.site.replicas if other is not self]
        sync = {"listen": "0.0.0.0:7946", "peers": peers, "secret_file": str(secret)}
        if "eth1" not in self.host.interfaces:
            self.site.lab.connect(self.host, f"{self.sync_address}/24", segment="sync")
        return self.start(*services, sync=sync, **more)

    def held(self) -> set[str]:
        return self.balancer.held()


class Flat(Site):
    """A site with `pairs` VIPs of each family, whose servers echo on their own addresses too."""

    def __init__(self, lab: Lab, replicas: int, pairs: int) -> None:
        super().__init__(lab)
        more = [vip for host in range(101, 100 + pairs) for vip in self.addresses(host)]
        self.vips = [*self.vips, *more]
        for name, server in self.servers.items():
            server.accept_vips(more)
            echo.serve(server, [*more, *self.addresses(11 + SERVERS.index(name))])
        self.replicas = [Replica(self, number) for number in range(replicas)]

    def pin_cache(self) -> None:
        """Has the client's kernel keep what it was last told, as a router does for hours."""
        for family in ("ipv4", "ipv6"):
            self.client.sysctl(f"{family}/neigh/eth0/base_reachable_time_ms", 3_600_000)
            self.client.sysctl(f"{family}/neigh/eth0/delay_first_probe_time", 3600)

    def cache(self) -> dict[str, str]:
        """The client's neighbours and their MACs."""
        rows = json.loads(self.client.run("ip", "-json", "neighbor"))
        return {row["dst"]: row.get("lladdr") for row in rows}

    def settle(self, replicas: Iterable[Replica], addresses: Iterable[str]) -> dict[str, str]:
        """Waits until these replicas agree on one owner for each address, and gives its MAC."""
        balancers = {replica.mac: replica.balancer for replica in replicas}
        wanted = set(addresses)

        def agreement() -> dict[str, str] | None:
            views = []
            for balancer in balancers.values():
                rows = [row for row in balancer.get("owners") if row["address"] in wanted]
                for row in rows:
                    able = {each["mac"] for each in row["owners"] + row["standby"]}
                    if len(row["owners"]) != 1 or able != balancers.keys():
                        return None
                    # A replica that has just come may yet take what it wins.
                    if row["state"] == "listening":
                        return None
                views.append({row["address"]: row["owners"][0]["mac"] for row in rows})
            is_agreed = views[0].keys() == wanted and all(view == views[0] for view in views)
            return views[0] if is_agreed else None

        return wait_for(agreement, f"{', '.join(balancers)} to agree")

    def wait_for_cache(self, owners: dict[str, str]) -> None:
        """The client sends nothing meanwhile, so only announcements can tell it."""
        wait_for(lambda: owners.items() <= self.cache().items(), f"the client to learn {owners}")

    @contextmanager
    def partitioned(self, replica: Replica) -> Iterator[None]:
        """The replica and its peers don't hear each other. The client hears them all."""
        cable = self.lab.cable(replica.host)
        drops = [f'{side}ifname "{cable}" ether type 0x88b5 drop;' for side in "io"]
        chain = f"chain cut {{ type filter hook forward priority 0; {' '.join(drops)} }}"
        self.lab.switch.run("nft", "-f", "-", stdin=f"table bridge partition {{\n{chain}\n}}\n")
        yield
        self.lab.switch.run("nft", "delete table bridge partition")


def only_local(service: Config, *nodes: str) -> Config:
    """As under `externalTrafficPolicy: Local`, with its backends on these nodes."""
    placed = zip(service["backends"], nodes, strict=False)
    return service | {
        "locality": {"policy": "require", "key": "node", "unknown": "here", "external": True},
        "backends": [backend | {"topology": {"node": node}} for backend, node in placed],
    }
