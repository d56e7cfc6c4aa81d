"""Changes of configuration under live flows."""

import pytest

from offline.packets import VIP, flows
from offline.scene import (
    DRAINED,
    MODES,
    NATS,
    backend,
    backend_address,
    backends,
    config,
    network,
    ports,
    service,
)

ALL = flows()


def harmless_changes(mode):
    """Each keeps backend 0, but would give a forgotten flow to backend 1."""
    usual = {"mode": mode, "backends": DRAINED}
    yield config(**usual, ports=ports(79) + ports()[::-1])
    yield config(**usual, ports=ports("70-90"))
    yield config(**usual, vips=["192.0.2.9", "2001:db8::9", *VIP.values()])
    yield config(**usual, hash="source", idle_timeout="1h", multihoming=True)
    yield config(network(mtu=9000, nat_addresses=["10.1.0.200", "fd00:1::200"]), **usual)
    if mode in NATS:
        yield config(mode=NATS[1 - NATS.index(mode)], backends=DRAINED)
    crowded = config(**usual)
    crowded["services"].insert(0, service(name="another", ports=ports(81)))
    yield crowded
    many = [backend(1, name=f"extra{number}") for number in range(300)]
    yield config(mode=mode, backends=many + DRAINED)


@pytest.mark.parametrize("mode", ["dsr", "gue", *NATS])
def test_flows_and_their_translations_outlast_other_changes(scene, mode):
    play = scene(config(mode=mode, backends=backends([0])))
    play.establish(ALL)
    packets = [bytes(each.data()) for each in ALL]
    before = play.send_all(packets)
    rounds = []
    for later in harmless_changes(mode):
        play.change(later)
        rounds.append(play.send_all(packets))
    outcome = play.play()
    # From the source address on, since a tunnel may number its packets.
    expected = [(0, outcome.one(step).data[12:]) for step in before]
    for number, steps in enumerate(rounds):
        assert [(sent.backend, sent.data[12:]) for sent in outcome.after(*steps)] == expected, (
            number
        )


@pytest.mark.parametrize("mode", MODES)
def test_after_a_change_of_mode_flows_are_forwarded_in_the_new_one(scene, mode):
    fresh = scene(config(mode=mode, backends=backends([0])))
    steps = fresh.send_data(ALL)
    outcome = fresh.play()
    expected = [(sent.ip.src, sent.ip.dst, len(sent.data)) for sent in outcome.after(*steps)]
    assert len(expected) == len(ALL)
    for earlier in ["dsr"] if mode in NATS else NATS:
        play = scene(config(mode=earlier, backends=backends([0])))
        play.establish(ALL)
        play.change(config(mode=mode, backends=backends([0])))
        steps = play.send_data(ALL)
        sent = play.play().after(*steps)
        assert [(each.ip.src, each.ip.dst, len(each.data)) for each in sent] == expected, earlier


@pytest.mark.parametrize("mode", ["ipip", *NATS])
def test_flows_follow_a_backend_to_its_new_address_and_port(scene, mode):
    target = {"ports": ports(target_port=8080)} if mode in NATS else {}
    play = scene(config(mode=mode, backends=backends([0])))
    play.establish(ALL)
    play.change(config(mode=mode, backends=[backend(5, name="b0")], **target))
    steps = play.send_data(ALL)
    outcome = play.play()
    assert outcome.backends(steps) == [5] * 6
    assert [outcome.one(s).ip.dst for s in steps] == [backend_address(5, f.family) for f in ALL]
    if mode in NATS:
        inside = [f.seen_in(outcome.one(step).ip) for f, step in zip(ALL, steps, strict=True)]
        assert {each.port for each in inside} == {8080}
        back = play.send_data(each.reversed() for each in inside)
        replies = [sent.data for sent in play.play().after(*back)]
        assert replies == [bytes(each.reversed().data(ttl=63)) for each in ALL]


@pytest.mark.parametrize("mode", ["dsr", *NATS])
def test_a_successor_inherits_no_flows_from_a_removed_service(scene, mode):
    play = scene(config(mode=mode, backends=backends([0])))
    play.establish(ALL)
    play.change(config() | {"services": []})
    gone = play.send_data(ALL)
    play.wait(30)
    play.change(config(mode=mode, backends=DRAINED))
    steps = play.send_data(ALL)
    outcome = play.play()
    assert (outcome.after(*gone), outcome.backends(steps)) == ([], [1] * 6)
