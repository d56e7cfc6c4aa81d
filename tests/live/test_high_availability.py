"""Thousands of connections through all that can happen to replicas behind a router's ECMP."""

import signal
import socket
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial

import pytest
from scapy.layers.l2 import Ether
from scapy.layers.sctp import SCTP

from rig import annex, guest, wait_for
from rig.addressing import addresses
from rig.crowd import Crowd
from rig.echo import PORT, Tcp, Udp
from rig.lab import Lab
from rig.replicas import partitioned, sync, wait_for_agreement, wait_for_state
from rig.routed import VIPS, Routed

# So many more of each are opened during the partition.
MORE = 100
# The associations whose paths are looked at.
SPLIT = 60
BACKENDS = [f"b{number}" for number in range(16)]
SO_RCVBUFFORCE = 33


@pytest.fixture(scope="module")
def site():
    with Lab() as lab:
        site = Routed(lab)
        for _ in BACKENDS:
            site.add_backend()
        for _ in range(4):
            site.add_replica()
        site.guest, site.annex = annex.build(lab, len(BACKENDS))
        yield site


def signalling(backends):
    return {
        "name": "signalling",
        "vips": VIPS,
        "ports": [{"protocol": "sctp", "port": annex.PORT}],
        "multihoming": True,
        "backends": [
            {"name": name, "addresses": addresses(annex.FIRST_BACKEND + BACKENDS.index(name))}
            for name in backends
        ],
    }


class Story:
    """`breaks` has the connections to surviving backends that broke, by chapter and protocol."""

    def __init__(self, site, size, **settings):
        self.size = size
        self.site, self.settings, self.has_sync = site, settings, "sync" in settings
        *self.replicas, self.spare = site.replicas
        self.backends, self.each = BACKENDS[:10], 0
        self.breaks = defaultdict(list)
        # UDP comes last, since a flow of one datagram is forgotten after a minute.
        self.crowds = {
            "sctp": site.annex.crowd(),
            "tcp": Crowd(partial(Tcp, site.client), VIPS),
            "udp": Crowd(partial(Udp, site.client), VIPS),
        }

    def __enter__(self):
        for replica in self.replicas:
            self.start(replica)
        self.site.wait_for_routes(self.replicas)
        return self

    def __exit__(self, *_):
        for crowd in self.crowds.values():
            crowd.keep_only([])
        for replica in self.replicas:
            replica.balancer.kill()
        self.site.wait_for_routes([])

    def services(self):
        ports = [{"protocol": protocol, "port": PORT} for protocol in ("tcp", "udp")]
        return [self.site.service(*self.backends, ports=ports), signalling(self.backends)]

    def start(self, replica):
        networks = [replica.network(bfd_interval="1s")]
        replica.start(replica.config(*self.services(), networks=networks, **self.settings))

    def set_backends(self, backends):
        self.backends = backends
        for crowd in self.crowds.values():
            crowd.keep_only(backends)
        for replica in self.replicas:
            for service in self.services():
                replica.balancer.put_service(service)

    def fill_to(self, each):
        self.each = each
        for crowd in self.crowds.values():
            # In parts, since the guest has only so long to answer each call.
            for count in range(MORE, each + 1, MORE):
                crowd.fill_to(count)
        # Only a datagram in a later second makes a flow outlast a slow guest's next minute.
        later = time.monotonic() + 1
        wait_for(lambda: time.monotonic() > later, "the next second")
        self.check("confirm", ["udp"])

    def check(self, chapter, protocols=("tcp", "udp", "sctp")):
        for protocol in protocols:
            self.breaks[chapter, protocol] += self.crowds[protocol].roll_call()
            assert not (self.has_sync and self.breaks[chapter, protocol]), (chapter, protocol)

    def settle(self, chapter):
        self.site.wait_for_routes(self.replicas)
        self.check(chapter)
        if self.has_sync:
            # An association has a path, two tags and two addresses at the least.
            wait_for_agreement(self.replicas, (1 + 1 + 5) * self.each)

    def begin(self):
        self.fill_to(self.size)
        self.settle("begin")

    def change_backends_and_kill(self):
        self.set_backends(BACKENDS[3:13])
        self.fill_to(self.size)
        self.set_backends(BACKENDS[3:])
        self.settle("replace 3 of 10 backends, and scale up")

        self.replicas.pop(0).balancer.kill()
        self.settle("kill a replica")

    def go_on(self):
        self.replicas.append(self.spare)
        self.start(self.spare)
        self.check("add a replica", ["tcp", "udp"])
        self.settle("add a replica")

        # Both sides take new flows, which only the healing can tell the other of.
        lonely, other, _ = self.replicas
        with partitioned(lonely):
            if self.has_sync:
                wait_for_state(other, lonely, "down")
            self.fill_to(self.each + MORE)
            self.check("partition", ["tcp", "udp"])
        self.settle("heal")
        self.set_backends(BACKENDS)

        for replica in self.replicas:
            replica.balancer.popen.send_signal(signal.SIGTERM)
            self.check("restart all", ["tcp", "udp"])
            assert replica.balancer.wait() == 0
            self.start(replica)
            self.check("restart all", ["tcp", "udp"])
            self.settle("restart all")


