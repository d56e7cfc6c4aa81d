"""The story that `scripts/demo` tells."""

import signal
import sys
from collections import Counter
from collections.abc import Iterable

from rig import binary
from rig.balancer import Balancer
from rig.echo import Tcp, Udp
from rig.lab import Lab
from rig.site import SERVERS, Site

FLOWS = 90


def step(text: str) -> None:
    print(f"\n==> {text}", flush=True)


def spread(title: str, servers: Iterable[str]) -> Counter[str]:
    counts = Counter(servers)
    print(title)
    for name in SERVERS:
        print(f"  {name:6}{counts[name]:3} {'#' * counts[name]}".rstrip())
    return counts


def show(balancer: Balancer, what: str) -> None:
    print(f"$ sidelane show {what}\n{balancer.command('show', what).stdout}", end="")


def expect(holds: bool, what: str) -> None:
    if not holds:
        sys.exit(f"error: expected {what}")


def demo(lab: Lab) -> None:
    step("A client and three servers, each in a network namespace")
    site = Site(lab)
    client, (vip, vip6) = site.client, site.vips

    step(f"sidelane starts between them, with the VIPs {vip} and {vip6}")
    balancer = site.machine.start_balancer(site.config())
    show(balancer, "services")

    step("The client connects to the VIPs")
    tcp = spread(f"{FLOWS} TCP connections, IPv4", (Tcp(client, vip).server for _ in range(FLOWS)))
    udp = spread(f"{FLOWS} UDP flows, IPv6", (Udp(client, vip6).ask() for _ in range(FLOWS)))
    expect(set(tcp) == set(udp) == set(SERVERS), "every server to get a share")

    connection = Tcp(client, vip)
    step(f"A connection is open to {connection.server}, and {connection.server} is drained")
    balancer.put_service(site.service(draining=connection.server))
    show(balancer, "backends")
    after = spread(f"{FLOWS} new connections", (Tcp(client, vip).server for _ in range(FLOWS)))
    expect(connection.server not in after, "the drained server to get no new connection")
    expect(connection.echo(b"still here") == b"still here", "the open connection to survive")
    print(f"The open connection still gets its answers from {connection.server}.")

    expect(balancer.stop() == 0, "sidelane to stop cleanly")


def main() -> None:
    # SIGINT too, since a shell's background jobs start with it ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        with Lab() as lab:
            demo(lab)
    except KeyboardInterrupt:
        step("Interrupted; everything is cleaned up")
        sys.exit(130)
    step("Done; everything is cleaned up")
    print(f"The program is {binary('sidelane')}.")
    print("Go on with docs/guides/standalone.md or docs/operating/shell.md.")


if __name__ == "__main__":
    main()
