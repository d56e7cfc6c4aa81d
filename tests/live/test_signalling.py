"""freeDiameter and osmo-stp over multi-homed SCTP, across two arms, while a replica is killed.

The peer and the backends are in one guest. The router and the replicas are outside it.
"""

import socket
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest
from scapy.layers.l2 import Ether
from scapy.layers.sctp import SCTP, SCTPChunkAbort, SCTPChunkHeartbeatAck, SCTPChunkInitAck

import rig
from live.telco_cases import cases
from rig import guest, sctp, signalling
from rig.carrier import BACKENDS, SEGMENTS, WAYS, Carrier, Ends
from rig.lab import Lab
from rig.replicas import wait_for_agreement
from rig.signalling import DIAMETER_PORT, M3UA_PORT, REALM

MME_PORT = 3869
ECHO_PORT = 7
IS_ACTIVE = "State Change:AS Active"
UNDER_BGP = [("dsr", "bgp"), ("full-nat", "bgp")]
PORTS = [{"protocol": "sctp", "port": port} for port in (DIAMETER_PORT, M3UA_PORT)]


def wait_for(condition, what):
    # Asking costs the guest the time in which it would do the work.
    rig.wait_for(lambda: condition() or time.sleep(0.2), what, guest.PATIENCE)


class Site(Carrier):
    def __init__(self, lab):
        super().__init__(lab)
        self.switch = lab.switch
        # Before the boot, or the guest's clock might find them not valid yet.
        self.credentials = {name: signalling.credentials(name) for name in ("dra", "hss", "mme")}
        self.guest = guest.Guest(lab.switch, cards=len(SEGMENTS))
        lab.switch.ip(*(f"link set tap{card} master {it}" for card, it in enumerate(SEGMENTS)))
        self.ends = self.guest.call(Ends.in_guest)
        self.peer, self.backends = self.ends.peer, self.ends.backends
        for host in (self.peer, *self.backends.values()):
            self.guest.call(sctp.hurry, host)

    def associations(self, host):
        return self.guest.call(sctp.associations, host)

    @contextmanager
    def watching(self, segment):
        """Gives a function for the SCTP frames that have entered the guest since it last ran."""

        def arrived():
            frames = []
            with suppress(BlockingIOError):
                while True:
                    data, (_, _, direction, *_) = tap.recvfrom(2000)
                    if direction == socket.PACKET_OUTGOING and SCTP in (frame := Ether(data)):
                        frames.append(frame)
            return frames

        with self.switch.tap(f"tap{SEGMENTS.index(segment)}") as tap:
            tap.setblocking(False)
            yield arrived

    def wait_for_heartbeats(self, version, count):
        """Until both ends of so many associations have a heartbeat answered on each path."""
        with ExitStack() as stack:
            watches = {it: stack.enter_context(self.watching(it)) for it in SEGMENTS}
            answered = {it: set() for it in SEGMENTS}

            def all_are():
                for segment, arrived in watches.items():
                    acks = (it for it in arrived() if SCTPChunkHeartbeatAck in it)
                    answered[segment] |= {(it.payload.src, it[SCTP].tag) for it in acks}
                return all(len({tag for _, tag in it}) >= count for it in answered.values())

            try:
                wait_for(all_are, "heartbeats on both paths")
            finally:
                print("Heartbeats were answered:", answered)
        for way in WAYS:
            assert {source for source, _ in answered[f"far-{way.name}"]} == {way.vips[version]}


@pytest.fixture(scope="module")
def site():
    with Lab() as lab:
        yield Site(lab)


@pytest.fixture
def serving(site, mode, announce):
    site.ends.prepare(mode, PORTS)
    with site.serving(mode, announce, PORTS):
        yield


@pytest.fixture
def start(site, serving):
    """Starts a program in the guest, for this test."""
    started = []

    def start(function, *arguments, **named):
        started.append(site.guest.call(function, *arguments, **named))
        return started[-1]

    yield start
    for program in started:
        print(program.log)
        program.kill()
    hosts = (site.peer, *site.backends.values())
    wait_for(lambda: not any(site.guest.call(sctp.paths, it) for it in hosts), "all to end")


def wait_for_log(program, text):
    wait_for(lambda: text in program.log or program.check_alive(), repr(text))


def addresses_of(mode, version):
    """The VIPs, the peer's addresses, and what each backend binds."""
    bound = {name: [way.bound(mode, version, name) for way in WAYS] for name in BACKENDS}
    return [way.vips[version] for way in WAYS], [way.far(version) for way in WAYS], bound


