"""A balancer with the routers on one VLAN and the backends on another."""

from offline.packets import VIP, parse_ip, unwrap
from offline.scene import (
    GATEWAY_MAC,
    NATS,
    TUNNELS,
    backend_address,
    backend_mac,
    network,
    service,
)

OUTSIDE, INSIDE = 100, 200
OUTSIDE_MAC, INSIDE_MAC = "02:00:00:00:00:0a", "02:00:00:00:00:0b"
ROUTER = {4: "10.2.0.1", 6: "fd00:2::1"}


def outside(**settings):
    return {
        "name": "outside",
        "vlan": OUTSIDE,
        "mac": OUTSIDE_MAC,
        "addresses": ["10.2.0.2/24", "fd00:2::2/64"],
        "routes": [{"to": "0.0.0.0/0", "via": ROUTER[4]}, {"to": "::/0", "via": ROUTER[6]}],
        "neighbors": [{"address": address, "mac": GATEWAY_MAC} for address in ROUTER.values()],
    } | settings


def inside(**settings):
    usual = {"name": "inside", "vlan": INSIDE, "mac": INSIDE_MAC, "routes": []}
    return network(**usual | {"gateway_addresses": ["10.1.0.254", "fd00:1::254"]} | settings)


def across(**settings):
    return service(**{"network": "outside", "backend_network": "inside"} | settings)


def site(*services, networks=None):
    return {
        "connections": 20_000,
        "networks": networks or [outside(), inside()],
        "services": list(services),
    }


def two_arms(**settings):
    return site(across(**settings))


def one_arm(**settings):
    """Its one network has the routers' VLAN and MAC."""
    return site(service(**settings), networks=[network(vlan=OUTSIDE, mac=OUTSIDE_MAC)])


def from_backend(number, vlan=INSIDE):
    """The arguments for `Scene.send`."""
    return {"vlan": vlan, "source": backend_mac(number)}


def carried(mode, sent):
    """What the backend gets."""
    return parse_ip(unwrap(mode, sent.data)) if mode in TUNNELS else sent.ip


def source_of(mode, number, family):
    """The address that a backend sends from."""
    return backend_address(number, family) if mode in NATS else VIP[family]


def link_of(sent):
    return sent.vlan, sent.source, sent.destination


TO_ROUTER = (OUTSIDE, OUTSIDE_MAC, GATEWAY_MAC)


def to_backend(number):
    return INSIDE, INSIDE_MAC, backend_mac(number)
