"""Changes to a running balancer: by SIGHUP, by `apply`, and to one service."""

import json
import random
import signal
import stat

import pytest

from rig import wait_for
from rig.balancer import Balancer
from rig.echo import Tcp, Udp, are_alive
from rig.lab import Lab
from rig.peers import Load, load_config, load_service, memif
from rig.site import Site


@pytest.fixture(scope="module")
def shared():
    with Lab() as lab:
        site = Site(lab)
        yield site, site.machine.start_balancer(site.config())


@pytest.fixture
def running(shared):
    site, balancer = shared
    balancer.apply(site.config(services=[site.service("red")]))
    return shared


def by_signal(balancer, config):
    start = len(balancer.log)
    balancer.reload(config)
    log = balancer.log[start:]
    return log if "not reloaded" in log else None


def by_apply(balancer, config):
    file = balancer.file.with_name("applied.json")
    file.write_text(json.dumps(config))
    done = balancer.command("apply", file)
    assert done.returncode in (0, 2), done.stderr
    return done.stderr if done.returncode else None


def by_service(balancer, config):
    [service] = config["services"]
    status, answer = balancer.request("PUT", f"services/{service['name']}", service)
    assert status in (200, 400), answer
    return json.dumps(answer) if status == 400 else None


@pytest.mark.parametrize("change", [by_signal, by_apply, by_service])
def test_a_drained_server_keeps_its_connections_and_gets_no_more(running, change):
    site, balancer = running
    connections = [Tcp(site.client, vip) for vip in site.vips]
    drained = site.service("red", "blue", draining="red")
    assert change(balancer, site.config(services=[drained])) is None
    assert {Tcp(site.client, vip).server for vip in site.vips * 10} == {"blue"}
    assert are_alive(connections)


@pytest.mark.parametrize("change", [by_signal, by_apply, by_service])
def test_an_invalid_change_is_refused_whole(running, change):
    site, balancer = running
    before = balancer.generation()
    ports = [{"protocol": "tcp", "port": 80, "target_port": 8080}]
    refusal = change(balancer, site.config(services=[site.service("blue", ports=ports)]))
    assert "target_port" in refusal
    assert balancer.generation() == before
    assert Tcp(site.client, site.vips[0]).server == "red"


@pytest.mark.parametrize("change", [by_signal, by_apply])
@pytest.mark.parametrize(
    "setting",
    [
        {"hash_seed": 7},
        {"connections": 5},
        {"cores": [0]},
        {"spin": True},
        {"huge_pages": True},
        {"eal": ["--no-hpet"]},
        {"ports": [{"name": "uplink", "device": "eth9"}]},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_is_fixed_at_start_is_refused_by_name(running, change, setting):
    site, balancer = running
    before = balancer.generation()
    refusal = change(balancer, site.config(**setting))
    assert next(iter(setting)) in refusal
    assert "fixed at start" in refusal
    assert balancer.generation() == before


def test_a_network_larger_than_its_port_is_refused(running):
    site, balancer = running
    assert "MTU of 1500" in by_apply(balancer, site.config(networks=[site.network(mtu=9000)]))


def test_a_udp_flow_leaves_a_removed_server_at_once(running):
    site, balancer = running
    flow = Udp(site.client, site.vips[0])
    assert flow.ask() == "red"
    balancer.put_service(site.service("green"))
    assert flow.ask() == "green"


def test_a_service_without_servers_refuses_and_then_recovers(running):
    site, balancer = running
    balancer.put_service(site.service(backends=[]))
    for vip in site.vips:
        with pytest.raises(ConnectionRefusedError):
            Tcp(site.client, vip)
        with pytest.raises(ConnectionRefusedError):
            Udp(site.client, vip).ask()
    balancer.put_service(site.service("blue"))
    assert Tcp(site.client, site.vips[0]).server == "blue"


def test_services_are_added_and_removed_by_name(running):
    site, balancer = running
    other = site.service(name="default/other", vips=["10.1.0.101"])
    balancer.put_service(other)
    assert {row["name"] for row in balancer.get("services")} == {"echo1", "default/other"}
    balancer.call("PATCH", "services", {"delete": ["echo1"]})
    assert [service["name"] for service in balancer.get("config")["services"]] == ["default/other"]
    balancer.call("DELETE", "services/default%2Fother")
    assert balancer.get("services") == []


@pytest.mark.parametrize(
    ("method", "route", "body", "status", "words"),
    [
        ("GET", "nothing", None, 404, "not a route"),
        ("POST", "status", None, 405, "not a route"),
        ("GET", "backends?network=n9", None, 404, "no network `n9`"),
        ("GET", "backends?netwrk=n9", None, 400, "netwrk"),
        ("DELETE", "services/gone", None, 404, "no service `gone`"),
        ("PUT", "config", b'{"services": [', 400, "nothing has changed"),
        ("PUT", "config", {"servces": []}, 400, "servces"),
        ("PUT", "services/a", load_service([1]), 400, "the path names `a`"),
    ],
)
def test_a_bad_request_gets_a_reason_in_json(running, method, route, body, status, words):
    _, balancer = running
    before = balancer.generation()
    answer = balancer.request(method, route, body)
    assert answer[0] == status
    assert words in json.dumps(answer[1])
    assert balancer.generation() == before


def test_only_the_owner_can_open_the_socket(running):
    _, balancer = running
    assert stat.S_IMODE(balancer.socket.stat().st_mode) == 0o600


def test_an_agent_fills_an_empty_balancer_and_sighup_leaves_that_alone(site):
    balancer = site.machine.start_balancer(site.config(networks=[], services=[], hash_seed=5))
    balancer.apply({"networks": [site.network()], "services": [site.service("green")]})
    balancer.popen.send_signal(signal.SIGHUP)
    balancer.wait_for_log("those from the socket stay")
    assert Tcp(site.client, site.vips[0]).server == "green"


@pytest.mark.parametrize("swaps", [300, pytest.param(1000, marks=pytest.mark.full)])
def test_swaps_under_load_lose_nothing_move_nothing_and_leak_nothing(socket_path, swaps):
    chance = random.Random(1)

    def swap(count):
        # The first eight own every flow. The others come and go, which reshuffles the hash.
        for _ in range(count):
            service = load_service([*range(8), *chance.sample(range(8, 200), 8)])
            for backend in service["backends"][:4]:
                backend["state"] = chance.choice(["ready", "draining"])
            balancer.put_service(service)
        wait_for(lambda: not balancer.get("status")["tables"]["retired_snapshots"], "a quiet point")
        return balancer.kilobytes("RssAnon")

    config = load_config(memif(socket_path, "client", "zero-copy=yes"))
    with Load(socket_path, "--flows", "4096") as load, Balancer(config) as balancer:
        load.wait_for_log("measuring")
        before = balancer.generation()
        warm = swap(100)
        late = swap(swaps - 100)
        wait_for(lambda: balancer.totals()["forwarded"] > 200_000, "enough packets to compare")
        report = load.finish()
        assert balancer.generation() == before + swaps
    assert (report["lost"], report["bad"], report["moved"]) == (0, 0, 0), report
    assert report["compared"] > 100_000
    assert len(report["backends"]) == 8
    # One leaked Maglev table a swap would be 12 MiB or more.
    assert late - warm < 2048
