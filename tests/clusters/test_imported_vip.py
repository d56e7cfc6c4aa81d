"""Real packets through an imported VIP in east, to one pod there and three in west."""

import socket
from collections import Counter
from types import SimpleNamespace

import pytest

from rig import wait_for
from rig.echo import Greeting, Tcp, are_alive, serve, wait_for_answer
from rig.kubernetes.site import EXAMPLES

PODS = {"east": ["10.1.0.11"], "west": ["10.2.0.11", "10.2.0.12", "10.2.0.13"]}
EVERY_POD = [*PODS["east"], *PODS["west"]]
IMPORT = "serviceimports/shop"
SOURCE_PORTS = iter(range(2000, 32000))


@pytest.fixture(scope="module")
def site(clusterset):
    _, east, west = clusterset
    router = east.host("router", "10.1.0.1/24")
    east.connect(router, "10.2.0.1/24", segment="west")
    router.sysctl("ipv4/ip_forward", 1)
    hosts = {}
    # Before any export, as a tool that applies a whole directory may.
    east.kubectl("apply", "--server-side", "-f", EXAMPLES / "import.yaml")
    for member, segment, gateway in ((east, "lan", "10.1.0.1"), (west, "west", "10.2.0.1")):
        for number, address in enumerate(PODS[member.name]):
            host = hosts[address] = east.host(
                f"{member.name}-{number}", f"{address}/24", segment=segment
            )
            host.ip(f"route add default via {gateway}")
            serve(host, [address])
            member.tenant.ghost(f"shop-{number}", address)
        member.kubectl("apply", "-f", EXAMPLES / "export.yaml")
    east.expect_imported("shop", *EVERY_POD)
    dataplane = east.start_dataplane(east.host("balancer"))
    east.start_role(
        "agent", "--network=lan", "--address=10.1.0.2/24", f"--socket={dataplane.socket}"
    )
    [vip] = wait_for(
        lambda: east.default.get(IMPORT).get("spec", {}).get("ips"), "the import's VIP"
    )
    east.kubectl("apply", "--server-side", "-f", EXAMPLES / "import.yaml")
    client = east.host("client", "10.1.0.5/24")
    wait_for_answer(client, vip)
    return SimpleNamespace(dataplane=dataplane, client=client, vip=vip, hosts=hosts)


def shares(site):
    found = Counter()
    for row in site.dataplane.get("backends"):
        found[row["name"].split("/")[0]] += row["share"]
    return {cluster: round(share, 3) for cluster, share in found.items()}


def expect_shares(site, **wanted):
    wait_for(lambda: shares(site) == wanted, f"the shares {wanted}")


def weigh(site, member, weights, **wanted):
    member.default.annotate(IMPORT, cluster_weights=weights)
    expect_shares(site, **wanted)


def answers(site, count):
    """Who answers so many new UDP flows."""
    servers = Counter()
    with site.client.entered():
        for _ in range(count):
            with socket.socket(type=socket.SOCK_DGRAM) as flow:
                flow.settimeout(10)
                flow.bind(("", next(SOURCE_PORTS)))
                flow.sendto(b"", (site.vip, 80))
                servers[Greeting.parse(flow.recv(100)).server] += 1
    return servers


def clusters(servers):
    return {name.split("-")[0] for name in servers}


def test_three_flows_in_four_go_to_the_cluster_with_one_pod(site, east):
    expect_shares(site, east=0.75, west=0.25)
    servers = answers(site, 5000)
    print(servers)
    assert servers["east-0"] / 5000 == pytest.approx(0.75, abs=0.02)
    assert set(servers) == {"east-0", "west-0", "west-1", "west-2"}
    assert site.vip in east.expect_condition(IMPORT, "Ready", "Ready")["message"]
    east.expect_in_dns("shop-clusterset", *EVERY_POD)


def test_a_change_of_weights_moves_no_open_flow(site, east):
    weigh(site, east, None, east=0.25, west=0.75)
    connections = [Tcp(site.client, site.vip) for _ in range(50)]
    assert clusters(each.server for each in connections) == {"east", "west"}
    for weights, open_to in (("east=0,west=1", "west"), ('{"west": 0}', "east")):
        weigh(site, east, weights, **{"east": 0, "west": 0, open_to: 1})
        assert clusters(answers(site, 50)) == {open_to}
        assert are_alive(connections)
    weigh(site, east, "east=3,west=1", east=0.75, west=0.25)


def test_a_cluster_without_ready_pods_yields_its_share(site, east):
    east.tenant.set_status("shop-0", ready=False)
    expect_shares(site, west=1)
    assert clusters(answers(site, 50)) == {"west"}
    east.tenant.set_status("shop-0", ready=True)
    expect_shares(site, east=0.75, west=0.25)


