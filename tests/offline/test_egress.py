"""Backends open flows, peers see the VIP, and answers find the backend that asked."""

import json

import pytest
from scapy.layers.sctp import SCTP

from offline.arms import (
    INSIDE,
    OUTSIDE,
    TO_ROUTER,
    across,
    carried,
    from_backend,
    inside,
    link_of,
    one_arm,
    outside,
    site,
    source_of,
    two_arms,
)
from offline.packets import (
    ABORT,
    FAMILIES,
    INIT_ACK,
    PORT,
    VIP,
    chunk,
    client_address,
    flow,
    flows,
    fragments,
    icmp_error,
    init_chunk,
)
from offline.scene import NATS, backend, backend_address, backend_mac, backends, ports, sidelane
from offline.test_fragments import reassembled
from offline.test_sctp import listed_addresses

EGRESS = {"to": ["198.18.0.0/16", "2001:db8:c::/48"]}
COOKIE_ACK = 11
each_kind = pytest.mark.parametrize("mode", ["dsr", "gre", *NATS])
each_port = pytest.mark.parametrize("port", [PORT, 40000])


def dial(mode, number, peer, port):
    """The flow that backend `number` opens to where `peer` comes from."""
    source = source_of(mode, number, peer.family)
    return peer.reversed().but(source=source, source_port=port, own_tag=peer.tag + (number << 8))


def answer(each, addresses=()):
    """What accepts a flow's first packet."""
    if each.protocol == "sctp":
        return each.sctp(init_chunk(each.own_tag, addresses, kind=INIT_ACK))
    return each.tcp("SA") if each.protocol == "tcp" else each.data()


def connect(play, number, dialled, vlan=INSIDE):
    """Takes flows through their handshakes, and gives them as the peers see them."""
    steps = play.send_all((it.first() for it in dialled), **from_backend(number, vlan))
    outcome = play.play()
    seen = [it.seen_in(outcome.one(step).ip) for it, step in zip(dialled, steps, strict=True)]
    play.send_all((answer(it.reversed()) for it in seen), vlan=OUTSIDE)
    play.send_all((it.opening()[1] for it in dialled), **from_backend(number, vlan))
    play.send_data((it.reversed() for it in seen), vlan=OUTSIDE)
    return seen


def delivered(mode, sent):
    """A flow that is translated needs no tunnel."""
    return carried(mode, sent) if 47 in (sent.data[9], sent.data[6]) else sent.ip


def same_but_for_hops(packet, expected):
    return (packet.src, packet.dst, bytes(packet.payload)) == (
        expected.src,
        expected.dst,
        bytes(expected.payload),
    )


@each_kind
@each_port
@pytest.mark.parametrize("arms", [one_arm, two_arms])
def test_the_peer_sees_the_vip_and_its_answers_reach_the_backend(scene, mode, port, arms):
    play, vlan = scene(arms(mode=mode, egress=EGRESS)), INSIDE if arms is two_arms else OUTSIDE
    dialled = [(n, dial(mode, n, it, port)) for n in (1, 2) for it in flows(start=n)]
    seen = [it for n in (1, 2) for it in connect(play, n, [d for m, d in dialled if m == n], vlan)]
    # A change of backends moves none of them.
    play.change(arms(mode=mode, egress=EGRESS, backends=backends(range(10))))
    play.wait(100)
    answers = play.send_data((it.reversed() for it in seen), vlan=OUTSIDE)
    requests = [play.send(it.data(), **from_backend(n, vlan)) for n, it in dialled]
    outcome = play.play()
    assert outcome.dropped == {}
    for (number, own), request, step in zip(dialled, requests, answers, strict=True):
        assert link_of(outcome.one(request)) == TO_ROUTER
        assert outcome.one(request).data == bytes(own.but(source=VIP[own.family]).data(ttl=63))
        assert (outcome.one(step).vlan, outcome.one(step).backend) == (vlan, number)
        assert same_but_for_hops(delivered(mode, outcome.one(step)), own.reversed().data())