def replicas_by_association(tap):
    """The MACs to which the router has sent associations of which it has seen both paths."""
    paths = defaultdict(dict)
    with suppress(BlockingIOError):
        while True:
            data, (_, _, direction, *_) = tap.recvfrom(2000)
            if direction == socket.PACKET_OUTGOING and SCTP in (frame := Ether(data)):
                paths[frame[SCTP].sport][frame.payload.dst] = frame.dst
    return [set(each.values()) for each in paths.values() if len(each) == 2]


def wait_for_paths(site, count):
    def all_work():
        # Asking costs the guest the time in which it would probe them.
        return site.annex.working_paths() == 2 * count or time.sleep(0.5)

    wait_for(all_work, "both paths of all to work", guest.PATIENCE)


def open_with_split_paths(site, crowd, least):
    """At least so many associations must have their two paths through different replicas."""
    with site.router.tap() as tap:
        tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 24)
        crowd.fill_to(SPLIT)
        wait_for_paths(site, SPLIT)
        tap.setblocking(False)
        assert sum(len(macs) == 2 for macs in replicas_by_association(tap)) >= least


@pytest.mark.parametrize("each", [200, pytest.param(1000, marks=pytest.mark.full)])
def test_no_connection_to_a_surviving_backend_breaks(site, tmp_path, each):
    with Story(site, each, sync=sync(site.replicas, tmp_path)) as story:
        # Two thirds, by chance.
        open_with_split_paths(site, story.crowds["sctp"], least=20)
        story.begin()
        wait_for_paths(site, each)
        story.change_backends_and_kill()
        story.go_on()
        wait_for_paths(site, each + MORE)


def test_associations_under_nat_have_their_paths_through_two_replicas(site, tmp_path):
    replicas, crowd = site.replicas[:2], site.annex.crowd()
    sources = [*addresses(50), *addresses(51)]
    service = signalling(BACKENDS[:4]) | {"mode": "full-nat"}
    service["ports"][0]["target_port"] = annex.TARGET_PORT

    def start(replica):
        networks = [replica.network(bfd_interval="1s", nat_addresses=sources)]
        replica.start(replica.config(service, networks=networks, sync=sync(replicas, tmp_path)))

    def expect(present):
        site.wait_for_routes(present)
        share = len(sources) // len(present)
        wait_for(lambda: all(len(each.balancer.held()) == share for each in present), "the sources")
        assert crowd.roll_call() == []

    try:
        for replica in replicas:
            start(replica)
        expect(replicas)
        # Half, by chance.
        open_with_split_paths(site, crowd, least=10)
        assert crowd.roll_call() == []
        # Two paths, two tags, two addresses, and two legs with their ways back.
        wait_for_agreement(replicas, 10 * SPLIT)
        replicas[0].balancer.kill()
        expect(replicas[1:])
        start(replicas[0])
        expect(replicas)
        assert replicas[1].balancer.stop() == 0
        expect(replicas[:1])
        wait_for_paths(site, SPLIT)
    finally:
        crowd.keep_only([])
        for replica in replicas:
            replica.balancer.kill()
        site.wait_for_routes([])


@pytest.mark.full
def test_without_sync_the_same_run_breaks_connections(site):
    """It ends where the run with sync would have failed."""
    with Story(site, size=300) as story:
        story.begin()
        story.change_backends_and_kill()
    broken = {where: len(faults) for where, faults in story.breaks.items() if faults}
    print(broken)
    for protocol in story.crowds:
        assert not story.breaks["begin", protocol]
        assert len(story.breaks["kill a replica", protocol]) >= 10, broken
