"""Kernel SCTP, tunnels and VLANs. The hosts are in one guest, and sidelane is outside it."""

import random
import socket
from functools import partial

import pytest

from rig import binary, crossing, sctp, wait_for
from rig.addressing import address, addresses, prefixes
from rig.campus import (
    BALANCER,
    CLIENT,
    NARROW_MTU,
    NAT_MODES,
    SERVERS,
    TARGET_PORT,
    TUNNEL_MODES,
    UNTUNNELED_MODES,
    VIP,
    Campus,
    config,
    forget_mtus,
    learned_mtus,
    network,
    service,
)
from rig.echo import PORT, Tcp, Udp, serve, wait_for_answer
from rig.guest import Guest
from rig.health import check, expect, wait_for_probes
from rig.kubernetes.setup import set_up, snapshot
from rig.lab import Host, Lab
from rig.sctp import Sctp
from rig.separation import check_separation

DATA = random.Random(1).randbytes(20_000)
NETWORKS = [
    network("lan", port="tap0"),
    network("east", port="tap1", vlan=100),
    network("west", port="tap1", vlan=200),
    network("first", port="tap2"),
    network("second", 4, port="tap3"),
]
OVERHEAD = {"ipip": 0, "gre": 4, "gue": 12}
IP_HEADER = {4: 20, 6: 40}

both_families = pytest.mark.parametrize("version", [4, 6], ids=["ipv4", "ipv6"])


def modes_by_family(modes, family, usual=None):
    """Each mode in both families. If `usual` gives a family for each, the other is for `--full`."""
    cases = [
        pytest.param(
            mode,
            version,
            id=f"{mode}-ipv{version}",
            marks=[pytest.mark.full] if usual and usual[index] != version else [],
        )
        for index, mode in enumerate(modes)
        for version in (4, 6)
    ]
    return pytest.mark.parametrize(("mode", family), cases)


@pytest.fixture(scope="module")
def machine():
    with Lab() as lab:
        yield Host("balancer", lab)


@pytest.fixture(scope="module")
def guest(machine):
    return Guest(machine, cards=4)


@pytest.fixture(scope="module")
def running(machine, guest):
    return machine.start_balancer(config([f"tap{n}" for n in range(4)], networks=NETWORKS))


@pytest.fixture
def balancer(running):
    running.apply({"networks": NETWORKS})
    yield running
    print("Drops so far:", running.get("drops"))


@pytest.fixture(scope="module")
def campus(guest):
    """As the usual one, but in the guest."""
    campus = guest.call(Campus)
    campus.add_router()
    campus.plug_in("eth0")
    for host in (campus.client, campus.visitor, *campus.servers.values()):
        guest.call(sctp.hurry, host)
    for server in campus.servers.values():
        # Many distributions' default, which a tunnel's far end has to get around.
        server.sysctl("ipv4/conf/all/rp_filter", 1)
        for vip in addresses(VIP):
            guest.call(sctp.serve, server, [vip], PORT)
        guest.call(sctp.serve, server, ["::"], TARGET_PORT)
    return campus


@pytest.fixture
def use(campus, balancer):
    def use(mode, servers=("red", "green"), versions=(4, 6)):
        campus.prepare(mode, servers)
        balancer.put_service(service(mode, servers, versions, network="lan"))

    return use


@pytest.mark.parametrize("mode", UNTUNNELED_MODES)
def test_sctp_reaches_each_backend(guest, campus, use, mode):
    use(mode)
    for version in (4, 6):
        servers = set()
        for _ in range(40):
            association = guest.call(Sctp, campus.client, address(version, VIP), PORT)
            source = address(version, BALANCER if mode == "full-nat" else CLIENT)
            assert association.greeting.address == source
            assert association.echo(DATA) == DATA
            assert {peer for peer, _ in guest.call(sctp.paths, campus.client)} <= {*addresses(VIP)}
            association.close()
            servers.add(association.server)
            if len(servers) == 2:
                break
        assert servers == {"red", "green"}


