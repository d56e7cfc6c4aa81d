"""Echo servers that say who they are and whom they see, and their clients, on kernel sockets."""

import socket
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from . import wait_for
from .lab import Host, family

PORT = 80


@dataclass(frozen=True)
class Greeting:
    server: str
    # The client as the server sees it.
    address: str
    port: int

    @classmethod
    def parse(cls, line: bytes) -> "Greeting":
        server, address, port = line.decode().split()
        return cls(server, address, int(port))


def in_background(host: Host, on: socket.socket, step: Callable[[], object]) -> None:
    """Repeats `step` until the lab ends or the socket fails."""

    def loop() -> None:
        with suppress(OSError, EOFError):
            while True:
                step()

    def wake() -> None:
        with suppress(OSError):
            on.shutdown(socket.SHUT_RDWR)

    on.settimeout(None)
    host.cleanup.callback(wake)
    threading.Thread(target=loop, daemon=True).start()


def serve(host: Host, addresses: Iterable[str], port: int = PORT) -> None:
    """Echoes TCP and UDP. A connection, and each datagram, first gets a greeting line."""
    for address in addresses:
        _serve_tcp(host, address, port)
        _serve_udp(host, address, port)


def _serve_tcp(host: Host, address: str, port: int) -> None:
    listener = host.socket(family(address), socket.SOCK_STREAM)
    listener.bind((address, port))
    listener.listen(128)

    def echo(connection: socket.socket, peer: tuple[str, int]) -> None:
        with connection, suppress(OSError):
            connection.sendall(f"{host.name} {peer[0]} {peer[1]}\n".encode())
            while data := connection.recv(65536):
                connection.sendall(data)

    def hang_up(connection: socket.socket) -> None:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    def accept() -> None:
        connection, peer = listener.accept()
        # The client of a broken connection never says goodbye.
        host.cleanup.callback(hang_up, connection)
        threading.Thread(target=echo, args=(connection, peer), daemon=True).start()

    in_background(host, listener, accept)


def _serve_udp(host: Host, address: str, port: int) -> None:
    server = host.socket(family(address), socket.SOCK_DGRAM)
    server.bind((address, port))

    def answer() -> None:
        data, peer = server.recvfrom(65536)
        if peer is None:
            raise EOFError
        server.sendto(f"{host.name} {peer[0]} {peer[1]}\n".encode() + data, peer)

    in_background(host, server, answer)


class Tcp:
    """An open connection to an echo server."""

    def __init__(self, host: Host, address: str, port: int = PORT) -> None:
        self.socket = host.socket(family(address), socket.SOCK_STREAM)
        self.socket.connect((address, port))
        self._reader = host.cleanup.enter_context(self.socket.makefile("rb"))
        self.greeting = Greeting.parse(self._reader.readline())
        self.server = self.greeting.server

    def echo(self, data: bytes) -> bytes:
        sender = threading.Thread(target=self.socket.sendall, args=(data,), daemon=True)
        sender.start()
        echoed = self._reader.read(len(data))
        sender.join()
        return echoed

    def close(self) -> None:
        self._reader.close()
        self.socket.close()


class Udp:
    """One UDP flow to an echo server."""

    def __init__(self, host: Host, address: str, port: int = PORT) -> None:
        self.socket = host.socket(family(address), socket.SOCK_DGRAM)
        self.socket.connect((address, port))

    def exchange(self, data: bytes = b"ping") -> tuple[Greeting, bytes]:
        """Sends once: a lost datagram is a timeout."""
        self.socket.send(data)
        line, _, echoed = self.socket.recv(65536).partition(b"\n")
        return Greeting.parse(line), echoed

    def ask(self) -> str:
        """The name of the server that answers."""
        return self.exchange()[0].server


def are_alive(connections: Iterable[Tcp]) -> bool:
    """Whether each still reaches the server that has its state."""
    return all(each.echo(b"still here") == b"still here" for each in connections)


def wait_for_answer(host: Host, address: str, port: int = PORT) -> str:
    """Tries new UDP flows until one is answered, and gives the server's name."""

    def attempt() -> str | None:
        flow = Udp(host, address, port)
        with flow.socket, suppress(OSError):
            flow.socket.settimeout(0.25)
            return flow.ask()
        return None

    return wait_for(attempt, f"an answer from {address}")
