"""Every path of an association reaches one backend."""

import ipaddress
from collections import Counter

import pytest
from scapy.layers.sctp import SCTP

from offline.packets import (
    ABORT,
    AUTH,
    COOKIE_ECHO,
    FAMILIES,
    INIT_ACK,
    VIP,
    chunk,
    client_address,
    flow,
    flows,
    icmp_error,
    init_chunk,
    ip,
)
from offline.scene import (
    DRAINED,
    NATS,
    OWN,
    backend,
    backend_address,
    backend_mac,
    backends,
    config,
    network,
    service,
)

each_kind = pytest.mark.parametrize("mode", ["dsr", "gre", "dnat", "full-nat"])
each_nat = pytest.mark.parametrize("mode", NATS)
SECOND_VIP = {4: "192.0.2.11", 6: "2001:db8::11"}
VIPS = [*VIP.values(), *SECOND_VIP.values()]
STATIONS = [each.but(source_port=38412) for each in flows(6, protocols=["sctp"])]


def homes(station):
    """The other addresses of a station, one of each family."""
    number = station.tag & 0xFFFF | station.family << 8
    return {family: client_address(family, number) for family in FAMILIES}


def other_paths(station):
    paths = [station.but(destination=SECOND_VIP[station.family])]
    for family, address in homes(station).items():
        paths += [station.but(source=address, destination=v[family]) for v in (VIP, SECOND_VIP)]
    return paths


def associate(play, stations=STATIONS, **link):
    steps = play.send_all(
        (each.init([each.source, *homes(each).values()]) for each in stations), **link
    )
    play.send_all((each.cookie_echo() for each in stations), **link)
    return steps


def listed_addresses(packet):
    return {each.addr for each in packet[SCTP].payload.params if each.type in (5, 6)}


def checksum_is_good(sent):
    header = sent.ip[SCTP]
    raw = header.original
    return bytes(SCTP(sport=header.sport, dport=header.dport, tag=header.tag) / raw[12:]) == raw


@each_kind
@pytest.mark.parametrize("multihoming", [True, False])
def test_all_paths_follow_the_init_across_a_change_of_backends(scene, mode, multihoming):
    settings = {"mode": mode, "vips": VIPS, "multihoming": multihoming}
    play = scene(config(**settings))
    inits = associate(play)
    play.change(config(**settings, backends=backends(range(10))))
    probes = [play.send_all(path.heartbeat() for path in other_paths(each)) for each in STATIONS]
    outcome = play.play()
    assert len(set(outcome.backends(inits))) > 1
    for chosen, steps in zip(outcome.backends(inits), probes, strict=True):
        assert outcome.backends(steps) == [chosen] * 5


def test_a_thousand_clients_of_one_source_port_spread_evenly(scene):
    play = scene(config(multihoming=True, backends=backends(range(5))))
    steps = play.send_all(flow("sctp", 4, n).but(source_port=38412).init() for n in range(1000))
    shares = Counter(play.play().backends(steps))
    assert all(150 < shares[number] < 250 for number in range(5))


@each_kind
def test_the_cookie_echo_may_follow_auth_on_another_path(scene, mode):
    play = scene(config(mode=mode, vips=VIPS, multihoming=True))
    inits = play.send_all(each.init(homes(each).values()) for each in STATIONS)
    bundle = chunk(AUTH, bytes(24)) + chunk(COOKIE_ECHO, b"a cookie")
    echoes = play.send_all(f.but(source=homes(f)[f.family]).sctp(bundle) for f in STATIONS)
    probes = play.send_all(other_paths(each)[-1].heartbeat() for each in STATIONS)
    outcome = play.play()
    assert outcome.backends(echoes) == outcome.backends(probes) == outcome.backends(inits)


@each_kind
def test_with_multihoming_an_unknown_probe_is_dropped_not_guessed(scene, mode):
    play = scene(config(mode=mode, multihoming=True))
    play.send_all(each.heartbeat() for each in STATIONS)
    outcome = play.play()
    assert (outcome.sent, sum(outcome.dropped.values())) == ([], len(STATIONS))


@each_kind
def test_associations_with_one_tag_are_told_apart_by_their_addresses(scene, mode):
    pair = STATIONS[:2]
    settings = {"mode": mode, "vips": VIPS, "multihoming": True}
    play = scene(config(**settings, backends=backends([0])))
    probes = []
    for number, station in enumerate(pair):
        play.send(station.init(homes(station).values()))
        play.send(station.but(tag=77).cookie_echo())
        probes += [station.but(tag=77, source=homes(station)[4])]
        if number == 0:
            play.change(config(**settings, backends=DRAINED))
    steps = play.send_all(each.heartbeat() for each in probes)
    unlisted = play.send(pair[0].but(tag=77, source="198.19.0.1").heartbeat())
    outcome = play.play()
    assert (outcome.backends(steps), outcome.after(unlisted)) == ([0, 1], [])


