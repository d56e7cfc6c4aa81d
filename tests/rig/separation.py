"""The check that two networks with the same addresses stay apart, wherever their campuses are."""

import socket
from collections.abc import Callable

from . import echo
from .addressing import addresses
from .balancer import Balancer
from .campus import VIP, Campus, service
from .lab import Host, family

# It takes several fragments.
DATAGRAM = bytes(range(250)) * 20


def check_separation(
    balancer: Balancer,
    mode: str,
    east: Campus,
    west: Campus,
    connect: Callable[[Host, str], echo.Tcp] = echo.Tcp,
) -> None:
    """The balancer's networks, and the campuses' owners, must be named east and west."""
    tenants = (("east", east, "red"), ("west", west, "green"))
    for name, campus, server in tenants:
        campus.prepare(mode, [server])
        balancer.put_service(service(mode, [server], name=name, network=name))

    def packets(name: str) -> int:
        return sum(row["packets"] for row in balancer.get("services") if row["name"] == name)

    before = packets("west")
    for name, campus, server in tenants:
        assert packets("west") == before
        for vip in addresses(VIP):
            # This also teaches the client a tunnel's MTU.
            connection = connect(campus.client, vip)
            assert (connection.server, connection.echo(DATAGRAM)) == (f"{name}-{server}", DATAGRAM)
            connection.close()
            # Both networks carry the very same flow, so only the network tells them apart.
            flow = campus.client.socket(family(vip), socket.SOCK_DGRAM)
            flow.bind(("", 5060))
            flow.sendto(DATAGRAM, (vip, echo.PORT))
            line, _, echoed = flow.recv(65536).partition(b"\n")
            flow.close()
            assert (echo.Greeting.parse(line).server, echoed) == (f"{name}-{server}", DATAGRAM)
    assert packets("west") > before

    macs = {row["network"]: row["mac"] for row in balancer.get("backends")}
    assert macs == {name: campus.servers[server].mac() for name, campus, server in tenants}
