"""Flow sync between two real balancers. The router sends the VIPs to whichever the test says."""

import json
import signal
import socket

import pytest

from rig import wait_for
from rig.echo import Tcp, Udp, are_alive
from rig.replicas import (
    LACKS_FLOWS,
    PORT,
    partitioned,
    paused,
    row,
    sync,
    wait_for_agreement,
    wait_for_state,
)
from rig.routed import VIPS, Routed

ETH_P_IP = 0x0800


class Pair:
    """Left to itself, each replica would send every flow to the backend of its own number."""

    def __init__(self, lab, directory):
        self.site, self.client = (site := Routed(lab)), site.client
        for _ in range(2):
            site.add_backend()
        self.replicas = [site.add_replica() for _ in range(2)]
        self.sync = sync(self.replicas, directory)

    def service(self, replica, **more):
        service = self.site.service(**more)
        service["backends"][1 - replica.number]["weight"] = 0
        return service

    def config(self, replica, network=None, sync=None, **more):
        network = replica.network(**{"announce": "none", **(network or {})})
        del network["bgp"]
        service = self.service(replica, **more)
        return replica.config(
            service, networks=[network], sync=self.sync | (sync or {}), connections=1500
        )

    def start(self, replica, **more):
        replica.balancer = replica.host.start_balancer(self.config(replica, **more))

    def route_to(self, replica):
        hops = zip(VIPS, replica.addresses, strict=True)
        self.site.router.ip(*(f"route replace {vip} via {own}" for vip, own in hops))

    def start_both(self, **more):
        for replica in self.replicas:
            self.start(replica, **more)
        first, second = self.replicas
        wait_for_state(first, second, "synced")
        self.route_to(first)
        return first, second

    def open_flows(self, count=5):
        flows = [Udp(self.client, vip) for vip in VIPS for _ in range(count)]
        [server] = {flow.ask() for flow in flows}
        return flows, server


@pytest.fixture
def pair(lab, tmp_path):
    return Pair(lab, tmp_path)


def servers(flows):
    return {flow.ask() for flow in flows}


def test_the_survivor_keeps_flows_and_affinity_after_backends_have_changed(pair):
    first, second = pair.start_both(affinity="1h")
    connections = [Tcp(pair.client, vip) for vip in VIPS]
    flows, _ = pair.open_flows()
    wait_for_agreement(pair.replicas, len(connections) + len(flows) + len(VIPS))

    own, peer = json.loads(second.balancer.command("show", "peers", "--json").stdout)
    assert (own["state"], peer["state"], peer["gaps"]) == ("self", "synced", 0)
    assert peer["received"] >= own["digests"]["records"] and peer["lag_seconds"] >= 0
    assert own["digests"]["services"] != peer["digests"]["services"]
    shown = second.balancer.command("show", "peers").stdout
    assert all(word in shown for word in ("LAG", first.sync_address, own["digests"]["services"]))

    first.balancer.kill()
    wait_for_state(second, first, "down")
    service = pair.service(second, affinity="1h")
    service["backends"][0]["weight"], service["backends"][1]["weight"] = 1, 1000
    second.balancer.put_service(service)
    pair.route_to(second)
    assert are_alive(connections)
    assert servers(flows) == {"b0"}
    assert {Tcp(pair.client, vip).server for vip in VIPS} == {"b0"}


def test_translated_flows_survive_with_their_nat_address(pair):
    sources = ["10.1.0.50", "10.1.0.51", "fd00:1::50", "fd00:1::51"]
    network = {"nat_addresses": sources, "announce": "arp"}
    first, second = pair.start_both(network=network, mode="full-nat")

    def owned(replica):
        return replica.balancer.held() & set(sources)

    wait_for(lambda: len(owned(first)) == len(owned(second)) == 2, "two NAT addresses each")
    connections = [Tcp(pair.client, vip) for vip in VIPS]
    flows, _ = pair.open_flows()
    greetings = [flow.exchange()[0] for flow in flows]
    assert {greeting.address for greeting in greetings} <= set(sources)
    wait_for_agreement(pair.replicas, len(flows) + len(connections))

    first.balancer.kill()
    pair.route_to(second)
    assert are_alive(connections)
    assert [flow.exchange()[0] for flow in flows] == greetings


