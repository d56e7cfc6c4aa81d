"""The examples of deploy/ at work: a segment `lan`, its balancer, a web Service and a client."""

from .. import ROOT, wait_for
from ..process import Process
from .cluster import Cluster
from .tenant import Tenant

EXAMPLES = ROOT / "deploy/examples"
# One line a request: the pod that answered, or FAILED. It ends when told to, or by itself.
REQUESTS = """
rm -f /tmp/stop
for request in $(seq 10000); do
    [ -e /tmp/stop ] && break
    timeout 10 wget -qO- http://web/ || echo FAILED
    usleep 20000
done
"""


class Site:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.tenant = Tenant(cluster, "default")
        self.api = self.tenant.api
        cluster.add_link("lan", 1)
        self.machine = cluster.host("balancer")
        # The agent's path stays the same when a new dataplane has a new directory.
        self.socket = cluster.directory / "dataplane.sock"
        self.dataplane = cluster.start_dataplane(self.machine)
        self.socket.symlink_to(self.dataplane.socket)
        self.agent = self.start_agent()
        cluster.kubectl("apply", "-f", EXAMPLES / "network.yaml", "-f", EXAMPLES / "web.yaml")
        self.client = cluster.enter_pod("default", "client", cluster)
        self.wait_for_web()

    def start_agent(self, port: int = 443) -> Process:
        addresses = ["--address", "10.1.0.2/24", "--address", "fd00:1::2/64"]
        flags = ["--network", "lan", *addresses, "--socket", str(self.socket)]
        return self.cluster.start_role("agent", *flags, port=port)

    def restart_dataplane(self) -> None:
        self.dataplane.kill()
        self.socket.unlink()
        self.dataplane = self.cluster.start_dataplane(self.machine)
        self.socket.symlink_to(self.dataplane.socket)

    def backends(self, service: str, state: str = "ready") -> set[str]:
        """As the dataplane has them."""
        rows = self.dataplane.get("backends")
        ours = (row for row in rows if row["service"] == f"default/{service}")
        return {row["name"] for row in ours if row["state"] == state}

    def web_pods(self) -> set[str]:
        return {pod["metadata"]["name"] for pod in self.api.items("pods?labelSelector=app=web")}

    def wait_for_web(self) -> None:
        def settled() -> bool:
            return len(pods := self.web_pods()) == 3 and self.backends("web") == pods

        wait_for(settled, "three web pods in the dataplane, and no others", 120)
        self.wait_for_route(self.api.get("services/web")["spec"]["clusterIP"])

    def wait_for_route(self, vip: str) -> None:
        wait_for(lambda: "dev net1" in self.client.ip(f"route get {vip}"), f"a route to {vip}")

    def start_requests(self) -> Process:
        """Has the client pod ask for http://web/ over and over."""
        command = [*self.cluster.kubectl_command(), "exec", "client", "--", "sh", "-c", REQUESTS]
        return self.cluster.switch.start(*command)

    def stop_requests(self, requests: Process) -> list[str]:
        self.cluster.kubectl("exec", "client", "--", "touch", "/tmp/stop")
        if requests.wait() != 0:
            raise ChildProcessError(f"the client's loop failed:\n{requests.log}")
        return requests.log.splitlines()

    def replace_web_pods(self, requests: Process) -> tuple[set[str], set[str]]:
        """A rolling restart, after every old pod has answered and until every new one has."""
        old = self.web_pods()
        wait_for(lambda: old <= set(requests.log.split()), "every old pod to answer")
        self.cluster.kubectl("rollout", "restart", "deployment/web")
        wait_for(lambda: not old & self.web_pods(), "the old pods to go", 120)
        self.wait_for_web()
        new = self.web_pods()
        wait_for(lambda: new <= set(requests.log.split()), "every new pod to answer")
        return old, new
