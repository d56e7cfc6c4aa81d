"""Scenarios that measure packets a second. Each function is one round, on new processes."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from statistics import fmean
from typing import Protocol

from .bench import Bench, output_of
from .case import ARMS, MILLION, MODES, PROTOCOLS, Case
from .kernel import Nftables
from .peers import VPP_MODES, Testpmd, Vpp
from .results import Round
from .sidelane import Sidelane

TURNS = 2
# A confirmed flow's entry is written once in this time.
REFRESH_SECONDS = 8


class Subject(Protocol):
    def open_flows(self, case: Case) -> None: ...
    def confirm_flows(self, case: Case) -> None: ...
    def measure(self, case: Case, seconds: float) -> dict[str, float]: ...


Entrants = Mapping[str, tuple[Subject, Case]]


def warm_up(entrants: Entrants) -> None:
    for subject, case in entrants.values():
        subject.open_flows(case)
    for subject, case in entrants.values():
        subject.confirm_flows(case)


def take_turns(entrants: Entrants, seconds: float) -> Round:
    """Measures in one order and then in reverse, so that a drift in speed favours nobody."""
    warm_up(entrants)
    turns: dict[str, list[dict[str, float]]] = {name: [] for name in entrants}
    for turn in range(TURNS):
        for name in list(entrants)[:: -1 if turn % 2 else 1]:
            subject, case = entrants[name]
            # A short turn meets few of so many flows twice: it would write all entries, or none.
            is_long = isinstance(subject, Sidelane) and case.flows > MILLION
            turns[name].append(
                subject.measure(case, REFRESH_SECONDS / TURNS if is_long else seconds)
            )
    return {name: averaged(taken) for name, taken in turns.items()}


def averaged(turns: list[dict[str, float]]) -> dict[str, float]:
    return {figure: fmean(turn[figure] for turn in turns) for figure in turns[0]}


def sidelane_for(bench: Bench, stack: ExitStack, case: Case) -> tuple[Sidelane, Case]:
    return Sidelane(bench, stack, case.tables(), case.connections), case


def vpp_for(bench: Bench, stack: ExitStack, mode: str, flows: int) -> tuple[Vpp, Case]:
    case = Case(mode=VPP_MODES[mode], flows=flows)
    return Vpp(bench, stack, mode, case), case


def comparison(bench: Bench, flows: int, modes: tuple[str, ...], kernel: bool = False) -> Round:
    with ExitStack() as stack:
        entrants: dict[str, tuple[Subject, Case]] = {}
        entrants["testpmd"] = Testpmd(bench, stack), Case(flows=min(flows, MILLION))
        for mode in modes:
            entrants[f"sidelane {mode}"] = sidelane_for(bench, stack, Case(mode, flows=flows))
        for mode in VPP_MODES if bench.vpp else ():
            entrants[f"VPP {mode}"] = vpp_for(bench, stack, mode, flows)
        if kernel:
            case = Case("dnat", flows=flows)
            entrants["nftables dnat"] = Nftables(bench, stack, case), case
        return take_turns(entrants, bench.seconds)


def one_case(bench: Bench, case: Case) -> Round:
    with ExitStack() as stack:
        plain = replace(case, mode="dsr", flows=min(case.flows, MILLION), arms="one", replies=False)
        entrants: Entrants = {
            "testpmd": (Testpmd(bench, stack), plain),
            "sidelane": sidelane_for(bench, stack, case),
        }
        return take_turns(entrants, bench.seconds)


def modes(bench: Bench) -> Round:
    with ExitStack() as stack:
        entrants: dict[str, tuple[Subject, Case]] = {}
        for mode in MODES:
            sidelane = Sidelane(
                bench, stack, Case(mode).tables_for_any_traffic(), 4 * Case(mode).connections
            )
            for protocol in PROTOCOLS:
                for family in (4, 6):
                    case = Case(mode, protocol, family)
                    entrants[f"{mode} {protocol} IPv{family}"] = sidelane, case
            entrants[f"{mode} mix"] = sidelane, Case(mode, sizes="mix")
        return take_turns(entrants, bench.seconds / 4)


def arms(bench: Bench) -> Round:
    """A row's first word is its mode, and `MODE one` is what it is compared with."""
    figures: Round = {}
    for mode in ("dsr", "gre", "full-nat"):
        cases = {f"{mode} {arms}": Case(mode, arms=arms) for arms in ARMS}
        if mode == "dsr":
            cases |= {f"dsr {arms} replies": Case(arms=arms, replies=True) for arms in ARMS[1:]}
            cases["dsr allow"] = Case(allow=10_000)
        with ExitStack() as stack:
            entrants = {name: sidelane_for(bench, stack, case) for name, case in cases.items()}
            figures |= take_turns(entrants, bench.seconds)
    return figures


def new_flows(bench: Bench) -> Round:
    figures: Round = {}
    with ExitStack() as stack:
        entrants = {}
        for mode, protocol in (("dsr", "udp"), ("dsr", "tcp"), ("full-nat", "udp")):
            case = Case(mode, protocol, flows=MILLION)
            sidelane = Sidelane(bench, stack, case.tables(), 2 * case.connections)
            entrants[f"{mode} {protocol}"] = sidelane, case
        warm_up(entrants)
        for name, (sidelane, case) in entrants.items():
            figures[f"{name} established"] = sidelane.measure(case, bench.seconds / 2)
            with sidelane.running():
                before = sidelane.untracked()
                new = sidelane.checked_step(case, order="once", stage="opening", first=case.flows)
                untracked = (sidelane.untracked() - before) / case.flows
            figures[f"{name} new"] = {"mpps": new["mpps"], "untracked": untracked}
    return figures


def threads(bench: Bench) -> Round:
    cpus = f"{bench.worker_cpu},{bench.generator_cpu}"
    program = bench.binaries / "sidelane-engine-bench"
    rates = json.loads(output_of(program, "scale", "--cpus", cpus, "--seconds", bench.seconds))
    return {f"{count} on the engine": {"mpps": mpps} for count, mpps in enumerate(rates, 1)}


def ceiling(bench: Bench) -> Round:
    """Finds the settings that suit testpmd best."""
    with ExitStack() as stack:
        entrants: dict[str, tuple[Subject, Case]] = {}
        for ring in (512, 1024, 2048):
            for burst in (32, 64, 128, 256):
                settings = replace(bench, ring=ring, testpmd_burst=burst)
                entrants[f"ring {ring} burst {burst}"] = Testpmd(settings, stack), Case()
        return take_turns(entrants, bench.seconds)
