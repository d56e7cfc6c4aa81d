"""Offloads that break a kernel interface are named at start, with a remedy that works."""

import re

import pytest

from rig.echo import Udp


def remedy(balancer, words):
    """The command that the warning with these words gives."""
    return re.search(f"WARN .*{words}.*`(.*)`", balancer.log)[1]


def test_a_veth_peer_that_leaves_checksums_unfinished_is_warned_of(site):
    site.client.run("ethtool", "-K", "eth0", "tx", "on")
    balancer = site.machine.start_balancer(site.config())
    flow = Udp(site.client, site.vips[0])
    flow.socket.settimeout(1)
    with pytest.raises(TimeoutError):
        flow.ask()

    site.client.run(*remedy(balancer, "eth0 is a veth").replace("IFACE", "eth0").split())
    assert Udp(site.client, site.vips[0]).ask() in site.servers


def test_an_interface_that_merges_segments_is_warned_of(site):
    site.machine.run("ethtool", "-K", "eth0", "gro", "on")
    balancer = site.machine.start_balancer(site.config())
    site.machine.run(*remedy(balancer, "eth0 merges").split())
    balancer.stop()
    assert "merges" not in site.machine.start_balancer(site.config()).log
