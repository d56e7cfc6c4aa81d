"""What all measurements share: the settings, and the processes that they start."""

import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]

Json = dict[str, Any]


class BenchError(Exception):
    """A measurement could not be made. The message says why, and what to do."""


@dataclass
class Bench:
    binaries: Path
    scratch: Path
    vpp: Path | None
    generator_cpu: int
    worker_cpu: int
    seconds: float
    ring: int
    window: int
    testpmd_burst: int
    faults: list[str] = field(default_factory=list)

    def directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def memif(self, socket: Path, number: int = 0) -> str:
        """The port of every DPDK subject."""
        return (
            f"net_memif{number},role=client,socket={socket},socket-abstract=no,zero-copy=yes,"
            f"rsize={self.ring.bit_length() - 1},mac=02:00:00:00:00:02"
        )

    def expect(self, condition: object, fault: str) -> None:
        """Notes wrong output. The run goes on, and fails at its end."""
        if not condition:
            print(f"FAULT {fault}", flush=True)
            self.faults.append(fault)


@contextmanager
def started(
    command: Sequence[object], end_with: int = signal.SIGTERM, **streams: Any
) -> Iterator["subprocess.Popen[str]"]:
    """Runs a process for the length of the block, and never beyond the harness's own life."""
    words = ["setpriv", "--pdeathsig", "KILL", *map(str, command)]
    with subprocess.Popen(words, text=True, **streams) as process:
        try:
            yield process
        finally:
            process.send_signal(end_with)
            process.send_signal(signal.SIGCONT)
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()


def output_of(*command: object, stdin: str = "") -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, input=stdin, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BenchError(f"`{' '.join(words)}` failed: {done.stderr.strip()}")
    return done.stdout


def require_huge_pages(megabytes: int) -> None:
    pool = Path("/sys/kernel/mm/hugepages/hugepages-2048kB")
    total, free = (int((pool / f"{kind}_hugepages").read_text()) for kind in ("nr", "free"))
    if 2 * free < megabytes:
        raise BenchError(
            f"the next subject needs {megabytes} MiB of huge pages and {2 * free} MiB are free; "
            f"run `sysctl vm.nr_hugepages={max(2048, total - free + megabytes // 2)}`"
        )
