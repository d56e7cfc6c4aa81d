"""`check` refuses a backend that its service's packets can't reach."""

import pytest

from offline.packets import VIP
from offline.scene import GATEWAY, GATEWAY_MAC, MODES, OWN, config, network, service, sidelane

INSIDE = {4: "10.2.0.11", 6: "fd00:2::11"}
OTHER_VIP = {4: "192.0.2.11", 6: "2001:db8::11"}

each_family = pytest.mark.parametrize("family", [4, 6])


def two_networks(address, family, mode="full-nat", **lan):
    backends = [{"addresses": [address]}]
    made = config(network(**lan), network="lan", mode=mode, vips=[VIP[family]], backends=backends)
    inside = {"name": "inside", "vlan": 2, "addresses": ["10.2.0.2/24", "fd00:2::2/64"]}
    made["networks"].append(inside)
    made["services"].append(service(name="other", network="lan", vips=[*OTHER_VIP.values()]))
    return made


def refusal(configuration):
    error = sidelane("check", "-", stdin=configuration, status=2).stderr
    assert "services[0].backends[0].addresses[0]" in error
    return error


@each_family
def test_a_backend_is_none_of_the_balancers_addresses(family):
    for address, words in (
        (VIP, "is a VIP of service `web`"),
        (OTHER_VIP, "is a VIP of service `other`"),
        (OWN, "is the balancer's own address"),
    ):
        assert words in refusal(two_networks(address[family], family))


@each_family
@pytest.mark.parametrize("mode", MODES)
def test_a_backend_in_another_networks_subnet_needs_a_way_there(family, mode):
    assert "of network `inside`" in refusal(two_networks(INSIDE[family], family, mode, routes=[]))
    by_default_route = two_networks(INSIDE[family], family, mode)
    if mode in ("dsr", "dnat"):
        assert "of network `inside`" in refusal(by_default_route)
    else:
        sidelane("check", "-", stdin=by_default_route)


@pytest.mark.parametrize(
    "lan",
    [
        {"addresses": ["10.2.0.2/24", "fd00:2::2/64"]},
        {"addresses": []},
        {"routes": [{"to": "10.2.0.0/24"}]},
        {"routes": [{"to": "10.2.0.0/16", "via": GATEWAY[4]}]},
        {"neighbors": [{"address": INSIDE[4], "mac": GATEWAY_MAC}]},
    ],
    ids=["same_subnet", "no_subnet", "on_link", "routed", "neighbor"],
)
def test_networks_may_use_the_same_addresses(lan):
    sidelane("check", "-", stdin=two_networks(INSIDE[4], 4, "dsr", **lan))
