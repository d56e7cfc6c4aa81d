"""A running `sidelane run`, and its socket."""

import http.client
import json
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import PATIENCE, binary, wait_for
from .process import Command, Process

Config = dict[str, Any]


def remove_state(socket_path: Path) -> None:
    """Frees the default state directories of the balancers that have had this socket."""
    for parent in Path("/dev/shm").glob("sidelane-[0-9]*"):
        # Those of other tests come and go meanwhile.
        with suppress(OSError):
            for directory in list(parent.iterdir()):
                with suppress(OSError):
                    if (directory / "socket").readlink() == socket_path.resolve():
                        shutil.rmtree(directory)


class Balancer(Process):
    """Starts in the calling thread's network namespace. `wrapper` is a command to run it under."""

    def __init__(self, config: Config, wrapper: Command = (), arguments: Command = ()) -> None:
        # Not pytest's directory, whose paths can be too long for a socket.
        self._directory = tempfile.TemporaryDirectory(prefix="sidelane-")
        self.file = Path(self._directory.name, "sidelane.json")
        self.socket = Path(self._directory.name, "sidelane.sock")
        self.file.write_text(json.dumps(config, indent=1))
        run: Command = [binary("sidelane"), "run", "--config", self.file, "--socket", self.socket]
        self._line = [*wrapper, *run, *arguments]
        super().__init__(self._line)

    def restart(self) -> None:
        """Kills it, and runs the same command in the calling thread's network namespace."""
        self.kill()
        super().__init__(self._line)
        self.wait_until_ready()

    def __exit__(self, *_: object) -> None:
        self.kill()
        remove_state(self.socket)
        self._directory.cleanup()

    def wait_until_ready(self) -> None:
        self.wait_for_log("forwarding")

    def request(
        self, method: str, route: str, body: object = None, headers: dict[str, str] | None = None
    ) -> tuple[int, Any]:
        """The status and the decoded answer. A body of bytes goes as it is."""
        self.check_alive()
        connection = http.client.HTTPConnection("sidelane")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.settimeout(PATIENCE)
            connection.sock.connect(str(self.socket))
            content = body if body is None or isinstance(body, bytes) else json.dumps(body)
            connection.request(method, f"/v1/{route}", content, headers or {})
            response = connection.getresponse()
            text = response.read()
        if response.getheader("content-type") == "application/x-ndjson":
            return response.status, [json.loads(line) for line in text.splitlines()]
        return response.status, json.loads(text)

    def call(self, method: str, route: str, body: object = None) -> Any:
        status, answer = self.request(method, route, body)
        if status != 200:
            raise RuntimeError(f"{method} /v1/{route} gave {status}: {answer}")
        return answer

    def get(self, route: str) -> Any:
        return self.call("GET", route)

    def apply(self, config: Config) -> Any:
        return self.call("PUT", "config", config)

    def put_service(self, service: Config) -> Any:
        return self.call("PUT", f"services/{service['name']}", service)

    def reload(self, config: Config) -> None:
        """Rewrites the file, sends SIGHUP, and waits until that is accepted or refused."""
        before = self.log.count("reloaded")
        self.file.write_text(json.dumps(config, indent=1))
        self.popen.send_signal(signal.SIGHUP)
        self.wait_for_log("reloaded", before + 1)

    def command(self, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        """Runs a `sidelane` command against this balancer."""
        line: Command = [binary("sidelane"), *arguments, "--socket", self.socket]
        return subprocess.run(line, capture_output=True, text=True, timeout=PATIENCE)

    def port(self, index: int = 0) -> Any:
        return self.get("ports")[index]

    def totals(self) -> Any:
        return self.get("status")["totals"]

    def drops(self, reason: str) -> int:
        return sum(row["packets"] for row in self.get("drops") if row["reason"] == reason)

    def generation(self) -> int:
        return int(self.get("status")["tables"]["generation"])

    def held(self) -> set[str]:
        """The VIPs and NAT addresses that it answers for."""
        return {row["address"] for row in self.get("owners") if row["state"] == "owner"}

    def wait_for_traffic(self, packets: int, timeout: float = PATIENCE) -> None:
        """Until it has forwarded more than so many from now on."""
        goal = self.totals()["forwarded"] + packets
        wait_for(lambda: self.totals()["forwarded"] > goal, f"{packets} packets", timeout)

    def wait_for_link(self, up: bool = True, index: int = 0) -> None:
        wait_for(lambda: self.port(index)["link_up"] == up, f"link_up to be {up}")

    def kilobytes(self, field: str) -> int:
        """A line of /proc/PID/status, such as RssAnon."""
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))
