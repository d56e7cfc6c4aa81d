"""What outlasts a restart of a balancer that is given no `--state-dir`."""

import json
import shutil
from pathlib import Path

import pytest

from live.stored_state import Bench, backdate, config, rewrite_journal
from rig import ROOT

# So that no other test's balancers count.
PRIVATE = 'mount -t tmpfs -o "$0" none /dev/shm && exec "$@"'


@pytest.fixture(scope="module")
def bench():
    with Bench() as bench:
        yield bench


def restart(bench, balancer):
    with bench.machine.entered():
        balancer.restart()


def directory(balancer):
    return Path(balancer.get("status")["state"]["directory"])


def test_flows_outlast_a_restart_and_each_balancer_has_its_own(bench):
    idle = config(ports=[{"name": "wire", "device": "net_null0"}])
    with bench.machine.start_balancer(config()) as first:
        expected = bench.open_flows(first)
        with bench.machine.start_balancer(idle) as second:
            assert directory(second) != directory(first)
            assert second.get("connections") == []
            restart(bench, first)
            assert bench.strays(expected) == 0
        # A file for another job doesn't bring the old services back.
        first.file.write_text(json.dumps(config(networks=[], services=[])))
        restart(bench, first)
        assert first.get("services") == []


def test_it_can_be_turned_off(bench):
    with bench.machine.start_balancer(config(), arguments=["--no-state"]) as balancer:
        assert balancer.get("status").get("state") is None
        balancer.call("DELETE", "services/direct")
        restart(bench, balancer)
        assert len(balancer.get("services")) == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [("ro", "no flow will survive a restart"), ("size=64k", "will not survive a restart")],
)
def test_a_balancer_starts_and_forwards_without_room_for_state(bench, options, words):
    wrapper = ["unshare", "--mount", "sh", "-c", PRIVATE, options]
    with bench.machine.start_balancer(config(), wrapper) as balancer:
        assert words in balancer.log
        assert bench.strays(bench.open_flows(balancer)) == 0


def test_the_state_of_a_balancer_that_has_gone_is_removed(bench, state_dir):
    state_dir.mkdir()
    bind = 'mount --bind "$0" /dev/shm && exec "$@"'
    wrapper = ["unshare", "--mount", "sh", "-c", bind, state_dir]
    with bench.machine.start_balancer(config(), wrapper) as balancer:
        own = state_dir / directory(balancer).relative_to("/dev/shm")
        balancer.kill()
        gone, stopped = own.with_name("gone"), own.with_name("stopped")
        for copy, socket in ((gone, "/no/such/place.sock"), (stopped, ROOT / "stopped.sock")):
            shutil.copytree(own, copy, ignore=shutil.ignore_patterns("socket"))
            (copy / "socket").symlink_to(socket)
            backdate(copy, on_machine=61)
        restart(bench, balancer)
        assert (gone.exists(), stopped.exists()) == (False, True)


def everything():
    """A configuration with every key of a network and a service."""
    place = {"rack": "a"}
    peers = [{"address": "10.2.0.1", "asn": 64513, "bfd": True}]
    bgp = {"local_asn": 64512, "router_id": "10.2.0.2", "hold_time": "6s", "bfd_interval": "200ms"}
    lan = {
        "name": "lan",
        "port": "wire",
        "vlan": 7,
        "announce": "arp",
        "mac": "02:00:00:00:00:42",
        "mtu": 1400,
        "addresses": ["10.1.0.2/24"],
        "nat_addresses": ["10.1.0.3"],
        "gateway_addresses": ["10.1.0.254"],
        "routes": [{"to": "0.0.0.0/0", "via": "10.1.0.1"}],
        "neighbors": [{"address": "10.1.0.1", "mac": "02:00:00:00:00:01"}],
        "clients": [{"prefix": f"10.9.{n}.0/24", "topology": place} for n in range(3)],
        "topology": place,
    }
    routed = {"name": "routed", "port": "wire", "vlan": 8, "addresses": ["10.2.0.2/24"]}
    routed |= {"announce": "bgp", "bgp": bgp | {"peers": peers}}
    check = {"protocol": "sctp", "port": 9, "interval": "2s", "timeout": "1s", "jitter": "10ms"}
    rule = {"policy": "require", "key": "rack", "unknown": "here", "rehome": True, "external": True}
    backend = {"name": "a", "addresses": ["10.1.0.11"], "mac": "02:00:00:00:00:11", "weight": 3}
    backend |= {"group": "g", "target_ports": {"80": 82}, "state": "draining", "topology": place}
    translated = {
        "name": "a",
        "network": "lan",
        "vips": ["192.0.2.10"],
        "ports": [{"protocol": "sctp", "port": 80, "target_port": 81}],
        "mode": "full-nat",
        "hash": "source",
        "tracking": True,
        "multihoming": True,
        "association_group": "core",
        "idle_timeout": "7m",
        "affinity": "9m",
        "locality": rule | {"vips": ["192.0.2.10"]},
        "groups": [{"name": "g", "weight": 2}],
        "health_check": check | {"rise": 4, "fall": 5, "min_ready": 2},
        "allow": ["198.18.0.0/16"],
        "egress": {"to": ["198.51.100.0/24"], "source": ["192.0.2.10"]},
        "limits": {"connections": 7, "new_per_second": 8},
        "quota": {"name": "core", "connections": 9},
        "backends": [backend],
    }
    tunnelled = {"name": "b", "network": "routed", "vips": ["192.0.2.11"], "hash": "flow"}
    tunnelled |= {"ports": [{"protocol": "udp", "port": "5-9"}], "mode": "gue", "gue_port": 7000}
    tunnelled |= {"backend_network": "lan", "unannounced": ["192.0.2.11"]}
    return {"networks": [lan, routed], "services": [translated, tunnelled | {"backends": []}]}


@pytest.mark.parametrize("source", ["file", "socket"])
def test_every_field_of_the_configuration_survives(bench, source):
    tables = everything() if source == "file" else {"networks": [], "services": []}
    with bench.machine.start_balancer(config(**tables)) as balancer:
        balancer.apply(everything())
        restart(bench, balancer)
        assert balancer.get("config") == config(**everything())

        put = [{"prefix": f"10.9.{n}.0/24", "topology": {"rack": "b"}} for n in (1, 7)]
        balancer.call("PATCH", "clients", {"network": "lan", "put": put, "delete": ["10.9.0.0/24"]})
        changed = balancer.get("config")
        restart(bench, balancer)
        assert balancer.get("config") == changed != config(**everything())


def test_what_the_first_release_left_out_of_its_journal_comes_from_the_file(bench):
    with bench.machine.start_balancer(config(**everything())) as balancer:
        state = directory(balancer)
        service = everything()["services"][1]
        backends = [{"name": "x", "addresses": ["10.2.0.9"], "state": "draining"}]
        balancer.put_service(service | {"backends": backends})
        in_force = balancer.get("config")
        balancer.kill()

        def as_released(line):
            for network in line.get("networks", []):
                network["config"].pop("clients", None)
            return {key: value for key, value in line.items() if key not in ("clients", "drains")}

        rewrite_journal(state, as_released)
        for _ in range(2):
            restart(bench, balancer)
            assert balancer.get("config") == in_force
        ready = service | {"backends": [backends[0] | {"state": "ready"}]}
        assert balancer.apply(everything() | {"services": [ready]})["drains_kept"] == 1
