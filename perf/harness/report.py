"""Markdown for the results, and its place between the markers of docs/internals/performance.md."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from .bench import BenchError
from .case import MODES, PROTOCOLS
from .chart import chart
from .results import Results
from .targets import FLOWS, NEW_FLOWS, TWO_ARMS, verdicts

# A frame of 64 bytes with its FCS, preamble and gap takes 672 bits of the wire.
MPPS_OF_100_GBE = 100e3 / 672


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    if not (body := list(rows)):
        raise KeyError(header[0])
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body])


def setting(results: Results) -> str:
    groups: dict[tuple[str, ...], list[str]] = {}
    for name, scenario in results.scenarios.items():
        groups.setdefault(tuple(scenario["setting"].values()), []).append(
            f"`{name}` ({len(scenario['rounds'])})"
        )
    header = ["Scenarios (rounds)", "Date", "Commit", "Machine", "Software", "Port", "Turn"]
    faults = results.faults()
    checks = f"**Output checks failed {len(faults)} times**" if faults else "All output was right"
    rows = ([", ".join(names), *facts] for facts, names in groups.items())
    return f"{table(header, rows)}\n\n{checks}."


def rates(results: Results) -> str:
    def rows() -> Iterator[list[str]]:
        for scenario in (name for name in FLOWS if name in results.scenarios):
            for row in results.rows(scenario):
                untracked = results.spread(scenario, row, "untracked").high
                yield [
                    FLOWS[scenario],
                    row,
                    f"{results.spread(scenario, row):.1f}",
                    f"{results.ratio(scenario, row, 'testpmd').median:.0%}",
                    "" if row == "testpmd" else f"{untracked:.3%}",
                    f"{results.spread(scenario, row, 'idle'):.0%}",
                ]

    return table(["Flows", "Subject", "Mpps", "Of testpmd", "Untracked", "Generator idle"], rows())


def modes(results: Results) -> str:
    columns = [f"{protocol} IPv{family}" for protocol in PROTOCOLS for family in (4, 6)] + ["mix"]
    rows = (
        [mode, *(f"{results.spread('modes', f'{mode} {column}'):.0f}" for column in columns)]
        for mode in MODES
    )
    untracked = max(results.spread("modes", row, "untracked").high for row in results.rows("modes"))
    idle = min(results.spread("modes", row, "idle").median for row in results.rows("modes"))
    return (
        f"{table(['Mode', *columns], rows)}\n\nAt most {untracked:.3%} of a cell's packets were "
        f"untracked, and the generator was idle for at least {idle:.0%} of a cell's time."
    )


def arms(results: Results) -> str:
    def row(name: str) -> list[str]:
        mode, kind = name.split(" ", 1)
        return [
            mode,
            TWO_ARMS.get(kind, "one arm"),
            f"{results.spread('arms', name):.1f}",
            f"{results.ratio('arms', name, f'{mode} one'):.0%}",
            f"{results.spread('arms', name, 'idle').median:.0%}",
        ]

    header = ["Mode", "Case", "Mpps", "Of one arm", "Generator idle"]
    return table(header, map(row, results.rows("arms")))


def new_flows(results: Results) -> str:
    rows = (
        [
            name,
            f"{results.spread('new-flows', f'{name} established'):.1f}",
            f"{results.spread('new-flows', f'{name} new'):.1f}",
            f"{results.spread('new-flows', f'{name} new', 'untracked').high:.3%}",
        ]
        for name in NEW_FLOWS
    )
    return table(["Traffic", "Established, Mpps", "New, Mpps", "Untracked or evicting"], rows)


def services(results: Results) -> str:
    figures = (
        ("Mpps with one service", "one", "mpps"),
        ("Mpps with 2,000 services", "many", "mpps"),
        ("Full build, ms", "full build", "ms"),
        ("Changing one backend, ms", "one change", "ms"),
        ("Worker's ns a packet, no updates", "steady", "ns"),
        ("Worker's ns a packet, 100 updates a second", "updating", "ns"),
    )
    rows = ([name, f"{results.spread('services', *where):.1f}"] for name, *where in figures)
    return table(["Figure", "Measured"], rows)


def sync(results: Results) -> str:
    rows = (
        [
            row,
            f"{results.spread('sync', row, 'ns'):.1f}",
            f"{results.spread('sync', row, 'sync_cpu'):.0%}",
        ]
        for row in results.rows("sync")
    )
    return table(["Balancer", "Worker's ns a packet", "Sync thread, of one CPU"], rows)


def latency(results: Results) -> str:
    columns = {
        "Load, Mpps": ("paced", ".1f"),
        "p50, µs": ("p50_us", ".1f"),
        "p99, µs": ("p99_us", ".1f"),
        "p99.9, µs": ("p999_us", ".1f"),
        "Missed": ("missed", ".2%"),
        "No loss, Mpps": ("no_loss", ".1f"),
    }
    rows = (
        [
            row,
            *(f"{results.spread('latency', row, name):{spec}}" for name, spec in columns.values()),
        ]
        for row in results.rows("latency")
    )
    return table(["Subject", *columns], rows)


def threads(results: Results) -> str:
    rows = ([row[0], f"{results.spread('threads', row):.1f}"] for row in results.rows("threads"))
    return table(["Threads", "Mpps"], rows)


def projection(results: Results) -> str:
    efficiency = min(1, results.ratio("threads", "2 on the engine", "1 on the engine").median / 2)
    rows = []
    for row in (row for row in results.rows("flows-1m") if row.startswith("sidelane")):
        mpps = results.spread("flows-1m", row).median * efficiency
        rows.append([row.split()[1], f"{mpps:.1f}", str(math.ceil(MPPS_OF_100_GBE / mpps))])
    return table(["Mode", "Projected Mpps a core", "Projected cores for 100 GbE"], rows)


def failover(results: Results) -> str:
    def row(name: str) -> list[str]:
        outage, lost = (results.spread("failover", name, figure) for figure in ("ms", "lost"))
        return [*name.split(), f"{outage:.0f}", f"{lost:.0f}"]

    header = ["Announced by", "A replica is", "Longest outage, ms", "Datagrams lost"]
    return table(header, map(row, results.rows("failover")))


SECTIONS: dict[str, Callable[[Results], str]] = {
    "rates": rates,
    "modes": modes,
    "arms": arms,
    "new-flows": new_flows,
    "services": services,
    "sync": sync,
    "latency": latency,
    "threads": threads,
    "projection": projection,
    "failover": failover,
    "targets": lambda results: table(["Figure", "Measured", "Target", ""], verdicts(results)),
    "setting": setting,
}


def sections(results: Results) -> dict[str, str]:
    """Those that the results have the figures for."""
    written = {}
    for name, write in SECTIONS.items():
        with suppress(KeyError):
            written[name] = write(results)
    return written


def write_page(results: Results, page: Path) -> None:
    text, written = page.read_text(), sections(results)
    for name in SECTIONS:
        begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
        if not (place := re.search(f"{begin}.*{end}", text, re.DOTALL)):
            raise BenchError(f"{page} lacks the markers {begin} and {end}; put them back")
        section = written.get(name, "Not measured.")
        text = f"{text[: place.start()]}{begin}\n{section}\n{end}{text[place.end() :]}"
    page.write_text(text)
    page.with_suffix(".svg").write_text(chart(results))
