"""`sidelane-control host`, on plain namespaces."""

import json
import subprocess
from pathlib import Path

import pytest

from rig import binary, wait_for
from rig.kubernetes.setup import set_up, snapshot
from rig.lab import Lab

REPLY = "route get 10.1.0.50 from 10.1.0.11 ipproto"


@pytest.fixture
def host():
    with Lab() as lab:
        host = lab.host("backend", "10.1.0.11/24", "fd00:1::11/64")
        lab.connect(host, "10.9.0.11/24", segment="management")
        host.ip("route add default via 10.9.0.1")
        wait_for(lambda: "tentative" not in host.ip("address"), "its addresses to settle")
        yield host


def test_a_set_up_can_be_repeated_changed_and_undone(host, tmp_path):
    before = snapshot(host)
    flags = ["--interface", "eth0", "--route", "0.0.0.0/0=10.1.0.1", "--vip"]
    set_up(host, tmp_path, *flags, "192.0.2.10,fd00:2::10")
    first = snapshot(host)
    assert "via 10.1.0.1 dev eth0" in host.ip("route get 198.51.100.7 from 192.0.2.10")
    assert "via" not in host.ip("route get 10.1.0.50 from 192.0.2.10")
    assert "from 192.0.2.10 ipproto sctp" in first.replace("ipproto 132", "ipproto sctp")
    assert "dev eth0" in host.ip("route get 2001:db8::7 from fd00:2::10")
    assert "via 10.9.0.1" in host.ip("route get 198.51.100.7")
    set_up(host, tmp_path, *flags, "192.0.2.10,fd00:2::10")
    assert snapshot(host) == first
    set_up(host, tmp_path, "--interface", "eth0", "--vip", "192.0.2.10")
    assert "via" not in host.ip("route get 198.51.100.7 from 192.0.2.10")
    set_up(host, tmp_path, "--undo")
    assert snapshot(host) == before
    assert not list(tmp_path.iterdir())


def test_each_run_adds_its_vips_in_its_own_mode(host, tmp_path):
    set_up(host, tmp_path, "--vip=eth0=192.0.2.10", "--route=0.0.0.0/0=10.1.0.1")
    first = snapshot(host)
    set_up(host, tmp_path, "--vip=eth0=192.0.2.11")
    set_up(host, tmp_path, "--vip=eth0=192.0.2.12", "--mode=dnat", "--port=tcp/8080")
    assert "via 10.1.0.1" in host.ip("route get 198.51.100.7 from 192.0.2.10")
    assert "via" not in host.ip("route get 198.51.100.7 from 192.0.2.11")
    assert "via 192.0.2.12" in host.ip(f"{REPLY} tcp sport 8080")
    set_up(host, tmp_path, "--undo", "--vip=192.0.2.11,192.0.2.12")
    assert snapshot(host) == first


def test_runs_at_the_same_time_lose_no_vip(host, tmp_path):
    before, vips = snapshot(host), [f"192.0.2.{number}" for number in range(10, 18)]
    command = [binary("sidelane-control"), "host", "--state-dir", tmp_path]
    runs = [host.start(*command, f"--vip=eth0={vip}") for vip in vips]
    assert [run.wait() for run in runs] == [0] * len(vips)
    assert all(vip in host.ip("address show dev lo") for vip in vips)
    set_up(host, tmp_path, "--undo")
    assert snapshot(host) == before


def test_a_vip_whose_interface_is_gone_does_not_stop_the_next(host, tmp_path):
    set_up(host, tmp_path, "--vip=eth1=192.0.2.10")
    host.ip("link delete eth1")
    set_up(host, tmp_path, "--vip=eth0=192.0.2.11")
    assert "192.0.2.11" in host.ip("address show dev lo")


@pytest.mark.parametrize(
    ("mode", "flags", "question", "answer"),
    [
        ("dsr", [], "route get 198.51.100.7 from 192.0.2.10", "via 10.1.0.1"),
        ("dnat", ["--port=tcp/8080,udp/53"], f"{REPLY} udp sport 53", "via 192.0.2.10"),
    ],
)
def test_a_journal_of_version_1_keeps_its_vips(host, tmp_path, mode, flags, question, answer):
    before = snapshot(host)
    flags = [*flags, "--mode", mode, "--route=0.0.0.0/0=10.1.0.1"]
    set_up(host, tmp_path, "--interface=eth0", "--vip=192.0.2.10,fd00:2::10", *flags)
    [journal] = tmp_path.iterdir()
    # 0.1.0 wrote this for the same flags. What it does not list is taken out of the kernel.
    stored = json.loads(Path(__file__).with_name(f"host-journal-1-{mode}.json").read_text())
    written = json.loads(journal.read_text())
    newer = [item for item in written["items"] if item not in stored["items"]]
    journal.write_text(json.dumps({**written, "items": newer}))
    set_up(host, tmp_path, "--undo")
    journal.write_text(json.dumps({**stored, "namespace": written["namespace"]}))

    set_up(host, tmp_path, "--vip=eth0=192.0.2.11")
    assert answer in host.ip(question)
    set_up(host, tmp_path, "--undo", "--vip=192.0.2.11")
    assert answer in host.ip(question)
    assert "192.0.2.11" not in snapshot(host)
    set_up(host, tmp_path, "--undo")
    assert snapshot(host) == before


