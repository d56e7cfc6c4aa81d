"""The kernel's TCP and UDP through the modes that need no tunnel, on two workers."""

import os
import random

import pytest

from rig import wait_for
from rig.addressing import address, addresses
from rig.campus import (
    BALANCER,
    CLIENT,
    NARROW_MTU,
    NAT_MODES,
    UNTUNNELED_MODES,
    VIP,
    Campus,
    config,
    forget_mtus,
    learned_mtus,
    network,
    service,
)
from rig.echo import Tcp, Udp, are_alive
from rig.lab import Host
from rig.separation import check_separation

BULK = random.Random(1).randbytes(300_000)
# The chance that so many flows miss one of two backends is one in 2^39.
FLOWS = 40

both_families = pytest.mark.parametrize("version", [4, 6], ids=["ipv4", "ipv6"])


def start(campus, mtu=1500):
    cores = sorted(os.sched_getaffinity(0))[:2]
    settings = config(["eth0"], cores=cores, networks=[network(mtu=mtu)])
    return campus.host("balancer", mtu=mtu).start_balancer(settings)


@pytest.fixture(scope="module")
def balancer(campus):
    return start(campus)


@pytest.fixture
def use(campus, balancer):
    def use(mode, servers=("red", "green")):
        campus.prepare(mode, servers)
        for host in (campus.client, campus.visitor, *campus.servers.values()):
            forget_mtus(host)
        balancer.put_service(service(mode, servers))

    return use


@both_families
@pytest.mark.parametrize("mode", UNTUNNELED_MODES)
def test_flows_spread_and_the_backend_sees_the_modes_source(campus, balancer, use, mode, version):
    use(mode)
    vip = address(version, VIP)
    before = balancer.get("status")["workers"]
    connections = [Tcp(campus.client, vip) for _ in range(FLOWS)]
    flows = [Udp(campus.client, vip) for _ in range(FLOWS)]
    answers = [flow.exchange()[0] for flow in flows]

    for clients, greetings in (
        (connections, [connection.greeting for connection in connections]),
        (flows, answers),
    ):
        assert {greeting.server for greeting in greetings} == {"red", "green"}
        sources = [(greeting.address, greeting.port) for greeting in greetings]
        if mode == "full-nat":
            assert {source for source, _ in sources} == {address(version, BALANCER)}
        else:
            assert sources == [client.socket.getsockname()[:2] for client in clients]
    assert [flow.exchange()[0] for flow in flows] == answers
    assert are_alive(connections)
    assert connections[0].echo(BULK) == BULK
    after = balancer.get("status")["workers"]
    assert len(after) == 2
    assert all(new["packets"] > old["packets"] for old, new in zip(before, after, strict=True))


@both_families
@pytest.mark.parametrize("mode", NAT_MODES)
def test_a_backend_can_be_its_own_client(campus, use, mode, version):
    use(mode, ["red"])
    red, vip = campus.servers["red"], address(version, VIP)
    connection = Tcp(red, vip)
    assert connection.echo(BULK) == BULK
    for greeting in (connection.greeting, Udp(red, vip).exchange()[0]):
        assert (greeting.server, greeting.address) == ("red", address(version, BALANCER))


@both_families
@pytest.mark.parametrize("mode", UNTUNNELED_MODES)
def test_large_datagrams_pass_in_fragments_both_ways(campus, use, mode, version):
    use(mode)
    servers = set()
    for size in range(1_600, 1_600 + FLOWS * 1_500, 1_500):
        flow = Udp(campus.client, address(version, VIP))
        greeting, echoed = flow.exchange(BULK[:size])
        assert echoed == BULK[:size]
        assert flow.ask() == greeting.server
        servers.add(greeting.server)
    assert servers == {"red", "green"}


@pytest.fixture
def discovering(campus, balancer, use, mode):
    """In dnat the VIP is a plain gateway, as Linux learns no MTU for a route picked by port."""
    use("full-nat" if mode == "dnat" else mode)
    balancer.put_service(service(mode))
    pairs = zip(addresses(CLIENT, 2), addresses(VIP), strict=True)
    routes = [f"{visitor} via {vip}" for visitor, vip in pairs if mode == "dnat"]
    servers = [campus.servers[name] for name in ("red", "green")]
    for server in servers:
        server.ip(*(f"route add {route}" for route in routes))
    yield
    for server in servers:
        server.ip(*(f"route delete {route}" for route in routes))


