"""Flow sync between the replicas of the routed lab."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from . import wait_for
from .balancer import Config
from .routed import Replica

PORT = 7946
LACKS_FLOWS = "it has not loaded its peers' flows yet"


def sync(
    replicas: Sequence[Replica], directory: Path, secret: str = "known to all of us"
) -> Config:
    """The setting, which is the same for all: a replica recognises itself among its peers."""
    file = directory / f"{secret}.key"
    file.write_text(secret)
    peers = [f"{replica.sync_address}:{PORT}" for replica in replicas]
    return {"listen": f"0.0.0.0:{PORT}", "peers": peers, "secret_file": str(file)}


def row(replica: Replica, peer: Replica) -> Config:
    """What `show peers` says of `peer`."""
    rows = replica.balancer.get("peers")
    return next((each for each in rows if each["address"].split(":")[0] == peer.sync_address), {})


def wait_for_state(replica: Replica, peer: Replica, state: str) -> None:
    what = f"replica {replica.number} to show replica {peer.number} as {state}"
    with _showing_peers([replica]):
        wait_for(lambda: row(replica, peer).get("state") == state, what)


def wait_for_agreement(replicas: Sequence[Replica], records: int) -> None:
    """Until all have the same flows, in at least so many records."""

    def agree() -> bool:
        own = [replica.balancer.get("peers")[0]["digests"] for replica in replicas]
        return (
            all(each["flows"] == own[0]["flows"] for each in own) and own[0]["records"] >= records
        )

    with _showing_peers(replicas):
        wait_for(agree, f"the replicas to agree on {records} records or more")


@contextmanager
def _showing_peers(replicas: Sequence[Replica]) -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        for replica in replicas:
            error.add_note(replica.balancer.command("show", "peers").stdout)
        raise


@contextmanager
def paused(replica: Replica) -> Iterator[None]:
    replica.balancer.popen.send_signal(signal.SIGSTOP)
    yield
    replica.balancer.popen.send_signal(signal.SIGCONT)


@contextmanager
def partitioned(replica: Replica, longer_than: int = 0, resets: bool = False) -> Iterator[None]:
    """Its packets to and from the other replicas vanish. With `resets`, their connections end."""
    match = f"eth1 meta length > {longer_than}"
    verdict = "meta l4proto tcp reject with tcp reset" if resets else "drop"
    rules = f"""table inet partition {{
        chain input {{ type filter hook input priority 0; iifname {match} {verdict}; }}
        chain output {{ type filter hook postrouting priority 0; oifname {match} drop; }}
    }}
    """
    replica.host.run("nft", "-f", "-", stdin=rules)
    yield
    replica.host.run("nft", "delete table inet partition")