@pytest.mark.parametrize("mode", UNTUNNELED_MODES)
def test_sctp_crosses_a_narrow_path_to_the_client(guest, campus, use, mode):
    use(mode, ["red"])
    guest.call(forget_mtus, campus.servers["red"])
    for version in (4, 6):
        own = [address(version, CLIENT, 2)]
        association = guest.call(Sctp, campus.visitor, address(version, VIP), PORT, own)
        assert association.echo(DATA) == DATA
        association.close()
        # The servers' own IPv4 routes let the router fragment instead.
        if version == 6 or mode == "full-nat":
            assert guest.call(learned_mtus, campus.servers["red"], version) == {NARROW_MTU}


@modes_by_family(TUNNEL_MODES, "outer")
def test_a_tunnel_carries_both_families_and_tells_its_mtu(guest, campus, use, mode, outer):
    use(mode, ["red"], [outer])
    client = campus.client
    guest.call(forget_mtus, client)
    # Its fragments fill the link and may be cut again, so the client needn't know the MTU.
    assert guest.call(Udp, client, address(4, VIP)).exchange(DATA[:5000])[1] == DATA[:5000]
    assert guest.call(learned_mtus, client, 4) == set()

    for version in (4, 6):
        vip = address(version, VIP)
        for kind in (Tcp, Sctp):
            connection = guest.call(kind, client, vip, PORT)
            assert connection.greeting.address == address(version, CLIENT)
            assert connection.echo(DATA) == DATA
            connection.close()
        assert guest.call(learned_mtus, client, version) == {
            1500 - IP_HEADER[outer] - OVERHEAD[mode]
        }
        greeting, echoed = guest.call(Udp, client, vip).exchange(DATA[:5000])
        assert (greeting.address, echoed) == (address(version, CLIENT), DATA[:5000])


@modes_by_family(TUNNEL_MODES, "outer", usual=(4, 6, 4))
def test_a_tunnel_crosses_a_narrow_router(guest, campus, use, mode, outer):
    use(mode, ["blue"], [outer])
    client = campus.client
    guest.call(forget_mtus, client)
    for version in (4, 6):
        connection = guest.call(Tcp, client, address(version, VIP))
        assert (connection.server, connection.echo(DATA)) == ("blue", DATA)
        connection.close()
        assert guest.call(learned_mtus, client, version) == {
            NARROW_MTU - IP_HEADER[outer] - OVERHEAD[mode]
        }


@pytest.mark.parametrize("mode", UNTUNNELED_MODES)
def test_an_sctp_health_check_finds_a_server_and_opens_no_association(
    guest, campus, balancer, mode
):
    def use(**more):
        health_check = check("sctp", interval="400ms", fall=3, **more)
        balancer.put_service(service(mode, network="lan", health_check=health_check))

    red = campus.servers["red"]
    campus.prepare(mode)
    associations = len(guest.call(sctp.paths, red))
    use()
    expect(balancer, red="passing", green="passing")
    wait_for_probes(balancer, 12)
    expect(balancer, red="passing", green="passing")
    assert len(guest.call(sctp.paths, red)) <= associations
    if mode == "dsr":
        use(port=9)
        rows = expect(balancer, red="failing", green="failing")
        assert rows["red"]["trouble"].count("refused") == 2


@modes_by_family(TUNNEL_MODES, "outer", usual=(6, 4, 6))
def test_a_health_check_goes_through_the_tunnel(campus, balancer, mode, outer):
    protocol = {"ipip": "tcp", "gre": "ping", "gue": "sctp"}[mode]
    health_check = check(protocol, interval="300ms", fall=3)
    campus.prepare("dsr", ["red"])
    campus.prepare(mode, ["green"])
    balancer.put_service(service(mode, versions=[outer], network="lan", health_check=health_check))
    expect(balancer, red="down", green="passing")
    campus.prepare(mode, ["red"])
    expect(balancer, red="passing", green="passing")
    for server in ("red", "green"):
        half_open = campus.servers[server].run("ss", "-Htn", "state", "syn-recv")
        assert len(half_open.splitlines()) <= 2


