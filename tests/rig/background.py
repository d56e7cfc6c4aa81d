"""Traffic that goes on while a test does something else."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def repeating(step: Callable[[], object], pause_seconds: float) -> Iterator[None]:
    """Calls `step` on a thread, at least once. Its first failure is raised when the block ends."""
    done = threading.Event()

    def repeat() -> None:
        step()
        while not done.wait(pause_seconds):
            step()

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
    outcome.result()
