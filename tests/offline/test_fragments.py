"""Fragments, in any order, reach the backend of their flow."""

import pytest

from offline.packets import FAMILIES, IP_HEADER, flow, flows, fragments
from offline.scene import (
    DRAINED,
    GATEWAY_MAC,
    MODES,
    NATS,
    backend_mac,
    backends,
    config,
    network,
)

ORDERS = ((0, 1, 2), (2, 1, 0), (1, 0, 2))
CLIENTS = flows(len(ORDERS))
SHUFFLED = [
    [bytes(fragments(each.of_length(1700), number)[at]) for at in ORDERS[number % len(ORDERS)]]
    for number, each in enumerate(CLIENTS)
]


def reassembled(sent):
    """The addresses and the payload of a datagram."""
    packets = [each.ip for each in sent]
    assert len({(packet.src, packet.dst, packet.id) for packet in packets}) == 1
    if packets[0].version == 4:
        pieces = [(packet.frag, packet.original[20 : packet.len]) for packet in packets]
    else:
        pieces = [(packet.offset, packet.original[48:]) for packet in packets]
    return packets[0].src, packets[0].dst, b"".join(piece for _, piece in sorted(pieces))


def whole(each):
    packet = each.of_length(1700)
    return packet.src, packet.dst, bytes(packet)[IP_HEADER[each.family] :]


@pytest.mark.parametrize("mode", MODES)
def test_fragments_follow_their_tracked_flow(scene, mode):
    play = scene(config(mode=mode))
    opened = play.open(CLIENTS)
    play.change(config(mode=mode, backends=backends(range(10))))
    datagrams = [play.send_all(pieces) for pieces in SHUFFLED]
    outcome = play.play()
    for client, first, steps in zip(CLIENTS, opened, datagrams, strict=True):
        sent = outcome.after(*steps)
        assert [each.backend for each in sent] == [outcome.one(first).backend] * 3, client
        if mode in ("dsr", *NATS):
            assert reassembled(sent) == whole(client.seen_in(outcome.one(first).ip)), client


def test_fragments_need_no_tracking(scene):
    play = scene(config(tracking=False))
    plain = play.send_data(CLIENTS)
    datagrams = [play.send_all(pieces) for pieces in SHUFFLED]
    outcome = play.play()
    for chosen, steps in zip(outcome.backends(plain), datagrams, strict=True):
        assert [sent.backend for sent in outcome.after(*steps)] == [chosen] * 3


@pytest.mark.parametrize("mode", NATS)
def test_fragmented_replies_are_translated(scene, mode):
    clients = flows()
    play = scene(config(mode=mode))
    opened = play.open(clients)
    outcome = play.play()
    datagrams = []
    for number, (client, step) in enumerate(zip(clients, opened, strict=True)):
        reply = client.seen_in(outcome.one(step).ip).reversed().of_length(1700)
        datagrams.append(play.send_all(fragments(reply, number)[::-1], source=backend_mac(0)))
    outcome = play.play()
    for client, steps in zip(clients, datagrams, strict=True):
        sent = outcome.after(*steps)
        assert [each.destination for each in sent] == [GATEWAY_MAC] * 3, client
        assert reassembled(sent) == whole(client.reversed()), client


@pytest.mark.parametrize("family", FAMILIES)
def test_full_nat_keeps_two_clients_datagrams_of_one_id_apart(scene, family):
    play = scene(config(mode="full-nat", backends=backends([0])))
    datagrams = [fragments(flow("udp", family, n).of_length(1700), 7) for n in range(2)]
    steps = [play.send_all(pair) for pair in zip(*datagrams, strict=True)]
    outcome = play.play()
    ids = [{outcome.one(pair[n]).ip.id for pair in steps} for n in range(2)]
    assert len(ids[0]) == len(ids[1]) == 1
    assert ids[0] != ids[1]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reused_id_follows_its_new_first_fragment(scene, family):
    old, new = flow("udp", family), flow("udp", family).but(source_port=999)
    play = scene(config(backends=backends([0])))
    play.send_all(fragments(old.of_length(1700), 7))
    play.change(config(backends=DRAINED))
    steps = play.send_all(fragments(new.of_length(1700), 7))
    assert play.play().backends(steps) == [1, 1, 1]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_flood_of_orphans_is_bounded_and_starves_nothing(scene, family):
    client = flow("udp", family)
    orphan = bytes(fragments(flow("udp", family, 1).of_length(200), 0, size=96)[1])
    at = {4: 4, 6: 46}[family]
    lan = network()
    lan["neighbors"] = [each for each in lan["neighbors"] if each["mac"] == backend_mac(0)]
    play = scene(config(lan, backends=backends([0])))
    play.send_all(orphan[:at] + n.to_bytes(2) + orphan[at + 2 :] for n in range(3000))
    during = play.send_all([client.data(), *fragments(client.of_length(1700), 1)])
    play.wait(61)
    later = play.send_all(fragments(client.of_length(1700), 2)[::-1])
    outcome = play.play()
    assert (len(outcome.after(*during)), len(outcome.after(*later))) == (4, 3)
    assert sum(outcome.dropped.values()) == 3000


@pytest.mark.parametrize("mode", ["dsr", "gre", *NATS])
def test_the_largest_datagram_arrives_back_to_front(scene, mode):
    clients = flows(protocols=["udp"])
    play = scene(config(mode=mode))
    opened = play.open(clients)
    datagrams = [play.send_all(fragments(f.of_length(65000), 1, 1400)[::-1]) for f in clients]
    outcome = play.play()
    for chosen, steps in zip(outcome.backends(opened), datagrams, strict=True):
        assert [sent.backend for sent in outcome.after(*steps)] == [chosen] * len(steps)


@pytest.mark.parametrize("mode", ["dsr", "gre", "full-nat"])
def test_full_sized_fragments_fit_the_link_after_any_mode(scene, mode):
    play = scene(config(mode=mode))
    steps = play.send_all(fragments(flow("udp", 4).of_length(4000), 1, 1480))
    sent = play.play().after(*steps)
    assert len({each.backend for each in sent} - {None}) == 1
    assert max(len(each.data) for each in sent) <= 1500
    assert sum(len(each.data) for each in sent) > 4000
