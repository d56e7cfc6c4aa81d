"""Health checks against the kernel's ARP, NDP, ICMP and TCP. test_guest.py has SCTP and tunnels."""

import json
from contextlib import contextmanager

import pytest

from rig import wait_for
from rig.addressing import address, addresses, prefixes
from rig.campus import UNTUNNELED_MODES, VIP, config, network, service
from rig.echo import Tcp, Udp, are_alive
from rig.health import check, expect, health, wait_for_probes

# The chance that so many flows miss one of two backends is one in 2^29.
FLOWS = 15


@pytest.fixture(scope="module")
def balancer(campus):
    return campus.host("balancer").start_balancer(config(["eth0"], networks=[network()]))


@pytest.fixture
def use(campus, balancer):
    def use(mode, health_check, servers=("red", "green")):
        campus.prepare(mode, servers)
        balancer.put_service(service(mode, servers, health_check=health_check))

    yield use
    balancer.call("DELETE", "services/echo")


@contextmanager
def dropping(host, match, hook="input"):
    chain = f"chain c {{ type filter hook {hook} priority 0; {match} drop; }}"
    host.run("nft", "-f", "-", stdin=f"table inet t {{\n{chain}\n}}")
    try:
        yield
    finally:
        host.run("nft", "delete", "table", "inet", "t")


def flows(campus, kind=Udp):
    return [kind(campus.client, vip) for vip in addresses(VIP) for _ in range(FLOWS)]


def servers_of_new_flows(campus):
    return {flow.ask() for flow in flows(campus)}


def explain(balancer, flow):
    client, vip = (":".join(map(str, end)) for end in (flow.getsockname(), flow.getpeername()))
    return json.loads(balancer.command("explain", "--json", "udp", client, vip).stdout)


@pytest.mark.parametrize(
    ("mode", "protocol", "paths"),
    [
        ("dsr", "arp", ["arp 10.1.0.11", "ndp fd00:1::11"]),
        ("dsr", "ping", ["ping 10.1.0.100", "ping fd00:1::100"]),
        ("dsr", "tcp", ["tcp 10.1.0.100:80", "tcp [fd00:1::100]:80"]),
        ("dnat", "tcp", ["tcp 10.1.0.11:8080", "tcp [fd00:1::11]:8080"]),
        ("full-nat", "ping", ["ping 10.1.0.11", "ping fd00:1::11"]),
    ],
)
def test_a_backend_that_loses_its_link_gets_no_flows_until_it_is_back(
    campus, balancer, use, mode, protocol, paths
):
    use(mode, check(protocol))
    expect(balancer, red="passing", green="passing")
    generation = balancer.generation()
    cable = campus.cable(campus.servers["red"])
    campus.switch.ip(f"link set {cable} nomaster")
    try:
        trouble = ", ".join(f"{path}: no answer" for path in paths)
        wait_for(lambda: health(balancer)["red"].get("trouble") == trouble, trouble)
        expect(balancer, red="down", green="passing")
        assert servers_of_new_flows(campus) == {"green"}
        assert f"failing ({trouble})" in balancer.command("show", "backends").stdout
        assert balancer.get("services")[0]["ready"] == 1
    finally:
        campus.switch.ip(f"link set {cable} master lan")
    expect(balancer, red="passing", green="passing")
    assert servers_of_new_flows(campus) == {"red", "green"}
    # An agent would take another number for somebody else's change.
    assert balancer.generation() == generation


@pytest.mark.parametrize("mode", UNTUNNELED_MODES)
def test_a_false_alarm_breaks_no_connection_and_udp_leaves_at_once(campus, balancer, use, mode):
    use(mode, check("tcp"))
    connections, datagrams = flows(campus, Tcp), flows(campus)
    assert {it.server for it in connections} == {"red", "green"}
    on_red = [flow for flow in datagrams if flow.ask() == "red"]
    assert on_red

    with dropping(campus.servers["red"], "tcp sport < 1024"):
        expect(balancer, red="down", green="passing")
        assert {flow.ask() for flow in datagrams} == {"green"}
        assert {it.server for it in flows(campus, Tcp)} == {"green"}
        assert are_alive(connections)
    expect(balancer, red="passing", green="passing")
    assert are_alive(connections)
    assert {flow.ask() for flow in on_red} == {"green"}