def test_undoing_a_set_up_removes_the_tunnels_far_ends(guest, campus):
    def state():
        green = campus.servers["green"]
        return guest.call(snapshot, green) + green.ip("fou show")

    campus.prepare("full-nat", ["green"])
    before = state()
    for mode in ("gre", "gue"):
        campus.prepare(mode, ["green"])
    assert "port 6080 gue" in state()
    campus.prepare("full-nat", ["green"])
    assert state() == before


def test_an_ipvlan_is_refused_the_mode_that_it_gets_no_traffic_in(guest, campus):
    pod = guest.call(Host, "pod", campus)
    campus.client.ip(f"link add net1 link eth0 netns {pod.path} type ipvlan mode l2")
    pod.ip("address add 10.1.0.30/24 dev net1", "link set net1 up")
    flags = ["/run/ipvlan", "--vip=net1=10.1.0.130"]
    with pytest.raises(ChildProcessError, match=r"net1 is an ipvlan.*use mode full-nat"):
        guest.call(set_up, pod, *flags)
    guest.call(set_up, pod, *flags, "--mode=dnat", "--port=tcp/80")
    pod.ip("link delete net1")


@both_families
def test_under_dnat_a_backends_own_address_takes_associations(guest, campus, use, version):
    use("dnat", ["red"])
    own = [address(version, CLIENT)]
    for target, port in ((VIP, PORT), (SERVERS["red"], TARGET_PORT)):
        association = guest.call(Sctp, campus.client, address(version, target), port, own)
        assert association.echo(DATA) == DATA
        association.close()


def test_a_udp_server_on_all_addresses_answers_from_the_vip_through_a_tunnel(
    guest, campus, balancer
):
    pod = campus.host("wildcard", *prefixes(31))
    pod.sysctl("ipv6/bindv6only", 1)
    guest.call(serve, pod, ["0.0.0.0", "::"])
    flags = ["--interface=eth0", "--mode=ipip", f"--port=udp/{PORT}", "--vip", *addresses(VIP)]
    guest.call(set_up, pod, "/run/wildcard", *flags)
    backends = [{"addresses": address(4, 31)}]
    balancer.put_service(service("ipip", network="lan", backends=backends))
    for vip in addresses(VIP):
        assert guest.call(Udp, campus.client, vip).ask() == "wildcard"


def test_a_gue_port_that_a_program_has_is_refused(campus):
    campus.prepare("full-nat", ["green"])
    squatter = campus.servers["green"].socket(socket.AF_INET, socket.SOCK_DGRAM)
    squatter.bind(("0.0.0.0", 6080))
    with pytest.raises(ChildProcessError, match="stop the program that has the port"):
        campus.prepare("gue", ["green"])
    squatter.close()
    # The second time, the receiver itself has the port.
    for _ in range(2):
        campus.prepare("gue", ["green"])


@both_families
@pytest.mark.parametrize("mode", NAT_MODES)
def test_a_backend_opens_an_association_from_the_vip(guest, campus, balancer, mode, version):
    # Each case has ports of its own, since closed associations linger.
    port = 3000 + 10 * NAT_MODES.index(mode) + version
    target_port, peer_port = port + 1000, port + 2000
    # In either mode, the INIT has to be routed to the balancer.
    campus.prepare("dnat", ["red"], [target_port])
    ports = [{"protocol": "sctp", "port": port, "target_port": target_port}]
    balancer.put_service(service(mode, network="lan", ports=ports))
    peer, own = address(version, CLIENT), address(version, SERVERS["red"])
    guest.call(sctp.serve, campus.client, [peer], peer_port)

    association = guest.call(Sctp, campus.servers["red"], peer, peer_port, [own], target_port)
    greeting = association.greeting
    assert (greeting.address, greeting.port) == (address(version, VIP), port)
    assert association.echo(DATA) == DATA
    association.close()


