"""Guards the engine's speed by counting instructions, which a busy machine doesn't change."""

import json
import os
import re
import subprocess

import pytest

from rig import ROOT

BUDGETS = ROOT / "perf/instructions.json"
FLOWS = 16_384
# Each key holds the options of `sidelane-engine-bench count`.
RECORDED = json.loads(BUDGETS.read_text())


@pytest.fixture(scope="module")
def program():
    """Only optimised code is worth counting, whichever binaries the other tests use."""
    build = ["cargo", "build", "--release", "--package=sidelane-engine-bench"]
    messages = subprocess.check_output([*build, "--message-format=json"], cwd=ROOT, text=True)
    built = (json.loads(line).get("executable") for line in messages.splitlines())
    return next(path for path in built if path)


@pytest.mark.parametrize("case", RECORDED)
def test_instructions_a_packet_stay_within_their_budget(program, case, tmp_path):
    profile = tmp_path / "callgrind.out"
    callgrind = ["valgrind", "--quiet", "--tool=callgrind", f"--callgrind-out-file={profile}"]
    only_the_engine = "--toggle-collect=sidelane_engine_bench::counted"
    command = [program, "count", f"--flows={FLOWS}", *case.split()]
    # It needs seconds, but runs beside tests that take most of the CPU.
    subprocess.run([*callgrind, only_the_engine, *command], check=True, timeout=1200)
    counted = int(re.search(r"^totals: (\d+)", profile.read_text(), re.MULTILINE)[1]) / FLOWS

    if os.environ.get("SIDELANE_RECORD_BUDGETS"):
        RECORDED[case] = round(counted, 1)
        BUDGETS.write_text(json.dumps(RECORDED, indent=2) + "\n")
    advice = "if that is meant, run this test with SIDELANE_RECORD_BUDGETS=1"
    # The margin is for other compiler releases. The floor keeps budgets from going slack.
    assert counted <= RECORDED[case] * 1.05, f"the engine got slower; {advice}"
    assert counted >= max(10, RECORDED[case] * 0.8), f"the engine does much less; {advice}"
