"""Backends near the client: `locality`, with `clients` and `topology`."""

from collections import Counter

import pytest

from offline.packets import VIP, flow
from offline.places import NODES, PREFER, REQUIRE, STRANGER, of_client, place, placed
from offline.scene import MODES, backend, backends, choices, config, network, sidelane


def chosen(scene, configuration, clients):
    """The backend of each flow's first packet, or None where the client is refused."""
    return choices(scene, configuration, [each.first() for each in clients])


@pytest.mark.parametrize("mode", MODES)
def test_require_gives_each_client_its_own_node_and_refuses_the_rest(scene, mode):
    play = scene(placed(REQUIRE, on=[0, 1, 2], mode=mode))
    opened = {node: play.open(of_client(node, 2)) for node in (0, 1, 2)}
    refused = play.send_all(each.first() for each in of_client(3) + of_client(STRANGER))
    outcome = play.play()
    for node, steps in opened.items():
        assert set(outcome.backends(steps)) == {node}
    assert {outcome.one(step).ip.src for step in refused} == set(VIP.values())
    assert set(outcome.backends(refused)) == {None}


def test_a_stateless_service_is_local_too(scene):
    assert set(chosen(scene, placed(REQUIRE, tracking=False), of_client(2, 3))) == {2}


def test_prefer_falls_back_to_what_the_service_would_choose_without_it(scene):
    clients = of_client(3, 6) + of_client(STRANGER, 6)
    plain = chosen(scene, config(backends=backends([0, 1, 2])), clients)
    assert chosen(scene, placed(PREFER, on=[0, 1, 2]), clients) == plain
    assert set(plain) == {0, 1, 2}


def test_rules_are_tried_in_order(scene):
    rules = [PREFER, {"policy": "require", "key": "zone"}]
    clients = [flow("udp", 4, node) for node in NODES]
    assert chosen(scene, placed(rules, on=[0, 2, 3]), clients) == [0, 0, 2, 3]
    assert chosen(scene, placed(rules, on=[1]), clients) == [1, 1, None, None]


def test_the_longest_prefix_that_has_the_label_counts(scene):
    known = [
        {"prefix": "198.18.0.0/16", "topology": place(0)},
        {"prefix": "198.18.0.3/31", "topology": {"node": "n3"}},
    ]
    clients = [flow("udp", 4, number) for number in range(4)]
    for key, expected in (("node", [0, 3, 3, 0]), ("zone", [0, 0, 0, 0])):
        configuration = placed({"policy": "require", "key": key}, on=[0, 3])
        configuration["networks"] = [network(clients=known)]
        assert chosen(scene, configuration, clients) == expected


def test_the_clients_place_counts_and_the_balancers_only_for_strangers(scene):
    clients = [flow("tcp", 4, 1), flow("tcp", 4, STRANGER)]
    here = {"topology": place(2)}
    assert chosen(scene, placed(REQUIRE) | here, clients) == [1, None]
    assumed = placed(REQUIRE | {"unknown": "here"}) | here
    assert chosen(scene, assumed, clients) == [1, 2]
    assumed["networks"][0]["topology"] = place(3)
    assert chosen(scene, assumed, clients) == [1, 3]


def test_an_external_rule_binds_only_strangers_at_its_own_vips(scene):
    rule = REQUIRE | {"unknown": "here", "external": True, "vips": VIP[4]}
    configuration = placed(rule) | {"topology": place(2)}
    assert set(chosen(scene, configuration, of_client(STRANGER, 8, families=[4]))) == {2}
    assert set(chosen(scene, configuration, of_client(STRANGER, 24, families=[6]))) == set(NODES)
    assert set(chosen(scene, configuration, of_client(1, 24, families=[4]))) == set(NODES)


def test_a_draining_local_backend_serves_under_require_but_not_under_prefer(scene):
    clients = of_client(0, 12, protocols=["tcp"])
    assert set(chosen(scene, placed(REQUIRE, draining=[0]), clients)) == {0}
    assert set(chosen(scene, placed(PREFER, draining=[0]), clients)) == {1, 2, 3}
    zone = {"policy": "require", "key": "zone"}
    assert set(chosen(scene, placed(zone, draining=[0]), clients)) == {1}


@pytest.mark.parametrize("copies", [1, 20], ids=["few", "many"])
def test_weights_and_groups_count_within_a_place(scene, copies):
    """Backends 0 and 1 stand for several each, which a frame's MAC doesn't tell apart."""
    members = [
        backend(number, name=f"b{number}-{copy}", topology=place(0), group=group, weight=weight)
        for number, group, weight in ((0, "a", 1), (1, "a", 3), (2, "b", 1))
        for copy in range(copies if group == "a" else 1)
    ]
    members.append(backend(3, topology=place(3), group="b"))
    groups = [{"name": "a", "weight": 4}, {"name": "b"}]
    clients = of_client(0, 400, protocols=["udp"], families=[4])
    counts = Counter(chosen(scene, placed(REQUIRE, backends=members, groups=groups), clients))
    assert {number: count / 400 for number, count in counts.items()} == pytest.approx(
        {0: 0.2, 1: 0.6, 2: 0.2}, abs=0.06
    )


