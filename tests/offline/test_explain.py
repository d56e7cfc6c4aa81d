"""`explain` tells the story of a flow, and agrees with what its packets do."""

import json

import pytest

from offline.packets import flow
from offline.places import NODES, PREFER, REQUIRE, STRANGER, of_client, place, placed
from offline.scene import OWN, config, network, sidelane


def explain(configuration, each, *flags):
    arguments = ("--config", "-", each.protocol, *each.endpoints(), *flags)
    return sidelane("explain", *arguments, stdin=configuration).stdout


def told(configuration, each):
    answer = json.loads(explain(configuration, each, "--json"))
    return answer | {"steps": [f"{step['topic']}: {step['text']}" for step in answer["story"]]}


def test_it_agrees_with_the_packets_under_locality_and_affinity(scene):
    rules = [PREFER, {"policy": "require", "key": "zone"}]
    configuration = placed(rules, on=[0, 2, 3], affinity="1h")
    clients = [each for node in (*NODES, STRANGER) for each in of_client(node, protocols=["tcp"])]
    play = scene(configuration)
    steps = play.send_all(each.first() for each in clients)
    outcome = play.play()
    for each, step in zip(clients, steps, strict=True):
        answer, sent = told(configuration, each), outcome.one(step)
        expected = ("refused", None, None)
        if sent.backend is not None:
            expected = ("forwarded", f"b{sent.backend}", sent.destination)
        assert (answer["verdict"], answer["backend"], answer["next_hop"]) == expected


def test_each_step_is_told_in_order():
    rules = [PREFER, {"policy": "require", "key": "zone"}]
    configuration = placed(rules, on=[0, 2], affinity="1h", mode="full-nat")
    assert told(configuration, flow("tcp", 4, 1))["steps"] == [
        "network: frames of lan come untagged, to 02:00:00:00:00:01",
        "service: web has tcp port 80 on 192.0.2.10, in full-nat",
        "entry: none: the flow is new",
        "locality: prefer node: the client stands at node=n1, where no backend takes new flows",
        "locality: require zone: the client stands at zone=east, where one backend takes new flows",
        "affinity: the client has opened no flow to a present backend in 1h",
        "hash: the hash of the client's address picks it from the 1 of 2 backends that are local "
        "to zone=east",
        "backend: b0: ready, weight 1, node=n0, zone=east",
        "rewrite: it goes to 10.1.0.11:80 from a NAT address and a free port",
        "next hop: 10.1.0.11 is at 02:00:00:00:01:00",
    ]
    assert b"4.  locality  prefer node" in explain(configuration, flow("tcp", 4, 1))


OUTSIDERS = REQUIRE | {"unknown": "here", "external": True}


@pytest.mark.parametrize(
    ("configuration", "number", "words"),
    [
        (placed(REQUIRE), STRANGER, "the client's node is not known"),
        (placed(REQUIRE, on=[0]), 1, "node=n1, where no backend takes new flows"),
        (placed(OUTSIDERS, on=[0]) | {"topology": place(1)}, STRANGER, "replicas that have one"),
        (config(backends=[]), 0, "an ICMP port unreachable"),
    ],
    ids=["unknown", "nobody", "elsewhere", "empty"],
)
def test_a_refusal_has_its_cause(configuration, number, words):
    answer = told(configuration, flow("udp", 4, number))
    assert (answer["verdict"], answer["service"], answer["backend"]) == ("refused", "web", None)
    assert words in " ".join(answer["steps"])


@pytest.mark.parametrize(
    "change", [{"port": 81}, {"destination": "192.0.2.99"}, {"destination": OWN[4]}]
)
def test_a_drop_has_the_reason_that_is_counted(scene, change):
    configuration, each = config(mode="full-nat"), flow("udp", 4).but(**change)
    play = scene(configuration)
    play.send(each.first())
    answer = told(configuration, each)
    assert (answer["verdict"], {answer["drop_reason"]: 1}) == ("dropped", play.play().dropped)


def test_replies_without_a_route_are_foreseen():
    answer = told(config(network(routes=[]), mode="full-nat"), flow("tcp", 4))
    assert answer["steps"][-1].endswith("no route to 198.18.0.1, so they are dropped as no_route")
    assert (answer["verdict"], answer["drop_reason"]) == ("dropped", "no_route")
    assert "add one to the network's `routes`" in answer["reason"]
    assert told(config(network(routes=[])), flow("tcp", 4))["verdict"] == "forwarded"
