"""Thousands of open connections to echo servers, and which of them have broken."""

import resource
import select
import socket
import struct
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from . import PATIENCE
from .echo import Tcp, Udp

# No more are under way at once, so that no queue on the path overflows.
BATCH = 100
RESEND_MS = 500
# Replicas that share a CPU take turns on it, so one handshake at a time would mostly wait.
OPENING = 8


@dataclass
class Member:
    socket: socket.socket
    server: str
    # What ended it.
    fault: str | None = None

    @property
    def is_udp(self) -> bool:
        return self.socket.type == socket.SOCK_DGRAM

    def send(self, token: bytes) -> None:
        try:
            self.socket.send(token)
        except OSError as error:
            self.fault = str(error)

    def hear(self, token: bytes) -> bool:
        """Reads once, and tells whether the matter is settled."""
        try:
            data = self.socket.recv(200)
        except OSError as error:
            self.fault = str(error)
            return True
        if not data:
            self.fault = "closed by the server"
        elif self.is_udp and (server := data.split()[0].decode()) != self.server:
            self.fault = f"moved to {server}"
        return self.fault is not None or data.endswith(token)

    def abort(self) -> None:
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with suppress(OSError):
            socket.close(self.socket.detach())


class Crowd:
    def __init__(self, connect: Callable[[str], Tcp | Udp], vips: Sequence[str]) -> None:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._connect, self._vips = connect, vips
        self._members: list[Member] = []
        self._round = 0

    def fill_to(self, count: int) -> None:
        def join(number: int) -> Member:
            made = self._connect(self._vips[number % len(self._vips)])
            return Member(made.socket, made.ask() if isinstance(made, Udp) else made.server)

        with ThreadPoolExecutor(OPENING) as pool:
            self._members += pool.map(join, range(len(self._members), count))

    def keep_only(self, servers: Sequence[str]) -> None:
        self._dismiss(lambda member: member.server not in servers)

    def roll_call(self) -> list[str]:
        """Has each exchange a message with its server. Dismisses those that can't, and says why."""
        self._round += 1
        deadline = time.monotonic() + PATIENCE
        for first in range(0, len(self._members), BATCH):
            # A late batch still gets time for a few retransmissions.
            deadline = max(deadline, time.monotonic() + PATIENCE / 6)
            _call(self._members[first : first + BATCH], b"<%d>" % self._round, deadline)
        faults = [f"{each.server}: {each.fault}" for each in self._members if each.fault]
        self._dismiss(lambda member: member.fault)
        return faults

    def _dismiss(self, is_leaving: Callable[[Member], object]) -> None:
        for member in filter(is_leaving, self._members):
            member.abort()
        self._members = [member for member in self._members if not is_leaving(member)]


def _call(members: Sequence[Member], token: bytes, deadline: float) -> None:
    for member in members:
        member.send(token)
    waiting = {member.socket.fileno(): member for member in members if not member.fault}
    poll = select.poll()
    for descriptor in waiting:
        poll.register(descriptor, select.POLLIN)
    while waiting and time.monotonic() < deadline:
        events = poll.poll(RESEND_MS)
        for descriptor, _ in events:
            if waiting[descriptor].hear(token):
                poll.unregister(descriptor)
                del waiting[descriptor]
        for member in () if events else waiting.values():
            if member.is_udp:
                member.send(token)
    for member in waiting.values():
        member.fault = "no answer"
