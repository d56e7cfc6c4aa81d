"""What sidelane aims for, held against the results."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from .case import MODES, PROTOCOLS
from .results import Results, Spread

FLOWS = {"flows-65k": "65,536", "flows-1m": "1 million", "flows-10m": "10 million"}
# Scenario, mode, least share of testpmd, VPP's mode (none: its fastest), least multiple of it.
HEADLINES = (
    ("flows-65k", "dsr", 0.70, "", 2.0),
    ("flows-1m", "dsr", 0.55, "", 2.5),
    ("flows-10m", "dsr", 0.50, "", 2.5),
    ("flows-1m", "gre", 0.40, "gre4", 2.0),
    ("flows-1m", "full-nat", 0.30, "nat4", 1.5),
)
NEW_FLOWS = ("dsr udp", "dsr tcp", "full-nat udp")
# The rows of the scenario `arms` that are compared with one arm, by all but their first word.
TWO_ARMS = {
    "vlans": "two arms on one port",
    "ports": "two arms on two ports",
    "vlans replies": "replies on one port",
    "ports replies": "replies between two ports",
    "allow": "10,000 prefixes in `allow`",
}

RELATIONS: dict[str, Callable[[float, float], bool]] = {
    "at least": lambda value, limit: value >= limit,
    "over": lambda value, limit: value > limit,
    "at most": lambda value, limit: value <= limit,
    "under": lambda value, limit: value < limit,
}


@dataclass(frozen=True)
class Target:
    name: str
    measure: Callable[[], Spread]
    relation: str
    limit: float
    spec: str


def verdicts(results: Results) -> Iterator[list[str]]:
    """Name, figure, target and verdict, for each target whose scenario was run."""
    for target in targets(results):
        with suppress(KeyError):
            measured = target.measure()
            met = RELATIONS[target.relation](measured.median, target.limit)
            wanted = f"{target.relation} {target.limit:{target.spec}}"
            yield [target.name, f"{measured:{target.spec}}", wanted, "met" if met else "MISSED"]


def targets(results: Results) -> Iterator[Target]:
    def ratio(*where: str) -> Callable[[], Spread]:
        return partial(results.ratio, *where)

    def figure(*where: str) -> Callable[[], Spread]:
        return partial(results.spread, *where)

    def worst(*where: str) -> Callable[[], Spread]:
        return lambda: Spread.of([results.spread(*where).high])

    def against_vpp(scenario: str, row: str, mode: str) -> Spread:
        return results.ratio(scenario, row, results.fastest(scenario, f"VPP {mode}"))

    def ipv6(mode: str, protocol: str) -> Spread:
        return results.ratio("modes", f"{mode} {protocol} IPv6", f"{mode} {protocol} IPv4")

    def weakest_ipv6() -> Spread:
        ratios = (ipv6(mode, protocol) for mode in MODES for protocol in PROTOCOLS)
        return min(ratios, key=lambda spread: spread.median)

    for scenario, mode, share, vpp_mode, multiple in HEADLINES:
        name, row = f"{mode}, {FLOWS[scenario]} flows", f"sidelane {mode}"
        yield Target(
            f"{name}: of testpmd", ratio(scenario, row, "testpmd"), "at least", share, ".0%"
        )
        peer = f"VPP's {vpp_mode or 'fastest mode'}"
        times = partial(against_vpp, scenario, row, vpp_mode)
        yield Target(f"{name}: times {peer}", times, "at least", multiple, ".2f")
    for name in NEW_FLOWS:
        new = ratio("new-flows", f"{name} new", f"{name} established")
        yield Target(f"New flows, {name}: of the established rate", new, "at least", 1 / 3, ".0%")
    for row in results.rows("arms") if "arms" in results.scenarios else ():
        mode, kind = row.split(" ", 1)
        if kind in TWO_ARMS:
            # No cost, as far as two processes can be told apart.
            least = 0.97 if kind == "allow" else 0.9
            name = f"{mode}, {TWO_ARMS[kind]}: of the plain rate"
            yield Target(name, ratio("arms", row, f"{mode} one"), "at least", least, ".0%")

    updating = "100 updates a second"
    # fmt: off
    others: tuple[tuple[str, Callable[[], Spread], str, float, str], ...] = (
        ("IPv6 of IPv4: dsr, UDP",
         partial(ipv6, "dsr", "udp"), "at least", 0.8, ".0%"),
        ("IPv6 of IPv4: the weakest mode and protocol",
         weakest_ipv6, "at least", 0.8, ".0%"),
        ("2,000 services: of the rate with one",
         ratio("services", "many", "one"), "at least", 0.8, ".0%"),
        ("Flood of ten times the table: confirmed flows lost or moved",
         worst("flood", "flood", "lost_or_moved"), "at most", 0, ",.0f"),
        ("IPv4 DSR table: bytes a flow of capacity",
         figure("memory", "table", "bytes_a_flow"), "at most", 36, ".1f"),
        ("IPv4 DSR table: flows tracked at capacity",
         figure("memory", "table", "tracked"), "over", 0.999, ".3%"),
        ("2,000 services of 20 backends: MB of tables",
         figure("services", "tables", "megabytes"), "under", 200, ".0f"),
        ("Changing one backend among 2,000 services: of a full build",
         ratio("services", "one change", "full build", "ms"), "under", 0.02, ".2%"),
        (f"{updating}: times the worker's time a packet",
         ratio("services", "updating", "steady", "ns"), "under", 1.05, ".3f"),
        (f"{updating}: updates made a second",
         figure("services", "updating", "updates_a_second"), "at least", 100, ".0f"),
        (f"{updating}: packets lost",
         worst("services", "updating", "lost"), "at most", 0, ",.0f"),
        ("p99 latency at half load: times testpmd's",
         ratio("latency", "sidelane", "testpmd", "p99_us"), "at most", 2, ".2f"),
        ("Two threads on the engine: times one",
         ratio("threads", "2 on the engine", "1 on the engine"), "at least", 1.8, ".2f"),
        ("Flow sync, 1 million flows: times the worker's time a packet",
         ratio("sync", "with sync", "alone", "ns"), "under", 1.05, ".3f"),
        ("Flow sync, 1 million flows: its own thread's share of a CPU",
         figure("sync", "with sync", "sync_cpu"), "under", 1, ".0%"),
        ("Fail-over by ARP after a crash: ms, at worst",
         worst("failover", "arp killed", "ms"), "under", 1000, ".0f"),
        ("Fail-over by BGP with BFD after a crash: ms, at worst",
         worst("failover", "bgp killed", "ms"), "under", 1000, ".0f"),
    )
    # fmt: on
    yield from (Target(*target) for target in others)
