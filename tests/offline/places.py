"""Configurations in which clients and backends stand on nodes."""

from offline.packets import client_address, flows
from offline.scene import backend, config, network

# Backend N and client N stand on node N. Nodes 0 and 1 are the zone east, the rest west.
NODES = range(4)
STRANGER = 9
REQUIRE, PREFER = {"policy": "require", "key": "node"}, {"policy": "prefer", "key": "node"}


def place(node):
    return {"node": f"n{node}", "zone": "east" if node < 2 else "west"}


def placed(locality, on=NODES, clients=None, draining=(), **settings):
    """`clients` gives the node of each client's number."""
    nodes = {node: node for node in NODES} if clients is None else clients
    known = [
        {"prefix": f"{client_address(family, number)}/{length}", "topology": place(node)}
        for number, node in nodes.items()
        for family, length in ((4, 32), (6, 128))
    ]
    members = [
        backend(node, topology=place(node), state="draining" if node in draining else "ready")
        for node in on
    ]
    return config(network(clients=known), **{"locality": locality, "backends": members} | settings)


def of_client(number, each=1, first_port=40000, **which):
    """Flows of every protocol and family from one client."""
    return [
        one.but(source_port=port, tag=one.tag + (port << 8), own_tag=one.own_tag + (port << 8))
        for one in flows(start=number, **which)
        for port in range(first_port, first_port + each)
    ]
