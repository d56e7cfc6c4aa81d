"""Networks that use the same addresses share nothing."""

import pytest
from scapy.layers.l2 import ARP

from offline.packets import flow, flows, fragments, icmp_error
from offline.scene import (
    DRAINED,
    MODES,
    NATS,
    OWN,
    backend_address,
    backend_mac,
    backends,
    network,
    service,
)

ALL = flows()


def twins(mode="dsr", red=None, blue=None, **settings):
    """The networks red, on VLAN 10, and blue, on VLAN 20."""
    return {
        "connections": 1000,
        "networks": [
            network(name="red", vlan=10, **settings),
            network(name="blue", vlan=20, **settings),
        ],
        "services": [
            service(name="red", network="red", mode=mode, backends=red or backends([0])),
            service(name="blue", network="blue", mode=mode, backends=blue or backends([0])),
        ],
    }


def places(outcome, steps):
    return {(outcome.one(step).vlan, outcome.one(step).backend) for step in steps}


@pytest.mark.parametrize("mode", MODES)
def test_flows_errors_and_counters_stay_on_their_network(scene, mode):
    play = scene(twins(mode))
    play.open(ALL, vlan=10)
    play.change(twins(mode, DRAINED, DRAINED))
    blue = play.open(ALL, vlan=20) + play.send_data(ALL, vlan=20)
    red = play.send_data(ALL, vlan=10)
    errors = [bytes(icmp_error(each.reversed().data())) for each in ALL]
    strays = play.send_data(ALL) + play.send_data(ALL, vlan=30)
    counted = play.play().summary["backends"]
    red += play.send_all(errors, vlan=10)
    blue += play.send_all(errors, vlan=20)
    outcome = play.play()
    assert (places(outcome, red), places(outcome, blue)) == ({(10, 0)}, {(20, 1)})
    assert outcome.after(*strays) == []
    assert counted == {"red/b0": 18, "blue/b1": 18}


@pytest.mark.parametrize("mode", NATS)
def test_a_reply_on_the_wrong_network_is_not_translated(scene, mode):
    play = scene(twins(mode))
    opened = play.open(ALL, vlan=10)
    outcome = play.play()
    replies = [
        f.seen_in(outcome.one(step).ip).reversed() for f, step in zip(ALL, opened, strict=True)
    ]
    wrong, right = play.send_data(replies, vlan=20), play.send_data(replies, vlan=10)
    outcome = play.play()
    assert (outcome.after(*wrong), places(outcome, right)) == ([], {(10, None)})


def test_a_first_fragment_releases_only_its_own_networks(scene):
    play = scene(twins())
    for each in flows(protocols=["udp"]):
        first, second, third = fragments(each.of_length(1700), 7)
        play.send(second, vlan=20)
        play.send(first, vlan=10)
        play.send(third, vlan=20)
    outcome = play.play()
    assert [sent.vlan for sent in outcome.sent] == [10, 10]
    assert sum(outcome.dropped.values()) == 4


def test_neighbors_are_learned_for_one_network(scene):
    play = scene(twins(neighbors=[]))
    for vlan in (10, 20):
        play.send(flow("udp", 4).data(), vlan=vlan)
    answers = []
    for vlan, number in ((20, 2), (10, 1)):
        mac = backend_mac(number)
        reply = ARP(op=2, psrc=backend_address(0, 4), hwsrc=mac, pdst=OWN[4])
        answers.append(play.send(reply, vlan=vlan, source=mac))
    outcome = play.play()
    assert [places(outcome, [step]) for step in answers] == [{(20, 2)}, {(10, 1)}]


def test_each_network_has_its_own_routes(scene):
    far = [{"addresses": "10.7.0.1"}]
    configuration = twins("gre", far, far)
    for number, each in enumerate(configuration["networks"]):
        each["routes"] = [{"to": "10.7.0.0/16", "via": backend_address(number, 4)}]
    play = scene(configuration)
    red, blue = play.send_data(ALL, vlan=10), play.send_data(ALL, vlan=20)
    outcome = play.play()
    assert (places(outcome, red), places(outcome, blue)) == ({(10, 0)}, {(20, 1)})


def test_a_change_that_reorders_networks_keeps_their_flows(scene):
    later = twins(red=DRAINED, blue=DRAINED)
    later["networks"] = [network(name="green", vlan=5), *reversed(later["networks"])]
    play = scene(twins())
    play.open(ALL, vlan=10)
    play.change(later)
    red, blue = play.send_data(ALL, vlan=10), play.send_data(ALL, vlan=20)
    outcome = play.play()
    assert (places(outcome, red), places(outcome, blue)) == ({(10, 0)}, {(20, 1)})


def test_the_network_option_places_untagged_frames(scene):
    configuration = twins(blue=backends([1]))
    for each in configuration["networks"]:
        del each["vlan"]
    play = scene(configuration)
    steps = play.send_data(ALL)
    assert places(play.play("--network", "red"), steps) == {(None, 0)}
    assert places(play.play("--network", "blue"), steps) == {(None, 1)}