@each_kind
def test_listing_a_neighbours_address_does_not_take_its_association(scene, mode):
    owner, other = STATIONS[:2]
    play = scene(config(mode=mode, backends=backends([0])))
    play.establish([owner])
    play.change(config(mode=mode, backends=DRAINED))
    play.send_all([other.init([owner.source]), other.cookie_echo()])
    steps = play.send_data([owner, other])
    assert play.play().backends(steps) == [0, 1]


@each_kind
def test_a_restart_keeps_the_backend_and_both_tags_work(scene, mode):
    settings = {"mode": mode, "vips": VIPS, "multihoming": True}
    play = scene(config(**settings, backends=backends([0])))
    associate(play)
    play.change(config(**settings, backends=[backend(0), backend(1, weight=1000)]))
    play.wait(2)
    restarted = [f.but(tag=f.tag ^ 1 << 30, own_tag=f.own_tag ^ 1 << 30) for f in STATIONS]
    steps = associate(play, restarted)
    steps += play.send_all(other_paths(each)[2].heartbeat() for each in restarted)
    steps += play.send_all(other_paths(each)[3].heartbeat() for each in STATIONS)
    assert set(play.play().backends(steps)) == {0}


@each_kind
def test_the_clients_own_tag_finds_the_association(scene, mode):
    play = scene(config(mode=mode, vips=VIPS, multihoming=True))
    inits = associate(play)
    errors = play.send_all(icmp_error(other_paths(f)[2].reversed().data()) for f in STATIONS)
    aborts = play.send_all(
        other_paths(each)[4].sctp(chunk(ABORT, flags=1), tag=each.own_tag) for each in STATIONS
    )
    outcome = play.play()
    assert outcome.backends(aborts) == outcome.backends(inits)
    # Under NAT the backend never sent on a path that the client has not used.
    if mode not in NATS:
        assert outcome.backends(errors) == outcome.backends(inits)


@each_kind
@pytest.mark.parametrize("grouped", [True, False])
def test_only_an_association_group_crosses_networks(scene, mode, grouped):
    shared = {"association_group": "amf"} if grouped else {"multihoming": True}
    namesakes = [backend(number + 4, name=f"b{number}") for number in (2, 0, 3, 1)]
    play = scene(
        {
            "networks": [network(name="a", vlan=10), network(name="b", vlan=20)],
            "services": [
                service(name="a", network="a", mode=mode, **shared),
                service(name="b", network="b", mode=mode, vips=VIPS, backends=namesakes, **shared),
            ],
        }
    )
    inits = associate(play, vlan=10)
    probes = play.send_all((other_paths(each)[2].heartbeat() for each in STATIONS), vlan=20)
    outcome = play.play()
    if not grouped:
        assert outcome.after(*probes) == []
        return
    reached = [(outcome.one(step).vlan, outcome.one(step).backend) for step in probes]
    own_leg = [(20, number + 4) for number in outcome.backends(inits)]
    first_leg = [(10, number) for number in outcome.backends(inits)]
    # Under NAT the backend knows one path, so it may be reached on the first network.
    assert reached == own_leg or (mode in NATS and reached == first_leg)


@each_nat
def test_nat_leaks_no_address_in_init_or_init_ack(scene, mode):
    play = scene(config(mode=mode, vips=VIPS, multihoming=True, backends=backends([0])))
    inits = play.send_all(each.init([each.source, *homes(each).values()]) for each in STATIONS)
    outcome = play.play()
    private = [backend_address(0, 4), backend_address(0, 6), "172.16.0.5"]
    acks = []
    for station, step in zip(STATIONS, inits, strict=True):
        sent = outcome.one(step)
        assert checksum_is_good(sent)
        if mode == "full-nat":
            assert listed_addresses(sent.ip) <= set(OWN.values())
        reply = station.seen_in(sent.ip).reversed()
        ack = reply.sctp(init_chunk(station.tag, private, INIT_ACK))
        acks.append(play.send(ack, source=backend_mac(0)))
    outcome = play.play()
    for station, step in zip(STATIONS, acks, strict=True):
        sent = outcome.one(step)
        assert station.reversed().seen_in(sent.ip) == station.reversed()
        assert listed_addresses(sent.ip) | {station.destination} == set(VIPS)
        assert checksum_is_good(sent)
        assert b"a cookie" in sent.data
        assert not any(ipaddress.ip_address(each).packed in sent.data for each in private)


