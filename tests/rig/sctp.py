"""Echo servers and clients on the kernel's SCTP, like those of `echo`."""

import socket
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from . import echo
from .lab import Host, family

BINDX_ADD = 100
NODELAY = 3
PATH_IS_ACTIVE = "2"
ESTABLISHED = "3"


def hurry(host: Host) -> None:
    """Has later sockets notice a dead path within a second or so, but never give up."""
    timers = {"rto_min": 200, "rto_initial": 300, "rto_max": 1000, "hb_interval": 500}
    for name, value in {**timers, "association_max_retrans": 1000}.items():
        host.sysctl(f"sctp/{name}", value)


def _packed(address: str, port: int) -> bytes:
    """A sockaddr_in or sockaddr_in6."""
    domain = family(address)
    layout = "!H4s8x" if domain == socket.AF_INET else "!H4x16s4x"
    return struct.pack("H", domain) + struct.pack(layout, port, socket.inet_pton(domain, address))


def _bound(host: Host, addresses: Sequence[str], port: int) -> socket.socket:
    domain = max(map(family, addresses))
    made = host.socket(domain, socket.SOCK_STREAM, socket.IPPROTO_SCTP)
    made.setsockopt(socket.IPPROTO_SCTP, NODELAY, 1)
    for address in addresses:
        made.setsockopt(socket.IPPROTO_SCTP, BINDX_ADD, _packed(address, port))
    return made


def serve(host: Host, addresses: Sequence[str], port: int) -> None:
    """One endpoint with all these addresses. An association first gets a greeting line."""
    listener = _bound(host, addresses, port)
    listener.listen(128)
    listener.settimeout(None)

    def answer(association: socket.socket, peer: tuple[str, int]) -> None:
        with association, suppress(OSError):
            address = peer[0].removeprefix("::ffff:")
            association.sendall(f"{host.name} {address} {peer[1]}\n".encode())
            while message := association.recv(65536):
                association.sendall(message)

    def accept() -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=answer, args=listener.accept(), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


class Sctp(echo.Tcp):
    """An open association with an echo server. Without `own`, it lists all the host's addresses."""

    def __init__(
        self, host: Host, address: str, port: int, own: Sequence[str] = (), own_port: int = 0
    ) -> None:
        anywhere = "::" if family(address) == socket.AF_INET6 else "0.0.0.0"
        self.socket = _bound(host, own or [anywhere], own_port)
        self.socket.connect((address, port))
        self._reader = host.cleanup.enter_context(self.socket.makefile("rb"))
        self.greeting = echo.Greeting.parse(self._reader.readline())
        self.server = self.greeting.server


def _rows(host: Host, table: str) -> list[list[str]]:
    with host.entered():
        lines = Path("/proc/thread-self/net/sctp", table).read_text().splitlines()
    return [line.split() for line in lines[1:]]


def _short(address: str) -> str:
    return socket.inet_ntop(family(address), socket.inet_pton(family(address), address))


def paths(host: Host) -> list[tuple[str, bool]]:
    """The peers' addresses in all of the host's associations, and whether each is known to work."""
    return [(_short(row[0]), row[-1] == PATH_IS_ACTIVE) for row in _rows(host, "remaddr")]


class Association(NamedTuple):
    number: int
    port: int
    peer_port: int
    peers: set[str]


def associations(host: Host) -> list[Association]:
    """Those that are established."""

    def parse(row: list[str]) -> Association:
        listed = takewhile(lambda word: not word.isdigit(), row[row.index("<->") + 1 :])
        peers = {_short(word.lstrip("*")) for word in listed}
        return Association(int(row[6]), int(row[11]), int(row[12]), peers)

    return sorted(parse(row) for row in _rows(host, "assocs") if row[4] == ESTABLISHED)