def test_a_dsr_backend_without_the_vip_fails_even_if_it_routes(campus, balancer, use):
    red, vip = campus.servers["red"], address(4, VIP)
    use("dsr", check("tcp"))
    red.sysctl("ipv4/ip_forward", 1)
    red.ip(f"address del {vip}/32 dev lo")
    try:
        assert expect(balancer, red="down", green="passing")["red"]["trouble"] == (
            f"tcp {vip}:80: no answer"
        )
        flow = Udp(campus.client, vip)
        told = explain(balancer, flow.socket)
        assert (told["backend"], told["health"]["state"]) == ("green", "passing")
        assert "health check" in told["reason"]
    finally:
        red.ip(f"address add {vip}/32 dev lo")
        red.sysctl("ipv4/ip_forward", 0)


def test_when_all_fail_the_service_fails_open_and_says_so(campus, balancer, use):
    warnings = balancer.log.count("so the service fails open")
    use("dsr", check("tcp", port=81))
    rows = expect(balancer, red="failing", green="failing")
    assert "10.1.0.100:81: refused" in rows["red"]["trouble"]
    assert servers_of_new_flows(campus) == {"red", "green"}
    balancer.wait_for_log("so the service fails open", warnings + 1)
    assert balancer.get("services")[0]["fails_open"]
    assert "fails open" in balancer.command("show", "services").stdout
    assert "failing, but in use" in balancer.command("show", "backends").stdout
    flow = Udp(campus.client, address(4, VIP))
    assert "fails open" in explain(balancer, flow.socket)["reason"]

    use("dsr", check("tcp"))
    expect(balancer, red="passing", green="passing")
    balancer.wait_for_log("no longer fails open")


def test_probes_leave_no_connection_half_open(campus, balancer, use):
    red = campus.servers["red"]

    def listed():
        lines = red.run("ss", "-Htn", "state", "syn-recv").splitlines()
        return {tuple(line.split()) for line in lines}

    # A reset is lost when another test takes the link or the VIP away under its probe.
    earlier = listed()

    def half_open():
        return len(listed() - earlier)

    def expect_only_those_under_way():
        # One for each family. A listing takes time, and may catch a probe and its successor.
        wait_for_probes(balancer)
        assert min(half_open() for _ in range(10)) <= 2

    use("dsr", check("tcp", interval="50ms"), ["red"])
    expect_only_those_under_way()
    with dropping(red, "tcp dport < 1024", "output"):
        expect(balancer, red="failing")
        expect_only_those_under_way()
        use("dsr", None, ["red"])
        # The kernel itself would keep them for a minute.
        wait_for(lambda: half_open() == 0, "the last probes' resets")


def test_a_backend_behind_a_router_is_checked_through_it_but_not_by_arp(balancer, use):
    use("full-nat", check("tcp"), ["red", "blue"])
    expect(balancer, red="passing", blue="passing")
    use("full-nat", check("arp"), ["red", "blue"])
    assert "behind a router" in expect(balancer, red="passing", blue="unknown")["blue"]["trouble"]


def test_under_dnat_a_replica_without_the_vip_gets_its_answers_through_the_one_with_it(campus, use):
    use("dnat", check("tcp"))
    quiet = network(addresses=prefixes(3), announce="none")
    services = [service("dnat", health_check=check("tcp"))]
    standby = campus.host("standby").start_balancer(
        config(["eth0"], networks=[quiet], services=services)
    )
    expect(standby, red="passing", green="passing")
    wait_for_probes(standby, 60)
    expect(standby, red="passing", green="passing")
    standby.kill()
