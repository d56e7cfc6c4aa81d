"""What flow sync costs a worker that forwards a million flows."""

import json
import secrets
import socket
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from .bench import Bench, Json, started
from .case import MILLION, Case
from .rates import sidelane_for, warm_up
from .results import Round
from .sidelane import Sidelane

# Together a subject's turns cover the 8 s in which every entry is written, and so read by sync.
TURNS = ("alone", "with sync", "with sync", "alone") * 4
# A peer gives up on a subject that is stopped for 5 s.
LONGEST_TURN = 1.0
LOADING_SECONDS = 120


def cost_of_sync(bench: Bench) -> Round:
    """Sync and the peer take CPU from the generator, so the worker times itself."""
    case = Case(flows=MILLION)
    with ExitStack() as stack:
        alone, _ = sidelane_for(bench, stack, case)
        synced = Sidelane(bench, stack, case.tables() | start_peer(bench, stack, case), case.flows)
        subjects = {"alone": alone, "with sync": synced}
        warm_up({name: (subject, case) for name, subject in subjects.items()})
        with synced.running():
            wait_for_copies(synced, case)
        totals = {name: Counter[str]() for name in subjects}
        for name in TURNS:
            totals[name].update(turn(subjects[name], case, has_sync=subjects[name] is synced))
    return {
        name: {
            "ns": 1e9 * total["busy"] / total["packets"],
            "sync_cpu": total["sync"] / total["seconds"],
        }
        for name, total in totals.items()
    }


def start_peer(bench: Bench, stack: ExitStack, case: Case) -> Json:
    """It gets no packets, and runs in both subjects' turns. Returns the setting that joins it."""
    directory = bench.directory()
    secret = directory / "secret"
    secret.write_text(secrets.token_hex())
    with socket.socket() as first, socket.socket() as second:
        for each in (first, second):
            each.bind(("127.0.0.1", 0))
        theirs, ours = (f"127.0.0.1:{each.getsockname()[1]}" for each in (first, second))
    device = f"net_memif0,role=server,socket={directory / 'memif'},socket-abstract=no"
    settings = {
        "huge_pages": False,
        "connections": case.flows,
        "ports": [{"name": "memif", "device": device}],
        "sync": {"listen": theirs, "secret_file": str(secret)},
    }
    config = directory / "config.json"
    config.write_text(json.dumps(settings | case.tables()))
    run = [bench.binaries / "sidelane", "run", "--config", config, "--socket", directory / "api"]
    run.append("--no-state")
    log = stack.enter_context((directory / "log").open("w"))
    stack.enter_context(started(["taskset", "-c", bench.generator_cpu, *run], stderr=log))
    return {"sync": {"listen": ours, "peers": [theirs], "secret_file": str(secret)}}


def is_copied(sidelane: Sidelane, case: Case) -> bool:
    with sidelane.request("GET", "/v1/peers") as response:
        peer = json.load(response)[-1]
    return bool(peer["state"] == "synced" and peer["digests"]["records"] > 0.99 * case.flows)


def wait_for_copies(sidelane: Sidelane, case: Case) -> None:
    deadline = time.monotonic() + LOADING_SECONDS
    while not is_copied(sidelane, case):
        if time.monotonic() > deadline:
            raise sidelane.failure("its peer did not get the flows")
        sidelane.step(case, seconds=0.2)


def turn(sidelane: Sidelane, case: Case, has_sync: bool) -> dict[str, float]:
    def clocks() -> dict[str, float]:
        return {
            "busy": sidelane.busy_seconds(),
            "sync": sync_seconds(sidelane.process.pid),
            "seconds": time.monotonic(),
        }

    seconds = min(5 * sidelane.bench.seconds, LONGEST_TURN)
    with sidelane.running():
        # The other subject has had the caches, and sync fetches a snapshot after the pause.
        sidelane.step(case, seconds=seconds / 3)
        if has_sync:
            wait_for_copies(sidelane, case)
        before = clocks()
        packets = sidelane.checked_step(case, seconds=seconds)["received"]
        return {name: now - before[name] for name, now in clocks().items()} | {"packets": packets}


def sync_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").iterdir()
    own = (thread for thread in threads if (thread / "comm").read_text() == "sync\n")
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in own) / 1e9