def test_a_tunnel_reaches_the_other_cluster(site, east):
    def mode():
        return [row["mode"] for row in site.dataplane.get("services")]

    taps = [
        site.hosts[pod].socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_IPIP)
        for pod in PODS["west"]
    ]
    east.default.annotate(IMPORT, mode="ipip")
    weigh(site, east, "east=0", east=0, west=1)
    assert mode() == ["ipip"]
    for _ in range(60):
        site.client.socket(socket.AF_INET, socket.SOCK_DGRAM).sendto(b"wrapped", (site.vip, 80))
    for tap in taps:
        inner = tap.recv(2000)[20:]
        assert inner[12:20] == socket.inet_aton("10.1.0.5") + socket.inet_aton(site.vip)
        assert inner.endswith(b"wrapped")
    east.default.annotate(IMPORT, mode=None)
    weigh(site, east, "east=3,west=1", east=0.75, west=0.25)


def test_mistakes_show_on_the_import(site, east):
    weigh(site, east, "east=lots,west=0", east=1, west=0)
    assert "`east=lots`" in east.expect_condition(IMPORT, "Ready", "InvalidAnnotation")["message"]
    weigh(site, east, "east=3,weest=0", east=0.75, west=0.25)
    assert (
        "weest has a weight but no export"
        in east.expect_condition(IMPORT, "Ready", "Ready")["message"]
    )
    east.default.annotate(IMPORT, mode="dsr")
    assert "tunnel or NAT" in east.expect_condition(IMPORT, "Ready", "InvalidAnnotation")["message"]
    east.default.annotate(IMPORT, mode=None)
    weigh(site, east, "east=3,west=1", east=0.75, west=0.25)


def test_a_dead_cluster_is_dropped_and_comes_back(site, broker, east, west):
    west.tenant.service("only-west", {"clusterIP": "None"})
    west.export("only-west")
    east.expect_condition("serviceimports/only-west", "Ready", "Ready")
    west.controller.kill()
    expect_shares(site, east=1)
    assert clusters(answers(site, 50)) == {"east"}
    east.expect_in_dns("shop-clusterset", *PODS["east"])
    assert east.default.get(IMPORT)["status"]["clusters"] == [{"cluster": "east"}]
    # Its annotations, and so its VIP, wait for the cluster's return.
    east.expect_condition("serviceimports/only-west", "Ready", "NoLiveCluster")

    # Nor does it pass for east, whose slices it would delete as its own strays.
    published = broker.slices("shop")
    west.start_controller(cluster_id="east")
    assert (
        "--cluster-id" in west.expect_condition("serviceexports/shop", "Ready", "Failed")["message"]
    )
    broker.wait_for_renewals("east", 2)
    assert broker.slices("shop") == published
    west.controller.stop()

    west.start_controller()
    expect_shares(site, east=0.75, west=0.25)
    west.expect_imported("shop", *EVERY_POD)


def test_a_dead_broker_drops_nothing(site, broker, east, west):
    def wests():
        slices = east.imported_slices("shop")
        return [each for each in slices if each["metadata"]["name"].startswith("shop-west")]

    before = wests()
    broker.rig("kill-api")
    east.expect_condition("serviceexports/shop", "Ready", "Failed")
    # A successor waits out a lease as long as the clusters', and then has no broker to list.
    east.controller.kill()
    east.start_controller()
    east.tenant.ghost("shop-9", "10.1.0.19", ready=False)
    west.tenant.ghost("shop-9", "10.2.0.19", ready=False)
    east.expect_imported("shop", *EVERY_POD, "10.1.0.19")
    assert clusters(answers(site, 100)) == {"east", "west"}
    assert wests() == before

    broker.rig("start-api")
    for member in (east, west):
        member.expect_imported("shop", *EVERY_POD, "10.1.0.19", "10.2.0.19")
        member.expect_condition("serviceexports/shop", "Ready", "Exported")
    assert [each["metadata"]["uid"] for each in wests()] == [
        each["metadata"]["uid"] for each in before
    ]


def test_a_broker_that_has_lost_its_data_drops_nothing(site, broker, east, west):
    def uids(member):
        return {each["metadata"]["uid"] for each in member.imported_slices("shop")}

    published = len(broker.slices("shop"))
    # West may still have what it imported while it passed for east.
    wait_for(lambda: len(uids(east)) == len(uids(west)) == published, "a copy of each slice")
    before = uids(east), uids(west)
    broker.lose_data()
    wait_for(lambda: len(broker.slices("shop")) == published, "the exports to return")
    broker.wait_for_renewals("east", 7)
    assert (uids(east), uids(west)) == before
