"""Replicas on a flat network: who answers for which address, and what happens when one fails."""

import os
import signal
from collections import Counter, defaultdict

import pytest
from scapy.layers.inet6 import ICMPv6ND_NA, ICMPv6ND_NS, ICMPv6NDOptSrcLLAddr, IPv6
from scapy.layers.l2 import ARP, Ether

from rig import wait_for
from rig.background import repeating
from rig.echo import Tcp, Udp, are_alive
from rig.flat import Flat, only_local
from rig.threads import frozen


def answerers(flat, addresses, fence):
    """The MACs that answer one broadcast question for each address. `fence` are the balancers'
    own addresses, asked last, so that their answers come after all the others."""
    wire = flat.client.tap()
    mac, (ipv4, ipv6) = flat.client.mac(), flat.addresses(10)
    for address in [*addresses, *fence]:
        if ":" in address:
            question = IPv6(src=ipv6, dst="ff02::1") / ICMPv6ND_NS(tgt=address)
            question /= ICMPv6NDOptSrcLLAddr(lladdr=mac)
        else:
            question = ARP(hwsrc=mac, psrc=ipv4, pdst=address)
        wire.send(bytes(Ether(src=mac, dst="ff:ff:ff:ff:ff:ff") / question))
    heard = defaultdict(set)
    while not heard.keys() >= set(fence):
        frame = Ether(wire.recv(2000))
        if frame.dst == mac and ARP in frame and frame[ARP].op == 2:
            heard[frame[ARP].psrc].add(frame.src)
        elif frame.dst == mac and ICMPv6ND_NA in frame:
            heard[frame[ICMPv6ND_NA].tgt].add(frame.src)
    wire.close()
    return {address: heard[address] for address in addresses}


def test_vips_are_spread_and_follow_every_kind_of_failure(lab):
    flat = Flat(lab, replicas=4, pairs=6)
    flat.pin_cache()
    *replicas, unrelated = flat.replicas
    first, second, third = replicas
    cores = sorted(os.sched_getaffinity(0))[:2]
    first.start(flat.service())
    second.start(flat.service(), cores=cores)
    third.start(flat.service())
    unrelated.start(flat.service(vips=flat.addresses(200)))

    usual = flat.settle(replicas, flat.vips)
    assert set(usual.values()) == {replica.mac for replica in replicas}
    everything = usual | dict.fromkeys(flat.addresses(200), unrelated.mac)
    fence = [flat.addresses(2 + replica.number)[0] for replica in flat.replicas]
    expected = {address: {mac} for address, mac in everything.items()}
    wait_for(lambda: answerers(flat, everything, fence) == expected, "one answer for each VIP")
    assert "hearing a replica" not in unrelated.balancer.log
    table = first.balancer.command("show", "owners").stdout
    assert all(f"({mac})" in table for mac in usual.values()) and "standby" in table
    connections = [Tcp(flat.client, vip) for vip in flat.vips]

    def expect(present):
        macs = {replica.mac for replica in present}
        kept = {vip: mac for vip, mac in usual.items() if mac in macs}

        def is_as_usual():
            owners = flat.settle(present, flat.vips)
            return kept.items() <= owners.items() <= flat.cache().items()

        wait_for(is_as_usual, "each to have its usual VIPs, and the client to know")
        assert are_alive(connections)

    lab.switch.ip(f"link set {lab.cable(first.host)} down")
    expect([second, third])
    wait_for(lambda: not first.held(), "the replica without a link to let go")
    assert {row["reason"] for row in first.balancer.get("owners")} == {"the link is down"}
    lab.switch.ip(f"link set {lab.cable(first.host)} up")
    expect(replicas)

    # One worker sends the heartbeats, and the other doesn't.
    for core in cores:
        with frozen(second.balancer, f"worker-{core}"):
            flat.wait_for_cache(flat.settle([first, third], flat.vips))
        expect(replicas)
    assert "a worker is stuck" in second.balancer.log

    with flat.partitioned(third):
        flat.settle([third], flat.vips)
        flat.settle([first, second], flat.vips)
        wait_for(lambda: not usual.items() <= flat.cache().items(), "the client to be misled")
    expect(replicas)

    third.balancer.kill()
    expect([first, second])
    assert unrelated.held() == set(flat.addresses(200))


def chatter(flows):
    """Keeps exchanging datagrams. Each is sent once, so a single loss fails."""
    return repeating(lambda: [flow.ask() for flow in flows], pause_seconds=0.005)


def test_a_rolling_change_and_restart_lose_no_packet(lab):
    flat = Flat(lab, replicas=2, pairs=4)
    flat.pin_cache()
    old, new = flat.vips[:4], flat.vips[4:]
    for replica in flat.replicas:
        replica.start(flat.service(vips=old))
    flat.settle(flat.replicas, old)
    with chatter([Udp(flat.client, vip) for vip in old]):
        # Until both have the new VIPs, the one that has them must answer for them all.
        flat.replicas[0].balancer.put_service(flat.service())
        connections = [Tcp(flat.client, vip) for vip in new]
        flat.replicas[1].balancer.put_service(flat.service())
        for replica in flat.replicas:
            flat.settle(flat.replicas, flat.vips)
            assert replica.balancer.stop() == 0
            assert "withdrawing" in replica.balancer.log
            assert replica.mac not in {flat.cache()[vip] for vip in flat.vips}
            replica.start(flat.service())
        assert are_alive(connections)

    # Without its peer's word a stop takes a while, unless it is asked for twice.
    flat.settle(flat.replicas, flat.vips)
    leaver = flat.replicas[0].balancer
    with frozen(flat.replicas[1].balancer, "failover"):
        leaver.popen.send_signal(signal.SIGTERM)
        leaver.wait_for_log("withdrawing")
        assert leaver.stop() == 0


