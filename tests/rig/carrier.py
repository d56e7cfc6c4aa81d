"""A carrier's site: a peer behind a router, and two replicas with two arms, on each of two paths.

           +-- far-a --+        +-- outside-a --+          +-- inside-a --+
    peer --+           + router +               + replicas +              +-- red, green
           +-- far-b --+        +-- outside-b --+          +-- inside-b --+

The peer and the backends are `Ends`, which can live in a guest.
"""

import json
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from . import binary, wait_for
from .addressing import ROUTER, address, addresses, default_routes, prefixes
from .balancer import Config
from .lab import Host, Lab
from .replicas import sync, wait_for_agreement, wait_for_state
from .routed import REPLICA_ASN, ROUTER_ASN, Replica
from .routed import ROUTER as ROUTER_SETTINGS

BACKENDS = {"red": 11, "green": 12}
PEER, GATEWAY = 70, 254
NAT_SOURCES = (50, 51)
PRIMARY = 244


@dataclass(frozen=True)
class Way:
    """One path. Its VIPs and its far network are public, and the site's own networks private."""

    name: str
    inside: int
    outside: int
    vips: dict[int, str]
    # The far network's addresses, without the host's number.
    stems: dict[int, str]

    def far(self, version: int, host: int = PEER) -> str:
        return f"{self.stems[version]}{host}"

    def far_prefixes(self, host: int = 0) -> list[str]:
        return [f"{self.far(4, host)}/24", f"{self.far(6, host)}/64"]

    def bound(self, mode: str, version: int, backend: str) -> str:
        """The address on which a backend's program listens."""
        own = address(version, BACKENDS[backend], self.inside)
        return self.vips[version] if mode == "dsr" else own


WAYS = (
    Way("a", 1, 2, {4: "192.0.2.10", 6: "2001:db8::10"}, {4: "198.51.100.", 6: "2001:db8:a::"}),
    Way("b", 3, 4, {4: "192.0.2.20", 6: "2001:db8::20"}, {4: "203.0.113.", 6: "2001:db8:b::"}),
)
# A guest's cards are on these, in this order.
SEGMENTS = [f"{side}-{way.name}" for side in ("far", "inside") for way in WAYS]


class Ends:
    """The peer and the backends. Only `sidelane-control host` routes a backend to the peer."""

    def __init__(self, lab: Lab, ways: Sequence[Way]) -> None:
        self._lab, self._ways = lab, ways
        self._state = lab.enter_context(tempfile.TemporaryDirectory())
        self.peer = self._host("peer", "far", [way.far_prefixes(PEER) for way in ways])
        self.peer.ip(
            *(f"route add {way.vips[v]} via {way.far(v, ROUTER)}" for way in ways for v in (4, 6))
        )
        self.backends = {
            name: self._host(name, "inside", [prefixes(number, way.inside) for way in ways])
            for name, number in BACKENDS.items()
        }
        # Like a pod's, one has a primary network with the default routes. It leads nowhere.
        self.backends["red"].ip(
            "link add primary up type veth peer name node",
            "link set node up",
            *(f"address add {own} dev primary" for own in prefixes(BACKENDS["red"], PRIMARY)),
            *(f"route add default via {via}" for via in addresses(ROUTER, PRIMARY)),
        )

    @classmethod
    def in_guest(cls) -> "Ends":
        lab = Lab()
        moves = [f"link set eth{card} netns {lab.switch.path}" for card in range(len(SEGMENTS))]
        subprocess.run(["ip", "-batch", "-"], input="\n".join(moves), text=True, check=True)
        lines = []
        for card, segment in enumerate(SEGMENTS):
            lines.append(f"link add {segment} up type bridge mcast_snooping 0")
            lines.append(f"link set eth{card} master {segment} up")
        lab.switch.ip(*lines)
        return cls(lab, WAYS)

    def _host(self, name: str, side: str, owns: Sequence[Sequence[str]]) -> Host:
        """With fewer processes than `Lab.host` starts, since each is slow in a guest."""
        host, there, here = Host(name, self._lab), [], []
        for number, (way, own) in enumerate(zip(self._ways, owns, strict=True)):
            there.append(f"link add {name}-{number} type veth peer eth{number} netns {host.path}")
            there.append(f"link set {name}-{number} master {side}-{way.name} up")
            here += [f"address add {own[0]} dev eth{number}"]
            here += [f"address add {own[1]} dev eth{number} nodad", f"link set eth{number} up"]
        self._lab.switch.ip(*there)
        host.ip(*here)
        return host

    def plug(self, backend: str, plugged: bool) -> None:
        """Its links stay up either way."""
        masters = [f"master inside-{way.name}" if plugged else "nomaster" for way in self._ways]
        self._lab.switch.ip(*(f"link set {backend}-{n} {it}" for n, it in enumerate(masters)))

    def prepare(self, mode: str, ports: Sequence[Config]) -> None:
        """Sets the backends up for a mode, in place of the last."""
        flags = ["--mode", mode]
        for number, way in enumerate(self._ways):
            flags += [f"--vip=eth{number}={vip}" for vip in way.vips.values()]
            for peers, via in zip(way.far_prefixes(), addresses(GATEWAY, way.inside), strict=True):
                flags += [f"--gateway={via}", f"--egress={peers}={via}"]
        if mode == "dnat":
            flags += [f"--port={each['protocol']}/{each['port']}" for each in ports]
        for backend in self.backends.values():
            backend.run(binary("sidelane-control"), "host", "--state-dir", self._state, *flags)