@pytest.fixture(scope="module")
def tenants(guest):
    east, west = (guest.call(Campus, owner=owner) for owner in ("east-", "west-"))
    east.plug_in("eth1", vlan=100)
    west.plug_in("eth1", vlan=200)
    return east, west


@pytest.mark.parametrize("mode", [*UNTUNNELED_MODES, "gue"])
def test_two_vlans_keep_networks_with_the_same_addresses_apart(guest, balancer, tenants, mode):
    check_separation(balancer, mode, *tenants, connect=partial(guest.call, Tcp))


@pytest.fixture(scope="module")
def two_homed(guest):
    campus = guest.call(Campus)
    campus.add_second_network()
    campus.plug_in("eth2")
    campus.plug_in("eth3", "second")
    for host in (campus.client, *campus.servers.values()):
        guest.call(sctp.hurry, host)
    for server in campus.servers.values():
        for version in (4, 6):
            guest.call(sctp.serve, server, [address(version, VIP, n) for n in (1, 4)], PORT)
        guest.call(sctp.serve, server, ["::"], TARGET_PORT)
    return campus


@modes_by_family(UNTUNNELED_MODES, "version", usual=(4, 6, 4))
def test_associations_survive_the_loss_of_their_primary_network(
    guest, two_homed, balancer, mode, version
):
    two_homed.prepare(mode)
    for name, number in (("first", 1), ("second", 4)):
        balancer.put_service(
            service(mode, number=number, name=name, network=name, association_group="amf")
        )
    client = two_homed.client
    own, vips = ([address(version, host, n) for n in (1, 4)] for host in (CLIENT, VIP))
    # By hash alone, the second path of half of them would reach the wrong backend, which aborts.
    associations = [guest.call(Sctp, client, vips[0], PORT, own, 30_000 + n) for n in range(8)]
    try:
        expected = sorted([(vip, True) for vip in vips] * len(associations))
        wait_for(lambda: sorted(guest.call(sctp.paths, client)) == expected, "both paths to work")
        two_homed.switch.ip("link set client-0 nomaster")
        for association in associations:
            assert association.echo(DATA[:3000]) == DATA[:3000]
    finally:
        two_homed.switch.ip("link set client-0 master lan")
        for association in associations:
            association.close()
    wait_for(lambda: not guest.call(sctp.paths, client), "the associations to shut down")


@pytest.fixture(scope="module")
def two_arms(guest):
    site = guest.call(crossing.TwoArms, accept_vips=False)
    site.plug_in("eth1", "outside", 300)
    site.plug_in("eth1", "inside", 400)
    return site


@pytest.mark.full
@pytest.mark.parametrize("mode", TUNNEL_MODES)
def test_tunnels_cross_two_vlans_and_replies_cross_back(guest, balancer, two_arms, mode):
    red, client = two_arms.servers["red"], two_arms.client
    flags = [
        "--state-dir=/run/two-arms",
        f"--mode={mode}",
        *(f"--vip=eth0={v}" for v in crossing.VIPS),
    ]
    red.run(binary("sidelane-control"), "host", *flags)
    places = [{"port": "tap1", "vlan": vlan} for vlan in (300, 400)]
    services = [crossing.service(mode, servers=("red",))]
    balancer.apply({"networks": crossing.networks("", *places), "services": services})
    for version, vip in zip((4, 6), crossing.VIPS, strict=True):
        guest.call(wait_for_answer, client, vip)
        connection = guest.call(Tcp, client, vip)
        assert connection.greeting.address == address(version, CLIENT, crossing.CLIENTS)
        assert connection.echo(DATA) == DATA
