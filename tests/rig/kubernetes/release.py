"""A Helm release on a node of its own, whose balancer serves a flat network and a routed one.

The flat one is the macvlan example, with a client pod. On the routed one, the client is the router.
"""

import json
from pathlib import Path
from typing import Any

from .. import wait_for
from ..echo import Tcp, serve
from ..lab import Host
from . import objects
from .api import Object
from .chart import CHART, accept_attachments, add_attachment, helm
from .cluster import SYSTEM, Cluster
from .setup import snapshot
from .site import EXAMPLES
from .tenant import Tenant

ROLLOUT = 240
# The network and the mode of each Service.
SERVICES = {"dsr": ("lan", "dsr"), "nat": ("lan", "full-nat"), "routed": ("routed", "dsr")}
ROUTED = {
    "attachments": ["default/routed"],
    "vipPools": ["192.0.2.0/28"],
    "announce": "bgp",
    "bgp": {"localASN": 64512, "peers": [{"address": "10.2.0.1", "asn": 64513}]},
}
ROUTER = """
log stderr all;
router id 10.2.0.1;
protocol device { }
protocol kernel { ipv4 { export all; }; merge paths on; }
protocol bgp {
  local 10.2.0.1 as 64513;
  neighbor range 10.2.0.0/24 as 64512;
  error wait time 1, 1;
  ipv4 { import all; export none; };
}
"""
BALANCER = {
    "networks": [{"serviceNetwork": it, "attachment": f"default/{it}"} for it in ("lan", "routed")],
    "bgp": True,
    "hugePages": "128Mi",
    # Everything must fit on a node with two CPUs.
    "cpu": "450m",
    "sidecarResources": {"cpu": "150m", "memory": "128Mi"},
}
# A request is also a weight. On a busy machine, the default is too little to keep a lease.
ROLE = {"resources": {"requests": {"cpu": "100m"}}}


class Release:
    """Not installed yet."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.system = cluster, cluster.api.within(SYSTEM)
        self.tenant = Tenant(cluster, "default")
        self._add_networks()
        self.servers: dict[str, Host] = {}
        self._create_pod("client", "lan")
        self.add_servers(2)
        self.client = self._enter_pod("client")
        self.untouched = {host: snapshot(host) for host in (self.client, *self.servers.values())}

    def _add_networks(self) -> None:
        cluster = self.cluster
        self.router = Host("router", cluster)
        cluster.switch.ip(
            "link add eth1 up type veth peer wire",
            "link set wire up",
            f"link add eth2 up type veth peer eth0 netns {self.router.path}",
        )
        self.router.ip("address add 10.2.0.1/24 dev eth0", "link set eth0 up")
        self.router.sysctl("ipv4/fib_multipath_hash_policy", 1)
        file = cluster.directory / "router.conf"
        file.write_text(ROUTER)
        self.router.start("bird", "-f", "-c", file, "-s", cluster.directory / "router.ctl")

        accept_attachments(cluster)
        lan = (EXAMPLES / "macvlan/attachment.yaml").read_text()
        routed = lan.replace('"lan"', '"routed"').replace("name: lan", "name: routed")
        for text in (lan, routed.replace("eth1", "eth2").replace("10.1.", "10.2.")):
            add_attachment(cluster, text)

    def _create_pod(self, name: str, networks: str) -> None:
        notes = {"k8s.v1.cni.cncf.io/networks": networks}
        gates = [{"conditionType": "sidelane.io/configured"}] if name == "echo-0" else []
        pod = objects.pod(name, name.split("-")[0], notes, readinessGates=gates)
        self.tenant.api.create("pods", pod)

    def _enter_pod(self, name: str) -> Host:
        host = self.cluster.enter_pod("default", name, self.cluster)
        wait_for(lambda: "tentative" not in host.ip("address"), "its IPv6 addresses")
        return host

    def add_servers(self, count: int) -> None:
        names = [f"echo-{len(self.servers) + number}" for number in range(count)]
        for name in names:
            self._create_pod(name, "lan,routed")
        for name in names:
            self.servers[name] = self._enter_pod(name)
            serve(self.servers[name], ["0.0.0.0"])

    def helm(self, verb: str, balancer: Object, **values: Any) -> None:
        flags = ["--create-namespace"] if verb == "install" else []
        flags += ["--wait", f"--timeout={ROLLOUT}s", f"--values={EXAMPLES}/macvlan/values.yaml"]
        values |= {"controller": ROLE, "node": ROLE, "serviceNetworks": {"routed": ROUTED}}
        values["balancers"] = {"lan": {**BALANCER, **balancer}}
        helm(self.cluster, verb, "sidelane", CHART, *flags, **values)
        # Helm waits only for as many pods as an update must keep: one balancer, and no node role.
        for workload in ("deployment/sidelane-balancer-lan", "daemonset/sidelane-node"):
            self.cluster.kubectl(
                "rollout", "status", "-n", SYSTEM, workload, f"--timeout={ROLLOUT}s"
            )

    def balancers(self) -> dict[str, Object]:
        pods = self.system.items("pods?labelSelector=sidelane.io/balancer=lan")
        return {pod["metadata"]["name"]: pod for pod in pods}

    def show(self, pod: str, subject: str) -> Any:
        command = ["sidelane", "show", subject, "--json"]
        return json.loads(self.cluster.kubectl("exec", "-n", SYSTEM, pod, "--", *command))

    def wait_until_served(self) -> None:
        """Until every balancer has every backend, and the router a route through each."""

        def has_backends(pod: str) -> bool:
            counts = [row["ready"] for row in self.show(pod, "services")]
            return counts == [len(self.servers)] * len(SERVICES)

        wait_for(lambda: all(map(has_backends, self.balancers())), "the backends everywhere", 90)
        [vip] = self.tenant.wait_for_vips("routed")
        wait_for(lambda: self.router.ip(f"route show {vip}").count("via") == 2, "both routes", 90)

    def connect(self, count: int) -> list[Tcp]:
        """That many to each Service."""
        connections = []
        for service, (network, _) in SERVICES.items():
            [vip] = self.tenant.wait_for_vips(service)
            client = self.client if network == "lan" else self.router
            connections += [Tcp(client, vip) for _ in range(count)]
        return connections

    def processes(self, *words: str) -> list[dict[str, str]]:
        """The fields of /proc/PID/status, for each of the node's processes that starts so."""
        found = []
        for entry in Path(f"/proc/{self.cluster.node_pid}/root/proc").glob("[0-9]*"):
            try:
                if (entry / "cmdline").read_text().split("\0")[: len(words)] == list(words):
                    lines = (entry / "status").read_text().splitlines()
                    found.append(dict(line.split(":\t", 1) for line in lines))
            except OSError:
                continue
        return found

    def describe(self) -> str:
        parts = [self.cluster.kubectl("get", "pods,events", "--all-namespaces")]
        flags = ["--all-containers", "--prefix", "--ignore-errors", "--tail=25"]
        for pod in self.system.items("pods"):
            parts.append(
                self.cluster.kubectl("logs", "-n", SYSTEM, pod["metadata"]["name"], *flags)
            )
        return "\n".join(parts)
