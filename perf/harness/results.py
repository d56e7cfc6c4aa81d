"""The figures of every round, as they are stored, and their statistics."""

import json
import platform
import re
import subprocess
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from statistics import median

from .bench import ROOT, Bench, BenchError, Json

VERSION = 1

# Figures by row and by name, such as {"testpmd": {"mpps": 35.1}}.
Round = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float

    @staticmethod
    def of(values: list[float]) -> "Spread":
        return Spread(median(values), min(values), max(values))

    def __format__(self, spec: str) -> str:
        middle, low, high = (format(value, spec) for value in (self.median, self.low, self.high))
        return middle if low == high else f"{middle} ({low} to {high})"


@dataclass
class Results:
    """Looking up what was not measured raises KeyError."""

    scenarios: dict[str, Json] = field(default_factory=dict)

    @staticmethod
    def load(path: Path) -> "Results":
        stored = json.loads(path.read_text())
        if stored.get("version") != VERSION:
            raise BenchError(f"{path} is not a result file of version {VERSION}; measure again")
        return Results(stored["scenarios"])

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps({"version": VERSION, "scenarios": self.scenarios}, indent=1)
        # One row a line.
        text = re.sub(r"\{[^{}\[\]]*\}", lambda row: re.sub(r"\n *", " ", row[0]), text)
        path.write_text(text + "\n")

    def add(self, scenario: str, bench: Bench, figures: Round) -> None:
        if scenario not in self.scenarios:
            self.scenarios[scenario] = {"setting": setting(bench), "faults": [], "rounds": []}
        rounded = {
            row: {name: float(f"{value:.7g}") for name, value in values.items()}
            for row, values in figures.items()
        }
        self.scenarios[scenario]["rounds"].append(rounded)
        self.scenarios[scenario]["faults"] += bench.faults
        bench.faults.clear()

    def rounds(self, scenario: str) -> list[Round]:
        return list(self.scenarios[scenario]["rounds"])

    def rows(self, scenario: str) -> list[str]:
        return list(self.rounds(scenario)[0])

    def faults(self) -> list[str]:
        return [fault for scenario in self.scenarios.values() for fault in scenario["faults"]]

    def spread(self, scenario: str, row: str, figure: str = "mpps") -> Spread:
        return Spread.of([taken[row][figure] for taken in self.rounds(scenario)])

    def ratio(self, scenario: str, row: str, base: str, figure: str = "mpps") -> Spread:
        """Within each round, because the machine's speed changes between rounds."""
        rounds = self.rounds(scenario)
        return Spread.of([taken[row][figure] / taken[base][figure] for taken in rounds])

    def fastest(self, scenario: str, prefix: str) -> str:
        rows = [row for row in self.rows(scenario) if row.startswith(prefix)]
        if not rows:
            raise KeyError(prefix)
        return max(rows, key=lambda row: self.spread(scenario, row).median)


def setting(bench: Bench) -> dict[str, str]:
    def says(*command: object) -> str:
        words = [str(word) for word in command]
        return subprocess.run(words, capture_output=True, text=True, check=False).stdout.strip()

    cpu = dict(re.findall(r"^([^:\n]+): +(.+)$", says("lscpu"), re.MULTILINE))
    host = f"a {cpu['Hypervisor vendor']} guest" if "Hypervisor vendor" in cpu else "bare metal"
    return {
        "date": date.today().isoformat(),
        "commit": says("git", "-C", ROOT, "describe", "--always", "--dirty"),
        "machine": f"{cpu.get('Model name')} (family {cpu.get('CPU family')}), "
        f"{cpu.get('CPU(s)')} CPUs, {host}, Linux {platform.release().split('-')[0]}",
        "software": f"DPDK {says('pkg-config', '--modversion', 'libdpdk')}"
        + (f", {' '.join(says(bench.vpp, '-v').split()[:2])}" if bench.vpp else ""),
        "port": f"rings of {bench.ring} slots, {bench.window} frames in flight, "
        f"testpmd's burst {bench.testpmd_burst}",
        "turn": f"{bench.seconds} s",
    }