def test_dnat_takes_ranges_of_ports(host, tmp_path):
    ports = "--port=udp/5000-5999,tcp/65000-65535"
    set_up(host, tmp_path, "--vip=eth0=192.0.2.10", "--mode=dnat", ports)
    for served in ("udp sport 5000", "udp sport 5999", "tcp sport 65534"):
        assert "via 192.0.2.10" in host.ip(f"{REPLY} {served}")
    for other in ("udp sport 4999", "udp sport 6000", "tcp sport 5000"):
        assert "via" not in host.ip(f"{REPLY} {other}")


def test_each_vip_of_a_multi_homed_backend_answers_on_its_own_network(host, tmp_path):
    before = snapshot(host)
    set_up(host, tmp_path, "--vip", "eth0=192.0.2.10", "eth1=192.0.2.20")
    assert "dev eth0" in host.ip("route get 198.51.100.7 from 192.0.2.10")
    assert "via 10.9.0.1 dev eth1" in host.ip("route get 198.51.100.7 from 192.0.2.20")
    assert "from 192.0.2.10 to 10.9.0.0/24 ipproto" in snapshot(host)
    assert "dev eth0" in host.ip("route get 10.9.0.50 from 192.0.2.10 ipproto tcp")
    set_up(host, tmp_path, "--undo")
    assert snapshot(host) == before


def test_dnat_routes_only_replies_through_the_balancer(host, tmp_path):
    flags = ["--mode", "dnat", "--port", "tcp/8080", "--interface", "eth0", "--vip", "192.0.2.10"]
    set_up(host, tmp_path, *flags)
    question = f"{REPLY} tcp sport"
    assert "via 192.0.2.10" in host.ip(f"{question} 8080")
    assert "via" not in host.ip(f"{question} 8081")
    assert "mtu lock" in host.ip(f"{question} 8080")


def test_with_two_arms_replies_go_through_the_gateway_address(host, tmp_path):
    before, gateways = snapshot(host), "--gateway=10.9.0.254,10.1.0.254,fd00:1::fe"
    host.ip("route add 198.51.100.0/24 via 10.1.0.1")
    set_up(host, tmp_path, "--interface=eth0", "--vip=192.0.2.10,fd00:2::10", gateways)
    set_up(host, tmp_path, "--vip=eth0=192.0.2.11", gateways, "--mode=dnat", "--port=tcp/80,udp/53")
    for question, answer in [
        ("198.51.100.7 from 192.0.2.10", "via 10.1.0.254 dev eth0"),
        ("2001:db8::7 from fd00:2::10", "via fd00:1::fe dev eth0"),
        ("10.1.0.50 from 192.0.2.10", "192.0.2.10 dev eth0"),
        ("198.51.100.7 from 10.1.0.11 ipproto tcp sport 80", "via 10.1.0.254"),
        ("203.0.113.7 ipproto udp sport 53", "via 10.1.0.254"),
        ("203.0.113.7", "via 10.9.0.1"),
    ]:
        assert answer in host.ip(f"route get {question}"), question
    set_up(host, tmp_path, "--undo")
    host.ip("route delete 198.51.100.0/24")
    assert snapshot(host) == before


