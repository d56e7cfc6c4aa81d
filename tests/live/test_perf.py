"""The benchmark works. How fast anything is, is not for a test to say."""

import json
import shutil
import subprocess
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest

from rig import ROOT, binary, huge_pages


def run(root, *arguments):
    huge_pages.reserve(256)
    brief = ["--bin", binary("sidelane").parent, "--rounds=1", "--seconds=0.05"]
    command = [root / "perf/run", *brief, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_partial_runs_are_checked_and_merge_into_the_page(tmp_path):
    # A copy, because the harness writes the page that lies beside it.
    shutil.copytree(ROOT / "perf", tmp_path / "perf", ignore=shutil.ignore_patterns("results.json"))
    shutil.copytree(ROOT / "tests/rig", tmp_path / "tests/rig")
    (tmp_path / "docs/internals").mkdir(parents=True)
    page = Path(shutil.copy(ROOT / "docs/internals/performance.md", tmp_path / "docs/internals"))

    printed = run(tmp_path, "flows-65k", "--report")
    assert "dsr, 65,536 flows: of testpmd" in printed
    run(tmp_path, "latency", "--json", tmp_path / "later.json")
    run(tmp_path, "--merge", tmp_path / "later.json", "--report")

    scenarios = json.loads((tmp_path / "perf/results.json").read_text())["scenarios"]
    assert list(scenarios) == ["flows-65k", "latency"]
    [rates] = scenarios["flows-65k"]["rounds"]
    assert list(rates) == ["testpmd", "sidelane dsr", "nftables dnat"]
    assert all(row["mpps"] > 0 and row["untracked"] < 0.01 for row in rates.values())
    text = page.read_text()
    assert "| 65,536 | sidelane dsr |" in text
    assert "| p99 latency at half load" in text
    assert "<!-- begin modes -->\nNot measured.\n" in text
    labels = {element.text for element in ElementTree.parse(page.with_suffix(".svg")).iter()}
    assert "sidelane dsr" in labels


def test_a_rewriting_mode_passes_the_output_checks(tmp_path):
    case = ["--mode=full-nat", "--protocol=sctp", "--family=6", "--flows=1000"]
    assert "All output was right" in run(ROOT, "case", *case, "--json", tmp_path / "case.json")


@pytest.mark.parametrize(
    "arguments",
    [
        ["case", "--arms=ports", "--mode=gre", "--allow=100", "--flows=1000"],
        pytest.param(["arms"], marks=pytest.mark.full),
    ],
)
def test_two_arms_pass_the_output_checks(tmp_path, arguments):
    assert "All output was right" in run(ROOT, *arguments, "--json", tmp_path / "arms.json")
