"""The `sidelane` binary, run from a configuration file and driven through its socket."""

import http.client
import json
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from .bench import Bench, Json, require_huge_pages
from .case import Case
from .memif import MemifSubject


class Sidelane(MemifSubject):
    def __init__(self, bench: Bench, stack: ExitStack, tables: Json, connections: int) -> None:
        super().__init__(bench, stack, "sidelane")
        self.dropped = 0
        require_huge_pages(128)
        ports = [{"name": "memif", "device": bench.memif(self.socket)}]
        if any(network.get("port") == "return" for network in tables["networks"]):
            self.return_socket = self.directory / "return"
            ports.append({"name": "return", "device": bench.memif(self.return_socket, 1)})
        settings = {
            "cores": [bench.worker_cpu],
            "spin": True,
            "huge_pages": True,
            "connections": connections,
            "ports": ports,
        }
        config, self.api = self.directory / "config.json", self.directory / "api"
        config.write_text(json.dumps(settings | tables))
        flags = ["--config", config, "--socket", self.api, "--no-state"]
        self.start([bench.binaries / "sidelane", "run", *flags])

    def configure(self) -> None:
        self.await_socket(self.api)

    @contextmanager
    def request(
        self, method: str, path: str, body: bytes | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection("sidelane")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(120)
            connection.sock.connect(str(self.api))
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status != http.HTTPStatus.OK:
                raise self.failure(f"{method} {path}: {response.read(2000).decode()}")
            yield response

    def status(self) -> Json:
        with self.request("GET", "/v1/status") as response:
            return dict(json.load(response))

    def put(self, path: str, document: Json) -> float:
        """Makes a change that needs new Maglev tables, and returns the seconds that it took."""
        body = json.dumps(document).encode()
        start = time.perf_counter()
        with self.request("PUT", path, body) as response:
            applied = json.load(response)
        seconds = time.perf_counter() - start
        self.bench.expect(applied["tables_built"], f"PUT {path} built no table")
        return seconds

    def put_service(self, service: Json) -> float:
        return self.put(f"/v1/services/{service['name']}", service)

    def count_connections(self) -> int:
        with self.request("GET", "/v1/connections") as response:
            return sum(part.count(b"\n") for part in iter(lambda: response.read(1 << 20), b""))

    def step(self, case: Case, **settings: object) -> Json:
        """The generator takes sidelane's announcements of its addresses for returned frames."""
        outcome = super().step(case, **settings)
        totals = self.status()["totals"]
        dropped, self.dropped = totals["dropped"] - self.dropped, totals["dropped"]
        if outcome["lost"] >= -totals["generated"]:
            outcome["lost"] = max(outcome["lost"], dropped)
        if dropped:
            with self.request("GET", "/v1/drops") as response:
                outcome["drops"] = {row["reason"]: row["packets"] for row in json.load(response)}
        return outcome

    def busy_seconds(self) -> float:
        return float(self.status()["workers"][0]["busy_seconds"])

    def untracked(self) -> int:
        totals = self.status()["totals"]
        return int(totals["untracked"] + totals["evicted"])

    def confirm_flows(self, case: Case) -> None:
        """A flow is confirmed when it is seen again in a later second."""
        time.sleep(max(0, self.opened_at + 1.01 - time.monotonic()))
        super().confirm_flows(case)
