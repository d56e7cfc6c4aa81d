"""The kernel's TCP and UDP across many deaths of the balancer."""

import itertools
import random
import signal
import socket
import threading
import time
from contextlib import suppress
from http.client import HTTPException

from rig import echo, wait_for
from rig.echo import Tcp, Udp, are_alive
from rig.site import SERVERS

ROUNDS = 16
FLOWS = 12
TARGET_PORT = 8080


def services(site, *servers):
    ports = [{"protocol": it, "port": 80, "target_port": TARGET_PORT} for it in ("tcp", "udp")]
    nat = {"name": "nat", "mode": "full-nat", "vips": site.addresses(101), "ports": ports}
    return [site.service(*servers), site.service(*servers, **nat)]


def scratch(site, number):
    """A service whose every version takes new ids, and fills much of the journal."""
    mac = "02:00:00:00:99:99"
    backends = [{"name": f"{number}-{index:04000}", "mac": mac} for index in range(4)]
    return site.service(name="scratch", vips=site.addresses(102), backends=backends)


class Unrest:
    """Changes the configuration and opens flows as fast as it can, until the balancer dies."""

    def __init__(self, site):
        self.site = site
        self.numbers = itertools.count(1)
        self.sent = self.acknowledged = 0

    def start(self, balancer):
        self.thread = threading.Thread(target=self.run, args=(balancer,))
        self.thread.start()

    def run(self, balancer):
        with suppress(OSError, HTTPException):
            wait_for(lambda: balancer.check_alive() or "forwarding" in balancer.log, "a start")
            while True:
                self.sent = next(self.numbers)
                balancer.put_service(scratch(self.site, self.sent))
                self.acknowledged = self.sent
                for vip in (self.site.addresses(101)[0], self.site.addresses(102)[0]) * 5:
                    with self.site.client.entered(), socket.socket(type=socket.SOCK_DGRAM) as new:
                        new.sendto(b"new", (vip, echo.PORT))


def greeting(flow):
    """Tries again, since a datagram may have been lost with the last balancer."""

    def attempt():
        with suppress(TimeoutError):
            return flow.exchange()[0]

    flow.socket.settimeout(1)
    return wait_for(attempt, "an answer")


def test_no_flow_moves_however_often_and_whenever_the_balancer_is_killed(site, state_dir):
    for index, server in enumerate(site.servers.values()):
        echo.serve(server, site.addresses(11 + index), TARGET_PORT)
    chance = random.Random(6)
    config = site.config(services=services(site, "red"))

    def start(wait=True, arguments=("--state-dir", state_dir)):
        return site.machine.start_balancer(config, wait=wait, arguments=arguments)

    # Every flow opens while its backend is the only one, so the hash would now move most.
    balancer, connections, flows = start(), [], {}
    for server in SERVERS:
        only = services(site, *SERVERS)
        for backend in (backend for service in only for backend in service["backends"]):
            backend["weight"] = int(backend["name"] == server)
        balancer.call("PATCH", "services", {"put": only})
        for vip in [*site.vips, *site.addresses(101)] * (FLOWS // len(SERVERS)):
            connections.append(Tcp(site.client, vip))
            flow = Udp(site.client, vip)
            flows[flow] = greeting(flow)
    balancer.call("PATCH", "services", {"put": [*services(site, *SERVERS), scratch(site, 0)]})
    assert balancer.stop(signal.SIGTERM) == 0

    unrest, start_time = Unrest(site), 0.0
    for round in range(ROUNDS):
        if round % 4 == 0:
            began = time.monotonic()
            with start() as balancer:
                start_time = time.monotonic() - began
                assert "damaged" not in balancer.log
                assert {flow: greeting(flow) for flow in flows} == flows
                assert are_alive(connections)
                names = [row["name"] for row in balancer.get("backends")]
                version = int(names[-1].split("-")[0])
                assert unrest.acknowledged <= version <= unrest.sent
            config["connections"] = chance.choice([5_000, 20_000, 50_000])
        with start(wait=False) as balancer:
            unrest.start(balancer)
            if round % 2:
                balancer.wait_until_ready()
                time.sleep(chance.uniform(0, 0.3))
            else:
                time.sleep(chance.uniform(0.5, 1.1) * start_time)
            balancer.kill()
            unrest.thread.join()
            assert "damaged" not in balancer.log
    assert unrest.acknowledged > 0

    # While none runs, the file loses a backend.
    config["services"] = services(site, "red", "green")
    kept = {flow: first for flow, first in flows.items() if first.server != "blue"}
    with start():
        assert {flow: greeting(flow) for flow in kept} == kept
        assert all(greeting(flow).server != "blue" for flow in flows)
        assert all(it.echo(b"alive") == b"alive" for it in connections if it.server != "blue")

    with start(arguments=["--no-state"]):
        assert {flow: greeting(flow) for flow in kept} != kept, "the test can't fail"
