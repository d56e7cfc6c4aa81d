"""Requests and changes that are too many, too slow or too large."""

import http.client
import json
import re
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from rig import PATIENCE, wait_for
from rig.echo import Tcp, Udp
from rig.lab import Lab
from rig.site import Site

MAC = "02:00:00:00:00:09"


class Bench:
    def __init__(self, lab):
        self.site = Site(lab)
        self.config = self.site.config(services=[self.site.service("red")])
        flags = ["--metrics", "127.0.0.1:0"]
        self.balancer = self.site.machine.start_balancer(self.config, arguments=flags)
        self.port = int(re.search(r"listening on http://127.0.0.1:(\d+)", self.balancer.log)[1])

    def connect(self, listener):
        if listener == "metrics":
            with self.site.machine.entered():
                return socket.create_connection(("127.0.0.1", self.port), PATIENCE)
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(self.balancer.socket))
        connection.settimeout(PATIENCE)
        return connection

    def status(self, path, headers=None):
        client = http.client.HTTPConnection("sidelane")
        with self.connect("metrics") as client.sock:
            client.request("GET", path, headers=headers or {})
            return client.getresponse().status

    def forwards(self):
        return Tcp(self.site.client, self.site.vips[0]).server == "red"


@pytest.fixture(scope="module")
def shared():
    with Lab() as lab:
        yield Bench(lab)


@pytest.fixture
def bench(shared):
    shared.balancer.apply(shared.config)
    return shared


def is_closed(connection):
    connection.setblocking(False)
    try:
        while connection.recv(4096):
            pass
    except BlockingIOError:
        return False
    except ConnectionError:
        pass
    return True


def distinct_services(count, weights=(1, 1)):
    """Each has a Maglev table of its own."""
    return [
        {
            "name": f"s{n}",
            "vips": [f"198.18.{n >> 8}.{n & 255}"],
            "ports": [{"protocol": "tcp", "port": 80}],
            "backends": [
                {"name": f"{n}-{it}", "mac": MAC, "weight": weight}
                for it, weight in enumerate(weights)
            ],
        }
        for n in range(count)
    ]


def test_idle_and_unfinished_requests_keep_nobody_out_and_are_closed(bench):
    beginnings = [
        b"",
        b"GET /livez HTTP/1.1\r\nX: " + b"x" * 20_000,
        b"GET /livez HTTP/1.1\r\n\r\n",
        b"PUT /v1/config HTTP/1.1\r\nContent-Length: 9000000\r\n\r\n" + b" " * 20_000,
    ]
    with ExitStack() as stack:
        crowd = {"metrics": [], "socket": []}
        for listener, connections in crowd.items():
            for beginning in beginnings * 75:
                connections.append(stack.enter_context(bench.connect(listener)))
                with suppress(ConnectionError):
                    connections[-1].sendall(beginning)
        assert bench.status("/livez") == bench.status("/metrics") == 200
        assert bench.balancer.put_service(bench.site.service("red", "green"))["services_changed"]
        for listener, most in (("metrics", 64), ("socket", 128)):
            assert sum(not is_closed(it) for it in crowd[listener]) <= most
        everybody = crowd["metrics"] + crowd["socket"]
        wait_for(lambda: all(map(is_closed, everybody)), "the time-outs", 10 + PATIENCE)


def test_a_head_or_a_body_that_is_too_large_is_refused(bench):
    with bench.connect("metrics") as connection:
        connection.sendall(b"GET /livez HTTP/1.1\r\nX: ".ljust(32 << 10, b"x"))
        assert connection.recv(100).startswith(b"HTTP/1.1 431")
    status, answer = bench.balancer.request("PUT", "config", b" " * ((32 << 20) + 1))
    assert (status, "32 MiB" in answer["error"]) == (413, True)


def service_with(backends, name="s"):
    return b'{"name": "%s", "vips": ["192.0.2.1"], "ports": [], "backends": [%s]}' % (
        name.encode(),
        backends,
    )


BODIES = {
    "more than these 100 problems": service_with(b"{}," * 100_000 + b"{}"),
    "limit of 2000000 values": service_with(b"0," * 2_000_000 + b"0"),
    "shorten it to at most 4096": service_with(b"", "s" * 5000),
    "limit of 32 levels": service_with(b"[" * 40 + b"]" * 40),
    r"\u{1b}[2J": service_with(b"", r"\u001b[2J"),
}