@pytest.mark.parametrize(
    ("mode", "sources"),
    [("dsr", ("192.0.2.10", "fd00:2::10")), ("full-nat", ("10.1.0.11", "fd00:1::11"))],
)
def test_egress_to_everywhere_spares_the_primary_network(host, tmp_path, mode, sources):
    host.ip("address add fd00:9::11/64 dev eth1 nodad")
    host.ip("route add default via fd00:9::1")
    host.ip("route add 203.0.113.0/24 via 10.9.0.1")
    before = snapshot(host)
    flags = ["--interface=eth0", "--vip=192.0.2.10,fd00:2::10", f"--mode={mode}"]
    peers = "0.0.0.0/0=10.1.0.254,10.50.0.0/16=10.1.0.254,10.1.0.70=10.1.0.254,::/0=fd00:1::fe"
    set_up(host, tmp_path, *flags, f"--egress={peers}")
    for peer in ("198.51.100.7", "10.50.0.7", "10.1.0.70", "2001:db8::7"):
        gateway, source = ("fd00:1::fe", sources[1]) if ":" in peer else ("10.1.0.254", sources[0])
        route = host.ip(f"route get {peer}")
        assert f"via {gateway} dev eth0" in route
        assert f"src {source} " in route
        assert f"via {gateway} dev eth0" in host.ip(f"route get {peer} from {source}")
    assert "via 10.1.0.254" in host.ip("route get 10.96.0.10 from 10.1.0.11")
    for neighbour in ("10.1.0.50", "10.1.0.50 from 10.1.0.11", "10.9.0.50", "fd00:1::50"):
        assert "via" not in host.ip(f"route get {neighbour}"), neighbour
    for primary in (
        *("10.96.0.10", "192.168.0.5", "169.254.20.10", "203.0.113.7", "fd00:96::a"),
        *("198.51.100.7 from 10.9.0.11", "2001:db8::7 from fd00:9::11"),
    ):
        assert "dev eth1" in host.ip(f"route get {primary}"), primary
    set_up(host, tmp_path, "--undo")
    assert snapshot(host) == before


def test_egress_leaves_the_answers_of_another_vips_udp_server_alone(host, tmp_path):
    set_up(host, tmp_path, "--vip=eth0=192.0.2.11", "--port=udp/53")
    egress = "--egress=198.51.100.0/24=10.1.0.254"
    set_up(host, tmp_path, "--vip=eth0=192.0.2.10", "--port=udp/5060", egress)
    assert "src 192.0.2.10" in host.ip("route get 198.51.100.7 ipproto udp sport 5060")
    assert "src 10.9.0.11" in host.ip("route get 198.51.100.7 ipproto udp sport 53")


@pytest.mark.parametrize("flag", ["--egress", "--route"])
def test_each_path_to_a_multi_homed_peer_has_its_own_vip_and_gateway(host, tmp_path, flag):
    host.ip("address add fd00:9::11/64 dev eth1 nodad")
    before = snapshot(host)
    paths = [
        ("eth0", "192.0.2.10", "10.1.0.254", "198.51.100.7"),
        ("eth1", "192.0.2.20", "10.9.0.254", "203.0.113.7"),
        ("eth0", "fd00:2::10", "fd00:1::fe", "2001:db8:1::7"),
        ("eth1", "fd00:2::20", "fd00:9::fe", "2001:db8:2::7"),
    ]
    flags = [] if flag == "--egress" else ["--egress=0.0.0.0/0,::/0"]
    for interface, vip, gateway, peer in paths:
        flags += [f"--vip={interface}={vip}", f"--gateway={gateway}", f"{flag}={peer}={gateway}"]
    set_up(host, tmp_path, *flags)
    for at, (interface, vip, gateway, peer) in enumerate(paths):
        route = host.ip(f"route get {peer}")
        assert f"via {gateway} dev {interface}" in route
        assert f"src {vip} " in route
        assert f"from {paths[at ^ 1][1]} to {peer} ipproto" in snapshot(host)
    set_up(host, tmp_path, "--undo")
    assert snapshot(host) == before


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--vip 192.0.2.10 --interface eth9", "there is no interface eth9"),
        ("--vip 127.0.0.1 --interface eth0", "cannot be a VIP"),
        ("--vip 192.0.2.10 --interface eth0 --mode dnat", "add --port"),
        ("--vip eth0=192.0.2.10 --mode dnat --port udp/9-5", "runs backwards; write 5-9"),
        ("--undo --interface eth0", "add --vip"),
        ("--vip 192.0.2.10 --interface eth0 --route ::/0=10.1.0.1", "prefix's family"),
        ("--vip eth0=192.0.2.10 --gateway 10.9.0.254", "no gateway address is in an IPv4 subnet"),
        ("--vip eth0=10.1.0.100 --gateway 10.1.0.100", "cannot be a gateway"),
        ("--vip eth0=192.0.2.10 --egress 198.51.100.0/24", "needs the balancer's gateway"),
        ("--vip eth0=192.0.2.10 --egress ::/0=fd00:1::fe", "has no way to the balancer"),
    ],
)
def test_wrong_flags_change_nothing(host, tmp_path, flags, words):
    set_up(host, tmp_path, "--vip", "192.0.2.99", "--interface", "eth0")
    before = snapshot(host)
    command = [binary("sidelane-control"), "host", "--state-dir", tmp_path, *flags.split()]
    with host.entered():
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert words in done.stderr
    assert snapshot(host) == before