@each_nat
def test_nat_replies_follow_the_last_active_path(scene, mode):
    station = STATIONS[0]
    play = scene(config(mode=mode, vips=VIPS, multihoming=True))
    associate(play, [station])
    for path in (other_paths(station)[2], other_paths(station)[4], station):
        play.wait(2)
        step = play.send(path.data())
        sent = play.play().one(step)
        assert checksum_is_good(sent)
        reply = play.send(station.seen_in(sent.ip).reversed().data())
        answer = play.play().one(reply)
        assert path.reversed().seen_in(answer.ip) == path.reversed()
        assert checksum_is_good(answer)


@each_nat
@pytest.mark.parametrize("family", FAMILIES)
def test_replies_reach_a_backend_that_opened_the_association(scene, mode, family):
    peer = flow("sctp", family)
    outgoing = peer.reversed().but(source=backend_address(2, family))
    play = scene(config(mode=mode))
    step = play.send(outgoing.init([outgoing.source]), source=backend_mac(2))
    sent = play.play().one(step)
    assert (sent.ip.src, sent.ip.dst) == (VIP[family], peer.source)
    assert listed_addresses(sent.ip) <= set(VIP.values())
    answer = outgoing.seen_in(sent.ip).reversed()
    steps = play.send_all([answer.sctp(init_chunk(peer.own_tag, kind=INIT_ACK)), answer.data()])
    outcome = play.play()
    assert outcome.backends(steps) == [2, 2]
    assert outcome.one(steps[1]).data == bytes(outgoing.reversed().data(ttl=63))


@each_kind
def test_broken_chunks_do_no_harm(scene, mode):
    station = STATIONS[0]
    whole = init_chunk(7, ["10.0.0.1", "fd00::1"])
    broken = [whole[:length] for length in range(len(whole))]
    broken += [
        whole[:at] + bytes([n]) + whole[at + 1 :] for at in (2, 3, 22, 23) for n in (0, 1, 255)
    ]
    play = scene(config(mode=mode, multihoming=True))
    play.send_all(station.sctp(chunks, tag=0) for chunks in broken)
    step = play.send(ip(station.source, station.destination) / STATIONS[1].init()[SCTP])
    outcome = play.play()
    assert outcome.one(step).backend is not None
    assert len(outcome.sent) + sum(outcome.dropped.values()) == len(broken) + 1


@each_kind
def test_a_path_never_used_works_after_the_primary_was_busy_for_many_timeouts(scene, mode):
    settings = {"mode": mode, "vips": VIPS, "multihoming": True, "idle_timeout": "100s"}
    stations = STATIONS[::3]
    play = scene(config(**settings, backends=backends([0])))
    associate(play, stations)
    play.change(config(**settings, backends=DRAINED))
    traffic = [bytes(each.data()) for each in stations]
    for _ in range(20):
        play.wait(30)
        play.send_all(traffic)
    steps = play.send_all(path.heartbeat() for each in stations for path in other_paths(each))
    steps += play.send_all(
        each.but(source="198.19.0.1", destination=VIP[4]).sctp(chunk(ABORT, flags=1), each.own_tag)
        for each in stations
    )
    assert set(play.play().backends(steps)) == {0}


@each_kind
def test_all_paths_move_together_when_the_backend_is_removed(scene, mode):
    settings = {"mode": mode, "vips": VIPS, "multihoming": True}
    play = scene(config(**settings, backends=backends([9])))
    associate(play)
    play.send_all(other_paths(each)[2].heartbeat() for each in STATIONS)
    play.change(config(**settings))
    moved = [play.send_data([each, other_paths(each)[2]]) for each in STATIONS]
    outcome = play.play()
    for first, second in map(outcome.backends, moved):
        assert first == second != 9


@each_kind
def test_clients_that_all_pick_one_tag_keep_their_own_backends(scene, mode):
    clones = [each.but(own_tag=1) for each in STATIONS]
    play = scene(config(mode=mode, vips=VIPS, multihoming=True))
    inits = play.send_all(each.init(homes(each).values()) for each in clones)
    echoes = play.send_all(other_paths(each)[2].cookie_echo() for each in clones)
    probes = play.send_all(other_paths(each)[3].heartbeat() for each in clones)
    outcome = play.play()
    assert outcome.backends(echoes) == outcome.backends(probes) == outcome.backends(inits)