@pytest.mark.parametrize("words", BODIES)
def test_a_refusal_is_short_and_harmless_whatever_the_body(bench, words):
    status, answer = bench.balancer.request("PATCH", "services", b'{"put": [%s]}' % BODIES[words])
    said = " ".join(text for problem in answer["problems"] for text in problem.values())
    assert status == 400 and words in said
    assert len(said) < 100_000 and said.isprintable()


def test_a_name_in_a_path_is_escaped(bench):
    status, answer = bench.balancer.request("DELETE", "services/%1b%5b2J")
    assert (status, answer["error"].isprintable()) == (404, True)


def test_many_vips_with_many_ports_cost_their_sum(bench):
    vips = [f"198.18.{n >> 8}.{n & 255}" for n in range(999)] + bench.site.vips[:1]
    ports = [{"protocol": "udp", "port": port} for port in [*range(20_000, 0, -2), "30000-30009"]]
    wide = bench.site.service("green", name="wide", vips=vips, ports=ports)
    tcp = bench.site.service("red", ports=[{"protocol": "tcp", "port": 80}])
    bench.balancer.apply(bench.site.config(services=[tcp, wide]))
    assert bench.balancer.get("status")["tables"]["table_bytes"] < 4 << 20
    assert Udp(bench.site.client, vips[-1]).ask() == "green" and bench.forwards()
    for port, listens in ((2, True), (3, False), (20_000, True), (30_009, True), (30_010, False)):
        query = {"protocol": "udp", "client": "10.1.0.9:4000", "vip": f"{vips[500]}:{port}"}
        assert (bench.balancer.call("POST", "explain", query)["service"] == "wide") == listens


def test_a_change_that_is_too_large_for_memory_is_refused_and_forwarding_goes_on(bench):
    balancer = bench.balancer
    before = resource.prlimit(balancer.pid, resource.RLIMIT_AS)
    limit = (balancer.kilobytes("VmSize") << 10) + (200 << 20)
    resource.prlimit(balancer.pid, resource.RLIMIT_AS, (limit, before[1]))
    try:
        generation = balancer.generation()
        tables = json.dumps({"put": distinct_services(5000)}).encode()
        values = b'{"put": [%s]}' % service_with(b"{}," * 1_000_000 + b"{}")
        aliases = b"{put: [&s {name: s, backends: [%s]}%s]}" % (b"{}," * 1000, b",*s" * 1500)
        for body in (tables, values, aliases):
            status, answer = balancer.request("PATCH", "services", body)
            assert (status, "memory" in answer["error"]) == (507, True), answer
        assert balancer.generation() == generation and bench.forwards()
        assert (
            balancer.call("PATCH", "services", {"put": distinct_services(3)})["tables_built"] == 3
        )
    finally:
        resource.prlimit(balancer.pid, resource.RLIMIT_AS, before)


def test_probes_arp_readiness_and_metrics_go_on_while_a_change_compiles(lab):
    bench = Bench(lab)
    site, balancer = bench.site, bench.balancer
    check = {"protocol": "ping", "interval": "50ms", "fall": 2}
    balancer.put_service(site.service("red", "green", health_check=check))
    generation = balancer.generation()

    def row(name):
        return next(row for row in balancer.get("backends") if row["name"] == name)

    def send_large_change():
        # These weights make a table slow to build, so that the test ends long before the change.
        services = distinct_services(20_000, weights=(65_535, 65_534))
        with suppress(OSError, http.client.HTTPException):
            balancer.request("PATCH", "services", {"put": services})

    wait_for(lambda: row("green")["health"]["state"] == "passing", "an answer to a probe")
    idle = balancer.kilobytes("RssAnon")
    with ThreadPoolExecutor() as pool, balancer:
        pool.submit(send_large_change)
        wait_for(lambda: balancer.kilobytes("RssAnon") > idle + 60_000, "tables to be built")
        assert bench.status("/readyz") == bench.status("/metrics") == 200
        site.servers["green"].ip("link set eth0 down")
        wait_for(lambda: row("green")["share"] == 0, "the probes to take the backend out")
        wire = site.client.tap(ether_type=0x0806)
        wire.settimeout(PATIENCE)
        site.machine.ip("link set eth0 down")
        balancer.wait_for_link(up=False)
        site.machine.ip("link set eth0 up")
        mac = bytes.fromhex(balancer.port()["mac"].replace(":", ""))
        while wire.recv(100)[6:12] != mac:
            pass
        assert balancer.generation() == generation, "the change is no longer pending"
