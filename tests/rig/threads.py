"""The threads of a process, by name."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .lab import libc
from .process import Process

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT = 17, 0x4206, 0x4207
WAIT_FOR_THREADS_TOO = 0x40000000


def threads(process: Process) -> dict[str, int]:
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    return {(task / "comm").read_text().strip(): int(task.name) for task in tasks}


@contextmanager
def frozen(process: Process, thread: str) -> Iterator[None]:
    """Stops one thread, as a debugger would."""
    task = threads(process)[thread]

    def ptrace(request: int) -> None:
        if libc.ptrace(request, task, None, None) != 0:
            raise OSError(ctypes.get_errno(), f"cannot trace {thread}")

    ptrace(PTRACE_SEIZE)
    ptrace(PTRACE_INTERRUPT)
    os.waitpid(task, WAIT_FOR_THREADS_TOO)
    try:
        yield
    finally:
        ptrace(PTRACE_DETACH)