def test_a_replica_that_joins_or_was_paused_announces_nothing_until_it_has_the_flows(pair):
    first, second = pair.replicas
    pair.start(first)
    pair.route_to(first)
    # A snapshot is sent a slice of the table at a time, and each has to fill a long packet.
    flows, _ = pair.open_flows(250)
    # A flow that is seen in one second only would be forgotten after a minute.
    wait_for_agreement([first], len(flows))
    assert servers(flows) == {"b0"}

    def states():
        return {(each["state"], each.get("reason")) for each in second.balancer.get("owners")}

    def expect_sessions_without_routes():
        def sessions():
            return {(each["state"], each["routes"]) for each in second.balancer.get("bgp")}

        wait_for(lambda: sessions() == {("established", 0)}, "sessions that announce nothing")
        assert states() == {("withdrawn", LACKS_FLOWS)}
        assert not is_routed()

    def is_routed():
        return any(own in pair.site.birdc("show route") for own in second.addresses)

    def expect_routes():
        wait_for(lambda: states() == {("announced", None)}, "the VIPs to be announced")
        wait_for(is_routed, "the routes")

    # The handshake and the greetings get through, and the snapshot doesn't.
    with partitioned(second, longer_than=1000):
        second.start(second.config(pair.service(second), sync=pair.sync))
        wait_for_state(second, first, "loading")
        expect_sessions_without_routes()
    expect_routes()

    with partitioned(second, longer_than=1000):
        with paused(second):
            wait_for(lambda: not is_routed(), "the router to notice")
        expect_sessions_without_routes()
    expect_routes()

    first.balancer.kill()
    pair.route_to(second)
    assert servers(flows) == {"b0"}


def test_flows_that_a_replica_has_lost_come_back_and_flushed_ones_do_not(pair):
    first, second = pair.start_both()
    connections = [Tcp(pair.client, vip) for vip in VIPS for _ in range(5)]
    wait_for_agreement(pair.replicas, len(connections))

    def counts():
        return [len(replica.balancer.get("connections")) for replica in pair.replicas]

    # The copies go with their service, and nothing would tell of the idle connections again.
    second.balancer.call("DELETE", "services/echo")
    second.balancer.put_service(pair.service(second))
    wait_for(lambda: counts() == [len(connections)] * 2, "the copies to come back")
    assert first.balancer.get("status")["sync"]["repairs"] > 0
    pair.route_to(second)
    assert are_alive(connections)

    wait_for_agreement(pair.replicas, len(connections))
    assert second.balancer.command("flush", "--vip", VIPS[0]).returncode == 0
    wait_for(lambda: counts() == [len(connections) // 2] * 2, "both to forget them")


def test_forwarding_goes_on_beside_a_frozen_or_unreachable_peer_which_then_catches_up(pair):
    first, second = pair.start_both()
    second.balancer.popen.send_signal(signal.SIGSTOP)
    flows, _ = pair.open_flows()
    wait_for(lambda: (row(first, second)["lag_seconds"] or 0) > 1, "the lag to grow")
    second.balancer.popen.send_signal(signal.SIGCONT)
    wait_for_agreement(pair.replicas, len(flows))

    with partitioned(second):
        wait_for_state(first, second, "down")
        flows += pair.open_flows()[0]
        pair.route_to(second)
        others, server = pair.open_flows()
        assert server == "b1"
    wait_for_agreement(pair.replicas, len(flows) + len(others))
    for replica in pair.replicas:
        pair.route_to(replica)
        assert (servers(flows), servers(others)) == ({"b0"}, {"b1"})


def test_only_holders_of_the_secret_get_flows_and_nobody_reads_them_on_the_way(pair, tmp_path):
    first, second = pair.replicas
    pair.start(first, name="a-telling-name")
    pair.route_to(first)
    flows, _ = pair.open_flows()
    pair.start(second, sync=sync(pair.replicas, tmp_path, secret="a different secret"))
    wait_for(lambda: "another secret" in (row(second, first).get("error") or ""), "the cause")
    assert second.balancer.get("connections") == []
    second.balancer.kill()

    with second.host.socket(socket.AF_INET, socket.SOCK_STREAM) as stranger:
        stranger.connect((first.sync_address, PORT))
        stranger.sendall(bytes([5, 0, 0, 0, 0, 1, 1, 1, 0, 1, 0, 0, 0, 1]))
        # TLS's alert, in answer to a hello and a request for all flows in the clear.
        assert stranger.recv(1) == b"\x15"

    tap = second.host.tap("eth1", ETH_P_IP)
    pair.start(second, name="a-telling-name")
    wait_for_agreement(pair.replicas, len(flows))
    tap.setblocking(False)
    seen = b""
    with pytest.raises(BlockingIOError):
        while True:
            seen += tap.recv(65536)
    assert len(seen) > 1000 and b"a-telling-name" not in seen


def test_peers_come_from_a_reload_or_from_the_agent(pair):
    first, second = pair.replicas
    for replica in pair.replicas:
        pair.start(replica, sync={"peers": []})
    assert [each["state"] for each in first.balancer.get("peers")] == ["self"]
    first.balancer.reload(pair.config(first))
    wait_for_state(second, first, "synced")

    first.balancer.kill()
    pair.start(first, sync={"peers": []})
    second.balancer.call("PUT", "peers", {"peers": [first.sync_address]})
    wait_for_state(first, second, "synced")
    status, answer = second.balancer.request("PUT", "peers", {"peers": ["10.9.0.2:0"]})
    assert status == 400 and "is not a replica's address" in answer["problems"][0]["cause"]
