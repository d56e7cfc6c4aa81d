"""Measures the release binary on one worker core over memif. Needs root and huge pages."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from pathlib import Path

from . import behaviour, failover, rates, report, sync
from .bench import ROOT, Bench, BenchError
from .case import ARMS, MILLION, MODES, PROTOCOLS, Case
from .results import Results, Round

SCENARIOS: dict[str, Callable[[Bench], Round]] = {
    "flows-65k": partial(rates.comparison, flows=65_536, modes=("dsr",), kernel=True),
    "flows-1m": partial(rates.comparison, flows=MILLION, modes=("dsr", "gre", "full-nat")),
    "flows-10m": partial(rates.comparison, flows=10 * MILLION, modes=("dsr",)),
    "modes": rates.modes,
    "arms": rates.arms,
    "services": behaviour.services,
    "new-flows": rates.new_flows,
    "flood": behaviour.flood,
    "memory": behaviour.memory,
    "latency": behaviour.latency,
    "threads": rates.threads,
    "sync": sync.cost_of_sync,
    "failover": failover.failover,
}
# These count, and don't time.
ONE_ROUND = ("flood", "memory")
PACKAGES = ("sidelane", "sidelane-load", "sidelane-veth-load", "sidelane-engine-bench")
PUBLISHED = ROOT / "perf/results.json"

EPILOG = """\
for tuning:
  case      sidelane beside testpmd, in the case that the options describe
  hold      keeps sidelane under that load for --rounds seconds, to attach a profiler
  ceiling   testpmd with several ring and burst sizes

The exit status is 1 if a subject's output was wrong. A missed target is only printed."""


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "perf/run",
        description=__doc__,
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help=f"default: {', '.join(SCENARIOS)}")
    add("--rounds", type=int, default=5, help="each on new processes (default: %(default)s)")
    add("--seconds", type=float, default=0.2, help="a subject's turn (default: %(default)s)")
    add("--vpp", type=Path, metavar="PATH", help="a vpp binary to compare with")
    add("--bin", type=Path, metavar="DIR", help="binaries to use, instead of a release build")
    add("--json", type=Path, metavar="FILE", default=ROOT / "target/perf.json", help="results")
    add("--merge", type=Path, metavar="FILE", nargs="+", help="results to take, not measure")
    add(
        "--report",
        action="store_true",
        help="updates perf/results.json and docs/internals/performance.md",
    )
    add("--cpus", type=int, nargs=2, metavar=("GENERATOR", "WORKER"), help="default: the first two")
    add("--ring", type=int, default=1024, choices=[1 << n for n in range(7, 15)], metavar="SLOTS")
    add("--window", type=int, default=512, metavar="FRAMES", help="the most in flight")
    add("--testpmd-burst", type=int, default=256, metavar="FRAMES")
    add = parser.add_argument_group("the case of `case` and `hold`").add_argument
    add("--mode", choices=MODES, default=Case.mode)
    add("--protocol", choices=PROTOCOLS, default=Case.protocol)
    add("--family", type=int, choices=(4, 6), default=Case.family)
    add("--sizes", choices=("small", "mix"), default=Case.sizes)
    add("--flows", type=int, default=Case.flows)
    add("--services", type=int, default=Case.services)
    add("--arms", choices=ARMS, default=Case.arms, help="where the two networks are")
    add("--replies", action="store_true", help="the backends' replies in dsr, with two arms")
    add("--allow", type=int, default=Case.allow, metavar="PREFIXES")
    options = parser.parse_args()
    for name in set(options.scenarios) - {*SCENARIOS, "case", "hold", "ceiling"}:
        parser.error(f"there is no scenario {name}; see --help")
    if min(options.rounds, options.seconds, options.flows, options.services) <= 0:
        parser.error("--rounds, --seconds, --flows and --services must be positive")
    if options.sizes == "mix" and options.protocol != "udp":
        parser.error("the mix of sizes is UDP; leave --protocol out")
    if options.replies and (options.arms == "one" or options.mode != "dsr"):
        parser.error("--replies needs --mode dsr, and --arms vlans or ports")
    if options.replies and options.protocol == "sctp":
        parser.error("the generator's replies are TCP or UDP; choose one with --protocol")
    if options.vpp and not options.vpp.is_file():
        parser.error(f"{options.vpp} does not exist; --vpp takes the path of the vpp binary")
    return options


