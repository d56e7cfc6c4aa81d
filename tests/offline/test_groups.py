"""Groups of backends, whose shares don't depend on their sizes."""

from collections import Counter

import pytest

from offline.packets import flows
from offline.scene import backend, backends, choices, config, sidelane

MANY = [bytes(each.first()) for each in flows(400, protocols=["udp"])]
EAST, WEST, NORTH = {0}, {1, 2, 3, 4, 5, 6}, {7, 8}


def grouped(east=3, west=1, north=0, draining=(), absent=(), **settings):
    members = {"east": EAST, "west": WEST, "north": NORTH}
    weights = {"east": east, "west": west, "north": north}
    return config(
        groups=[{"name": name, "weight": weight} for name, weight in weights.items()],
        backends=[
            backend(number, group=name, state="draining" if number in draining else "ready")
            for name, numbers in members.items()
            for number in numbers - set(absent)
        ],
        **settings,
    )


def share(chosen, group):
    return sum(number in group for number in chosen) / len(chosen)


def test_a_share_follows_the_weight_and_not_the_size(scene):
    chosen = choices(scene, grouped(), MANY)
    assert set(chosen) == EAST | WEST
    assert share(chosen, EAST) == pytest.approx(0.75, abs=0.04)


def test_a_change_within_a_group_moves_no_flow_to_another(scene):
    before, after = choices(scene, grouped(), MANY), choices(scene, grouped(absent={1, 2, 3}), MANY)
    assert [number in EAST for number in before] == [number in EAST for number in after]


@pytest.mark.parametrize("loss", [{"draining": EAST}, {"absent": EAST}])
def test_a_group_without_ready_backends_yields_its_share(scene, loss):
    chosen = choices(scene, grouped(east=100, west=1, north=1, **loss), MANY)
    assert set(chosen) == WEST | NORTH
    assert share(chosen, NORTH) == pytest.approx(0.5, abs=0.05)


def test_draining_backends_serve_when_only_a_drained_group_is_ready(scene):
    assert set(choices(scene, grouped(draining=EAST | WEST), MANY)) == EAST | WEST


def test_one_group_hashes_like_none(scene):
    alone = choices(scene, grouped(east=0), MANY)
    assert alone == choices(scene, config(backends=backends(sorted(WEST))), MANY)


def test_a_weight_of_zero_keeps_open_flows_and_takes_no_new_ones(scene):
    play = scene(grouped())
    opened = play.send_all(MANY[:100])
    play.change(grouped(east=0))
    again, new = play.send_all(MANY[:100]), play.send_all(MANY[100:])
    outcome = play.play()
    assert outcome.backends(again) == outcome.backends(opened)
    assert Counter(outcome.backends(again))[0] > 50
    assert set(outcome.backends(new)) == WEST


def test_the_mapping_is_the_same_in_every_release(scene):
    chosen = choices(scene, grouped(east=1, west=2, north=1), MANY)
    assert "".join(map(str, chosen[:32])) == "01865308070756035881000652003803"


@pytest.mark.parametrize(
    ("groups", "group", "words"),
    [
        ([], "east", "has no group `east`"),
        ([{"name": "west"}], "east", "one of west"),
        ([{"name": "west"}], None, "in none of the service's groups"),
        ([{"name": "west"}] * 2, "west", "two groups called `west`"),
    ],
)
def test_a_mistake_is_named(groups, group, words):
    wrong = config(groups=groups, backends=[backend(0, group=group)])
    result = sidelane("check", "-", stdin=wrong, status=2)
    assert words in result.stderr
