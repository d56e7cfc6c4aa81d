"""ARP and NDP against the kernel's, with the frames read by scapy."""

import socket
from collections import Counter

import pytest
from scapy.layers.inet6 import ICMPv6ND_NA
from scapy.layers.l2 import ARP, Ether

from rig import wait_for
from rig.echo import Tcp, Udp, are_alive, wait_for_answer

OTHER_MAC = "02:00:00:00:77:01"


class Tap:
    """Collects what the balancer's interface sends to the switch."""

    def __init__(self, site):
        self.socket = site.lab.switch.tap(site.lab.cable(site.machine))
        self.socket.setblocking(False)
        self.seen = []

    def frames(self):
        try:
            while True:
                frame, (_, _, kind, *_) = self.socket.recvfrom(65536)
                if kind != socket.PACKET_OUTGOING:
                    self.seen.append(Ether(frame))
        except BlockingIOError:
            return self.seen

    def announced(self):
        frames = self.frames()
        arp = [f[ARP].psrc for f in frames if ARP in f and f[ARP].psrc == f[ARP].pdst]
        return Counter(arp + [f[ICMPv6ND_NA].tgt for f in frames if ICMPv6ND_NA in f])


def test_addresses_are_announced_at_start_and_when_the_link_returns(site):
    everything = {*site.vips, *site.addresses(2)}
    tap = Tap(site)
    balancer = site.machine.start_balancer(site.config())
    wait_for(lambda: set(tap.announced()) == everything, "announcements")
    # Each is sent three times. What comes after that is owed to the link.
    wait_for(lambda: min(tap.announced().values()) >= 3, "the repeats")

    site.machine.ip("link set eth0 down")
    balancer.wait_for_link(up=False)
    tap = Tap(site)
    site.machine.ip("link set eth0 up")
    wait_for(lambda: set(tap.announced()) == everything, "announcements after the link's return")
    assert wait_for_answer(site.client, site.vips[0])


def test_every_frame_leaves_with_the_ports_own_source_mac(site):
    tap = Tap(site)
    site.machine.start_balancer(site.config())
    for vip in site.vips:
        Tcp(site.client, vip).echo(b"hello")
        Udp(site.client, vip).ask()
        site.client.run("ping", "-c1", "-W10", vip)
    frames = tap.frames()
    kinds = {layer.__name__ for frame in frames for layer in frame.layers()}
    assert kinds >= {"ARP", "TCP", "UDP", "ICMP", "ICMPv6ND_NS", "ICMPv6ND_NA", "ICMPv6EchoReply"}
    assert {frame.src for frame in frames} == {site.machine.mac()}


def test_a_network_can_have_a_mac_of_its_own(site):
    site.machine.start_balancer(site.config(networks=[site.network(mac=OTHER_MAC)]))
    for vip in site.vips:
        assert Tcp(site.client, vip).echo(b"hello") == b"hello"
        assert OTHER_MAC in site.client.ip(f"neighbor show {vip}")
    wait_for(
        lambda: "promiscuity 1" in site.machine.run("ip", "-d", "link", "show", "eth0"),
        "promiscuous mode",
    )


@pytest.mark.parametrize("announces", [True, False], ids=["announced", "silent"])
def test_a_backends_new_mac_is_noticed(site, announces):
    balancer = site.machine.start_balancer(site.config(services=[site.service("red")]))
    connections = [Tcp(site.client, vip) for vip in site.vips]
    red = site.servers["red"]
    red.sysctl("ipv4/conf/eth0/arp_notify", int(announces))
    red.sysctl("ipv6/conf/eth0/ndisc_notify", int(announces))
    red.ip(f"link set eth0 address {OTHER_MAC}")

    def macs():
        rows = balancer.get("neighbors")
        return {row["mac"] for row in rows if row["address"] in site.addresses(11)}

    wait_for(lambda: macs() == {OTHER_MAC}, "the new MAC", timeout=60)
    assert are_alive(connections)


def test_a_first_packet_waits_for_its_backend_to_be_resolved(site):
    red = site.servers["red"]
    red.ip("link set eth0 arp off")
    balancer = site.machine.start_balancer(site.config(services=[site.service("red")]))
    flow = Udp(site.client, site.vips[0])
    flow.socket.send(b"early")
    wait_for(lambda: balancer.totals()["held"] == 1, "the packet to be held")
    red.ip("link set eth0 arp on")
    assert flow.socket.recv(100).endswith(b"early")
