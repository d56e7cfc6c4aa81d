"""Two replicas with two arms each: connections in both directions outlast what befalls one."""

import socket
from functools import partial

import pytest

from rig import wait_for
from rig.arms import GATEWAYS, INTERFACES, MODES, NAT_ADDRESSES, PEERS, TwoArms, vips
from rig.crowd import Crowd
from rig.echo import Tcp, Udp
from rig.lab import Lab, family
from rig.replicas import sync

# Flows of each protocol, for each service inbound and for each backend outbound.
EACH = 2
MONITOR = "127.0.0.1:9464"
FAULTS = [(arm, how) for arm in INTERFACES for how in ("unplugged", "cut")]


@pytest.fixture(scope="module")
def site():
    with Lab() as lab:
        yield TwoArms(lab)


def is_ready(replica):
    return replica.host.http_get(MONITOR, "/readyz")[0] == 200


def ping(host, address):
    """Returns on an answer."""
    host.sysctl("ipv4/ping_group_range", "0 0")
    protocol, kind = (socket.IPPROTO_ICMPV6, 128) if ":" in address else (socket.IPPROTO_ICMP, 8)
    asker = host.socket(family(address), socket.SOCK_DGRAM, protocol)
    asker.sendto(bytes([kind]) + bytes(7), (address, 0))
    asker.recv(100)


class Pair:
    """The replicas, and the connections through them."""

    def __init__(self, site, announce, modes, **settings):
        self.site, self.announce, self.modes, self.settings = site, announce, modes, settings
        self.replicas = site.replicas
        self.vips = [vip for mode in modes for vip in vips(mode, announce)]
        self.crowds = {}
        for mode in modes:
            for kind in (Tcp, Udp):
                inbound = Crowd(partial(kind, site.client), vips(mode, announce))
                self.crowds[mode, kind.__name__, "client"] = inbound
                for host in site.pools[mode].values():
                    self.crowds[mode, kind.__name__, host.name] = Crowd(partial(kind, host), PEERS)
        self.each = 0

    def __enter__(self):
        self.site.route_backends(self.announce)
        self.site.router.ip("neighbor flush all")
        for replica in self.replicas:
            self.start(replica)
        return self

    def __exit__(self, *_):
        for crowd in self.crowds.values():
            crowd.keep_only([])
        for replica in self.replicas:
            replica.balancer.kill()
            if replica.bird:
                replica.bird.kill()

    def start(self, replica):
        config = self.site.config(replica, self.announce, self.modes, **self.settings)
        replica.balancer = replica.host.start_balancer(config, arguments=["--metrics", MONITOR])
        if self.announce == "bgp":
            replica.start_bird()

    def settle(self, present):
        """Until these are ready, agree on the owners, and alone attract the traffic."""
        elected = {*GATEWAYS, *NAT_ADDRESSES, *(self.vips if self.announce == "arp" else [])}

        def has_settled():
            if any(not is_ready(each) for each in present):
                return False
            rows = [row for each in present for row in each.balancer.get("owners")]
            held = sorted(row["address"] for row in rows if row["state"] == "owner")
            return held == sorted(elected) and all(
                row["state"] != "listening" and not row["reason"] for row in rows
            )

        wait_for(has_settled, f"replicas {[each.number for each in present]} to have everything")
        if self.announce == "bgp":
            self.site.wait_for_routes(present, self.vips)

    def gateway(self):
        def owner():
            return next((it for it in self.replicas if GATEWAYS[0] in it.balancer.held()), None)

        return wait_for(owner, "an owner of the gateway address")

    def others(self, replica):
        return [each for each in self.replicas if each is not replica]

    def connect_more(self):
        """A UDP flow's first datagram is sent only once. Under ECMP, half of the answers to egress
        reach the replica that is not the gateway."""
        self.each += EACH
        for crowd in self.crowds.values():
            crowd.fill_to(self.each)

    def wait_for_copies(self):
        def flows(replica):
            rows = replica.balancer.get("connections")
            return {(row["protocol"], row["client"], row["vip"], row["backend"]) for row in rows}

        def have_all():
            first, second = map(flows, self.replicas)
            return first == second and len(first) >= self.each * len(self.crowds)

        wait_for(have_all, "both replicas to have all flows")

    def check(self):
        for name, crowd in self.crowds.items():
            assert crowd.roll_call() == [], name

    def check_sources(self):
        for mode in self.modes:
            for host in self.site.pools[mode].values():
                flows = [Udp(host, peer) for peer in PEERS]
                assert [it.exchange()[0].address for it in flows] == vips(mode, self.announce)

    def break_arm(self, arm, how):
        victim = self.gateway()
        self.wait_for_copies()
        with self.site.broken(victim, arm, how):
            self.settle(self.others(victim))
            wait_for(lambda: not is_ready(victim), "the replica to turn unready")
            self.check()
        self.settle(self.replicas)
        self.check()

    def restart_each(self):
        for replica in self.replicas:
            # These are too young to have been copied as a matter of course.
            self.connect_more()
            assert replica.balancer.stop() == 0
            self.check()
            self.start(replica)
            self.settle(self.replicas)
            self.check()

    def kill_gateway(self):
        victim = self.gateway()
        self.wait_for_copies()
        victim.balancer.kill()
        self.settle(self.others(victim))
        self.check()


@pytest.mark.parametrize(
    ("announce", "faults"),
    [
        pytest.param("arp", [("outside", "unplugged")], id="arp"),
        pytest.param("bgp", [("inside", "cut")], id="bgp"),
        pytest.param("arp", FAULTS, id="arp-all", marks=pytest.mark.full),
        pytest.param("bgp", FAULTS, id="bgp-all", marks=pytest.mark.full),
    ],
)
def test_no_connection_breaks_in_either_direction(site, tmp_path, announce, faults):
    modes = [mode for mode in MODES if (mode, announce) != ("dnat", "bgp")]
    with Pair(site, announce, modes, sync=sync(site.replicas, tmp_path)) as pair:
        pair.settle(pair.replicas)
        pair.check_sources()
        pair.connect_more()
        for arm, how in faults:
            pair.break_arm(arm, how)
        pair.restart_each()
        pair.kill_gateway()
        pair.connect_more()


def test_without_sync_the_vips_of_egress_go_with_the_gateways(site):
    with Pair(site, "arp", ["dsr"]) as pair:
        pair.settle(pair.replicas)
        together = {*GATEWAYS, *pair.vips}
        wait_for(lambda: together <= pair.gateway().balancer.held(), "one owner of them all")
        owner = pair.gateway()
        rows = owner.balancer.get("owners")
        assert [row["address"] for row in rows if row["role"] == "gateway"] == GATEWAYS
        pair.check_sources()
        backend, _ = site.pools["dsr"].values()
        for gateway in GATEWAYS:
            ping(backend, gateway)

        owner.balancer.kill()
        [heir] = pair.others(owner)
        pair.settle([heir])
        mac = heir.host.mac(INTERFACES["inside"])
        known = partial(site.neighbors, backend)
        wait_for(lambda: all(known()[it].get("lladdr") == mac for it in GATEWAYS), "announcements")
        assert "router" in known()[GATEWAYS[1]]
        pair.check_sources()
