"""Allow-lists, limits and quotas."""

import json

import pytest
from scapy.layers.inet import ICMP
from scapy.layers.sctp import SCTP

from offline.arms import OUTSIDE, from_backend, two_arms
from offline.packets import (
    ABORT,
    PROTOCOLS,
    VIP,
    chunk,
    client_address,
    flow,
    flows,
    fragments,
    icmp_error,
    ip,
)
from offline.scene import DRAINED, NATS, backends, config, service, sidelane
from offline.test_two_arms import opened

each_kind = pytest.mark.parametrize("mode", ["dsr", "gre", *NATS])
ALLOWED, OTHERS = flows(2), flows(2, start=600)
ALLOW = ["198.18.0.0/24", "2001:db8:c::/120"]


@pytest.mark.parametrize(
    "settings", [{"mode": it} for it in ("dsr", "gre", *NATS)] + [{"tracking": False}], ids=str
)
def test_nothing_of_an_excluded_client_gets_through(scene, settings):
    play = scene(config(allow=ALLOW, **settings))
    steps = play.open(ALLOWED) + play.send_all(icmp_error(it.reversed().data()) for it in ALLOWED)
    refused = []
    for number, each in enumerate(OTHERS):
        packets = [each.first(), each.data(ttl=1), icmp_error(each.reversed().data())]
        refused += play.send_all(packets + fragments(each.of_length(1700), number)[::-1])
    refused.append(play.send(ip(OTHERS[0].source, VIP[4]) / ICMP()))
    outcome = play.play()
    assert None not in outcome.backends(steps)
    assert (outcome.after(*refused), outcome.dropped) == ([], {"not_allowed": len(refused)})


@pytest.mark.parametrize(("allow", "families"), [([], set()), (ALLOW[:1], {4}), (["::/0"], {6})])
def test_a_family_without_a_prefix_is_closed(scene, allow, families):
    play = scene(config(allow=allow))
    play.open(ALLOWED)
    assert {sent.ip.version for sent in play.play().sent} == families


@each_kind
def test_each_path_of_an_association_is_checked(scene, mode):
    station = flow("sctp", 4)
    near, far = (station.but(source=client_address(4, number)) for number in (9, 600))
    play = scene(config(mode=mode, allow=ALLOW, multihoming=True))
    steps = play.send_all(
        [station.init([near.source, far.source]), station.cookie_echo(), near.heartbeat()]
    )
    play.send_all([far.heartbeat(), far.data(), far.sctp(chunk(ABORT))])
    steps.append(play.send(station.data()))
    outcome = play.play()
    assert (len(set(outcome.backends(steps))), outcome.dropped) == (1, {"not_allowed": 3})


@each_kind
@pytest.mark.parametrize("before", [None, ["0.0.0.0/0", "::/0"]], ids=str)
def test_narrowing_ends_just_the_flows_that_it_excludes(scene, mode, before):
    play, clients = (
        scene(two_arms(mode=mode, allow=before, backends=backends([0]))),
        ALLOWED + OTHERS,
    )
    replies = [seen.reversed() for _, seen in opened(play, mode, clients)]
    play.send_data(replies, **from_backend(0))
    play.send_data(clients, vlan=OUTSIDE)
    play.change(two_arms(mode=mode, allow=ALLOW, backends=DRAINED))
    rounds = []
    for pause in (0, 5, 30):
        play.wait(pause)
        rounds.append(
            (play.send_data(clients, vlan=OUTSIDE), play.send_data(replies, **from_backend(0)))
        )
    outcome, kept = play.play(), len(ALLOWED)
    for requests, answers in rounds:
        assert set(outcome.backends(requests[:kept])) == {0}
        assert len(outcome.after(*answers[:kept])) == kept
        assert outcome.after(*requests[kept:], *answers[kept:]) == []


def is_refusal(sent, client):
    """Whether it is what a closed port would send."""
    packet = sent.ip
    if client.protocol == "udp":
        return packet.dst == client.source and packet.payload.type == {4: 3, 6: 1}[client.family]
    is_reset = (
        "R" in packet.payload.flags
        if client.protocol == "tcp"
        else packet[SCTP].payload.type == ABORT
    )
    return packet.dst == client.source and is_reset


def neighbor(**settings):
    return service(name="other", vips=["192.0.2.99"], **settings)


@each_kind
def test_a_limit_refuses_the_new_flows_of_its_service_alone(scene, mode):
    configuration = config(mode=mode, limits={"connections": 12})
    configuration["services"].append(neighbor(mode=mode))
    play, late = scene(configuration), flows(start=50)
    steps = play.open(ALLOWED)
    refused = play.send_all(it.first() for it in late)
    steps += play.open(it.but(destination="192.0.2.99") for it in flows(8, families=[4]))
    steps += play.send_data(ALLOWED) + play.send_all(it.first() for it in ALLOWED)
    # One ends, and makes room for one.
    play.send(ALLOWED[0].tcp("R"))
    steps.append(play.send(late[0].first()))
    refused.append(play.send(late[1].first()))
    outcome = play.play()
    assert None not in outcome.backends(steps)
    assert all(
        is_refusal(outcome.one(s), it) for s, it in zip(refused, [*late, late[1]], strict=True)
    )
    assert outcome.dropped == {"connection_limit": len(refused)}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_flows_that_have_timed_out_leave_room(scene, protocol):
    play = scene(config(limits={"connections": 4}, idle_timeout="10s"))
    play.open(flows(2, protocols=[protocol]))
    play.wait(16)
    steps = play.open(flows(2, protocols=[protocol], start=9))
    assert None not in play.play().backends(steps)


