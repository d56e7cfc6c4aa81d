"""The demo tells its story, and leaves nothing behind however it ends."""

import signal
import sys
from pathlib import Path

from rig import ROOT, wait_for
from rig.process import Process

DEMO = ["env", f"PYTHONPATH={ROOT / 'tests'}", sys.executable, "-uB", ROOT / "scripts/demo.py"]


def is_running(pid):
    try:
        return "State:\tZ" not in Path("/proc", pid, "status").read_text()
    except OSError:
        return False


def test_the_demo_runs_to_its_end():
    with Process(DEMO) as demo:
        assert demo.wait() == 0, demo.log
        assert "The open connection still gets its answers" in demo.log


def test_ctrl_c_ends_the_demos_balancer():
    with Process(DEMO) as demo:
        children = Path(f"/proc/{demo.pid}/task/{demo.pid}/children")
        demo.wait_for_log("sidelane starts")
        started = wait_for(lambda: children.read_text().split(), "the balancer's process")
        assert demo.stop(signal.SIGINT) == 130, demo.log
        assert "everything is cleaned up" in demo.log
    wait_for(lambda: not any(map(is_running, started)), "the balancer to end")
