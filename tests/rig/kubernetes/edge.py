"""deploy/examples/two-arms.yaml at work.

peer ── far ── router ── outside ── balancer ── inside ── pods
"""

from contextlib import ExitStack

from .. import wait_for
from ..echo import serve
from ..lab import Host
from .cluster import Cluster
from .site import EXAMPLES
from .tenant import Tenant

EXAMPLE = EXAMPLES / "two-arms.yaml"
PEER = ("198.51.100.7", "2001:db8:f::7")
# Another address of the peer's, which the example does not allow.
STRANGER = "203.0.113.7"
OWN_ADDRESSES = {
    "outside": ("192.0.2.2/24", "2001:db8:2::2/64"),
    "inside": ("10.7.0.2/24", "fd00:7::2/64"),
}


class Edge(ExitStack):
    """Leaving it stops its balancer."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__()
        self.cluster, self.tenant = cluster, Tenant(cluster, "core")
        self.peer = self._add_peer()
        cluster.add_link("inside", 7)
        machine = cluster.host("edge", segment="routers")
        cluster.connect(machine, segment="inside")
        self.dataplane = cluster.start_dataplane(machine)
        self.callback(self.dataplane.kill)
        flags = [f"--socket={self.dataplane.socket}"]
        for network, port in zip(OWN_ADDRESSES, machine.interfaces, strict=True):
            flags += [f"--network={network}", f"--port={network}={port}"]
            flags += [f"--address={network}={address}" for address in OWN_ADDRESSES[network]]
        self.agent = cluster.start_role("agent", *flags)
        self.callback(self.agent.stop)
        # In a namespace of its own, apart from the other examples.
        example = EXAMPLE.read_text().replace("default/inside", "core/inside")
        cluster.kubectl("apply", "--namespace=core", "-f", "-", stdin=example)
        [self.vip] = self.tenant.wait_for_vips("portal")
        self.wait_until_served("portal", [self.vip], 2)
        self.pods = [pod["metadata"]["name"] for pod in self.tenant.api.items("pods")]

    def _add_peer(self) -> Host:
        cluster = self.cluster
        router = cluster.host("border", "192.0.2.1/24", "2001:db8:2::1/64", segment="routers")
        far_side = ("198.51.100.1/24", "203.0.113.1/24", "2001:db8:f::1/64")
        cluster.connect(router, *far_side, segment="far")
        router.sysctl("ipv4/ip_forward", 1)
        router.sysctl("ipv6/conf/all/forwarding", 1)
        addresses = (f"{PEER[0]}/24", f"{STRANGER}/24", f"{PEER[1]}/64")
        peer = cluster.host("peer", *addresses, segment="far")
        peer.ip("route add default via 198.51.100.1", "route add default via 2001:db8:f::1")
        serve(peer, PEER)
        return peer

    def wait_until_served(self, service: str, vips: list[str], pods: int) -> None:
        def is_served() -> bool:
            rows = [
                row for row in self.dataplane.get("services") if row["name"] == f"core/{service}"
            ]
            return any(set(vips) <= set(row["vips"]) and row["ready"] == pods for row in rows)

        wait_for(is_served, f"{service} and its pods in the dataplane", 120)

    def fetch(self) -> str:
        """The name of the pod that answers the peer."""
        return self.peer.http_get(f"{self.vip}:80", "/")[1].strip()
