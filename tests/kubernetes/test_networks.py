"""A ServiceNetwork that does not fit its balancer is left out, and holds up no other."""

import pytest

from rig import wait_for
from rig.balancer import Balancer
from rig.kubernetes.objects import IDLE_DATAPLANE


class Pair:
    """Two tenants with a network each, and a balancer of their own whose one port goes nowhere."""

    def __init__(self, cluster, new_tenant, cleanup):
        self.cluster, self.cleanup = cluster, cleanup
        self.older, self.younger = new_tenant(), new_tenant()
        self.dataplane = cleanup.enter_context(Balancer(IDLE_DATAPLANE))
        self.dataplane.wait_until_ready()

    def start_agent(self, *flags):
        networks = ["--network", self.older.name, self.younger.name]
        socket = ["--socket", self.dataplane.socket]
        agent = self.cluster.start_role("agent", *networks, *socket, *flags)
        self.cleanup.callback(agent.kill)
        return agent

    def change(self, tenant, **spec):
        self.cluster.api.patch(f"servicenetworks/{tenant.name}", {"spec": spec})

    def expect_served(self, *names):
        def served():
            return {row["name"] for row in self.dataplane.get("services")}

        wait_for(lambda: served() == set(names), f"the services {names}")


@pytest.fixture
def pair(cluster, new_tenant, cleanup):
    return Pair(cluster, new_tenant, cleanup)


def serve(tenant, service):
    tenant.service(service)
    return f"{tenant.name}/{service}"


def expect_refusal(tenant, *words):
    [message] = wait_for(lambda: tenant.events("web", "BalancerCannotServe"), "the Event")
    assert all(word in message for word in (tenant.name, *words)), message


@pytest.mark.parametrize(
    ("spec", "port", "words"),
    [
        ({}, "uplink", ["both untagged", "spec.vlan"]),
        ({"vlan": 7}, "uplnk", ["no port `uplnk`", "--port", "uplink"]),
        ({"vlan": 7, "mtu": 9000}, "uplink", ["MTU of 1500", "spec.mtu"]),
    ],
    ids=["place", "port", "mtu"],
)
def test_a_network_that_does_not_fit_is_left_out_alone(pair, spec, port, words):
    pair.older.network()
    pair.start_agent("--port", f"{pair.younger.name}={port}")
    web = serve(pair.older, "web")
    pair.expect_served(web)
    pair.younger.network(**spec)
    serve(pair.younger, "web")
    expect_refusal(pair.younger, *words)
    pair.expect_served(web, serve(pair.older, "later"))
    assert pair.older.events("web", "BalancerCannotServe") == []


def test_a_served_network_keeps_its_place_against_an_older_one(pair):
    pair.older.network(vlan=7)
    pair.younger.network(vlan=8)
    moved, kept = serve(pair.older, "web"), serve(pair.younger, "web")
    agent = pair.start_agent()
    pair.expect_served(moved, kept)
    pair.change(pair.older, vlan=8)
    expect_refusal(pair.older, "both VLAN 8")
    pair.expect_served(kept)
    agent.kill()
    later = serve(pair.younger, "later")
    pair.start_agent()
    pair.expect_served(kept, later)
    pair.change(pair.older, vlan=7)
    pair.expect_served(moved, kept, later)
