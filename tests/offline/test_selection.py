"""Which backend a new flow gets."""

import json
from collections import Counter

import pytest

from offline.packets import PROTOCOLS, VIP, client_address, flow, flows
from offline.scene import (
    MODES,
    OWN_MAC,
    backend,
    backend_mac,
    backends,
    choices,
    config,
    ports,
    service,
    sidelane,
)

SOME = flows(8)
MANY = [bytes(each.first()) for each in flows(150, protocols=["udp"])]


def test_dsr_changes_the_macs_and_nothing_else(scene):
    play = scene(config())
    packets = [packet for each in flows() for packet in each.opening()]
    steps = play.send_all(packets)
    outcome = play.play()
    for step, packet in zip(steps, packets, strict=True):
        sent = outcome.one(step)
        assert (sent.source, sent.data) == (OWN_MAC, bytes(packet))
    counted = Counter(f"web/b{number}" for number in outcome.backends(steps))
    assert outcome.summary["backends"] == counted


def test_a_dsr_backend_needs_only_a_mac(scene):
    bare = config({"name": "lan"}, backends=[{"mac": backend_mac(7)}])
    assert choices(scene, bare, [each.first() for each in flows()]) == [7] * 6


def test_port_ranges_include_both_ends_and_share_a_vip(scene):
    configuration = config(ports=ports("5000-5999"), backends=backends([0]))
    configuration["services"] += [
        service(name="next", ports=ports(6000), backends=backends([1])),
        service(name="all", vips=["192.0.2.11"], ports=ports("any"), backends=backends([2])),
    ]
    play = scene(configuration)
    wanted = {4999: [], 5000: [0], 5999: [0], 6000: [1], 6001: []}
    cases = [(each.but(port=port), to) for port, to in wanted.items() for each in flows()]
    for port in (1, 65535):
        cases += [(f.but(destination="192.0.2.11", port=port), [2]) for f in flows(families=[4])]
    cases.append((flow("tcp", 4).but(destination="192.0.2.12"), []))
    steps = play.send_all(each.first() for each, _ in cases)
    outcome = play.play()
    for step, (each, to) in zip(steps, cases, strict=True):
        assert [s.backend for s in outcome.after(step) if s.backend is not None] == to, each


@pytest.mark.parametrize(
    ("choice", "by_address", "by_port"),
    [("flow", True, True), ("source", True, False), ("ports", False, True)],
)
def test_the_hash_covers_what_it_says(scene, choice, by_address, by_port):
    play = scene(config(hash=choice))
    cases = []
    for each in flows():
        addresses = [each.but(source=client_address(each.family, n)) for n in range(1, 13)]
        cases.append((by_address, play.send_all(other.first() for other in addresses)))
        source_ports = [each.but(source_port=n) for n in range(2000, 2012)]
        cases.append((by_port, play.send_all(other.first() for other in source_ports)))
    outcome = play.play()
    for matters, steps in cases:
        assert (len(set(outcome.backends(steps))) > 1) == matters


def test_the_hash_never_covers_the_vip(scene):
    second = {4: "192.0.2.77", 6: "2001:db8::77"}
    configuration = config(vips=[*VIP.values(), *second.values()], tracking=False)
    moved = [each.but(destination=second[each.family]) for each in SOME]
    chosen = choices(scene, configuration, [each.first() for each in SOME + moved])
    assert chosen[: len(SOME)] == chosen[len(SOME) :]


def test_weights_set_the_shares(scene):
    weighted = [
        backend(0, weight=3),
        backend(1),
        backend(2, weight=0),
        backend(3, state="draining"),
    ]
    shares = Counter(choices(scene, config(backends=weighted), MANY))
    assert set(shares) == {0, 1}
    assert shares[0] / len(MANY) == pytest.approx(0.75, abs=0.08)


def test_replicas_agree_whatever_the_order_of_backends_and_the_mode(scene):
    expected = choices(scene, config(backends=backends(range(7))), MANY)
    assert set(expected) == set(range(7))
    for mode in MODES:
        shuffled = config(mode=mode, backends=backends([4, 6, 0, 2, 1, 5, 3]))
        assert choices(scene, shuffled, MANY) == expected, mode


def test_the_seed_changes_the_mapping(scene):
    assert choices(scene, config() | {"hash_seed": 1}, MANY) != choices(scene, config(), MANY)


def test_a_backend_keeps_its_flows_under_a_new_address(scene):
    renumbered = [backend(number + 4, name=f"b{number}") for number in range(4)]
    chosen = choices(scene, config(backends=renumbered), MANY)
    assert [number - 4 for number in chosen] == choices(scene, config(), MANY)


def test_without_state_removing_a_backend_moves_few_other_flows(scene):
    before = choices(scene, config(tracking=False, backends=backends(range(10))), MANY)
    after = choices(scene, config(tracking=False, backends=backends(range(9))), MANY)
    assert sum(old not in (9, new) for old, new in zip(before, after, strict=True)) <= 5


# Replicas of different releases must agree. If a row changes, an upgrade moves untracked flows.
PINNED = [
    ({}, 0, "0111333313203013"),
    ({}, 12345, "1001011311120303"),
    ({"hash": "source"}, 0, "1320122132302030"),
    ({"hash": "ports"}, 0, "2012032020120320"),
    ({"backends": [backend(n, weight=n + 1) for n in range(10)]}, 0, "0956988369704859"),
]


@pytest.mark.parametrize(("settings", "seed", "expected"), PINNED)
def test_the_mapping_is_the_same_in_every_release(scene, settings, seed, expected):
    configuration = config(**settings) | {"hash_seed": seed}
    chosen = choices(scene, configuration, [each.first() for each in SOME])
    assert "".join(map(str, chosen)) == expected * len(PROTOCOLS)


def test_explain_names_the_backend_that_replay_uses(scene):
    asked = flows(2)
    chosen = choices(scene, config(), [each.first() for each in asked])
    for each, number in zip(asked, chosen, strict=True):
        arguments = ("--config", "-", each.protocol.upper(), *each.endpoints(), "--json")
        answer = json.loads(sidelane("explain", *arguments, stdin=config()).stdout)
        assert (answer["service"], answer["backend"]) == ("web", f"b{number}")
        assert answer["reason"]