@each_kind
@each_port
def test_a_second_backend_gets_another_port_or_an_abort(scene, mode, port):
    play, peers = scene(two_arms(mode=mode, egress=EGRESS)), flows()
    first = connect(play, 1, [dial(mode, 1, it, port) for it in peers])
    own = [dial(mode, 2, it, port) for it in peers if it.protocol != "sctp"]
    second = connect(play, 2, own)
    refused = [dial(mode, 2, it, port) for it in peers if it.protocol == "sctp"]
    aborts = play.send_all((it.init() for it in refused), **from_backend(2))
    answers = play.send_data((it.reversed() for it in first + second), vlan=OUTSIDE)
    again = play.send_data(own, **from_backend(2))
    outcome = play.play()
    assert {it.source_port for it in first} == {port} and port not in {
        it.source_port for it in second
    }
    assert outcome.backends(answers) == [1] * 6 + [2] * 4
    for each, seen, step, request in zip(own, second, answers[6:], again, strict=True):
        assert same_but_for_hops(outcome.one(step).ip, each.reversed().data())
        assert outcome.one(request).data == bytes(seen.data(ttl=63))
    for each, step in zip(refused, aborts, strict=True):
        assert outcome.one(step).backend == 2
        assert same_but_for_hops(outcome.one(step).ip, each.reversed().sctp(chunk(ABORT)))
    assert outcome.dropped == {"source_port_in_use": 2}


@each_kind
@each_port
@pytest.mark.parametrize("end", ["backend closes", "peer closes", "removed"])
def test_another_backend_has_the_port_at_once(scene, mode, port, end):
    play = scene(two_arms(mode=mode, egress=EGRESS))
    peers = flows() if end == "removed" else flows(protocols=["tcp", "sctp"])
    own = [dial(mode, 1, it, port) for it in peers]
    seen = connect(play, 1, own)
    reset = lambda it: it.tcp("R") if it.protocol == "tcp" else it.sctp(chunk(ABORT))  # noqa: E731
    if end == "backend closes":
        play.send_all(map(reset, own), **from_backend(1))
    elif end == "peer closes":
        play.send_all((reset(it.reversed()) for it in seen), vlan=OUTSIDE)
    else:
        play.change(two_arms(mode=mode, egress=EGRESS, backends=backends([0, 2])))
    seen = connect(play, 2, [dial(mode, 2, it.but(own_tag=it.own_tag + 7), port) for it in peers])
    answers = play.send_data((it.reversed() for it in seen), vlan=OUTSIDE)
    outcome = play.play()
    assert {it.source_port for it in seen} == {port}
    assert (set(outcome.backends(answers)), outcome.dropped) == ({2}, {})


@each_kind
@each_port
def test_flows_outlast_their_backends_changes_of_state(scene, mode, port):
    def state(of_first):
        return two_arms(mode=mode, egress=EGRESS, backends=[backend(1, state=of_first), backend(2)])

    play, own = scene(state("down")), [dial(mode, 1, it, port) for it in flows()]
    seen, answers = connect(play, 1, own), []
    for each in ("down", "ready", "down"):
        play.change(state(each))
        play.wait(5)
        play.send_data(own, **from_backend(1))
        answers += play.send_data((it.reversed() for it in seen), vlan=OUTSIDE)
    assert set(play.play().backends(answers)) == {1}


@each_kind
def test_a_backend_that_is_down_loses_its_clients_datagrams(scene, mode):
    play = scene(two_arms(mode=mode, egress=EGRESS, backends=backends([1])))
    clients, peers = flows(), flows(protocols=["udp"], start=5)
    play.open(clients, vlan=OUTSIDE)
    connect(play, 1, [dial(mode, 1, it, PORT) for it in peers])
    play.change(two_arms(mode=mode, egress=EGRESS, backends=[backend(1, state="down"), backend(2)]))
    steps = play.send_data(clients, vlan=OUTSIDE)
    for _ in range(4):
        play.wait(1)
        requests = play.send_data(peers, vlan=OUTSIDE)
    outcome = play.play()
    assert outcome.backends(steps) == [2 if it.protocol == "udp" else 1 for it in clients]
    assert outcome.backends(requests) == [2, 2]