def test_nat_addresses_have_one_owner_who_alone_allocates(lab):
    flat = Flat(lab, replicas=2, pairs=4)
    flat.pin_cache()
    sources = [address for host in (50, 51, 52) for address in flat.addresses(host)]
    for replica in flat.replicas:
        replica.start(flat.service(mode="full-nat"), network={"nat_addresses": sources})

    def check(present):
        def sources_are_those_of_the_vips_owner():
            owners = flat.settle(present, flat.vips + sources)
            flows = [(vip, Udp(flat.client, vip)) for vip in flat.vips for _ in range(6)]
            seen = {(vip, flow.exchange()[0].address) for vip, flow in flows}
            used = {source for _, source in seen}
            return used == set(sources) and all(owners[v] == owners[s] for v, s in seen)

        wait_for(sources_are_those_of_the_vips_owner, "each replica to use its own NAT addresses")

    check(flat.replicas)
    survivor, victim = flat.replicas
    victim.balancer.kill()
    flat.wait_for_cache(flat.settle([survivor], flat.vips))
    victim.start(flat.service(mode="full-nat"), network={"nat_addresses": sources})
    check(flat.replicas)

    # Replies under dnat come by way of any of these addresses, and must find the flow there.
    for replica in flat.replicas:
        replica.balancer.put_service(flat.service(mode="dnat"))

    def sole_owner():
        macs = set(flat.settle(flat.replicas, flat.vips + sources).values())
        return macs.pop() if len(macs) == 1 else None

    mac = wait_for(sole_owner, "one replica to own everything")
    [owner], [other] = ([it for it in flat.replicas if (it.mac == mac) == is_] for is_ in (1, 0))
    for server in flat.servers.values():
        server.ip(f"route add {flat.addresses(10)[0]} via {sources[0]}")
    for present in ([owner, other], [other]):
        flat.wait_for_cache(flat.settle(present, flat.vips))
        for vip in flat.vips[::2]:
            assert Tcp(flat.client, vip).greeting.address == flat.addresses(10)[0]
        owner.balancer.kill()


def test_a_vip_goes_to_a_replica_with_a_local_backend(lab):
    flat = Flat(lab, replicas=2, pairs=4)
    flat.pin_cache()
    for replica, node in zip(flat.replicas, "ab", strict=True):
        replica.start(only_local(flat.service(), "a"), topology={"node": node})
    for nodes, owner, server in [("ac", 0, "red"), ("cb", 1, "green")]:
        for replica in flat.replicas:
            replica.balancer.put_service(only_local(flat.service(), *nodes))
        owners = dict.fromkeys(flat.vips, flat.replicas[owner].mac)
        wait_for(lambda it=owners: flat.settle(flat.replicas, it) == it, "the VIPs to move")
        assert {Udp(flat.client, vip).ask() for vip in flat.vips} == {server}

    # With no local backend anywhere, one replica still answers, so that the client is refused.
    for replica in flat.replicas:
        replica.balancer.put_service(only_local(flat.service(), "c"))
    for vip in flat.vips:
        with pytest.raises(ConnectionRefusedError):
            Tcp(flat.client, vip)


def test_thousands_of_vips_on_a_vlan_are_shared_and_taken_over(lab):
    flat = Flat(lab, replicas=2, pairs=1)
    vips = [f"fd00:7::1:{number:x}" for number in range(2000)]
    for replica in flat.replicas:
        replica.start(flat.service(vips=vips), network={"vlan": 7})
    assert 900 < Counter(flat.settle(flat.replicas, vips).values())[flat.replicas[0].mac] < 1100
    survivor, victim = flat.replicas
    victim.balancer.kill()
    flat.settle([survivor], vips)


def test_nat_connections_outlast_a_crash_and_a_rolling_restart(lab, tmp_path):
    flat = Flat(lab, replicas=2, pairs=4)
    flat.pin_cache()
    sources = [address for host in (50, 51) for address in flat.addresses(host)]
    secret = tmp_path / "secret"
    secret.write_text("the secret of both replicas")

    def start(replica):
        network = {"nat_addresses": sources}
        replica.start_with_sync(secret, flat.service(mode="full-nat"), network=network)

    def connect():
        flat.settle(flat.replicas, flat.vips + sources)
        return [Tcp(flat.client, vip) for vip in flat.vips for _ in range(3)]

    def check():
        assert are_alive(connections)

    for replica in flat.replicas:
        start(replica)
    connections = connect()
    assert {each.greeting.address for each in connections} == set(sources)
    for replica in flat.replicas:
        # These are too young to have been copied as a matter of course.
        connections += connect()
        assert replica.balancer.stop() == 0
        check()
        start(replica)

    flat.settle(flat.replicas, flat.vips + sources)
    survivor, victim = flat.replicas
    wait_for(lambda: len(survivor.balancer.get("connections")) == len(connections), "the copies")
    victim.balancer.kill()
    flat.wait_for_cache(flat.settle([survivor], flat.vips))
    check()


def test_a_balancer_with_another_secret_takes_nothing_away(lab, tmp_path):
    flat = Flat(lab, replicas=2, pairs=4)
    flat.pin_cache()
    for replica in flat.replicas:
        secret = tmp_path / replica.host.name
        secret.write_text(f"the secret of {replica.host.name}")
        replica.start_with_sync(secret, flat.service())
    first, second = flat.replicas
    for replica in flat.replicas:
        replica.balancer.wait_for_log("not the same sync secret")
        flat.settle([replica], flat.vips)
    for vip in flat.vips:
        Udp(flat.client, vip).ask()
    second.balancer.kill()
    flat.wait_for_cache(dict.fromkeys(flat.vips, first.mac))
