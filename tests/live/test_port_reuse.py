"""Kernel TCP stacks through `full-nat`, with more connections than there are NAT ports."""

import os
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from rig import PATIENCE

# Ten times as many take minutes.
CONNECTIONS = int(os.environ.get("SIDELANE_REUSE_CONNECTIONS", 72_000))
# Each address has its own sequence numbers and timestamps, as separate machines have.
CLIENTS = [f"10.1.0.{host}" for host in range(20, 36)]
VIP = "10.1.0.100"


def serve(listener, ports):
    """Closes first, and so holds each of the balancer's ports in TIME_WAIT for a minute."""
    with suppress(OSError):
        while True:
            connection, (_, port) = listener.accept()
            with connection:
                ports[port] += 1
                connection.sendall(b"hello")


def test_ports_are_reused_with_no_failure(lab):
    client = lab.host("client", *(f"{address}/24" for address in CLIENTS))
    server = lab.host("server", "10.1.0.11/24")
    service = {
        "name": "web",
        "mode": "full-nat",
        "vips": VIP,
        "backends": {"addresses": "10.1.0.11"},
    }
    balancer = lab.host("balancer").start_balancer(
        {
            "huge_pages": False,
            "connections": 100_000,
            "ports": [{"name": "uplink", "device": "eth0"}],
            "networks": [{"name": "lan", "addresses": "10.1.0.2/24"}],
            "services": [service | {"ports": {"protocol": "tcp", "port": 80}}],
        }
    )
    listener, ports = server.socket(socket.AF_INET, socket.SOCK_STREAM), Counter()
    listener.bind(("", 80))
    listener.listen(128)
    listener.settimeout(None)
    lab.callback(listener.shutdown, socket.SHUT_RDWR)
    threading.Thread(target=serve, args=(listener, ports), daemon=True).start()

    def fetch_all(address):
        with client.entered():
            for _ in range(CONNECTIONS // len(CLIENTS)):
                with socket.create_connection((VIP, 80), PATIENCE, (address, 0)) as connection:
                    assert connection.recv(16) + connection.recv(16) == b"hello"

    with ThreadPoolExecutor(len(CLIENTS)) as pool:
        list(pool.map(fetch_all, CLIENTS))
    assert ports.total() - len(ports) >= CONNECTIONS - 64_512
    reasons = {row["reason"] for row in balancer.get("drops")}
    assert not reasons & {"nat_ports_exhausted", "table_full"}