def make_bench(options: argparse.Namespace, scratch: Path) -> Bench:
    cpus = options.cpus or sorted(os.sched_getaffinity(0))[:2]
    if len(set(cpus)) < 2:
        raise BenchError("the generator and the worker need a CPU each; name two with --cpus")
    if os.geteuid():
        raise BenchError("huge pages and namespaces need root; run this with sudo")
    if not options.bin:
        build = ["cargo", "build", "--release", *(f"--package={name}" for name in PACKAGES)]
        subprocess.run(build, cwd=ROOT, check=True)
    return Bench(
        binaries=(options.bin or ROOT / "target/release").resolve(),
        scratch=scratch,
        vpp=options.vpp,
        generator_cpu=cpus[0],
        worker_cpu=cpus[1],
        seconds=options.seconds,
        ring=options.ring,
        window=options.window,
        testpmd_burst=options.testpmd_burst,
    )


def hold(bench: Bench, case: Case, seconds: int) -> Round:
    with ExitStack() as stack:
        sidelane, _ = rates.sidelane_for(bench, stack, case)
        rates.warm_up({"": (sidelane, case)})
        print(f"perf record -C {bench.worker_cpu} or -p {sidelane.process.pid}", flush=True)
        return {"sidelane": sidelane.measure(case, seconds * 3 / 4)}


def measure(options: argparse.Namespace, bench: Bench, results: Results) -> None:
    case = Case(**{field.name: getattr(options, field.name) for field in fields(Case)})
    scenarios: dict[str, Callable[[Bench], Round]] = {
        **SCENARIOS,
        "case": partial(rates.one_case, case=case),
        "hold": partial(hold, case=case, seconds=options.rounds),
        "ceiling": rates.ceiling,
    }
    for name in options.scenarios or ([] if options.merge else SCENARIOS):
        results.scenarios.pop(name, None)
        for number in range(1 if name in (*ONE_ROUND, "hold") else options.rounds):
            start = time.monotonic()
            figures = scenarios[name](bench)
            results.add(name, bench, figures)
            results.save(options.json)
            seen = [f"{row} {of['mpps']:.1f}" for row, of in figures.items() if "mpps" in of]
            took = time.monotonic() - start
            print(f"{name} {number + 1} ({took:.0f} s): {', '.join(seen)}", flush=True)


def show(results: Results) -> None:
    for name in results.scenarios.keys() - SCENARIOS.keys():
        rows = results.rows(name)
        for row in rows:
            print(
                f"{row}: {results.spread(name, row):.1f} Mpps, "
                f"{results.ratio(name, row, rows[0]):.0%} of {rows[0]}, "
                f"generator idle {results.spread(name, row, 'idle'):.0%}, "
                f"untracked {results.spread(name, row, 'untracked').high:.3%}"
            )
    for section in report.sections(results).values():
        print(f"\n{section}")


def publish(results: Results) -> None:
    """Scenarios are replaced whole, so every ratio is still from within one round."""
    published = Results.load(PUBLISHED) if PUBLISHED.exists() else Results()
    merged = published.scenarios | results.scenarios
    published.scenarios = {name: merged[name] for name in SCENARIOS if name in merged}
    published.save(PUBLISHED)
    report.write_page(published, ROOT / "docs/internals/performance.md")


def main() -> int:
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = Results()
    try:
        for path in options.merge or ():
            results.scenarios |= Results.load(path).scenarios
        if options.scenarios or not options.merge:
            with tempfile.TemporaryDirectory(prefix="sidelane-perf-") as scratch:
                measure(options, make_bench(options, Path(scratch)), results)
        show(results)
        if options.report:
            publish(results)
    except (BenchError, OSError, subprocess.CalledProcessError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 1
    return 1 if results.faults() else 0
