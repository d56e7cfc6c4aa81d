"""Replicas on a routed network, against a BIRD router whose kernel does ECMP."""

import struct
import threading
from contextlib import suppress
from select import select

import pytest
from scapy.layers.inet import UDP
from scapy.layers.l2 import Ether

from rig import binary, wait_for
from rig.addressing import addresses, prefixes
from rig.echo import Tcp, Udp, are_alive, serve
from rig.flat import only_local
from rig.health import check
from rig.peers import memif, patch_panel
from rig.routed import REPLICA_ASN, ROUTER_ASN, VIPS, Routed
from rig.threads import frozen

SOL_PACKET, PACKET_AUXDATA = 263, 8


@pytest.fixture
def routed(lab):
    return Routed(lab)


def states(replica):
    return {row["state"] for row in replica.balancer.get("bgp")}


def wait_for_owners(replica, state, reason=""):
    def is_so(row):
        is_owner = bool(row["owners"]) == (state == "announced")
        return row["state"] == state and is_owner and reason in (row["reason"] or "")

    wait_for(lambda: all(map(is_so, replica.balancer.get("owners"))), f"{state} {reason}")


def test_vips_are_announced_by_all_replicas_that_can_serve_them(routed):
    for _ in range(3):
        routed.add_backend()
    first, second, third = replicas = [routed.add_replica() for _ in range(3)]
    for replica in replicas:
        replica.start(replica.config(routed.service()))
    routed.wait_for_routes(replicas)
    connections = [Tcp(routed.client, vip) for vip in VIPS for _ in range(20)]
    assert all(replica.balancer.totals()["forwarded"] > 0 for replica in replicas)
    assert routed.birdc("show bfd sessions").count(" Up ") == 6
    wait_for(lambda: states(first) == {"established"}, "the sessions to be shown")
    assert first.balancer.command("show", "bgp").stdout.count(" established  1 ") == 2

    def expect(present):
        routed.wait_for_routes(present)
        assert are_alive(connections)

    first.balancer.put_service(routed.service() | {"backends": []})
    expect([second, third])
    rows = first.balancer.get("owners")
    assert {(row["state"], row["reason"]) for row in rows} == {("withdrawn", "it has no backend")}
    assert states(first) == {"established"}
    first.balancer.put_service(routed.service())

    [worker] = second.balancer.get("status")["workers"]
    with frozen(second.balancer, f"worker-{worker['core']}"):
        expect([first, third])
        wait_for(lambda: "established" not in states(second), "its own BIRD to notice")
    expect(replicas)
    # That is what the router says when an old packet has been taken for a new session's first.
    assert "mismatched remote id" not in routed.bird.log

    # Nothing can be sent for a balancer that is killed, so this is BFD's doing.
    third.balancer.kill()
    expect([first, second])
    assert "BFD session down" in routed.birdc("show protocols")

    # Its BIRD lives on with the old routes, which the next balancer may not be able to serve.
    third.balancer.file.write_text(third.balancer.file.read_text().replace(VIPS[0], "192.0.2.11"))
    arguments = ["--config", third.balancer.file, "--socket", third.balancer.socket]
    with routed.router.start("ip", "monitor", "route") as monitor:
        successor = third.host.start(binary("sidelane"), "run", *arguments)
        wait_for(lambda: "192.0.2.11" in monitor.log, "the new VIP")
        assert VIPS[0] not in monitor.log
    assert successor.stop() == 0
    assert "sl" not in third.host.ip("link show") and "179:" not in third.host.ip("rule show")

    # By the time that it exits, the router has been told.
    assert first.balancer.stop() == 0
    assert [routed.next_hops(vip) for vip in VIPS] == [{own} for own in second.addresses]
    expect([second])

    second.bird.kill()
    wait_for(lambda: "start `sidelane bird" in str(second.balancer.get("bgp")), "the remedy")
    assert states(second) == {"down"}
    wait_for_owners(second, "withdrawn", "no BGP session carries it")
    routed.wait_for_routes([])
    second.start_bird()
    expect([second])


def test_it_is_ready_only_with_a_session_in_each_family(routed):
    routed.add_backend()
    replica = routed.add_replica()
    config = replica.config(routed.service())
    replica.balancer = replica.host.start_balancer(config, arguments=["--metrics", ":9464"])

    def readiness():
        return replica.host.http_get("127.0.0.1:9464", "/readyz")[1]

    assert "no BGP session with 10.1.0.1" in readiness()
    routed.birdc("disable bgp2")
    replica.start_bird()
    wait_for(lambda: "no BGP session with fd00:1::1" in readiness(), "IPv4 alone to be up")

    def owners():
        return [row["state"] for row in replica.balancer.get("owners")]

    wait_for(lambda: owners() == ["announced", "withdrawn"], "the IPv4 VIP alone to be announced")
    routed.birdc("enable bgp2")
    wait_for(lambda: readiness() == "ok\n", "readiness")
    replica.balancer.popen.terminate()
    wait_for(lambda: "it is stopping" in readiness(), "it to turn traffic away")
    assert replica.balancer.wait() == 0


