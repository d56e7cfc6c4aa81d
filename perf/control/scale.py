"""Measures the control plane's delay, memory and cost, at full size and at a tenth of it."""

import argparse
import http.client
import json
import math
import os
import queue
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from rig import wait_for
from rig.balancer import Balancer
from rig.kubernetes import objects
from rig.kubernetes.api import Api
from rig.kubernetes.cluster import Cluster
from rig.process import Process

from .population import NAMESPACE, SMALL_SIZE, populate

SERVICES, LARGE_SIZE = 2000, 5000
MEGABYTES = 300
# Ten times the size may cost this many times as much and still count as linear.
LINEAR = 15


@dataclass
class Delay:
    """The 99th percentiles, in milliseconds from the start of the write."""

    watch: float
    table: float


@dataclass
class Run:
    pods: int
    # From its start until everything is written and pushed.
    cpu_seconds: dict[str, float]
    peak_megabytes: dict[str, float]
    delays: dict[str, Delay]


def cpu_seconds(process: Process) -> float:
    ticks = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(process: Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def p99(seconds: list[float]) -> float:
    return sorted(seconds)[math.ceil(0.99 * len(seconds)) - 1] * 1000


def watch_pods(api: Api) -> queue.Queue[float]:
    """A bare watch of the pods: the times at which its events arrive."""
    version = api.get("pods?limit=1")["metadata"]["resourceVersion"]
    events = api.within(NAMESPACE).open("GET", f"pods?watch=1&resourceVersion={version}")
    times: queue.Queue[float] = queue.Queue()

    def listen() -> None:
        with suppress(OSError, http.client.HTTPException):
            for _ in events:
                times.put(time.monotonic())

    threading.Thread(target=listen, daemon=True).start()
    return times


def measure_delay(
    api: Api, dataplane: Balancer, watch: queue.Queue[float], pods: list[str]
) -> Delay:
    def generation() -> int:
        return int(dataplane.get("status")["tables"]["generation"])

    watched, applied = [], []
    for pod in pods:
        before, start = generation(), time.monotonic()
        api.patch(f"pods/{pod}/status", objects.pod_status(ready=False))
        while generation() == before:
            if time.monotonic() > start + 30:
                raise TimeoutError(f"no new table came for {pod}")
            time.sleep(0.001)
        applied.append(time.monotonic() - start)
        watched.append(watch.get(timeout=30) - start)
        # Ten changes a second, so that each is measured alone.
        time.sleep(max(0, start + 0.1 - time.monotonic()))
    idle = {row["name"] for row in dataplane.get("backends") if row["share"] == 0}
    if not idle >= set(pods):
        raise RuntimeError(f"the new tables still give flows to {set(pods) - idle}")
    return Delay(p99(watched), p99(applied))


def wait_until_converged(api: Api, dataplane: Balancer, services: int, pods: int) -> None:
    def converged() -> bool:
        time.sleep(1)
        rows = dataplane.get("services")
        return len(rows) == services and all(len(row["vips"]) == 2 for row in rows)

    # A Service's slices are written before its VIP.
    wait_for(converged, "every VIP to reach the dataplane", 600)
    # Those that were planned before the agent's first report have a Warning to take back.
    warnings = "events?labelSelector=sidelane.io/owner&limit=1"
    wait_for(lambda: converged() and not api.items(warnings), "every Warning to go", 600)
    published = sum(
        len(each["endpoints"])
        for each in api.items("endpointslices?labelSelector=sidelane.io/owner")
    )
    served = sum(row["ready"] for row in dataplane.get("services"))
    if (published, served) != (pods, pods):
        raise RuntimeError(f"of {pods} pods, {published} are in slices and {served} in tables")


def run(divisor: int, changes: int) -> Run:
    services, large = SERVICES // divisor, LARGE_SIZE // divisor
    pods = services * SMALL_SIZE + large
    with Cluster() as cluster:
        print(f"making {services + 1} Services and {pods} pods", file=sys.stderr)
        api = populate(cluster, services, large)
        print("waiting for the roles to converge", file=sys.stderr)
        dataplane = cluster.start_dataplane(cluster.host("balancer"))
        node = ["--node-name", "empty", "--runtime-endpoint", "unused"]
        roles = {
            "controller": cluster.start_role("controller"),
            "agent": cluster.start_role("agent", "--network", "lan", "--socket", dataplane.socket),
            "node": cluster.start_role("node", *node, "--state-dir", cluster.directory / "node"),
        }
        wait_until_converged(api, dataplane, services + 1, pods)
        cpu = {name: cpu_seconds(process) for name, process in roles.items()}
        delays = {}
        if changes:
            print("measuring delays", file=sys.stderr)
            watch = watch_pods(api)
            for name, changed in {
                f"Service of {SMALL_SIZE}": [f"s{number}-0" for number in range(changes)],
                f"Service of {large}": [f"large-{number}" for number in range(changes)],
            }.items():
                delays[name] = measure_delay(api, dataplane, watch, changed)
        everyone = {**roles, "dataplane": dataplane}
        return Run(pods, cpu, {name: peak_megabytes(it) for name, it in everyone.items()}, delays)


def judge(tenth: Run, full: Run) -> list[tuple[str, float, float]]:
    """Each figure with its limit."""
    rows = [
        (f"p99 ms to the table, {name} (bare watch {it.watch:.1f})", it.table, 5 * it.watch + 50)
        for name, it in full.delays.items()
    ]
    rows += [(f"peak MB, {name}", size, MEGABYTES) for name, size in full.peak_megabytes.items()]
    for name in ("controller", "agent"):
        few, many = tenth.cpu_seconds[name], full.cpu_seconds[name]
        rows.append((f"CPU growth, {name} ({few:.2f} s to {many:.2f} s)", many / few, LINEAR))
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(prog="perf/control/run", description=__doc__)
    parser.add_argument(
        "--changes",
        type=int,
        default=200,
        choices=range(1, SERVICES + 1),
        metavar="N",
        help="pods to turn unready in each kind of Service (default: 200)",
    )
    parser.add_argument("--json", action="store_true", help="print the raw figures")
    options = parser.parse_args()
    # So that the cluster is taken down.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    tenth, full = run(10, 0), run(1, options.changes)
    rows = judge(tenth, full)
    if options.json:
        print(json.dumps({"tenth": asdict(tenth), "full": asdict(full)}, indent=1))
    else:
        for what, figure, limit in rows:
            verdict = "ok" if figure <= limit else "MISSED"
            print(f"{what:58} {figure:8.1f}   limit {limit:6.1f}   {verdict}")
    return int(any(figure > limit for _, figure, limit in rows))


if __name__ == "__main__":
    sys.exit(main())
