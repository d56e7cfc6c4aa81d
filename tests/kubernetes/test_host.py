"""`sidelane-control host`, on plain namespaces."""

import subprocess

import pytest

from rig import binary, wait_for
from rig.kubernetes.setup import set_up, snapshot
from rig.lab import Lab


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
    set_up(host, tmp_path, *flags, "192.0.2.11")
    assert "192.0.2.10" not in snapshot(host)
    set_up(host, tmp_path, "--undo")
    assert snapshot(host) == before
    assert not list(tmp_path.iterdir())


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
    question = "route get 10.1.0.50 from 10.1.0.11 ipproto tcp sport"
    assert "via 192.0.2.10" in host.ip(f"{question} 8080")
    assert "via" not in host.ip(f"{question} 8081")
    assert "mtu lock" in host.ip(f"{question} 8080")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--vip 192.0.2.10 --interface eth9", "there is no interface eth9"),
        ("--vip 127.0.0.1 --interface eth0", "cannot be a VIP"),
        ("--vip 192.0.2.10 --interface eth0 --mode dnat", "add --port"),
        ("--vip 192.0.2.10 --interface eth0 --route ::/0=10.1.0.1", "prefix's family"),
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
