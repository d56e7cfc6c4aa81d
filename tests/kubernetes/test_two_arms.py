"""Pods on one network, with their VIPs, clients and peers on another."""

import json
import socket

import pytest

from rig import wait_for
from rig.echo import Tcp, Udp, serve
from rig.kubernetes import objects
from rig.kubernetes.edge import PEER, STRANGER, Edge
from rig.kubernetes.objects import LOAD_BALANCER

DUAL_STACK = {**LOAD_BALANCER, "ipFamilyPolicy": "RequireDualStack"}
BALANCER = ("10.7.0.2", "fd00:7::2")


@pytest.fixture(scope="module")
def edge(cluster, controller):
    with Edge(cluster) as edge:
        yield edge
        print(edge.agent.log[-2000:], edge.dataplane.get("drops"))
        cluster.kubectl("delete", "-n", "core", "--wait=false", "--all", "deploy,services,pods")


@pytest.fixture(scope="module")
def pods(edge):
    """A server, and a client beside it."""
    names = ["echo-0", "client-0"]
    for name in names:
        notes = {"k8s.v1.cni.cncf.io/networks": "inside"}
        edge.tenant.api.create("pods", objects.pod(name, name.split("-")[0], notes))
    hosts = [edge.cluster.enter_pod("core", name, edge) for name in names]
    for host in hosts:
        host.sysctl("ipv6/bindv6only", 1)
        host.sysctl("ipv4/conf/all/rp_filter", 1)
        wait_for(lambda host=host: "tentative" not in host.ip("address"), "its addresses")
    for port in (80, 10_500):
        serve(hosts[0], ["0.0.0.0", "::"], port)
    return hosts


def test_the_example_serves_its_allowed_clients_and_dials_out(edge):
    assert {edge.fetch() for _ in range(25)} == set(edge.pods)
    for pod in edge.pods:
        dial = ["exec", "-n", "core", pod, "--", "sh", "-c", f"nc {PEER[0]} 80 </dev/null"]
        assert edge.cluster.kubectl(*dial).split()[:2] == ["peer", edge.vip]

    stranger = edge.peer.socket(socket.AF_INET, socket.SOCK_STREAM)
    stranger.bind((STRANGER, 0))
    stranger.setblocking(False)
    stranger.connect_ex((edge.vip, 80))
    wait_for(lambda: any(row["not_allowed"] for row in edge.dataplane.get("services")), "a drop")
    stranger.close()


@pytest.mark.parametrize("mode", ["dsr", "dnat", "full-nat"])
def test_traffic_crosses_in_both_directions(edge, pods, mode):
    (server, neighbour), tenant = pods, edge.tenant
    ports = [{"name": it.lower(), "protocol": it, "port": 80} for it in ("TCP", "UDP")]
    ours = {"vip-network": "outside", "port-ranges": "udp/10000-11000", "egress": "0.0.0.0/0,::/0"}
    spec = {**DUAL_STACK, "ports": ports}
    tenant.service(mode, spec, network="inside", selector="app=echo", mode=mode, **ours)
    vips = tenant.wait_for_vips(mode)

    def has_routes():
        return all(
            f"{vip} via" in neighbour.run("ip", flag, "route")
            and "20001:" in server.run("ip", flag, "rule")
            for vip, flag in zip(vips, ("-4", "-6"), strict=True)
        )

    try:
        edge.wait_until_served(mode, vips, 1)
        wait_for(has_routes, "the pods' routes")
        for vip, peer, balancer in zip(vips, PEER, BALANCER, strict=True):
            seen = balancer if mode == "full-nat" else peer
            assert Tcp(edge.peer, vip).greeting.address == seen
            assert Udp(edge.peer, vip, 10_500).exchange()[0].address == seen
            assert Tcp(neighbour, vip).server == "echo-0"
            assert Tcp(server, peer).greeting.address == vip
            assert Udp(server, peer).exchange()[0].address == vip
        lookup = ["nslookup", "-type=a", "kubernetes.default.svc.cluster.local"]
        assert "10.96.0.1" in edge.cluster.kubectl("exec", "-n", "core", "echo-0", "--", *lookup)
    finally:
        tenant.api.delete(f"services/{mode}")
        rules = ["sh", "-c", "ip rule; ip -6 rule"]
        wait_for(lambda: "proto 83" not in server.run(*rules), "the set-up to be undone")


def test_every_command_tells_of_both_networks(new_tenant, start_balancer):
    tenant, carrier = new_tenant(), new_tenant()
    tenant.network(podSubnets=["10.1.0.0/24"], gatewayAddresses=["10.1.0.254"])
    quota = {"vips": 1, "connections": 5000}
    carrier.network(vipPools=["198.51.100.16/28"], podSubnets=["198.51.100.0/24"], quota=quota)
    tenant.ghost("web-0", "10.1.0.11")
    carrier.ghost("caller-0", "198.51.100.70")
    ours = {"vip-network": carrier.name, "egress": "203.0.113.0/24", "limits": "{connections: 9}"}
    spec = {**LOAD_BALANCER, "loadBalancerSourceRanges": ["198.51.100.0/24"]}
    tenant.service("web", spec, locality="prefer", **ours)
    tenant.expect_warning("web", "NetworkNotGranted", "spec.backendNetworks")
    grant = {"spec": {"backendNetworks": [tenant.name]}}
    tenant.cluster.api.patch(f"servicenetworks/{carrier.name}", grant)
    assert tenant.wait_for_vips("web") == ["198.51.100.16"]
    tenant.service("late", spec, **{"vip-network": carrier.name})
    tenant.expect_warning("late", "QuotaExceeded", "quota of 1 VIPs")
    start_balancer(tenant)
    wait_for(lambda: "serves both" in tenant.condition("web", "Ready")["message"], "the lack")

    assert tenant.render() == {}
    config = json.loads(tenant.run_render("--json", "--network", tenant.name, carrier.name).stdout)
    [web] = (it for it in config["services"] if it["name"].endswith("/web"))
    assert (web["network"], web["backend_network"]) == (carrier.name, tenant.name)
    assert web["egress"] == {"to": ["203.0.113.0/24"], "source": ["198.51.100.16"]}
    assert (web["allow"], web["limits"]) == (["198.51.100.0/24"], {"connections": 9})
    assert web["quota"] == {"name": tenant.name, "connections": 5000}
    assert [len(network["clients"]) for network in config["networks"]] == [1, 1]

    for account in ("sidelane-agent", tenant.add_viewer()):
        text = tenant.run_control("explain", f"{tenant.name}/web", account=account).stdout
        assert f"198.51.100.16, on ServiceNetwork {carrier.name}" in text
        assert "to 203.0.113.0/24 from 198.51.100.16" in text
    done = tenant.run_control("whois", tenant.name, "198.51.100.70")
    assert f"run `whois {carrier.name} 198.51.100.70`" in done.stderr
