"""The examples of locality and affinity, with packets from clients on different nodes.

The nodes have no kubelets: each pod is a namespace on the segment `near`, whose status we write.
"""

import json
from contextlib import ExitStack, suppress

import pytest
import yaml

from rig import wait_for
from rig.echo import Tcp, Udp, serve
from rig.kubernetes.site import EXAMPLES
from rig.kubernetes.tenant import Tenant

RACK = "example.com/rack"
# By node: its zone and rack. The balancer runs on `b`, and `d` has no agent.
NODES = {"a": ("east", "1"), "b": ("west", "2"), "c": ("east", "3"), "d": ("west", "1")}
SERVICES = ("node-local", "rehome", "rack", "nearest", "external-local", "affinity")


class Town:
    def __init__(self, cluster):
        self.cluster, self.tenant = cluster, Tenant(cluster, "town")
        self.api, self.hosts, self.addresses = self.tenant.api, {}, {}
        self.tenant.network(vipPools=["10.7.0.192/28"], podSubnets=["10.7.0.0/24"])
        for node, (zone, rack) in NODES.items():
            labels = {"topology.kubernetes.io/zone": zone, RACK: rack}
            cluster.api.create("nodes", {"metadata": {"name": node, "labels": labels}})
        for example in SERVICES:
            self.api.create("services", self.example(example))
        self.external = self.tenant.wait_for_vips("edge")[0]
        services = self.api.items("services")
        self.vips = {each["metadata"]["name"]: each["spec"]["clusterIP"] for each in services}

        self.dataplane = cluster.start_dataplane(cluster.host("town", segment="near"))
        for node in "abc":
            agent = self.add_host(f"agent-{node}")
            agent.accept_vips([*self.vips.values(), self.external])
            for port in (80, 8080, 8125):
                serve(agent, ["0.0.0.0"], port)
            self.add_pod(f"agent-{node}", node)
        for node in NODES:
            self.add_host(f"client-{node}")
            self.add_pod(f"client-{node}", node)
        self.add_host("outsider")
        flags = ["--network", "town", "--address", "10.7.0.2/24", "--node-name", "b"]
        self.agent = cluster.start_role("agent", *flags, "--socket", self.dataplane.socket)
        self.wait_for_agents("abc")

    @staticmethod
    def example(name):
        return next(yaml.safe_load_all((EXAMPLES / f"{name}.yaml").read_text()))

    def add_host(self, name):
        self.addresses[name] = address = f"10.7.0.{10 + len(self.hosts)}"
        self.hosts[name] = host = self.cluster.host(name, f"{address}/24", segment="near")
        host.ip("route add default via 10.7.0.2")
        return host

    def add_pod(self, name, node, host=None, **spec):
        self.tenant.ghost(name, self.addresses[host or name], nodeName=node, **spec)

    def wait_for_agents(self, nodes):
        """A deleted pod drains for a moment, and so may still take a connection."""

        def are_all_and_ready():
            rows = self.dataplane.get("backends")
            found = sorted(row["name"][-1] for row in rows)
            are_ready = all(row["state"] == "ready" and row["mac"] for row in rows)
            return are_ready and found == sorted(nodes * len(SERVICES))

        wait_for(are_all_and_ready, f"the agents on {nodes}")

    def reached(self, client, service, flows=12, port=80):
        """The nodes of the agents that new connections get."""
        nodes = set()
        for _ in range(flows):
            try:
                connection = Tcp(self.hosts[client], self.vips.get(service, service), port)
            except ConnectionRefusedError:
                return "refused"
            nodes.add(connection.server[-1])
            connection.close()
        return "".join(sorted(nodes))

    def by_node(self, service):
        return [self.reached(f"client-{node}", service) for node in NODES]

    def remove_agent(self, node, cleanup):
        """Its successor starts when `cleanup` ends."""
        self.api.delete(f"pods/agent-{node}")
        self.wait_for_agents("abc".replace(node, ""))
        cleanup.callback(self.wait_for_agents, "abc")
        cleanup.callback(self.add_pod, f"agent-{node}", node)


@pytest.fixture(scope="module")
def town(cluster, controller):
    town = Town(cluster)
    yield town
    print(town.agent.log[-2000:])
    town.agent.kill()
    town.dataplane.kill()
    for node in NODES:
        cluster.api.delete(f"nodes/{node}")


def test_each_example_keeps_its_callers_where_it_says(town):
    for service in town.vips:
        town.tenant.expect_condition(service)
    assert town.by_node("agent") == ["a", "b", "c", "refused"]
    assert town.by_node("rack") == ["a", "b", "c", "a"]
    assert town.by_node("nearest") == ["a", "b", "c", "b"]
    assert [town.reached("outsider", service) for service in ("agent", "rack")] == ["refused"] * 2
    assert town.reached("outsider", "nearest", 60) == "abc"