@each_kind
def test_a_clients_flow_keeps_its_port_and_its_replies(scene, mode):
    play = scene(two_arms(mode=mode, egress=EGRESS, backends=backends([1])))
    clients = flows(protocols=["udp"])
    steps = play.open(clients, vlan=OUTSIDE)
    ends = [
        it.seen_in(carried(mode, play.play().one(s))) for it, s in zip(clients, steps, strict=True)
    ]
    play.change(two_arms(mode=mode, egress=EGRESS))
    seen = connect(play, 2, [dial(mode, 2, it, PORT) for it in clients])
    replies = play.send_data((it.reversed() for it in ends), **from_backend(1))
    steps = play.send_data([*clients, *(it.reversed() for it in seen)], vlan=OUTSIDE)
    outcome = play.play()
    assert outcome.backends(steps) == [1, 1, 2, 2]
    assert [outcome.one(it).data for it in replies] == [
        bytes(it.reversed().data(ttl=63)) for it in clients
    ]


@pytest.mark.parametrize("has_egress", [False, True])
def test_a_port_of_another_service_on_the_vip_is_changed(scene, has_egress):
    media = {"name": "media", "backends": backends([1]), "egress": EGRESS if has_egress else None}
    signalling = {"ports": ports(5060), "backends": backends([2]), "egress": EGRESS}
    play = scene(site(across(**media), across(**signalling)))
    dialled = [dial("dsr", 2, it, PORT) for it in flows(protocols=["tcp", "udp"])]
    seen = connect(play, 2, dialled)
    steps = play.send_data((it.reversed() for it in seen), vlan=OUTSIDE)
    outcome = play.play()
    assert PORT not in {it.source_port for it in seen}
    assert outcome.backends(steps) == [2] * 4
    assert [outcome.one(it).ip.dport for it in steps] == [PORT] * 4


@pytest.mark.parametrize("mode", NATS)
def test_the_target_port_appears_as_the_services(scene, mode):
    second = {4: "192.0.2.11", 6: "2001:db8::11"}
    egress, vips = EGRESS | {"source": [*second.values()]}, [*VIP.values(), *second.values()]
    play = scene(two_arms(mode=mode, egress=egress, vips=vips, ports=ports(target_port=8080)))
    own = [dial(mode, 3, it, 8080) for it in flows()]
    seen = connect(play, 3, own)
    steps = play.send_data((it.reversed() for it in seen), vlan=OUTSIDE)
    outcome = play.play()
    assert [(it.source, it.source_port) for it in seen] == [(second[it.family], PORT) for it in own]
    assert [outcome.one(it).data for it in steps] == [
        bytes(it.reversed().data(ttl=63)) for it in own
    ]


def test_under_dsr_a_backends_own_address_is_translated(scene):
    play = scene(two_arms(egress=EGRESS))
    own = [dial("dnat", 2, it, 40000) for it in flows(protocols=["tcp", "udp"])]
    seen = connect(play, 2, own)
    steps = play.send_data((it.reversed() for it in seen), vlan=OUTSIDE)
    outcome = play.play()
    assert {it.source for it in seen} == set(VIP.values())
    assert [outcome.one(it).data for it in steps] == [
        bytes(it.reversed().data(ttl=63)) for it in own
    ]


@each_kind
def test_only_backends_reach_only_the_peers_and_only_answers_come_back(scene, mode):
    play = scene(two_arms(mode=mode, egress=EGRESS))
    own = [dial(mode, 1, it, 40000) for it in flows()]
    seen = connect(play, 1, own)
    far = {4: "203.0.113.9", 6: "2001:db8:f::9"}
    steps = play.send_all(
        (it.but(destination=far[it.family]).first() for it in own), **from_backend(1)
    )
    steps += play.send_all((dial(mode, 8, it, 40001).first() for it in flows()), **from_backend(8))
    for each in (it.reversed() for it in seen):
        strangers = [
            each.but(port=40002),
            each.but(source_port=9),
            each.but(source=far[each.family]),
        ]
        steps += play.send_all((it.first() for it in strangers), vlan=OUTSIDE)
        steps += play.send_data(strangers, vlan=OUTSIDE) + play.send_data([each], vlan=INSIDE)
    play.change(two_arms(mode=mode, egress={"to": ["198.19.0.0/16", "2001:db8:d::/48"]}))
    steps += play.send_data(own, **from_backend(1))
    steps += play.send_data((it.reversed() for it in seen), vlan=OUTSIDE)
    outcome = play.play()
    assert outcome.after(*steps) == []
    assert outcome.dropped["no_egress"] >= 6
    assert outcome.dropped.get("unknown_backend", 0) == (0 if mode in NATS else 6)


