"""A subject on memif, with a generator of its own."""

import json
import select
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .bench import Bench, BenchError, Json, started
from .case import MILLION, Case

# How many flows are compared with their earlier backend around each measurement.
WATCHED_FLOWS = 16_384


class MemifSubject:
    """Subjects share a core, so each is stopped except within `running`."""

    end_with = signal.SIGTERM

    def __init__(self, bench: Bench, stack: ExitStack, name: str) -> None:
        self.bench = bench
        self.stack = stack
        self.name = name
        self.directory = bench.directory()
        self.socket = self.directory / "memif"
        # For a subject that sends frames back by a second port.
        self.return_socket: Path | None = None
        self.opened_at = 0.0

    def start(self, command: Sequence[object]) -> None:
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        load = [self.bench.binaries / "sidelane-load", "--steps", "--socket", self.socket]
        load += ["--return-socket", self.return_socket] if self.return_socket else []
        self.generator = self.stack.enter_context(
            started([*load, "--cpu", self.bench.generator_cpu], signal.SIGTERM, **pipes)
        )
        assert self.generator.stderr
        if (said := self.generator.stderr.readline()) != "listening\n":
            raise BenchError(f"the generator did not start: {said}")
        log = self.stack.enter_context((self.directory / "log").open("w"))
        self.process = self.stack.enter_context(
            started(command, self.end_with, stdin=subprocess.PIPE, stdout=log, stderr=log)
        )
        self.configure()
        while not select.select([self.generator.stderr], [], [], 0.05)[0]:
            if self.process.poll() is not None:
                raise self.failure("it ended")
        if (said := self.generator.stderr.readline()) != "connected\n":
            raise self.failure(said)
        self.process.send_signal(signal.SIGSTOP)

    def configure(self) -> None:
        """What the process needs before it connects."""

    def await_socket(self, path: Path) -> None:
        def is_listening() -> bool:
            with socket.socket(socket.AF_UNIX) as probe:
                return probe.connect_ex(str(path)) == 0

        deadline = time.monotonic() + 60
        while not is_listening():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self.failure(f"nothing listens on {path}")
            time.sleep(0.01)

    def failure(self, cause: str) -> BenchError:
        log = (self.directory / "log").read_text(errors="replace")
        return BenchError(f"{self.name}: {cause.strip()}\nIts log ends:\n{log[-2000:]}")

    @contextmanager
    def running(self) -> Iterator[None]:
        self.process.send_signal(signal.SIGCONT)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGSTOP)

    def step(self, case: Case, **settings: object) -> Json:
        """Runs a step of the generator, as perf/memif/src/step.rs describes it."""
        assert self.generator.stdin and self.generator.stdout and self.generator.stderr
        step = case.step() | {"window": self.bench.window} | settings
        print(json.dumps(step), file=self.generator.stdin, flush=True)
        outcome: Json = json.loads(self.generator.stdout.readline() or "{}")
        if outcome.get("disconnected", True):
            raise self.failure(self.generator.stderr.read())
        return outcome

    def checked_step(self, case: Case, **settings: object) -> Json:
        outcome = self.step(case, **settings)
        strangers = sorted(outcome["backends"].keys() - self.destinations(case))
        faults = {kind: outcome.get(kind) for kind in ("lost", "drops", "moved", "first_fault")}
        faults = {kind: value for kind, value in faults.items() if value}
        self.bench.expect(not faults, f"{self.name}, {case}: {faults}")
        self.bench.expect(not strangers, f"{self.name}, {case}: sent to {strangers[:3]}")
        return outcome

    def open_flows(self, case: Case) -> None:
        with self.running():
            if not self.step(case, order="once", stage="opening", flows=1)["received"]:
                raise self.failure(f"nothing came back for {case}")
            self.checked_step(case, order="once", stage="opening")
            self.watch(case)
        self.opened_at = time.monotonic()

    def confirm_flows(self, case: Case) -> None:
        with self.running():
            self.checked_step(case, order="once")

    def watch(self, case: Case) -> None:
        flows = min(case.flows, WATCHED_FLOWS)
        reached = self.checked_step(case, order="once", check="all", flows=flows)["backends"]
        wanted = min(len(self.destinations(case)), flows // 50)
        self.bench.expect(len(reached) >= wanted, f"{self.name}: only {len(reached)} backends")

    def measure(self, case: Case, seconds: float) -> dict[str, float]:
        with self.running():
            # The other subjects have had the caches.
            if case.flows <= MILLION:
                # After a pause every flow is due for a stamp, which would fill a short turn.
                self.step(case, order="once")
            self.step(case, seconds=seconds / 3)
            before = self.untracked()
            outcome = self.checked_step(case, seconds=seconds)
            untracked = (self.untracked() - before) / max(outcome["sent"], 1)
            self.watch(case)
        return {"mpps": outcome["mpps"], "idle": outcome["idle"], "untracked": untracked}

    def destinations(self, case: Case) -> set[str]:
        return case.destinations(case.backends)

    def untracked(self) -> int:
        """Packets so far that found no entry and got none, or took another flow's."""
        return 0