@cases(usual=("dsr", "arp", 6))
def test_diameter_is_dialled_from_each_side(site, start, mode, version):
    vips, peers, bound = addresses_of(mode, version)

    def node(host, name, own, **more):
        return start(signalling.start_diameter, host, name, site.credentials[name], own, **more)

    hss = node(site.peer, "hss", peers)
    # The backends are one Diameter node to their peers.
    red = node(site.backends["red"], "dra", bound["red"], dials=("hss", peers))
    green = node(site.backends["green"], "dra", bound["green"])
    mme = node(site.peer, "mme", peers, port=MME_PORT, dials=("dra", vips))

    def is_open(program, name):
        program.check_alive()
        changes = [it for it in program.log.splitlines() if "'STATE_" in it and name in it]
        return bool(changes) and "-> 'STATE_OPEN'" in changes[-1]

    def all_open():
        dialled = is_open(red, "hss") and is_open(hss, "dra")
        return dialled and is_open(mme, "dra") and (is_open(red, "mme") or is_open(green, "mme"))

    wait_for(all_open, "both connections to open")
    before = site.associations(site.peer)
    inbound, outbound = sorted(before, key=lambda it: it.port == DIAMETER_PORT)
    assert inbound.peer_port == DIAMETER_PORT
    [own] = [it for it in site.associations(site.backends["red"]) if it.port != DIAMETER_PORT]
    assert (outbound.peer_port, own.peers) == (own.port, set(peers))
    assert inbound.peers == outbound.peers == set(vips)
    site.wait_for_heartbeats(version, count=2)

    site.kill_carrier(version)
    site.wait_for_heartbeats(version, count=2)
    assert site.associations(site.peer) == before
    # A node that stops tells its peers.
    for backend in (red, green):
        backend.popen.terminate()
    for peer in (hss, mme):
        wait_for_log(peer, f"'dra.{REALM}' sent a DPR")


class Pair:
    """An active and a standby application server, which dial from the service's port."""

    def __init__(self, site, start, mode, version):
        self.site, self.version = site, version
        self.vips, peers, bound = addresses_of(mode, version)

        def server(name):
            return start(signalling.start_stp, site.backends[name], bound[name], peers, dials=True)

        gateway = start(signalling.start_stp, site.peer, peers, self.vips, dials=False)
        wait_for_log(gateway, "Available via telnet")
        self.active = server("red")
        self.link = self.wait_for_link(self.active)
        wait_for_agreement(site.replicas, 1)
        self.standby = server("green")
        self.wait_for_refusal()

    def wait_for_link(self, server):
        wait_for_log(server, IS_ACTIVE)
        [link] = self.site.associations(self.site.peer)
        assert (link.peers, link.peer_port) == (set(self.vips), M3UA_PORT)
        self.site.wait_for_heartbeats(self.version, count=1)
        return link

    def wait_for_refusal(self):
        with self.site.watching("inside-a") as one, self.site.watching("inside-b") as two:
            wait_for(lambda: any(SCTPChunkAbort in it for it in one() + two()), "an ABORT")
        assert self.site.associations(self.site.peer) == [self.link]
        assert IS_ACTIVE not in self.standby.log


@cases(usual=("full-nat", "bgp", 4))
def test_a_standby_gets_the_m3ua_link_when_the_active_stops(site, start, mode, version):
    pair = Pair(site, start, mode, version)
    survivor = site.kill_carrier(version).balancer
    site.wait_for_heartbeats(version, count=1)
    pair.wait_for_refusal()
    wait_for(lambda: survivor.drops("source_port_in_use"), "the refusal to be counted")

    pair.active.popen.terminate()
    wait_for(lambda: not site.guest.call(sctp.paths, site.backends["red"]), "its link to end")
    refused = survivor.drops("source_port_in_use")
    pair.wait_for_link(pair.standby)
    assert survivor.drops("source_port_in_use") == refused


@cases(settings=UNDER_BGP)
def test_a_standby_gets_the_m3ua_link_when_the_active_is_cut_off(site, start, mode, version):
    """Nothing closes the association, so to the gateway's kernel it restarts."""
    pair = Pair(site, start, mode, version)
    site.ends.plug("red", False)
    try:
        pair.wait_for_link(pair.standby)
    finally:
        pair.active.kill()
        site.ends.plug("red", True)


@cases(settings=UNDER_BGP)
def test_ecmp_takes_the_answer_to_an_init_to_either_replica(site, serving, mode, version):
    """All INITs leave through the gateway's owner."""
    vips, peers, bound = addresses_of(mode, version)
    # The servers of earlier cases stay.
    port = ECHO_PORT + 10 * version + (mode == "dsr")
    site.guest.call(sctp.serve, site.peer, peers, port)
    opened, replicas = [], set()

    def both_have_answered():
        opened.append(
            site.guest.call(sctp.Sctp, site.backends["red"], peers[0], port, bound["red"])
        )
        replicas.update(it.src for it in arrived() if SCTPChunkInitAck in it)
        return len(replicas) == 2 and len(opened) >= 8

    with site.watching("inside-a") as arrived:
        wait_for(both_have_answered, "an INIT ACK through each replica")
    assert {it.greeting.address for it in opened} == {vips[0]}
    site.wait_for_heartbeats(version, len(opened))
    site.kill_carrier(version)
    site.wait_for_heartbeats(version, len(opened))
    for association in opened:
        assert association.echo(b"ping") == b"ping"
        association.close()
    wait_for(lambda: not site.associations(site.peer), "the associations to end")