@each_kind
@each_port
def test_answers_need_no_place_in_the_allow_list(scene, mode, port):
    play = scene(two_arms(mode=mode, egress=EGRESS, allow=["203.0.113.0/24"]))
    seen = connect(play, 1, [dial(mode, 1, it, port) for it in flows()])
    play.change(two_arms(mode=mode, egress=EGRESS, allow=[]))
    play.wait(30)
    answers = play.send_data((it.reversed() for it in seen), vlan=OUTSIDE)
    play.send_all((it.but(source_port=999).first() for it in flows()), vlan=OUTSIDE)
    outcome = play.play()
    assert (set(outcome.backends(answers)), outcome.dropped) == ({1}, {"not_allowed": 6})


@pytest.mark.parametrize("mode", ["dsr", "full-nat"])
@each_port
def test_fragments_and_errors_follow_the_flow(scene, mode, port):
    play, cases = scene(two_arms(mode=mode, egress=EGRESS)), []
    own = [dial(mode, 1, it, port) for it in flows()]
    for number, (each, seen) in enumerate(zip(own, connect(play, 1, own), strict=True)):
        for sent, received, link in (
            (each, seen, from_backend(1)),
            (seen.reversed(), each.reversed(), {"vlan": OUTSIDE}),
        ):
            pieces = play.send_all(reversed(fragments(sent.of_length(1700), number)), **link)
            error = play.send(icmp_error(sent.reversed().data()), **link)
            cases.append((received, link["vlan"], pieces, error))
    outcome = play.play()
    for received, vlan, pieces, error in cases:
        sent, whole, error = outcome.after(*pieces), received.of_length(1700), outcome.one(error)
        assert reassembled(sent) == (whole.src, whole.dst, bytes(whole.payload))
        assert error.ip.dst == received.destination
        assert {(it.vlan, it.backend) for it in [*sent, error]} == {
            (OUTSIDE, None) if vlan == INSIDE else (INSIDE, 1)
        }


@pytest.mark.parametrize("mode", ["dsr", *NATS])
@pytest.mark.parametrize("family", FAMILIES)
@each_port
def test_a_multihomed_association_keeps_both_paths(scene, mode, family, port):
    """Each path has a VIP, a network for the routers and one for the backends."""
    vip, peer = {4: "192.0.2.11", 6: "2001:db8::11"}[family], client_address(family, 300)
    home = {4: "10.3.0.11", 6: "fd00:3::11"}[family]
    networks = [
        outside(),
        inside(),
        outside(name="b-out", vlan=101),
        inside(
            name="b-in", vlan=201, addresses=["10.3.0.2/24", "fd00:3::2/64"], gateway_addresses=[]
        ),
    ]
    shared = {"mode": mode, "association_group": "pair"}
    first = across(vips=[VIP[family]], egress={"to": [client_address(family, 0)]}, **shared)
    second = across(
        name="b",
        network="b-out",
        backend_network="b-in",
        vips=[vip],
        egress={"to": [peer]},
        **shared,
    )
    second["backends"] = [backend(1, addresses=[home], mac=backend_mac(1))]
    play = scene(site(first, second, networks=networks))

    one = dial(mode, 1, flow("sctp", family), port)
    two = one.but(source=home if mode in NATS else vip, destination=peer)
    seen = [one.but(source=VIP[family]), two.but(source=vip)]
    init = play.send(one.init([one.source, two.source]), **from_backend(1))
    accepted = play.send(answer(seen[0].reversed(), [one.destination, peer]), vlan=OUTSIDE)
    play.send(one.cookie_echo(), **from_backend(1))
    play.send(seen[0].reversed().sctp(chunk(COOKIE_ACK)), vlan=OUTSIDE)
    # The backend is the first to try the second path.
    outward = [
        play.send(two.heartbeat(), **from_backend(1, 201)),
        play.send(one.data(), **from_backend(1)),
    ]
    inward = [
        play.send(it.reversed().heartbeat(), vlan=v)
        for it, v in zip(seen, (OUTSIDE, 101), strict=True)
    ]
    outcome = play.play()
    assert outcome.dropped == {}
    assert listed_addresses(outcome.one(init).ip) == {VIP[family], vip}
    assert listed_addresses(outcome.one(accepted).ip) == {one.destination, peer}
    assert [(outcome.one(it).vlan, outcome.one(it).data) for it in outward] == [
        (101, bytes(seen[1].sctp(two.heartbeat()[SCTP].payload, ttl=63))),
        (OUTSIDE, bytes(seen[0].data(ttl=63))),
    ]
    for step, own, vlan in zip(inward, (one, two), (INSIDE, 201), strict=True):
        assert (outcome.one(step).vlan, outcome.one(step).backend) == (vlan, 1)
        assert same_but_for_hops(outcome.one(step).ip, own.reversed().heartbeat())


