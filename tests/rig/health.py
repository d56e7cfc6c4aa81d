"""Health checks that are quick, and what a balancer says of them."""

from typing import Any

from . import wait_for
from .balancer import Balancer, Config


def check(protocol: str, **more: Any) -> Config:
    """It takes most of a second of silence to fail, which a busy machine doesn't cause."""
    return {"protocol": protocol, "interval": "150ms", "rise": 1, "fall": 5, **more}


def health(balancer: Balancer) -> Config:
    """By backend."""
    return {row["name"]: row["health"] for row in balancer.get("backends") if "health" in row}


def expect(balancer: Balancer, **wanted: str) -> Config:
    """Waits until each backend is `passing` on all paths, `down`, or `failing` but in use."""

    def word(row: Config) -> str:
        if row["down"]:
            return "down"
        return "partly" if row["state"] == "passing" and "trouble" in row else str(row["state"])

    def reached() -> Config | None:
        rows = health(balancer)
        return rows if {name: word(row) for name, row in rows.items()} == wanted else None

    try:
        return wait_for(reached, f"the backends to be {wanted}")
    except TimeoutError as error:
        error.add_note(f"{health(balancer)}\n{balancer.get('drops')}")
        raise


def wait_for_probes(balancer: Balancer, frames: int = 30) -> None:
    """Until so many more have been sent, by which time a check that is going to fail has."""
    enough = balancer.totals()["generated"] + frames
    wait_for(lambda: balancer.totals()["generated"] >= enough, f"{frames} probes")