class Carrier:
    """The router and the replicas. Under ARP, the router has the VIPs on the replicas' link."""

    def __init__(self, lab: Lab, ways: Sequence[Way] = WAYS) -> None:
        self.ways = ways
        self._directory = Path(lab.enter_context(tempfile.TemporaryDirectory(prefix="sidelane-")))
        self.replicas = [Replica(lab, number) for number in range(2)]
        self.router = Host("router", lab)
        self.router.sysctl("ipv4/ip_forward", 1)
        self.router.sysctl("ipv6/conf/all/forwarding", 1)
        # By network, the same on each replica.
        self._devices: dict[str, str] = {}
        sessions = []
        for version in (4, 6):
            self.router.sysctl(f"ipv{version}/fib_multipath_hash_policy", 1)
        for way in ways:
            lab.connect(self.router, *way.far_prefixes(ROUTER), segment=f"far-{way.name}")
            link = lab.connect(
                self.router, *prefixes(ROUTER, way.outside), segment=f"outside-{way.name}"
            )
            # BIRD's routes go first.
            self.router.ip(*(f"route add {vip} dev {link} metric 99" for vip in way.vips.values()))
            for replica in self.replicas:
                for segment in (f"outside-{way.name}", f"inside-{way.name}"):
                    self._devices[segment] = lab.connect(replica.host, segment=segment)
                sessions += [
                    f"protocol bgp from downstream {{ neighbor {own} as {REPLICA_ASN}; }}\n"
                    for own in addresses(2 + replica.number, way.outside)
                ]
        file = self._directory / "router.conf"
        file.write_text(ROUTER_SETTINGS + "".join(sessions))
        bird = self.router.start("bird", "-f", "-c", file, "-s", self._directory / "router.ctl")
        bird.wait_for_log("Started")

    def _networks(self, replica: Replica, way: Way, mode: str, announce: str) -> list[Config]:
        outside: Config = {"announce": announce, "routes": default_routes(way.outside)}
        if announce == "bgp":
            routers = addresses(ROUTER, way.outside)
            peers = [{"address": each, "asn": ROUTER_ASN, "bfd": True} for each in routers]
            outside["bgp"] = {"local_asn": REPLICA_ASN, "bfd_interval": "500ms", "peers": peers}
        inside: Config = {"gateway_addresses": addresses(GATEWAY, way.inside)}
        if mode == "full-nat":
            inside["nat_addresses"] = [a for n in NAT_SOURCES for a in addresses(n, way.inside)]
        return [
            {"name": name, "port": name, "addresses": prefixes(2 + replica.number, number), **more}
            for name, number, more in (
                (f"outside-{way.name}", way.outside, outside),
                (f"inside-{way.name}", way.inside, inside),
            )
        ]

    def _service(self, way: Way, mode: str, ports: Sequence[Config]) -> Config:
        return {
            "name": f"signalling-{way.name}",
            "network": f"outside-{way.name}",
            "backend_network": f"inside-{way.name}",
            "mode": mode,
            "vips": list(way.vips.values()),
            "ports": ports,
            "egress": {"to": way.far_prefixes()},
            "backends": [
                {"name": name, "addresses": addresses(number, way.inside)}
                for name, number in BACKENDS.items()
            ],
        } | ({"association_group": "signalling"} if len(self.ways) > 1 else {})

    @contextmanager
    def serving(self, mode: str, announce: str, ports: Sequence[Config]) -> Iterator[None]:
        """Runs both replicas meanwhile."""
        # Those of the last run must go first.
        self._wait_for_routes([])
        with ExitStack() as cleanup:
            for replica in self.replicas:
                config = replica.config(
                    *(self._service(way, mode, ports) for way in self.ways),
                    ports=[{"name": name, "device": it} for name, it in self._devices.items()],
                    networks=[
                        network
                        for way in self.ways
                        for network in self._networks(replica, way, mode, announce)
                    ],
                    sync=sync(self.replicas, self._directory),
                )
                replica.balancer = replica.host.start_balancer(config, wait=False)
                cleanup.callback(self._end, replica)
            for replica in self.replicas:
                replica.balancer.wait_until_ready()
                if announce == "bgp":
                    replica.start_bird()
            for replica, other in zip(self.replicas, reversed(self.replicas), strict=True):
                wait_for_state(replica, other, "synced")
            self._wait_for_routes(self.replicas if announce == "bgp" else [])
            yield

    @staticmethod
    def _end(replica: Replica) -> None:
        if replica.balancer.popen.poll() is None:
            print(*replica.balancer.get("drops"), *replica.balancer.get("connections"), sep="\n")
        replica.balancer.kill()
        if replica.bird:
            replica.bird.kill()

    def _wait_for_routes(self, replicas: Sequence[Replica]) -> None:
        def routed(way: Way, version: int) -> bool:
            shown = self.router.run("ip", f"-{version}", "-j", "route", "show", way.vips[version])
            hops = [hop for route in json.loads(shown) for hop in route.get("nexthops", [route])]
            wanted = {address(version, 2 + each.number, way.outside) for each in replicas}
            return {hop["gateway"] for hop in hops if "gateway" in hop} == wanted

        wait_for(lambda: all(routed(way, v) for way in self.ways for v in (4, 6)), "the routes")

    def carrier(self, version: int = 4) -> Replica:
        """The replica through which the backends send on the first path."""
        gateway = address(version, GATEWAY, self.ways[0].inside)

        def only_owner() -> Replica | None:
            owners = [each for each in self.replicas if gateway in each.balancer.held()]
            return owners[0] if len(owners) == 1 else None

        return wait_for(only_owner, f"one owner of {gateway}")

    def kill_carrier(self, version: int) -> Replica:
        """Returns the other."""
        wait_for_agreement(self.replicas, 1)
        killed = self.carrier(version)
        killed.balancer.kill()
        return next(each for each in self.replicas if each is not killed)