@pytest.mark.parametrize("mode", ["dsr", "gre"])
@pytest.mark.parametrize("family", FAMILIES)
def test_an_unbound_socket_tells_the_peer_only_the_services_vips(scene, mode, family):
    play = scene(site(across(mode=mode, egress=EGRESS), across(name="b", vips=["192.0.2.99"])))
    own = dial(mode, 1, flow("sctp", family), 40000)
    others = [backend_address(1, 4), backend_address(1, 6), "192.0.2.99"]
    step = play.send(own.init([*others, *VIP.values()]), **from_backend(1))
    sent = play.play().one(step)
    assert (link_of(sent), sent.data) == (TO_ROUTER, bytes(own.init(VIP.values(), ttl=63)))


@pytest.mark.parametrize("start", ["probed early", "forgotten"])
@pytest.mark.parametrize("closes_on", [0, 1])
@pytest.mark.parametrize("dials_on", [0, 1])
def test_an_abort_on_one_path_frees_both(scene, start, closes_on, dials_on):
    """Under ECMP, a replica can get a heartbeat before it has heard of the INIT ACK."""
    vips, peers = [VIP[4], "192.0.2.11"], [client_address(4, 0), client_address(4, 300)]
    play = scene(two_arms(egress=EGRESS, vips=[*vips, VIP[6]], multihoming=True))

    def paths(number, peer):
        first = dial("dsr", number, peer, 40000)
        return first, first.but(source=vips[1], destination=peers[1])

    def probe(number, both):
        play.send_all((it.heartbeat() for it in both), **from_backend(number))
        return play.send_all((it.reversed().heartbeat() for it in both), vlan=OUTSIDE)

    peer = flow("sctp", 4)
    old, new = paths(1, peer), paths(2, peer.but(own_tag=peer.own_tag + 7))
    if start == "probed early":
        play.send(old[0].init(vips), **from_backend(1))
    play.send(old[1].heartbeat(), **from_backend(1))
    if start == "probed early":
        play.send(answer(old[0].reversed(), peers), vlan=OUTSIDE)
        play.send(old[0].cookie_echo(), **from_backend(1))
    play.send(old[0].data(), **from_backend(1))
    play.send(old[0].reversed().data(), vlan=OUTSIDE)
    steps = probe(1, old)
    play.send(old[closes_on].sctp(chunk(ABORT)), **from_backend(1))
    play.send(new[dials_on].init(vips), **from_backend(2))
    play.send(answer(new[dials_on].reversed(), peers), vlan=OUTSIDE)
    play.send(new[dials_on].cookie_echo(), **from_backend(2))
    steps += probe(2, new)
    outcome = play.play()
    assert (outcome.backends(steps), outcome.dropped) == ([1, 1, 2, 2], {"unknown_association": 1})


