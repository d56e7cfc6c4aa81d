"""Background processes that can't outlive their test."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from . import PATIENCE, wait_for

Command = Sequence[str | Path]


class Process:
    """Standard output and error go to `log`. Standard input stays open."""

    def __init__(self, command: Command) -> None:
        self.name = Path(command[0]).name
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.popen = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *command],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.pid = self.popen.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    @property
    def log(self) -> str:
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def check_alive(self) -> None:
        if (status := self.popen.poll()) is not None:
            raise ChildProcessError(f"{self.name} ended with status {status}:\n{self.log}")

    def wait_for_log(self, text: str, times: int = 1) -> None:
        def logged() -> bool:
            if self.log.count(text) >= times:
                return True
            self.check_alive()
            return False

        wait_for(logged, f"{self.name} to log {text!r}")

    def wait(self) -> int:
        return self.popen.wait(PATIENCE)

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        self.popen.send_signal(how)
        return self.wait()

    def kill(self) -> None:
        self.stop(signal.SIGKILL)
        if self.popen.stdin:
            self.popen.stdin.close()
