"""`explain`, `apply` and `show`, as far as they go without a running balancer."""

import json

import pytest

from offline.scene import config, sidelane

FLOW = ("tcp", "198.18.0.1:30000", "192.0.2.10:80")


def explain(*arguments, configuration=None, status=0):
    configuration = configuration or config()
    return sidelane("explain", "--config", "-", *arguments, stdin=configuration, status=status)


def test_explain_says_when_there_is_no_service_or_no_backend():
    elsewhere = json.loads(explain("--json", *FLOW[:2], "192.0.2.10:81").stdout)
    assert (elsewhere["service"], elsewhere["backend"]) == (None, None)
    empty = json.loads(explain("--json", *FLOW, configuration=config(backends=[])).stdout)
    assert (empty["service"], empty["backend"]) == ("web", None)
    assert "" != elsewhere["reason"] != empty["reason"] != ""


def test_explain_prints_for_people():
    facts = dict(line.split(None, 1) for line in explain(*FLOW).stdout.decode().splitlines())
    assert (facts["network"], facts["service"], facts["mode"]) == ("lan", "web", "dsr")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("icmp", *FLOW[1:]), "tcp, udp, sctp"),
        ((*FLOW[:2], "192.0.2.10"), "192.0.2.10:80"),
        ((*FLOW[:2], "[2001:db8::10]:80"), "two IPv4 or two IPv6"),
        ((*FLOW, "--network", "wan"), "one of lan"),
    ],
)
def test_explain_refuses_a_flow_that_cannot_be(arguments, words):
    assert words in explain(*arguments, status=2).stderr


@pytest.mark.parametrize("command", [("apply", "-"), ("show", "services"), ("explain", *FLOW)])
def test_without_a_balancer_the_socket_is_named(tmp_path, command):
    socket = tmp_path / "nobody.sock"
    done = sidelane(*command, "--socket", socket, stdin=b"services: []", status=1)
    assert str(socket) in done.stderr and "sidelane run" in done.stderr


def test_apply_refuses_a_bad_file_before_it_connects(tmp_path):
    done = sidelane("apply", "-", "--socket", tmp_path / "nobody.sock", stdin=b"sevices:", status=2)
    assert "did you mean `services`" in done.stderr
