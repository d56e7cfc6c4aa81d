"""Two balancers whose peers, addresses, checks and BGP sessions all come from Kubernetes."""

from contextlib import suppress

import pytest

from rig import binary, wait_for
from rig.echo import Tcp, are_alive
from rig.kubernetes import objects
from rig.kubernetes.replicas import NAT_ADDRESSES, Pair, Replica, wait_until_synced
from rig.kubernetes.tenant import Tenant
from rig.lab import Lab
from rig.routed import REPLICA_ASN, ROUTER_ASN, Routed


@pytest.fixture(scope="module")
def running_pair(cluster, controller):
    with Lab() as lab:
        yield Pair(Tenant(cluster, "pair"), lab)


@pytest.fixture
def pair(running_pair):
    yield running_pair
    for each in running_pair.replicas:
        print(each.agent.log[-1500:], each.dataplane.log[-2500:])


def reached(client, vip, flows=30):
    with suppress(ConnectionRefusedError):
        return {Tcp(client, vip).server for _ in range(flows)}


def open_and_copied(pair):
    """Connections in full-nat and dsr that both replicas know."""
    vips = [pair.vips["full"], pair.vips["direct"]]
    connections = [Tcp(pair.client, vip) for vip in vips for _ in range(20)]
    clients = {"{}:{}".format(*each.socket.getsockname()) for each in connections}

    def knows(replica):
        return clients <= {row["client"] for row in replica.dataplane.get("connections")}

    wait_for(lambda: are_alive(connections) and all(map(knows, pair.replicas)), "their copies")
    return connections


def test_the_peers_follow_the_pods(pair):
    replica = pair.replicas[0]
    pair.tenant.ghost("balancer-9", ready=False, notes={})
    wait_for(lambda: replica.peers().keys() == {"10.9.0.3", "10.244.9.9"}, "a third replica")
    pair.tenant.set_status("balancer-9", False, "Failed")
    wait_until_synced(pair.replicas)


def test_a_ready_pod_whose_link_is_down_fails_its_check(pair):
    def wait_for_shares(share):
        def shares():
            return [each.backends("full")["echo-1"]["share"] for each in pair.replicas]

        wait_for(lambda: shares() == pytest.approx([share] * 2, abs=0.01), f"a share of {share}")

    pair.tenant.expect_condition("full")
    pair.servers["echo-1"].ip("link set eth0 down")
    wait_for_shares(0)
    assert reached(pair.client, pair.vips["full"]) == {"echo-2"}
    pair.servers["echo-1"].ip("link set eth0 up")
    wait_for_shares(0.5)
    assert reached(pair.client, pair.vips["full"]) == {"echo-1", "echo-2"}


def test_under_an_external_policy_the_vip_follows_the_local_backend(pair):
    def expect(replica, server):
        wait_for(lambda: [vip in each.held() for each in pair.replicas] == replica, "its owner")
        wait_for(lambda: reached(pair.client, vip) == {server}, f"connections to {server} alone")

    vip = pair.vips["edge"]
    expect([True, False], "echo-2")
    pair.add_pod(3)
    pair.tenant.set_status("echo-2", ready=False)
    expect([False, True], "echo-3")
    pair.tenant.set_status("echo-2", ready=True)
    pair.tenant.api.delete("pods/echo-3")
    expect([True, False], "echo-2")


def test_connections_outlive_a_change_of_pods_and_then_a_replica(pair):
    assert [len(held & NAT_ADDRESSES) for held in pair.settle()] == [1, 1]
    connections = open_and_copied(pair)
    assert {each.greeting.address for each in connections[:20]} <= NAT_ADDRESSES
    pair.add_pod(3)
    pair.wait_for_backends(pair.servers)
    for service in ("full", "direct"):
        owner, _ = pair.by_ownership(service)
        owner.dataplane.kill()
        assert are_alive(connections)
        assert reached(pair.client, pair.vips["full"], 60) == set(pair.servers)
        owner.start_dataplane()
        pair.settle()
        assert are_alive(connections)


def test_the_loss_of_the_api_server_moves_nothing(pair, controller):
    cluster, connections, held = pair.tenant.cluster, open_and_copied(pair), pair.settle()
    losses = controller.process.log.count("lost the lease")
    terms = controller.process.log.count("caches are whole")
    cluster.rig("kill-api")
    try:
        controller.process.wait_for_log("lost the lease", losses + 1)
        assert pair.settle() == held
        assert are_alive(connections)
        # Nor is it needed to take over, or to bring a replica back.
        owner, _ = pair.by_ownership("full")
        owner.dataplane.kill()
        assert are_alive(connections)
        owner.start_dataplane()
        wait_for(lambda: pair.settle() == held, "the addresses to return")
    finally:
        cluster.rig("start-api")
    controller.process.wait_for_log("caches are whole", terms + 1)
    assert pair.settle() == held
    assert are_alive(connections)


def test_a_service_networks_bgp_settings_bring_routes_to_the_router(tenant, cleanup):
    def expect_routes(service, *numbers):
        hops = {f"10.1.0.{number}" for number in numbers}
        wait_for(lambda: routed.next_hops(vips[service]) == hops, f"{service} via {hops}")

    routed = Routed(cleanup.enter_context(Lab()))
    peers = [{"address": "10.1.0.1", "asn": ROUTER_ASN, "bfd": True}]
    bgp = {"localASN": REPLICA_ASN, "bfdIntervalMilliseconds": 1000, "peers": peers}
    tenant.network(announce="bgp", bgp=bgp, routes=[{"to": "0.0.0.0/0", "via": "10.1.0.1"}])
    tenant.service("web", objects.LOAD_BALANCER)
    local = {**objects.LOAD_BALANCER, "externalTrafficPolicy": "Local"}
    tenant.service("edge", local, selector="app=web")
    vips = {name: tenant.wait_for_vips(name)[0] for name in ("web", "edge")}
    for number, node in enumerate(("elsewhere", "n3")):
        routed.add_backend(list(vips.values()))
        tenant.ghost(f"web-{number}", f"10.1.0.{101 + number}", nodeName=node)
    replicas = [Replica(tenant, routed.add_replica().host, number) for number in (2, 3)]
    for each in replicas:
        each.machine.start(binary("sidelane"), "bird", "--socket", each.dataplane.socket)

    expect_routes("web", 2, 3)
    expect_routes("edge", 3)
    # The tenant may have chosen it, so it is served and not announced.
    cluster_ip = tenant.api.get("services/web")["spec"]["clusterIP"]
    assert all(cluster_ip in str(each.dataplane.get("services")) for each in replicas)
    assert routed.next_hops(cluster_ip) == set()
    assert reached(routed.client, vips["web"]) == {"b0", "b1"}
    assert reached(routed.client, vips["edge"]) == {"b1"}
    wait_for(lambda: routed.birdc("show bfd sessions").count(" Up ") == 2, "both BFD sessions")

    tenant.api.delete("pods/web-1")
    expect_routes("edge")
    # A router that no balancer can reach is left out, and the other keeps its sessions.
    far = {"address": "fd00:77::1", "asn": ROUTER_ASN}
    network = f"servicenetworks/{tenant.name}"
    tenant.cluster.api.patch(network, {"spec": {"bgp": {"peers": [*peers, far]}}})
    [*_, message] = wait_for(lambda: tenant.events("web", "BalancerCannotServe"), "an Event")
    assert "a BGP peer" in message
    expect_routes("web", 2, 3)
    tenant.cluster.api.patch(network, {"spec": {"announce": "none", "bgp": None}})
    expect_routes("web")