@pytest.mark.parametrize("mode", ["dsr", "full-nat"])
def test_a_client_that_sends_before_it_is_known_is_not_pinned(scene, mode):
    play, clients = scene(placed(REQUIRE, clients={}, mode=mode)), of_client(1)
    early = play.send_all(each.first() for each in clients)
    play.change(placed(REQUIRE, mode=mode))
    later = play.open(clients)
    outcome = play.play()
    assert set(outcome.backends(early)) == {None}
    assert set(outcome.backends(later)) == {1}


@pytest.mark.parametrize("mode", ["dsr", "full-nat"])
def test_an_address_that_passes_to_another_node_inherits_no_backend(scene, mode):
    play, clients = scene(placed(REQUIRE, mode=mode, affinity="3h")), of_client(1)
    play.establish(clients)
    play.change(placed(REQUIRE, clients={1: 3}, mode=mode, affinity="3h"))
    play.wait(1)
    datagrams = play.send_data(of_client(1, protocols=["udp"]))
    reopened = play.open([each.but(own_tag=each.own_tag + 1) for each in clients])
    assert set(play.play().backends(datagrams + reopened)) == {3}


@pytest.mark.parametrize("mode", ["dsr", "gre", "dnat", "full-nat"])
@pytest.mark.parametrize("rehome", [False, True])
def test_when_the_local_backend_returns_only_new_flows_and_rehomed_udp_use_it(scene, mode, rehome):
    rule = PREFER | {"rehome": rehome}
    play, clients = scene(placed(rule, on=[1, 2, 3], mode=mode)), of_client(0, 2)
    opened = play.establish(clients)
    play.change(placed(rule, mode=mode))
    play.wait(1)
    soon, new = play.send_data(clients), play.open(of_client(0, first_port=50000))
    play.wait(30)
    later = play.send_data(clients)
    outcome = play.play()
    expected = [
        0 if rehome and each.protocol == "udp" else before
        for each, before in zip(clients, outcome.backends(opened), strict=True)
    ]
    assert 0 not in outcome.backends(opened)
    assert outcome.backends(soon) == outcome.backends(later) == expected
    assert set(outcome.backends(new)) == {0}


def test_replies_do_not_keep_a_translated_flow_from_coming_home(scene):
    rule, client = PREFER | {"rehome": True}, flow("udp", 4)
    play = scene(placed(rule, on=[1], mode="full-nat"))
    [step] = play.establish([client])
    reply = client.seen_in(play.play().one(step).ip).reversed().data()
    play.change(placed(rule, mode="full-nat"))
    for _ in range(15):
        play.wait(1)
        play.send(reply)
    again = play.send(client.data())
    assert play.play().one(again).backend == 0


def test_turning_require_on_cuts_no_connection(scene):
    play, clients = scene(placed(None)), of_client(0, 4, protocols=["tcp", "sctp"])
    opened = play.establish(clients)
    play.change(placed(REQUIRE))
    play.wait(20)
    later = play.send_data(clients)
    outcome = play.play()
    assert outcome.backends(later) == outcome.backends(opened)
    assert len(set(outcome.backends(later))) > 1


def test_a_reused_port_is_a_new_flow(scene):
    play, client = scene(placed(PREFER, on=[1])), flow("tcp", 4)
    play.establish([client])
    play.change(placed(PREFER))
    closing, reopened = play.send(client.tcp("FA")), play.send(client.first())
    assert play.play().backends([closing, reopened]) == [1, 0]


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (placed({"policy": "require"}), "services[0].locality.key"),
        (placed([PREFER, REQUIRE | {"key": " "}]), "services[0].locality[1].key"),
        (placed(REQUIRE | {"policy": "must"}), "prefer, require"),
        (placed(REQUIRE | {"vips": "192.0.2.99"}), "192.0.2.99 is not a VIP"),
        (placed(REQUIRE | {"external": True}), "add `unknown: here`"),
        (placed(None, affinity="0s"), "1s to 5d"),
        (placed(None, affinity="1h", tracking=False), "`hash: source`"),
        (config(network(clients=[{"prefix": "10.1.0.0/24", "topology": {}}] * 2)), "listed twice"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_mistake_is_named(wrong, words):
    assert words in sidelane("check", "-", stdin=wrong, status=2).stderr