def test_a_vip_is_withdrawn_while_fewer_backends_than_min_ready_pass(routed):
    backends = [routed.add_backend() for _ in range(2)]
    replica = routed.add_replica()

    def service(**more):
        return routed.service(health_check=check("tcp", **more))

    def plug(backend, is_in):
        master = "master inside" if is_in else "nomaster"
        routed.lab.switch.ip(f"link set {routed.lab.cable(backend)} {master}")

    def expect(is_announced, failing):
        def count():
            return sum(
                row["health"]["state"] == "failing" for row in replica.balancer.get("backends")
            )

        wait_for(lambda: count() == failing, f"{failing} backends to fail")
        routed.wait_for_routes([replica] if is_announced else [])
        wait_for_owners(replica, *(["announced"] if is_announced else ["withdrawn", "`min_ready`"]))

    replica.start(replica.config(service()))
    expect(True, failing=0)
    plug(backends[0], False)
    expect(True, failing=1)
    replica.balancer.put_service(service(min_ready=2))
    expect(False, failing=1)
    replica.balancer.put_service(service())
    expect(True, failing=1)
    plug(backends[1], False)
    expect(False, failing=2)
    replica.balancer.put_service(service(min_ready=0))
    expect(True, failing=2)
    replica.balancer.put_service(service())
    expect(False, failing=2)
    plug(backends[0], True)
    expect(True, failing=1)


def test_bfd_comes_from_the_ports_that_rfc_5881_demands(routed):
    routed.add_backend()
    replica = routed.add_replica()
    replica.host.run("sysctl", "net.ipv4.ip_local_port_range=20000 40000")
    replica.start(replica.config(routed.service()))
    # The router's kernel would drop a packet with a wrong checksum.
    wait_for(lambda: routed.birdc("show bfd sessions").count(" Up ") == 2, "both BFD sessions")
    tap, ports = routed.router.tap(), {own: [] for own in replica.addresses}
    while any(len(seen) < 2 for seen in ports.values()):
        frame = Ether(tap.recv(2000))
        if UDP in frame and frame[UDP].dport == 3784 and frame.payload.src in ports:
            ports[frame.payload.src].append(frame[UDP].sport)
    assert all(len(set(seen)) == 1 and seen[0] >= 49152 for seen in ports.values()), ports


def test_only_replicas_with_a_local_backend_announce(routed):
    routed.add_backend()
    routed.add_backend()
    replicas = [routed.add_replica() for _ in range(2)]
    for replica, node in zip(replicas, "ab", strict=True):
        replica.start(replica.config(only_local(routed.service(), "a"), topology={"node": node}))
    for nodes, present, servers in [
        ("a", replicas[:1], {"b0"}),
        ("ab", replicas, {"b0", "b1"}),
        ("cb", replicas[1:], {"b1"}),
    ]:
        for replica in replicas:
            replica.balancer.put_service(only_local(routed.service(), *nodes))
        routed.wait_for_routes(present)
        assert {Udp(routed.client, vip).ask() for vip in VIPS for _ in range(20)} == servers
    reasons = {row["reason"] for row in replicas[0].balancer.get("owners")}
    assert reasons == {"it has no backend where this replica stands"}


def test_full_nat_announces_each_source_from_its_owner(routed):
    routed.add_backend()
    sources = ["198.51.100.1", "198.51.100.2", "2001:db8:1::1", "2001:db8:1::2"]
    replicas = [routed.add_replica() for _ in range(2)]
    for replica in replicas:
        networks = [replica.network(nat_addresses=sources)]
        replica.start(replica.config(routed.service(mode="full-nat"), networks=networks))

    def expect(present, used):
        routed.wait_for_routes(present)
        owns = {own for replica in present for own in replica.addresses}

        def is_shared_out():
            hops = [routed.next_hops(source) for source in sources]
            return all(len(each) == 1 for each in hops) and set().union(*hops) == owns

        wait_for(is_shared_out, "each NAT address to be routed to one replica")
        connections = [Tcp(routed.client, vip) for vip in VIPS for _ in range(20)]
        assert {each.greeting.address for each in connections} == used

    expect(replicas, set(sources))
    replicas[0].balancer.kill()
    # Alone and without sync, it uses its own addresses too. The kernel must not reset those flows.
    expect(replicas[1:], {*sources, *replicas[1].addresses})


