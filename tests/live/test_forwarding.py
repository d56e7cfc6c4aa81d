"""Real stacks reach real servers through a VIP, over a kernel interface."""

import os
import random

import pytest

from rig import wait_for
from rig.echo import Tcp, Udp, are_alive
from rig.lab import Lab
from rig.site import SERVERS, Site

USRSCTP = "/usr/lib/usrsctp"
FAMILIES = pytest.mark.parametrize("family", [0, 1], ids=["ipv4", "ipv6"])


@pytest.fixture(scope="module")
def running():
    with Lab() as lab:
        site = Site(lab)
        yield site, site.machine.start_balancer(site.config())


@FAMILIES
def test_tcp_reaches_every_server_with_the_clients_own_address(running, family):
    site, _ = running
    connections = [Tcp(site.client, site.vips[family]) for _ in range(60)]
    assert {each.server for each in connections} == set(SERVERS)
    assert {each.greeting.address for each in connections} == {site.addresses(10)[family]}
    data = random.Random(1).randbytes(2_000_000)
    assert connections[0].echo(data) == data


@FAMILIES
def test_udp_flows_spread_and_each_stays_on_its_server(running, family):
    site, _ = running
    flows = [Udp(site.client, site.vips[family]) for _ in range(60)]
    servers = [flow.ask() for flow in flows]
    assert set(servers) == set(SERVERS)
    assert [flow.ask() for flow in flows] == servers


@FAMILIES
def test_a_fragmented_datagram_arrives_whole(running, family):
    site, _ = running
    data = random.Random(2).randbytes(5000)
    assert Udp(site.client, site.vips[family]).exchange(data)[1] == data


@FAMILIES
def test_vips_and_own_addresses_answer_ping(running, family):
    site, _ = running
    for address in (site.vips[family], site.addresses(2)[family]):
        assert " 1 received" in site.client.run("ping", "-c1", "-W10", address)


def test_show_and_explain_name_the_server_that_answered(running):
    site, balancer = running
    connection = Tcp(site.client, site.vips[0])
    client = "{}:{}".format(*connection.socket.getsockname())
    rows = balancer.get("connections?network=lan1")
    assert [r["backend"] for r in rows if (r["client"], r["protocol"]) == (client, "tcp")] == [
        connection.server
    ]
    assert client in balancer.command("show", "connections").stdout
    query = {"protocol": "tcp", "client": client, "vip": f"{site.vips[0]}:80"}
    explanation = balancer.call("POST", "explain", query)
    assert (explanation["backend"], explanation["tracked"]) == (connection.server, True)


def test_the_counters_add_up(running):
    site, balancer = running
    Udp(site.client, site.vips[0]).ask()

    def balanced():
        status = balancer.get("status")
        totals = status["totals"]
        fates = sum(totals[fate] for fate in ("forwarded", "answered", "dropped", "held"))
        return 0 < totals["received"] == fates == sum(row["packets"] for row in status["workers"])

    wait_for(balanced, "every received packet to have one fate")
    port = balancer.port()
    assert port["mac"] == site.machine.mac()
    assert port["rx_packets"] >= balancer.totals()["forwarded"] > 0


@FAMILIES
def test_an_sctp_association_carries_data_and_survives_a_drain(lab, site, family):
    vip, client_address = site.vips[family], site.addresses(10)[family]
    backends, servers = [], {}
    for number in (1, 2):
        # An SCTP server advertises every address that it has, so these have only the VIP.
        host = lab.host(f"sctp{number}", f"fe80::{number}/64", segment=site.segment)
        host.sysctl("ipv4/conf/all/arp_ignore", 1)
        host.ip(
            "link add vip up type veth peer vip-peer",
            f"route add {client_address} dev eth0",
            # An ARP request would come from the VIP, and teach the client to bypass the balancer.
            f"neighbor add {client_address} lladdr {site.client.mac()} dev eth0",
        )
        host.add_addresses("vip", [vip])
        servers[host.name] = host.start("stdbuf", "-oL", f"{USRSCTP}/echo_server", "0", "0")
        backends.append({"name": host.name, "mac": host.mac()})
    service = site.service(backends=backends[:1])
    balancer = site.machine.start_balancer(site.config(services=[service]))

    client = site.client.start("stdbuf", "-oL", f"{USRSCTP}/client", vip, "7", "0", "0", "0")

    def echoes(line):
        client.popen.stdin.write(line.encode())
        client.popen.stdin.flush()
        client.wait_for_log(line)

    echoes("first message\n")
    drained = [{**backends[0], "state": "draining"}, backends[1]]
    balancer.put_service(site.service(backends=drained))
    echoes("second message\n")
    assert servers["sctp1"].log.count("Msg of length") == 2
    assert "Msg of length" not in servers["sctp2"].log
    [row] = balancer.get("connections")
    assert (row["protocol"], row["backend"]) == ("sctp", "sctp1")
    # INIT, COOKIE ECHO and both messages.
    assert balancer.totals()["forwarded"] >= 4


def test_two_ports_keep_their_networks_apart(lab):
    one, two = Site(lab, 1), Site(lab, 2)
    lab.connect(one.machine, segment=two.segment)
    config = one.config(
        ports=[{"name": "a", "device": "eth0"}, {"name": "b", "device": "eth1"}],
        networks=[one.network(port="a"), two.network(port="b")],
        services=[one.service("red"), two.service("blue")],
    )
    balancer = one.machine.start_balancer(config)
    for family in (0, 1):
        assert Tcp(one.client, one.vips[family]).server == "red"
        assert Tcp(two.client, two.vips[family]).server == "blue"
    assert [port["name"] for port in balancer.get("ports?network=lan2")] == ["b"]
    assert [row["name"] for row in balancer.get("backends?network=lan1")] == ["red"]


def test_two_workers_share_the_traffic_and_the_table(site):
    cores = sorted(os.sched_getaffinity(0))[:2]
    assert len(cores) == 2, "this test needs two CPUs"
    balancer = site.machine.start_balancer(site.config(cores=cores))
    connections = [Tcp(site.client, vip) for vip in site.vips for _ in range(30)]
    assert all(row["packets"] > 20 for row in balancer.get("status")["workers"])
    assert len(balancer.get("connections")) == 60

    balancer.put_service(site.service(draining="red"))
    assert are_alive(connections)
    assert {Tcp(site.client, site.vips[0]).server for _ in range(40)} == {"green", "blue"}


def test_jumbo_frames_pass_whole(lab):
    site = Site(lab, mtu=9000)
    balancer = site.machine.start_balancer(site.config(networks=[site.network(mtu=9000)]))
    data = random.Random(3).randbytes(8900)
    assert Udp(site.client, site.vips[0]).exchange(data)[1] == data
    assert balancer.totals()["forwarded"] == 1
