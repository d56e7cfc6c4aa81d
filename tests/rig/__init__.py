"""What the tests share. The demo uses it too, so it needs only the standard library."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[2]
# Only a failing test waits this long, so it can allow for a very busy machine.
PATIENCE = 30.0

T = TypeVar("T")


def binary(name: str) -> Path:
    """One of the project's programs, from $SIDELANE_BIN or the debug build."""
    path = Path(os.environ.get("SIDELANE_BIN", ROOT / "target/debug")).resolve() / name
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; run `cargo build`, or set SIDELANE_BIN")
    return path


def wait_for(condition: Callable[[], T | None], what: str, timeout: float = PATIENCE) -> T:
    """Polls until `condition` gives something true, and returns that."""
    start = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - start) > timeout:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        # Asking often starts a process, and takes the CPU from what is waited for.
        time.sleep(min(0.01 + waited / 20, 0.05))
    return result