def test_bird_speaks_through_a_port_that_only_dpdk_has(routed, socket_path):
    """One session, to the router's far address, carries both families."""
    routed.add_backend()
    replica = routed.add_replica()
    isolated = routed.lab.host("isolated", segment="nowhere")
    isolated.ip("link delete eth0")
    patch_panel(replica.host, memif(socket_path, "server"))
    replica.host = isolated
    name = 'n2"; } protocol direct { ipv4; } # \\ é'
    far = addresses(1, network=2)[0]
    network = replica.network(name=name, bfd_interval="1s")
    network["bgp"]["peers"] = [{"address": far, "asn": ROUTER_ASN, "bfd": True}]
    routed.reconfigure(
        f"protocol bgp from downstream {{ local {far} as {ROUTER_ASN}; multihop; "
        f"neighbor {replica.addresses[0]} as {REPLICA_ASN}; }}\n"
        "protocol direct { ipv4; ipv6; }\n"
    )
    # As under an agent, the network comes later.
    ports = [{"name": "shared", "device": memif(socket_path, "client")}]
    replica.start(replica.config(ports=ports, networks=[]))
    replica.balancer.apply({"networks": [network], "services": [routed.service()]})
    routed.wait_for_routes([replica])
    assert all(Tcp(routed.client, vip).echo(b"hello") == b"hello" for vip in VIPS)
    control = replica.balancer.socket.with_suffix(".bird.ctl")
    protocols = isolated.run("birdc", "-s", control, "show protocols all")
    assert "Direct" not in protocols and "network n2%22%3B" in protocols

    replica.balancer.apply({"networks": [{"name": "other"}], "services": []})
    routed.wait_for_routes([])
    wait_for(lambda: "sl" not in isolated.ip("link show"), "the tap to go")


def access_port(lab, untagged, tagged, vlan):
    """Joins two segments as a switch would, since the kernel may have no VLAN devices."""
    host = lab.host("access", segment=untagged)
    lab.connect(host, segment=tagged)
    host.receive_as_from_a_wire()
    plain, trunk = ends = [host.tap(interface) for interface in host.interfaces]
    trunk.setsockopt(SOL_PACKET, PACKET_AUXDATA, 1)

    def carry():
        with suppress(OSError, ValueError):
            while True:
                readable = select(ends, [], [], 0.1)[0]
                if plain in readable:
                    frame = plain.recv(2000)
                    trunk.send(frame[:12] + struct.pack("!HH", 0x8100, vlan) + frame[12:])
                if trunk in readable:
                    # The kernel has moved the tag out of the frame.
                    frame, [(*_, facts)], *_ = trunk.recvmsg(2000, 100)
                    if struct.unpack_from("H", facts, 16) == (vlan,):
                        plain.send(frame)

    threading.Thread(target=carry, daemon=True).start()


def test_sessions_run_on_a_tagged_network(routed):
    routed.add_backend()
    replica = routed.add_replica()
    replica.host = routed.lab.host("tagged", segment="trunk")
    access_port(routed.lab, "inside", "trunk", vlan=7)
    replica.start(replica.config(routed.service(), networks=[replica.network(vlan=7)]))
    routed.wait_for_routes([replica])
    assert all(Tcp(routed.client, vip).echo(b"hello") == b"hello" for vip in VIPS)


def test_the_gateway_can_spray_straight_to_the_backends(routed):
    """The set-up of docs/guides/bgp.md, with no balancer on the path."""
    vip, backends = VIPS[0], []
    for number in range(3):
        host = routed.lab.host(f"b{number}", *prefixes(101 + number), segment="inside")
        host.ip(f"route add default via {addresses(1)[0]}")
        host.run(binary("sidelane-control"), "host", "--interface", "eth0", "--vip", vip)
        serve(host, [vip])
        backends.append(addresses(101 + number)[0])

    def spray(count):
        group = "/".join(str(number + 1) for number in range(count))
        routed.router.ip(f"nexthop replace id 100 group {group} type resilient buckets 128")

    routed.router.ip(*(f"nexthop add id {n + 1} via {b} dev eth0" for n, b in enumerate(backends)))
    spray(3)
    routed.router.ip(f"route add {vip} nhid 100")
    flows = [Udp(routed.client, vip) for _ in range(60)]
    before = [flow.ask() for flow in flows]
    assert set(before) == {"b0", "b1", "b2"}
    assert Tcp(routed.client, vip).greeting.address == addresses(10, network=2)[0]

    spray(2)
    after = [flow.ask() for flow in flows]
    assert set(after) == {"b0", "b1"}
    assert all(new == old for old, new in zip(before, after, strict=True) if old != "b2")