@pytest.mark.parametrize("dialler", ["backend", "peer"])
def test_an_association_that_ends_on_one_path_leaves_room_on_the_other(scene, dialler):
    vips, peers = [VIP[4], "192.0.2.11"], [client_address(4, 0), client_address(4, 300)]
    both = {"association_group": "g", "egress": {"to": peers}, "limits": {"connections": 1}}
    play = scene(site(*(across(name=f"s{n}", vips=[vip], **both) for n, vip in enumerate(vips))))
    peer = flow("sctp", 4)
    old = dial("dsr", 1, peer, PORT)
    second = old.but(source=vips[1], destination=peers[1])
    play.send(old.init(vips), **from_backend(1))
    play.send(answer(old.reversed(), peers), vlan=OUTSIDE)
    play.send(old.cookie_echo(), **from_backend(1))
    play.send_all((it.reversed().heartbeat() for it in (old, second)), vlan=OUTSIDE)
    play.send(second.sctp(chunk(ABORT)), **from_backend(1))
    peer = peer.but(own_tag=peer.own_tag + 7)
    if dialler == "peer":
        step, vlan = play.send(peer.init(peers), vlan=OUTSIDE), INSIDE
    else:
        step, vlan = play.send(dial("dsr", 2, peer, PORT).init(vips), **from_backend(2)), OUTSIDE
    outcome = play.play()
    assert (outcome.dropped, outcome.one(step).vlan) == ({}, vlan)


def test_a_peers_other_address_is_held_too(scene):
    play, peer = scene(two_arms(egress=EGRESS)), flow("sctp", 4)
    own, other = dial("dsr", 1, peer, PORT), client_address(4, 300)
    play.send(own.init(), **from_backend(1))
    play.send(answer(own.reversed(), [other]), vlan=OUTSIDE)
    play.send(own.reversed().sctp(chunk(COOKIE_ACK)), vlan=OUTSIDE)
    play.wait(10)
    play.send(dial("dsr", 2, peer, PORT).but(destination=other).init(), **from_backend(2))
    assert play.play().dropped == {"source_port_in_use": 1}


OTHER = {
    "name": "other",
    "vips": ["192.0.2.99"],
    "mode": "dnat",
    "egress": {"to": ["198.18.7.0/24"]},
}


@pytest.mark.parametrize(
    ("configuration", "words"),
    [
        (two_arms(egress={"to": []}), "there is no prefix"),
        (two_arms(egress={"to": ["198.18.0.0/33"]}), "is not a prefix"),
        (two_arms(egress=EGRESS | {"source": "192.0.2.99"}), "192.0.2.99 is no VIP"),
        (two_arms(egress=EGRESS, vips=[VIP[4]]), "no IPv6 VIP from which to reach"),
        (two_arms(egress=EGRESS, tracking=False), "`egress` needs the connection table"),
        (
            site(across(egress=EGRESS), networks=[outside(routes=[]), inside()]),
            "has no route to 198.18",
        ),
        (two_arms(egress=EGRESS, backends=backends([1, 2], mac=backend_mac(1))), "both have 02:"),
        (
            site(across(egress=EGRESS), across(**OTHER)),
            "reach 198.18.7.0/24 as service `web` or as `other`",
        ),
    ],
)
def test_egress_that_cannot_work_is_refused(configuration, words):
    assert words in sidelane("check", "--config", "-", stdin=configuration, status=2).stderr


def test_explain_tells_what_the_peer_will_see():
    own = flow("udp", 4).reversed().but(source=backend_address(2, 4), source_port=5060)
    arguments = ("--json", "--config", "-", "udp", *own.endpoints())
    told = json.loads(
        sidelane("explain", *arguments, stdin=two_arms(mode="dnat", egress=EGRESS)).stdout
    )
    assert (told["network"], told["backend"], told["verdict"]) == ("inside", "b2", "forwarded")
    assert any("from 192.0.2.10:5060" in step["text"] for step in told["story"])
