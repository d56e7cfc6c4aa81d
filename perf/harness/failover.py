"""The time for which a client gets no answer when a replica is killed or stopped.

It runs in the tests' network namespaces, with kernel interfaces as ports.
"""

import os
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from select import select

from .bench import ROOT, Bench
from .results import Round

sys.path.append(str(ROOT / "tests"))

from rig.balancer import Balancer
from rig.echo import Udp
from rig.flat import Flat
from rig.lab import Lab
from rig.routed import VIPS, Routed

# Between the datagrams of one flow.
INTERVAL = 0.005
BEFORE, AFTER = 0.2, 2.5
ENDINGS = {"killed": signal.SIGKILL, "stopped": signal.SIGTERM}


def failover(bench: Bench) -> Round:
    os.environ["SIDELANE_BIN"] = str(bench.binaries)
    figures = flat() | routed()
    for name, figure in figures.items():
        bench.expect(not figure.pop("dead"), f"failover, {name}: flows never came back")
    return figures


def flat() -> Round:
    figures = {}
    with Lab() as lab:
        site = Flat(lab, replicas=2, pairs=4)
        survivor, victim = site.replicas
        survivor.start(site.service())
        for name, how in ENDINGS.items():
            victim.start(site.service())
            site.settle(site.replicas, site.vips)
            flows = [Udp(site.client, vip) for vip in victim.held()]
            figures[f"arp {name}"] = outage(flows, victim.balancer, how)
    return figures


def routed() -> Round:
    figures = {}
    with Lab() as lab:
        site = Routed(lab)
        site.add_backend()
        survivor, victim = site.add_replica(), site.add_replica()
        configs = [
            replica.config(site.service(), networks=[replica.network(bfd_interval="100ms")])
            for replica in site.replicas
        ]
        survivor.start(configs[0])
        for name, how in ENDINGS.items():
            victim.start(configs[1])
            site.wait_for_routes(site.replicas)
            # Enough that ECMP gives the victim some.
            flows = [Udp(site.client, vip) for vip in VIPS for _ in range(8)]
            figures[f"bgp {name}"] = outage(flows, victim.balancer, how)
    return figures


def outage(flows: Sequence[Udp], victim: Balancer, how: signal.Signals) -> dict[str, float]:
    """Sends numbered datagrams. The outage is the longest that a flow's went unanswered."""
    answered: dict[object, set[int]] = {flow.socket: set() for flow in flows}
    sockets = [flow.socket for flow in flows]
    sent: list[float] = []
    for flow in flows:
        flow.ask()

    def listen(seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            for ready in select(sockets, [], [], left)[0]:
                with suppress(OSError):
                    answered[ready].add(int(ready.recv(200).partition(b"\n")[2]))

    def talk(seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (now := time.monotonic()) < deadline:
            for each in sockets:
                with suppress(OSError):
                    each.send(b"%d" % len(sent))
            sent.append(now)
            listen(INTERVAL)

    talk(BEFORE)
    victim.popen.send_signal(how)
    talk(AFTER)
    listen(BEFORE)
    victim.wait()
    gaps = [
        sent[after] - sent[before + 1]
        for numbers in answered.values()
        for before, after in pairwise(sorted(numbers))
    ]
    return {
        "ms": 1e3 * max(gaps, default=AFTER),
        "lost": sum(len(sent) - len(numbers) for numbers in answered.values()),
        "dead": sum(len(sent) - 1 not in numbers for numbers in answered.values()),
    }
