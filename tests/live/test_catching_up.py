"""A replica that lacks its peer's flows leaves the traffic to it, for as long as that lives."""

from contextlib import contextmanager

import pytest

from rig import wait_for
from rig.echo import Tcp, are_alive
from rig.flat import Flat
from rig.replicas import LACKS_FLOWS, partitioned, paused, wait_for_agreement
from rig.threads import frozen

# Longer packets hold a snapshot, and shorter ones the handshake and the greetings.
SNAPSHOT_BYTES = 1000


class Pair(Flat):
    """Under full-nat, a connection breaks at any replica that lacks its record."""

    def __init__(self, lab, directory):
        super().__init__(lab, replicas=2, pairs=4)
        self.pin_cache()
        self.sources = [address for host in (50, 51) for address in self.addresses(host)]
        self.everything = self.vips + self.sources
        self.secret = directory / "secret"
        self.secret.write_text("the secret of both replicas")
        self.connections = []

    def start(self, replica):
        more = {"network": {"nat_addresses": self.sources}, "connections": 1000}
        service = self.service(mode="full-nat")
        replica.start_with_sync(self.secret, service, arguments=["--metrics", ":9464"], **more)

    def connect(self, each):
        self.connections += [Tcp(self.client, vip) for vip in self.vips for _ in range(each)]

    def connect_through(self, survivor):
        self.settle([survivor], self.everything)
        self.wait_for_cache(dict.fromkeys(self.vips, survivor.mac))
        self.connect(2)

    def expect(self, *owners):
        def is_shared_out():
            shares = self.settle(owners, self.everything)
            return set(shares.values()) == {owner.mac for owner in owners}

        wait_for(is_shared_out, "each to own some addresses")
        assert are_alive(self.connections)

    def expect_to_defer(self, replica, to):
        def defers():
            rows = replica.balancer.get("owners")
            views = {(row.get("reason"), *(each["mac"] for each in row["owners"])) for row in rows}
            return views == {(LACKS_FLOWS, to.mac)}

        wait_for(defers, "it to leave all addresses to its peer")
        self.expect(to)
        assert not replica.held()
        wait_for(lambda: readiness(replica) == (503, f"{LACKS_FLOWS}\n"), "it to be unready")


def readiness(replica):
    return replica.host.http_get("127.0.0.1:9464", "/readyz")


@pytest.fixture
def pair(lab, tmp_path):
    return Pair(lab, tmp_path)


def test_a_joiner_that_is_cut_off_in_its_snapshot_stays_out_and_dials_again(pair):
    first, second = pair.replicas
    pair.start(first)
    pair.expect(first)
    pair.connect(20)

    with partitioned(second, longer_than=SNAPSHOT_BYTES, resets=True):
        pair.start(second)
        second.balancer.wait_for_log("is down")
        pair.expect_to_defer(second, to=first)
    pair.expect(first, second)
    wait_for(lambda: readiness(second)[0] == 200, "readiness")

    # It hears its peer on the link, and can't reach it at all.
    assert second.balancer.stop() == 0
    with partitioned(second):
        pair.start(second)
        second.balancer.wait_for_log("is down")
        pair.expect_to_defer(second, to=first)

        # With nobody better, it serves whoever connects anew.
        first.balancer.kill()
        pair.connections.clear()
        pair.expect(second)
        pair.connect(1)
        wait_for(lambda: readiness(second)[0] == 200, "readiness")


def test_a_replica_that_was_away_takes_its_addresses_back_only_with_their_flows(lab, pair):
    first, second = pair.replicas
    for replica in pair.replicas:
        pair.start(replica)
    pair.expect(first, second)
    pair.connect(1)
    wait_for_agreement(pair.replicas, len(pair.connections))
    [worker] = second.balancer.get("status")["workers"]

    @contextmanager
    def unplugged():
        lab.switch.ip(f"link set {lab.cable(second.host)} down")
        yield
        lab.switch.ip(f"link set {lab.cable(second.host)} up")

    stuck = frozen(second.balancer, f"worker-{worker['core']}")
    for absence in (paused(second), stuck, unplugged()):
        with partitioned(second):
            with absence:
                pair.connect_through(first)
            pair.expect_to_defer(second, to=first)
        pair.expect(first, second)
        wait_for_agreement(pair.replicas, len(pair.connections))

    # Nothing delays it now, and the flows are too young to have been copied as a matter of course.
    with paused(second):
        pair.connect_through(first)
    assert are_alive(pair.connections)
    pair.expect(first, second)