def test_an_external_policy_binds_outsiders_alone(town):
    assert town.reached("outsider", town.external) == "b"
    assert town.reached("client-a", town.external, 60) == "abc"
    assert town.reached("outsider", "edge", 60) == "abc"


def test_an_update_of_the_daemon_set(town):
    client = town.hosts["client-b"]
    with ExitStack() as absence:
        town.remove_agent("b", absence)
        assert town.reached("client-b", "agent") == "refused"
        assert town.reached("outsider", town.external) == "refused"
        assert town.reached("client-b", "nearest", 40) == "ac"
        connection = Tcp(client, town.vips["nearest"])
        metrics = Udp(client, town.vips["statsd"], 8125)
        assert metrics.ask() != "agent-b"
        sticky = [town.reached(f"client-{node}", "sticky") for node in NODES]
    assert [town.reached("client-b", service) for service in ("agent", "nearest")] == ["b", "b"]
    wait_for(lambda: metrics.ask() == "agent-b", "the metrics to come home")
    assert connection.echo(b"still here") == b"still here"
    assert set(sticky) <= {"a", "c"}
    assert [town.reached(f"client-{node}", "sticky", port=8080) for node in NODES] == sticky


def test_the_map_follows_pods_and_nodes_without_a_whole_push(town):
    def expect(service, outcome):
        wait_for(lambda: town.reached("newcomer", service, 4) == outcome, f"{service}: {outcome}")

    pushes = town.agent.log.count("networks and")
    town.add_host("newcomer")
    assert town.reached("newcomer", "agent") == "refused"
    town.add_pod("first-0", "a", "newcomer")
    expect("agent", "a")
    # Until one of the two pods is seen to go, nobody can tell where the address is.
    town.add_pod("second-0", "c", "newcomer")
    expect("agent", "refused")
    town.api.delete("pods/first-0", grace=600)
    expect("agent", "c")
    town.api.delete("pods/first-0")
    town.api.delete("pods/second-0")
    expect("agent", "refused")

    town.add_pod("third-0", "d", "newcomer")
    for rack, outcome in (("3", "c"), (None, "refused"), ("1", "a")):
        town.cluster.api.patch("nodes/d", {"metadata": {"labels": {RACK: rack}}})
        expect("rack", outcome)
    assert town.agent.log.count("networks and") == pushes


def test_a_backend_finds_out_who_calls(town):
    def whois(network, address):
        done = town.tenant.run_control("whois", network, address, "--json")
        return json.loads(done.stdout) if done.returncode == 0 else (done.returncode, done.stderr)

    town.api.create("serviceaccounts", {"metadata": {"name": "reporter"}})
    host = town.add_host("caller")
    town.add_pod("caller-0", "c", "caller", serviceAccountName="reporter")
    wait_for(lambda: town.reached("caller", "agent", 1) == "c", "the caller to be known")
    direct = Tcp(host, town.vips["agent"]).greeting
    caller = whois("town", direct.address)
    assert [caller[key] for key in ("pod", "namespace", "service_account", "node")] == [
        "caller-0", "town", "reporter", "c",
    ]  # fmt: skip

    hidden = Udp(host, town.vips["statsd"], 8125).exchange()[0]
    status, message = whois("town", hidden.address)
    assert status == 1 and "show connections" in message
    lines = town.dataplane.command("show", "connections").stdout.splitlines()
    rows = [line.split() for line in lines if "agent-c" in line]
    column = lines[0].split().index("NAT-SOURCE")
    [row] = [row for row in rows if row[column] == f"{hidden.address}:{hidden.port}"]
    assert whois("town/lan", row[2]) == caller
    assert "reporter" in town.tenant.run_control("whois", "town", direct.address).stdout
    assert whois("nowhere", direct.address)[0] == 2


def test_the_example_daemon_set_serves_a_real_pod(site, cleanup):
    def answer():
        with suppress(ChildProcessError):
            return site.cluster.kubectl("exec", "client", "--", "wget", "-qO-", "http://agent/")

    site.cluster.kubectl("apply", "-f", EXAMPLES / "node-local.yaml")
    cleanup.callback(site.cluster.kubectl, "delete", "-f", EXAMPLES / "node-local.yaml")
    [pod] = wait_for(lambda: site.backends("agent"), "the DaemonSet's pod", 90)
    site.wait_for_route(site.api.get("services/agent")["spec"]["clusterIP"])
    assert wait_for(answer, "an answer").strip() == pod
