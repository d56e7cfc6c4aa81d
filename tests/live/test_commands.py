"""`show`, `explain` and `apply` against a running balancer, whose port has no peer."""

import json

import pytest

from rig.balancer import Balancer
from rig.peers import load_config, memif

NEXT = """\
networks: {name: lan, addresses: 10.1.0.2/24}
services:
  name: telco/web
  vips: 192.0.2.10
  ports: {protocol: TCP, port: "80"}
  backends: {name: only, addresses: 10.1.0.11}
"""
HEADINGS = {
    "ports": "PORT",
    "services": "SERVICE",
    "backends": "SERVICE",
    "connections": "SERVICE",
    "neighbors": "NETWORK",
    "drops": "NETWORK",
}


@pytest.fixture
def balancer(socket_path, tmp_path):
    file = tmp_path / "next.yaml"
    file.write_text(NEXT, encoding="utf-16")
    with Balancer(load_config(memif(socket_path, "server"))) as balancer:
        balancer.wait_until_ready()
        assert result(balancer, "apply", file)["tables_built"] <= 1
        yield balancer


def result(balancer, *arguments):
    done = balancer.command(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_show_prints_each_listing_as_json_and_as_a_table(balancer):
    for subject, heading in HEADINGS.items():
        rows = result(balancer, "show", subject, "--network", "lan")
        lines = balancer.command("show", subject, "--network", "lan").stdout.splitlines()
        assert (lines[0].split()[0], len(lines)) == (heading, 1 + len(rows)), subject
    [backend] = result(balancer, "show", "backends")
    assert (backend["service"], backend["name"], backend["share"]) == ("telco/web", "only", 1)
    assert result(balancer, "show", "backends", "--service", "telco/web") == [backend]
    assert "show services" in balancer.command("show", "backends", "--service", "web").stderr
    assert result(balancer, "show", "config") == balancer.get("config")
    assert balancer.get("status")["instance"] in balancer.command("show", "status").stdout
    unknown = balancer.command("show", "services", "--network", "wan")
    assert unknown.returncode == 2 and "wan" in unknown.stderr


def test_show_peers_says_how_to_turn_sync_on(balancer):
    done = balancer.command("show", "peers")
    assert done.returncode == 2
    assert "add `sync` to the configuration" in done.stderr


def test_explain_asks_the_running_balancer(balancer):
    answer = result(balancer, "explain", "tcp", "198.18.0.1:4000", "192.0.2.10:80")
    assert (answer["service"], answer["backend"], answer["tracked"]) == ("telco/web", "only", False)


def test_apply_passes_on_the_balancers_refusal(balancer, tmp_path):
    file = tmp_path / "reseeded.yaml"
    file.write_text("hash_seed: 99\nservices: []\n")
    done = balancer.command("apply", file)
    assert done.returncode == 2 and f"{file}:1:1: hash_seed" in done.stderr
    assert [row["name"] for row in result(balancer, "show", "services")] == ["telco/web"]
