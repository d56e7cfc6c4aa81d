"""`check` refuses a backend or a gateway that packets can't reach."""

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
    other = service(name="other", network="lan", vips=[*OTHER_VIP.values()], backends=[])
    made["services"].append(other)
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
    sidelane("check", "-", stdin=two_networks(INSIDE[4], 4, "dnat", **lan))


def one_backend(address, mode="dsr", lan=None, **more):
    vip = VIP[6 if ":" in address else 4]
    return config(lan, mode=mode, vips=[vip], backends=[{"addresses": [address], **more}])


@each_family
def test_a_dsr_backend_is_on_the_link(family):
    far = INSIDE[family]
    assert f"behind the router {GATEWAY[family]}" in refusal(one_backend(far))
    on_link = network()
    on_link["routes"] += [{"to": "10.2.0.0/24"}, {"to": "fd00:2::/64"}]
    unused = config(vips=[VIP[10 - family]], backends=[{"addresses": [far, GATEWAY[10 - family]]}])
    for valid in (
        one_backend(far, mac=GATEWAY_MAC),
        one_backend(far, lan=on_link),
        one_backend(far, lan=network(routes=[])),
        one_backend(far, "dnat"),
        unused,
    ):
        sidelane("check", "-", stdin=valid)


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("127.0.0.1", "loopback"),
        ("::1", "loopback"),
        ("224.0.0.1", "multicast"),
        ("ff02::1", "multicast"),
        ("255.255.255.255", "broadcast"),
        ("10.1.0.255", "broadcast address of 10.1.0.0/24"),
        (OWN[4], "own address"),
        (OWN[6], "own address"),
        (VIP[4], "is a VIP"),
    ],
)
def test_backends_and_gateways_are_other_hosts(address, words):
    assert words in refusal(one_backend(address, "full-nat"))
    routes = [{"to": "::/0" if ":" in address else "0.0.0.0/0", "via": address}]
    error = sidelane("check", "-", stdin=config(network(routes=routes)), status=2).stderr
    assert "networks[0].routes[0].via" in error
    assert words in error


@pytest.mark.parametrize("own", ["10.1.0.254/31", "10.1.0.2/23"])
def test_an_address_that_ends_in_255_may_be_a_hosts(own):
    sidelane("check", "-", stdin=one_backend("10.1.0.255", lan=network(addresses=[own])))