@each_kind
def test_a_burst_of_forged_openings_shuts_clients_out_only_briefly(scene, mode):
    play, clients = (
        scene(config(mode=mode, limits={"connections": 8})),
        flows(2, protocols=["tcp", "sctp"]),
    )
    play.send_all(it.first() for it in flows(5, protocols=["tcp", "sctp"], start=50))
    play.wait(15)
    steps = play.open(clients)
    assert None not in play.play().backends(steps)


@each_kind
def test_new_flows_are_held_to_their_rate(scene, mode):
    play = scene(config(mode=mode, limits={"new_per_second": 10}))
    rounds = []
    for number, pause in enumerate((0, 0.5, 60)):
        play.wait(pause)
        rounds.append(play.send_all(it.first() for it in flows(5, start=10 * number)))
    steps = play.send_data(flows(5)[:10])
    outcome = play.play()
    admitted = [sum(backend is not None for backend in outcome.backends(it)) for it in rounds]
    assert (admitted, outcome.dropped) == ([10, 5, 10], {"new_flow_limit": 65})
    assert None not in outcome.backends(steps)


def test_a_quota_is_shared_by_the_services_that_name_it(scene):
    quota = {"name": "team", "connections": 10}
    configuration = config(quota=quota)
    stranger = service(name="third", vips=["192.0.2.98"], quota=quota | {"name": "rivals"})
    configuration["services"] += [neighbor(mode="full-nat", quota=quota), stranger]
    play, clients = scene(configuration), flows(2, families=[4])
    rounds = [
        play.send_all(it.but(destination=vip).first() for it in clients)
        for vip in (VIP[4], "192.0.2.99", "192.0.2.98")
    ]
    outcome = play.play()
    assert [sum(it is not None for it in outcome.backends(steps)) for steps in rounds] == [6, 4, 6]
    assert outcome.dropped == {"quota": 2}


def test_a_connection_in_mid_stream_is_never_refused(scene):
    play = scene(config(limits={"connections": 1, "new_per_second": 1}))
    steps = play.send_data(flows(3, protocols=["tcp", "sctp"]))
    assert None not in play.play().backends(steps)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"allow": ["10.0.0.0/8 10.1.0.0/16"]}, "write several as a list"),
        ({"allow": ["::ffff:10.0.0.0/104"]}, "write 10.0.0.0/8"),
        ({"allow": ["10.0.0.0/8"] * 100_001}, "at most 100000"),
        ({"limits": {"connections": 0}}, "0 would refuse every flow"),
        ({"limits": {"connections": 5}, "tracking": False}, "`limits` needs the connection table"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_mistakes_are_refused(settings, words):
    assert words in sidelane("check", "--config", "-", stdin=config(**settings), status=2).stderr


def with_allow(text):
    """As YAML, with `text` for the value of the service's `allow`."""
    return json.dumps(config(allow="VALUE")).replace('"VALUE"', text)


@pytest.mark.parametrize("blank", ["", '""', "' '", "&nothing ", "# none\n "])
def test_a_blank_allow_list_is_refused(blank):
    refusal = sidelane("check", "--config", "-", stdin=with_allow(blank), status=2).stderr
    assert "services[0].allow: the list of allowed clients is blank" in refusal
    assert "write `[]` to admit nobody" in refusal


@pytest.mark.parametrize(("text", "reason"), [("null", None), ("~", None), ("[]", "not_allowed")])
def test_null_admits_everyone_and_an_empty_list_nobody(text, reason):
    arguments = ("--json", "--config", "-", "tcp", *ALLOWED[0].endpoints())
    told = json.loads(sidelane("explain", *arguments, stdin=with_allow(text)).stdout)
    assert told["drop_reason"] == reason


def test_a_quota_with_two_sizes_is_refused():
    configuration = config(quota={"name": "team", "connections": 10})
    configuration["services"].append(neighbor(quota={"name": "team", "connections": 20}))
    refusal = sidelane("check", "--config", "-", stdin=configuration, status=2).stderr
    first = configuration["services"][0]["name"]
    assert "services[1].quota.connections" in refusal
    assert f"quota `team` has 20 connections here and 10 in service `{first}`" in refusal
    configuration["services"][1]["quota"]["name"] = "rivals"
    sidelane("check", "--config", "-", stdin=configuration)


def test_explain_names_the_list_that_shuts_a_client_out():
    configuration = config(allow=[client_address(4, 0)])
    for each, reason in ((ALLOWED[0], None), (ALLOWED[1], "not_allowed")):
        arguments = ("--json", "--config", "-", "tcp", *each.endpoints())
        told = json.loads(sidelane("explain", *arguments, stdin=configuration).stdout)
        assert told["drop_reason"] == reason
        assert "allow" in [step["topic"] for step in told["story"]]
