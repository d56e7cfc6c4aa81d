"""A service's packets cross between its two networks, and nothing else does."""

import json

import pytest
from scapy.layers.inet import ICMP
from scapy.layers.inet6 import ICMPv6PacketTooBig, ICMPv6TimeExceeded

from offline.arms import (
    INSIDE,
    INSIDE_MAC,
    OUTSIDE,
    OUTSIDE_MAC,
    TO_ROUTER,
    across,
    carried,
    from_backend,
    inside,
    link_of,
    outside,
    site,
    to_backend,
    two_arms,
)
from offline.packets import VIP, flow, flows, fragments, icmp_error, ip, parse_ip
from offline.scene import (
    GATEWAY_MAC,
    MODES,
    NATS,
    OWN,
    backend_address,
    backend_mac,
    backends,
    choices,
    config,
    sidelane,
)
from offline.test_fragments import reassembled

CLIENTS = flows(2)
each_kind = pytest.mark.parametrize("mode", ["dsr", "gre", *NATS])


def opened(play, mode, clients=CLIENTS, vlan=OUTSIDE):
    """For each client, its backend and the flow as that sees it."""
    steps = play.open(clients, vlan=vlan)
    sent = map(play.play().one, steps)
    return [(it.backend, c.seen_in(carried(mode, it))) for c, it in zip(clients, sent, strict=True)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("vlans", [(OUTSIDE, INSIDE), (None, INSIDE), (OUTSIDE, None)], ids=str)
def test_both_directions_cross_as_through_a_router(scene, mode, vlans):
    play = scene(site(across(mode=mode), networks=[outside(vlan=vlans[0]), inside(vlan=vlans[1])]))
    ends = opened(play, mode, vlan=vlans[0])
    requests = play.send_data(CLIENTS, vlan=vlans[0])
    replies = [play.send(seen.reversed().data(), **from_backend(b, vlans[1])) for b, seen in ends]
    outcome = play.play()
    for client, (backend, seen), request, reply in zip(
        CLIENTS, ends, requests, replies, strict=True
    ):
        request, reply = outcome.one(request), outcome.one(reply)
        assert link_of(request) == (vlans[1], INSIDE_MAC, backend_mac(backend))
        assert bytes(carried(mode, request)) == bytes(seen.data(ttl=63))
        assert link_of(reply) == (vlans[0], OUTSIDE_MAC, GATEWAY_MAC)
        assert reply.data == bytes(client.reversed().data(ttl=63))
        if mode == "full-nat":
            assert seen.source == OWN[client.family]
        elif mode != "dnat":
            assert (seen, request.ip.src) == (
                client,
                client.source if mode == "dsr" else OWN[client.family],
            )


def test_a_second_arm_moves_no_flow(scene):
    clients = flows(8)
    play = scene(two_arms())
    steps = play.send_data(clients, vlan=OUTSIDE)
    assert play.play().backends(steps) == choices(scene, config(), [it.data() for it in clients])


def test_any_replica_passes_a_reply_from_the_vip(scene):
    play = scene(two_arms())
    steps = play.send_data((client.reversed() for client in CLIENTS), **from_backend(1))
    outcome = play.play()
    assert {link_of(outcome.one(step)) for step in steps} == {TO_ROUTER}


@each_kind
def test_nothing_crosses_that_no_service_allows(scene, mode):
    play = scene(two_arms(mode=mode))
    for client in flows():
        reply, backend = client.reversed(), backend_address(1, client.family)
        outward = [reply.but(source_port=81), reply.but(source=backend)]
        play.send_all((it.first() for it in outward), **from_backend(1))
        play.send_data(outward, **from_backend(1))
        play.send(icmp_error(client.but(port=81).data(), sender=backend), **from_backend(1))
        if client.protocol != "udp":
            play.send(reply.first(), **from_backend(1))
        inward = [client.but(port=81), client.but(destination=backend), reply]
        play.send_data(inward, vlan=OUTSIDE)
        play.send(ip(client.source, backend) / ICMP(), vlan=OUTSIDE)
    assert play.play().sent == []


@each_kind
def test_two_tenants_with_the_same_addresses_never_meet(scene, mode):
    networks = [outside(), inside(), outside(name="b-out", vlan=101), inside(name="b-in", vlan=201)]
    other = across(name="other", network="b-out", backend_network="b-in", mode=mode)
    play = scene(site(across(mode=mode), other, networks=networks))
    replies = {}
    for out, within in ((OUTSIDE, INSIDE), (101, 201)):
        for backend, seen in opened(play, mode, vlan=out):
            replies[play.send(seen.reversed().data(), **from_backend(backend, within))] = out
        assert {sent.vlan for sent in play.play().after(*play.send_data(CLIENTS, vlan=out))} <= {
            within
        }
    outcome = play.play()
    assert {step: outcome.one(step).vlan for step in replies} == replies


@each_kind
def test_clients_on_the_backends_network_are_answered_there(scene, mode):
    neighbors = [it.but(source=backend_address(9, it.family)) for it in flows()]
    # The routers' side has clients with the same addresses, from other ports.
    twins = [it.but(source_port=1234, tag=it.tag + 99, own_tag=it.own_tag + 99) for it in neighbors]
    play = scene(two_arms(mode=mode))
    ends = opened(play, mode, neighbors, vlan=INSIDE) + opened(play, mode, twins)
    requests = play.send_data(neighbors, vlan=INSIDE)
    replies = [play.send(seen.reversed().data(), **from_backend(b)) for b, seen in ends]
    outcome = play.play()
    assert [link_of(outcome.one(it)) for it in requests] == [to_backend(b) for b, _ in ends[:6]]
    assert [link_of(outcome.one(it)) for it in replies] == [to_backend(9)] * 6 + [TO_ROUTER] * 6
    assert {outcome.one(it).ip.src for it in replies} == set(VIP.values())


def mtu_in(sent):
    error = sent.ip.getlayer(ICMP) or sent.ip.getlayer(ICMPv6PacketTooBig)
    return error.nexthopmtu if sent.ip.version == 4 else error.mtu


@pytest.mark.parametrize("mode", ["dsr", *NATS])
@pytest.mark.parametrize("narrow", ["inside", "outside"])
def test_a_narrower_network_gives_errors_or_fragments(scene, mode, narrow):
    mtus = {"inside": 1500, "outside": 1500, narrow: 1300}
    networks = [outside(mtu=mtus["outside"]), inside(mtu=mtus["inside"])]
    play = scene(site(across(mode=mode), networks=networks))
    cases = []
    for client, (backend, seen) in zip(CLIENTS, opened(play, mode), strict=True):
        sent, received, link = client, seen, {"vlan": OUTSIDE}
        if narrow == "outside":
            sent, received, link = seen.reversed(), client.reversed(), from_backend(backend)
        sizes = [sent.of_length(1300, df=True), sent.of_length(1304, df=True), sent.of_length(1400)]
        cases.append((sent, received, link["vlan"], play.send_all(sizes, **link)))
    outcome = play.play()
    for sent, received, vlan, (fits, too_big, may_split) in cases:
        assert outcome.one(fits).data == bytes(received.of_length(1300, df=True, ttl=63))
        error = outcome.one(too_big)
        assert (error.vlan, error.ip.dst, mtu_in(error)) == (vlan, sent.source, 1300)
        assert error.ip.src in (VIP[sent.family], OWN[sent.family])
        if sent.family == 4:
            pieces, whole = outcome.after(may_split), received.of_length(1400)
            assert reassembled(pieces) == (whole.src, whole.dst, bytes(whole)[20:])
            assert all(len(it.data) <= 1300 and it.vlan != vlan for it in pieces)
        else:
            assert mtu_in(outcome.one(may_split)) == 1300


@each_kind
def test_a_last_hop_is_answered_on_either_side(scene, mode):
    play = scene(two_arms(mode=mode))
    steps = {}
    for client, (backend, seen) in zip(CLIENTS, opened(play, mode), strict=True):
        steps[play.send(client.data(ttl=1), vlan=OUTSIDE)] = OUTSIDE
        steps[play.send(seen.reversed().data(ttl=1), **from_backend(backend))] = INSIDE
    outcome = play.play()
    for step, vlan in steps.items():
        error = outcome.one(step)
        assert error.vlan == vlan
        assert ICMPv6TimeExceeded in error.ip or error.ip[ICMP].type == 11


@pytest.mark.parametrize("mode", ["dsr", *NATS])
def test_fragments_and_errors_cross_both_ways(scene, mode):
    play, cases = scene(two_arms(mode=mode)), []
    for number, (client, (backend, seen)) in enumerate(
        zip(CLIENTS, opened(play, mode), strict=True)
    ):
        for sent, received, link, exit_ in (
            (client, seen, {"vlan": OUTSIDE}, to_backend(backend)),
            (seen.reversed(), client.reversed(), from_backend(backend), TO_ROUTER),
        ):
            pieces = play.send_all(reversed(fragments(sent.of_length(1700), number)), **link)
            error = play.send(icmp_error(sent.reversed().data(), too_big=False), **link)
            cases.append((received, exit_, pieces, error))
    outcome = play.play()
    for received, exit_, pieces, error in cases:
        sent, whole = outcome.after(*pieces), received.of_length(1700)
        assert reassembled(sent) == (whole.src, whole.dst, bytes(whole.payload))
        error = outcome.one(error)
        assert {link_of(it) for it in [*sent, error]} == {exit_}
        assert error.ip.dst == received.destination
        quoted = parse_ip(error.data[28 if received.family == 4 else 48 :])
        assert (quoted.src, quoted.dst) == (received.destination, received.source)


def test_a_router_in_a_tunnels_way_is_heard_by_the_client(scene):
    client, play = flow("tcp", 4), scene(two_arms(mode="gre"))
    step = play.send(client.of_length(1400, df=True), vlan=OUTSIDE)
    step = play.send(icmp_error(play.play().one(step).ip, quote=200), vlan=INSIDE)
    error = play.play().one(step)
    assert (link_of(error), error.ip.dst, mtu_in(error)) == (TO_ROUTER, client.source, 1280 - 24)


@pytest.mark.parametrize(
    ("configuration", "words"),
    [
        (two_arms(backend_network="core"), "there is no network `core`"),
        (
            site(
                across(),
                across(name="other", network="far"),
                networks=[outside(), inside(), outside(name="far", vlan=7)],
            ),
            "services `web` and `other` both take tcp port 80 of 192.0.2.10 on network `inside`",
        ),
        (two_arms(vips=["10.1.0.254"]), "also the balancer's address on network `inside`"),
        (two_arms(backend_network=None), "set `backend_network: inside`"),
        (site(networks=[inside(gateway_addresses=["10.1.0.2"])]), "can't fail over"),
        (site(networks=[inside(gateway_addresses=["10.9.0.1"])]), "in no subnet"),
        (
            site(across(mode="full-nat"), networks=[outside(), inside(addresses=[])]),
            "needs an IPv4 source on network `inside`",
        ),
    ],
)
def test_a_set_up_that_cannot_work_is_refused(configuration, words):
    assert words in sidelane("check", "--config", "-", stdin=configuration, status=2).stderr


def test_explain_follows_both_directions():
    def explain(each):
        arguments = ("--json", "--config", "-", each.protocol, *each.endpoints())
        return json.loads(
            sidelane("explain", *arguments, stdin=two_arms(backends=backends([3]))).stdout
        )

    client = flow("tcp", 4)
    request, reply = explain(client), explain(client.reversed())
    assert (request["network"], request["next_hop"]) == ("outside", backend_mac(3))
    assert (reply["network"], reply["service"], reply["next_hop"]) == ("inside", "web", GATEWAY_MAC)
    for told, exit_ in ((request, "inside"), (reply, "outside")):
        assert any(f"it leaves on {exit_}" in step["text"] for step in told["story"])
    assert explain(client.but(source="10.1.0.77"))["network"] == "inside"
    assert explain(client.reversed().but(source_port=81))["drop_reason"] == "no_egress"