@both_families
@pytest.mark.parametrize("mode", UNTUNNELED_MODES)
def test_a_tcp_server_discovers_a_narrow_path_to_the_client(campus, discovering, version):
    connection = Tcp(campus.visitor, address(version, VIP))
    assert connection.echo(BULK) == BULK
    for name in ("red", "green"):
        expected = {NARROW_MTU} if name == connection.server else set()
        assert learned_mtus(campus.servers[name], version) == expected


@both_families
@pytest.mark.parametrize("mode", UNTUNNELED_MODES)
def test_a_udp_server_discovers_a_narrow_path_to_the_client(campus, discovering, version):
    flow = Udp(campus.visitor, address(version, VIP))
    server = campus.servers[flow.ask()]
    data = BULK[:1400]
    flow.socket.send(data)

    def has_learned():
        # Some kernels list a path's MTU only once they have sent on that path again.
        flow.ask()
        return learned_mtus(server, version) == {NARROW_MTU}

    wait_for(has_learned, "the error to reach the server")
    assert flow.exchange(data)[1] == data


def test_dnat_replies_that_are_routed_by_port_cross_a_narrow_path(campus, use):
    use("dnat")
    for vip in addresses(VIP):
        assert Tcp(campus.visitor, vip).echo(BULK) == BULK
        for size in (1400, 5000):
            assert Udp(campus.visitor, vip).exchange(BULK[:size])[1] == BULK[:size]


@both_families
def test_the_client_discovers_a_narrow_path_to_a_routed_backend(campus, use, version):
    use("full-nat", ["blue"])
    assert Tcp(campus.client, address(version, VIP)).echo(BULK) == BULK
    assert learned_mtus(campus.client, version) == {NARROW_MTU}


@both_families
def test_the_client_hears_that_the_backends_port_is_closed(campus, balancer, use, version):
    use("full-nat")
    ports = [{"protocol": protocol, "port": 80, "target_port": 9} for protocol in ("tcp", "udp")]
    balancer.put_service(service("full-nat", ports=ports))
    with pytest.raises(ConnectionRefusedError):
        Tcp(campus.client, address(version, VIP))
    with pytest.raises(ConnectionRefusedError):
        Udp(campus.client, address(version, VIP)).ask()


@both_families
def test_full_nat_uses_every_nat_address(campus, balancer, use, version):
    use("full-nat")
    more = network(nat_addresses=[*addresses(3), *addresses(4)])
    balancer.apply({"networks": [more], "services": [service("full-nat")]})
    try:
        greetings = [Tcp(campus.client, address(version, VIP)).greeting for _ in range(FLOWS)]
    finally:
        balancer.apply({"networks": [network()]})
    assert {it.address for it in greetings} == {address(version, host) for host in (2, 3, 4)}


def test_jumbo_frames_pass_whole():
    with Campus(mtu=9000) as campus:
        balancer = start(campus, mtu=9000)
        for mode in UNTUNNELED_MODES:
            campus.prepare(mode)
            balancer.put_service(service(mode))
            for vip in addresses(VIP):
                assert Tcp(campus.client, vip).echo(BULK) == BULK
                assert Udp(campus.client, vip).exchange(BULK[:8900])[1] == BULK[:8900]
        assert not learned_mtus(campus.client, 4) | learned_mtus(campus.client, 6)


@pytest.mark.parametrize("mode", UNTUNNELED_MODES)
def test_two_ports_keep_networks_with_the_same_addresses_apart(mode):
    with Campus(owner="east-") as east, Campus(owner="west-") as west:
        machine = Host("balancer", west)
        ports = [east.connect(machine), west.connect(machine)]
        networks = [network("east", port=ports[0]), network("west", port=ports[1])]
        balancer = machine.start_balancer(config(ports, networks=networks))
        check_separation(balancer, mode, east, west)
