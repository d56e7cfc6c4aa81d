"""Scenarios that measure how sidelane holds up: floods, memory, updates and latency."""

import itertools
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

from .bench import Bench, Json
from .case import MILLION, Case, backend
from .memif import MemifSubject
from .peers import Testpmd
from .rates import sidelane_for, take_turns, warm_up
from .results import Round
from .sidelane import Sidelane

# Over 100, since the last of a short turn may not get its CPU in time.
UPDATES_A_SECOND = 112
SEARCH_STEPS = 8


def flood(bench: Bench) -> Round:
    """Every backend is drained and replaced first, so a flow that loses its entry must move."""
    case = Case(flows=MILLION // 2)
    with ExitStack() as stack:
        sidelane = Sidelane(bench, stack, case.tables(), connections=MILLION)
        warm_up({"": (sidelane, case)})
        with sidelane.running():
            sidelane.checked_step(case, order="once", check="all")
            service, successors = case.service(0), range(100, 200)
            service["backends"] = [old | {"state": "draining"} for old in service["backends"]]
            service["backends"] += [backend(number, case.mode) for number in successors]
            sidelane.put_service(service)
            moved = sidelane.step(case, order="once", check="all")["moved"]
            bench.expect(not moved, "flood: a change moved flows")
            new = sidelane.step(case, order="once", first=case.flows, flows=10 * MILLION)
            after = sidelane.step(case, order="once", check="all")
    bench.expect(new["backends"].keys() == case.destinations(successors), "flood: wrong backends")
    bench.expect(not (new["lost"] or new["bad"]), "flood: new flows were not forwarded")
    figures = {
        "mpps": new["mpps"],
        "new_flows": new["sent"],
        "confirmed": case.flows,
        "lost_or_moved": case.flows - after["compared"] + after["moved"],
    }
    return {"flood": figures}


def memory(bench: Bench) -> Round:
    with ExitStack() as stack:
        sidelane, case = sidelane_for(bench, stack, Case(flows=MILLION))
        warm_up({"": (sidelane, case)})
        with sidelane.running():
            size = sidelane.status()["tables"]["connection_bytes"]["ipv4_flows"]
            tracked = sidelane.count_connections()
    return {"table": {"bytes_a_flow": size / case.flows, "tracked": tracked / case.flows}}


def services(bench: Bench) -> Round:
    many = Case(services=2000)
    with ExitStack() as stack:
        sidelane = Sidelane(bench, stack, Case().tables(), connections=many.flows)
        changes = one_backend_changes(many)
        with sidelane.running():
            full = sidelane.put("/v1/config", many.tables())
            one = median(sidelane.put_service(next(changes)) for _ in range(21))
            size = sidelane.status()["tables"]["table_bytes"]
        entrants = {"one": sidelane_for(bench, stack, Case()), "many": (sidelane, many)}
        figures = take_turns(entrants, bench.seconds)
        figures["tables"] = {"megabytes": size / 1e6}
        figures["full build"] = {"ms": full * 1e3}
        figures["one change"] = {"ms": one * 1e3}
        with sidelane.running():
            return figures | cost_of_updates(sidelane, many, changes)


def one_backend_changes(case: Case) -> Iterator[Json]:
    for weight in itertools.count(2):
        for index in range(case.services):
            service = case.service(index)
            service["backends"][0]["weight"] = weight
            yield service


def cost_of_updates(sidelane: Sidelane, case: Case, changes: Iterator[Json]) -> Round:
    """Updates take CPU from the generator, so the rate says little. The worker times itself."""

    def update(done: threading.Event) -> float:
        os.sched_setaffinity(0, {sidelane.bench.generator_cpu})
        start, count = time.monotonic(), 0
        while not done.wait(start + count / UPDATES_A_SECOND - time.monotonic()):
            sidelane.put_service(next(changes))
            count += 1
        return count / (time.monotonic() - start)

    # Otherwise the generator, which spins, would leave too little of its core to make them all.
    os.sched_setscheduler(sidelane.generator.pid, os.SCHED_IDLE, os.sched_param(0))
    steps: dict[str, list[Json]] = {"steady": [], "updating": []}
    with ThreadPoolExecutor(1) as pool:
        for name in ("steady", "updating", "updating", "steady") * 2:
            done = threading.Event()
            updates = pool.submit(update, done) if name == "updating" else None
            before = sidelane.busy_seconds()
            try:
                step = sidelane.checked_step(case, seconds=sidelane.bench.seconds)
            finally:
                done.set()
            step["busy_seconds"] = sidelane.busy_seconds() - before
            steps[name].append(step | {"updates": updates.result() if updates else 0})
    sidelane.watch(case)

    def total(name: str, figure: str) -> float:
        return float(sum(step[figure] for step in steps[name]))

    return {
        name: {
            "ns": 1e9 * total(name, "busy_seconds") / total(name, "received"),
            "updates_a_second": total(name, "updates") / len(steps[name]),
            "lost": total(name, "lost"),
        }
        for name in steps
    }


def latency(bench: Bench) -> Round:
    """Both subjects get the same rate: half of sidelane's highest."""
    with ExitStack() as stack:
        entrants: dict[str, tuple[MemifSubject, Case]] = {
            "testpmd": (Testpmd(bench, stack), Case()),
            "sidelane": sidelane_for(bench, stack, Case()),
        }
        figures = take_turns(entrants, bench.seconds / 2)
        for name, (subject, case) in entrants.items():
            with subject.running():
                subject.step(case, seconds=bench.seconds / 4)
                half = figures["sidelane"]["mpps"] / 2
                paced = subject.checked_step(case, mpps=half, seconds=2 * bench.seconds)
            figures[name] |= paced["latency"] or {}
            figures[name] |= {"paced": paced["mpps"], "missed": paced["missed"] / paced["sent"]}
        for name, (subject, case) in entrants.items():
            with subject.running():
                figures[name]["no_loss"] = highest_without_loss(
                    subject, case, figures[name]["mpps"]
                )
        return figures


def highest_without_loss(subject: MemifSubject, case: Case, highest: float) -> float:
    """The binary search of RFC 2544, with short trials."""
    passed, failed, best = 0.0, highest, 0.0
    subject.step(case, seconds=subject.bench.seconds / 4)
    for _ in range(SEARCH_STEPS):
        mpps = (passed + failed) / 2
        trial = subject.step(case, mpps=mpps, seconds=subject.bench.seconds)
        if trial["missed"] or trial["lost"]:
            failed = mpps
        else:
            passed, best = mpps, trial["mpps"]
    return best
