"""Unchanged servers behind `sidelane-control host`, on a machine that is laid out as a pod is."""

import random
import socket
from contextlib import suppress

import pytest

from rig import wait_for
from rig.addressing import ROUTER, address, addresses, prefixes
from rig.campus import CLIENT, NARROW_MTU, VIP, config, learned_mtus, network
from rig.echo import Tcp, Udp, serve
from rig.kubernetes.setup import set_up, snapshot
from rig.lab import family

POD, SECOND_VIP = 20, 101
WILDCARD_PORT, BOUND_PORT, LATE_PORT = 5060, 5061, 5062
LARGE = random.Random(1).randbytes(5000)

both_families = pytest.mark.parametrize("version", [4, 6], ids=["ipv4", "ipv6"])


@pytest.fixture(scope="module")
def balancer(campus):
    return campus.host("balancer").start_balancer(config(["eth0"], networks=[network()]))


@pytest.fixture(scope="module")
def pod(campus):
    """Its default route is on another network, and only for IPv4."""
    pod = campus.host("pod", *prefixes(POD))
    campus.connect(pod, "10.9.0.20/24", segment="primary")
    pod.ip("route add default via 10.9.0.1")
    pod.sysctl("ipv4/conf/all/rp_filter", 1)
    pod.sysctl("ipv6/bindv6only", 1)
    serve(pod, ["0.0.0.0", "::"], WILDCARD_PORT)
    return pod


@pytest.fixture
def use(balancer, pod, tmp_path):
    """Afterwards the pod must be as it was."""

    def use(mode, *protocols):
        vips, ports = addresses(VIP) + addresses(SECOND_VIP), f"{WILDCARD_PORT}-{LATE_PORT}"
        flags = [f"--port={protocol}/{ports}" for protocol in protocols]
        for clients, gateway in zip(("0.0.0.0/0", "::/0"), addresses(ROUTER), strict=True):
            flags.append(f"--route={clients}={gateway}")
        set_up(pod, tmp_path, "--interface=eth0", f"--mode={mode}", *flags, "--vip", *vips)
        service = {"name": "pod", "mode": mode, "vips": vips}
        service["ports"] = [{"protocol": protocol, "port": ports} for protocol in protocols]
        balancer.put_service({**service, "backends": [{"addresses": addresses(POD)}]})

    before = snapshot(pod)
    yield use
    assert "table" in pod.run("nft", "list", "ruleset")
    balancer.call("DELETE", "services/pod")
    set_up(pod, tmp_path, "--undo")
    assert (snapshot(pod), pod.run("nft", "list", "ruleset")) == (before, "")


@both_families
def test_a_udp_server_on_all_addresses_answers_from_the_vip(campus, use, version):
    use("dsr", "udp")
    for client, number in ((campus.client, 1), (campus.visitor, 2)):
        # Such a socket is connected, so it takes answers only from the address that it asked.
        greeting, _ = Udp(client, address(version, VIP), WILDCARD_PORT).exchange()
        assert greeting.address == address(version, CLIENT, number)
    assert Udp(campus.client, address(version, VIP), WILDCARD_PORT).exchange(LARGE)[1] == LARGE
    assert Udp(campus.client, address(version, POD), WILDCARD_PORT).ask() == "pod"


def test_its_other_network_is_served_as_before(campus, use):
    use("dsr", "udp")
    gateway = campus.host("gateway", "10.9.0.1/24", "10.8.0.1/32", segment="primary")
    client = gateway.socket(socket.AF_INET, socket.SOCK_DGRAM)
    client.bind(("10.8.0.1", 0))
    client.sendto(b"", ("10.9.0.20", WILDCARD_PORT))
    assert client.recvfrom(100)[1] == ("10.9.0.20", WILDCARD_PORT)


@both_families
def test_its_large_answers_cross_a_narrow_path(campus, pod, use, version):
    use("dsr", "udp")
    flow, data = Udp(campus.visitor, address(version, VIP), WILDCARD_PORT), LARGE[:NARROW_MTU]
    flow.socket.settimeout(0.25)

    def answered():
        with suppress(TimeoutError):
            return flow.exchange(data)[1] == data

    wait_for(answered, "an answer, once the first has taught the path's MTU")
    assert learned_mtus(pod, version) == {NARROW_MTU}


@both_families
def test_one_socket_gets_each_answer_from_the_address_that_it_asked(campus, use, version):
    use("dsr", "udp")
    asked = [address(version, host) for host in (VIP, SECOND_VIP)]
    client = campus.client.socket(family(asked[0]), socket.SOCK_DGRAM)
    for _ in range(2):
        for each in asked:
            client.sendto(each.encode(), (each, WILDCARD_PORT))
        answers = [client.recvfrom(100) for _ in asked]
        assert {data.split()[-1].decode(): source[0] for data, source in answers} == {
            each: each for each in asked
        }


@both_families
def test_a_server_that_binds_the_vip_is_left_alone_even_if_it_starts_late(
    campus, pod, use, version
):
    use("dsr", "udp")
    vip = address(version, VIP)
    early = Udp(campus.client, vip, LATE_PORT)
    with pytest.raises(ConnectionRefusedError):
        early.ask()
    for port in (BOUND_PORT, LATE_PORT):
        serve(pod, [vip], port)
    assert Udp(campus.client, vip, BOUND_PORT).ask() == early.ask() == "pod"


@both_families
def test_under_dnat_the_backends_own_address_still_answers(campus, use, version):
    use("dnat", "tcp", "udp")
    own, vips = address(version, POD), [address(version, host) for host in (VIP, SECOND_VIP)]
    # The visitor comes last. Only once the balancer is known can it be told from the router.
    for client in (campus.client, campus.visitor):
        for vip in vips:
            assert Tcp(client, vip, WILDCARD_PORT).echo(LARGE) == LARGE
            assert Udp(client, vip, WILDCARD_PORT).ask() == "pod"
        assert Tcp(client, own, WILDCARD_PORT).server == "pod"
        assert Udp(client, own, WILDCARD_PORT).ask() == "pod"


@both_families
def test_under_dnat_a_port_may_ask_directly_and_then_through_the_vip(campus, use, version):
    use("dnat", "udp")
    client = campus.client.socket(family(address(version, POD)), socket.SOCK_DGRAM)
    for host in (POD, VIP, POD):
        client.sendto(b"", (address(version, host), WILDCARD_PORT))
        assert client.recvfrom(100)[1][0] == address(version, host)
