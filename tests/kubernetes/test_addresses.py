"""ServiceNetworks, and who gets which VIP."""

import json

import pytest

from rig import wait_for
from rig.kubernetes import objects
from rig.kubernetes.api import ApiError
from rig.kubernetes.objects import LOAD_BALANCER


def on_port(number):
    return {**LOAD_BALANCER, "ports": [{"port": number}]}


@pytest.mark.parametrize(
    "spec",
    [
        {"attachments": []},
        {"attachments": ["no-namespace"]},
        {"vipPools": ["192.0.2.1"]},
        {"restrictedPools": [{"onRequest": True}]},
        {"vlan": 4095},
        {"announce": "shout"},
        {"routes": [{"to": "0.0.0.0/0", "via": "fd00::1"}]},
        {"routes": [{"to": "0.0.0.0/0", "via": "router"}]},
    ],
    ids=str,
)
def test_the_schema_refuses_a_bad_network(tenant, spec):
    with pytest.raises(ApiError, match=f"422.*{next(iter(spec))}"):
        tenant.network(**spec)


def test_kubectl_prints_a_networks_pools(tenant):
    tenant.network()
    header, row = tenant.cluster.kubectl("get", "servicenetwork", tenant.name).splitlines()
    assert "VIP POOLS" in header
    assert "192.0.2.16/28" in row


def test_vips_come_from_the_pools_or_as_asked(tenant):
    tenant.network(vipPools=["192.0.2.16/28", "fd00:2::/120"])
    tenant.service("ours", LOAD_BALANCER, vips="192.0.2.20, fd00:2::20")
    tenant.service("field", {**LOAD_BALANCER, "loadBalancerIP": "192.0.2.21"})
    metallb = objects.service("metallb", LOAD_BALANCER)
    metallb["metadata"]["annotations"]["metallb.io/loadBalancerIPs"] = "192.0.2.22"
    tenant.api.create("services", metallb)
    tenant.service("any", {**LOAD_BALANCER, "ipFamilyPolicy": "RequireDualStack"})
    assert tenant.wait_for_vips("ours") == ["192.0.2.20", "fd00:2::20"]
    assert tenant.wait_for_vips("field") == ["192.0.2.21"]
    assert tenant.wait_for_vips("metallb") == ["192.0.2.22"]
    assert tenant.wait_for_vips("any") == ["192.0.2.16", "fd00:2::1"]
    ingress = tenant.api.get("services/field")["status"]["loadBalancer"]["ingress"]
    assert ingress == [{"ip": "192.0.2.21", "ipMode": "Proxy"}]


def test_no_vip_is_given_twice_when_the_leader_dies_midway(tenant, controller):
    tenant.network(vipPools=["192.0.2.64/26"])
    standby = controller.start_another()
    standby.wait_for_log("waiting for the lease")
    names = [f"s{number}" for number in range(40)]
    for name in names[:20]:
        tenant.service(name, LOAD_BALANCER)
    early = {name: tenant.wait_for_vips(name) for name in names[:10]}
    assert "leading" not in standby.log
    controller.process.kill()
    controller.process = standby
    for name in names[20:]:
        tenant.service(name, LOAD_BALANCER)
    vips = {name: tenant.wait_for_vips(name) for name in names}
    assert len({vip for [vip] in vips.values()}) == len(names)
    assert early.items() <= vips.items()


def test_a_freed_vip_goes_to_a_service_that_found_the_pool_used_up(tenant):
    tenant.network(vipPools=["192.0.2.9/32"])
    tenant.service("first", LOAD_BALANCER)
    assert tenant.wait_for_vips("first") == ["192.0.2.9"]
    tenant.service("second", LOAD_BALANCER)
    tenant.expect_warning("second", "PoolExhausted", "used up", "vipPools")
    tenant.api.delete("services/first")
    assert tenant.wait_for_vips("second") == ["192.0.2.9"]
    tenant.expect_condition("second")


def test_a_vip_may_repeat_on_another_network_but_is_not_brought_along(tenant):
    tenant.network(vipPools=["192.0.2.8/31"])
    tenant.network(f"{tenant.name}b", attachments=[f"{tenant.name}/b"], vipPools=["192.0.2.8/31"])
    tenant.service("mover", LOAD_BALANCER)
    tenant.service("stayer", LOAD_BALANCER, network="b")
    assert tenant.wait_for_vips("mover") == tenant.wait_for_vips("stayer") == ["192.0.2.8"]
    tenant.api.annotate("services/mover", network="b")
    wait_for(lambda: tenant.vips("mover") == ["192.0.2.9"], "another VIP")
    assert tenant.vips("stayer") == ["192.0.2.8"]


def test_a_vip_is_shared_only_by_asking_in_one_namespace_with_disjoint_ports(tenant, new_tenant):
    stranger = new_tenant()
    tenant.network(namespaces=[tenant.name, stranger.name])
    tenant.service("a", on_port(80), vips="192.0.2.20")
    tenant.service("b", on_port(81), vips="192.0.2.20")
    tenant.service("unasked", on_port(80))
    assert tenant.wait_for_vips("a") == tenant.wait_for_vips("b") == ["192.0.2.20"]
    [unasked] = tenant.wait_for_vips("unasked")

    tenant.service("clash", on_port(80), vips="192.0.2.20")
    tenant.expect_warning("clash", "AddressInUse", "Service a", "TCP port 80")
    tenant.service("guest", on_port(82), vips=unasked)
    tenant.expect_warning("guest", "AddressInUse", "in both Services")
    stranger.service("c", on_port(83), vips="192.0.2.20", network=f"{tenant.name}/lan")
    stranger.expect_warning("c", "AddressInUse", "another namespace")
    assert tenant.vips("clash") == tenant.vips("guest") == stranger.vips("c") == []

    tenant.api.annotate("services/unasked", vips=unasked)
    assert tenant.wait_for_vips("guest") == [unasked]
    tenant.api.patch("services/b", {"spec": {"ports": [{"port": 80}]}})
    tenant.expect_warning("b", "AddressInUse", "Service a")
    assert (tenant.vips("a"), tenant.vips("b")) == (["192.0.2.20"], [])


def test_a_namespace_gets_no_network_or_address_that_it_was_not_granted(tenant, new_tenant):
    tenant.network(podSubnets=["10.1.0.0/24"])
    stranger, lan = new_tenant(), f"{tenant.name}/lan"
    stranger.ghost("web-0", notes=objects.network_status(lan, "10.1.0.11"))
    stranger.service("web", LOAD_BALANCER, network=lan)
    stranger.expect_warning("web", "NetworkNotGranted", "spec.namespaces")
    assert (stranger.vips("web"), stranger.slices("web")) == ([], [])

    tenant.service("holder", LOAD_BALANCER, vips="192.0.2.20")
    tenant.wait_for_vips("holder")
    tenant.ghost("own-0", "10.1.0.12")
    tenant.ghost("own-1", "10.66.0.1")
    own = tenant.service("own", {"externalIPs": ["192.0.2.20", "192.0.2.21", "198.51.100.1"]})
    tenant.expect_warning("own", "AddressNotGranted", "198.51.100.1", "192.0.2.16/28")
    tenant.expect_warning("own", "AddressInUse", "192.0.2.20")
    tenant.expect_warning("own", "AddressNotBelieved", "10.66.0.1", "podSubnets")
    services = tenant.render()
    assert set(services) == {"holder", "own"}
    assert services["own"]["vips"] == [own["spec"]["clusterIP"], "192.0.2.21"]
    assert set(services["own"]["backends"]) == {"own-0"}


def test_a_slip_in_an_annotation_costs_no_vip(tenant):
    tenant.network()
    tenant.service("web", LOAD_BALANCER)
    vips = tenant.wait_for_vips("web")
    tenant.api.annotate("services/web", network="lna")
    tenant.expect_warning("web", "UnknownNetwork")
    tenant.api.annotate("services/web", network="lan", vips="192.0.3.16")
    tenant.expect_warning("web", "AddressNotGranted")
    assert tenant.vips("web") == vips


def test_a_vip_is_no_pods_address_outlasts_a_slip_in_the_pools_and_rests(tenant):
    def set_pools(*pools):
        tenant.cluster.api.patch(f"servicenetworks/{tenant.name}", {"spec": {"vipPools": pools}})

    def add(name):
        tenant.service(name, LOAD_BALANCER)
        return tenant.wait_for_vips(name)

    tenant.network(vipPools=["10.1.0.10-10.1.0.13"])
    tenant.ghost("any-0", "10.1.0.10")
    tenant.service("any", {"clusterIP": "None"})
    tenant.expect_addresses("any", "10.1.0.10")
    assert [add("z"), add("y")] == [["10.1.0.11"], ["10.1.0.12"]]
    set_pools("10.7.0.10-10.7.0.13")
    tenant.expect_warning("y", "AddressNotGranted", "10.1.0.12", "keeps")
    assert "10.1.0.12" in tenant.render()["y"]["vips"]
    set_pools("10.1.0.10-10.1.0.13")
    tenant.expect_condition("y")
    assert [tenant.vips("z"), tenant.vips("y")] == [["10.1.0.11"], ["10.1.0.12"]]
    tenant.api.delete("services/y")
    wait_for(lambda: tenant.network_status().get("restingAddresses") == ["10.1.0.12"], "its rest")
    assert [add("next"), add("last")] == [["10.1.0.13"], ["10.1.0.12"]]


def test_pools_for_some_namespaces_or_on_request(tenant, new_tenant):
    guest, lan = new_tenant(), f"{tenant.name}/lan"
    pools = [
        {"addresses": ["192.0.2.16-192.0.2.17"], "namespaces": [guest.name]},
        {"addresses": ["192.0.2.18/31"], "onRequest": True},
    ]
    selector = {"matchLabels": {"guest-of": tenant.name}}
    tenant.network(restrictedPools=pools, namespaces=[tenant.name], namespaceSelector=selector)
    tenant.service("any", LOAD_BALANCER)
    tenant.service("asks", LOAD_BALANCER, vips="192.0.2.19, 192.0.2.17")
    assert tenant.wait_for_vips("any") == ["192.0.2.20"]
    assert tenant.wait_for_vips("asks") == ["192.0.2.19"]
    tenant.expect_warning("asks", "AddressNotGranted", "192.0.2.17")
    guest.service("web", LOAD_BALANCER, network=lan)
    guest.expect_warning("web", "NetworkNotGranted")
    labels = {"metadata": {"labels": selector["matchLabels"]}}
    tenant.cluster.api.patch(f"namespaces/{guest.name}", labels)
    assert guest.wait_for_vips("web") == ["192.0.2.16"]
    assert "192.0.2.16" in tenant.render()["web"]["vips"]


def test_the_released_record_is_migrated_with_its_addresses_and_its_mode(tenant, controller):
    sentence = f"ServiceNetwork {tenant.name} grants 192.0.2.21, 192.0.2.27"
    common = {"status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"}
    conditions = [
        {**common, "type": "sidelane.io/Valid", "reason": "Valid", "message": "honoured"},
        {
            **common,
            "type": "sidelane.io/AddressesGranted",
            "reason": "FromPool",
            "message": sentence,
        },
    ]
    ingress = {"ingress": [{"ip": "192.0.2.27", "ipMode": "Proxy"}]}
    named = {"ports": [{"port": 80, "targetPort": "http"}], "externalIPs": ["192.0.2.21"]}
    ports = [{"name": "http", "containerPort": 80}]
    controller.process.stop()
    try:
        tenant.network()
        tenant.ghost("web-0", "10.1.0.11", containers=[{"name": "a", "image": "a", "ports": ports}])
        tenant.service("rival", LOAD_BALANCER, vips="192.0.2.21")
        tenant.service("web", {**LOAD_BALANCER, **named})
        status = {"conditions": conditions, "loadBalancer": ingress}
        tenant.api.patch("services/web/status", {"status": status})
        before = tenant.render()["web"]
    finally:
        controller.process = controller.start_another()
    assert (before["vips"][1:], before["mode"]) == (["192.0.2.21", "192.0.2.27"], "dsr")
    record = wait_for(lambda: tenant.condition("web", "Record"), "the record")
    grant = {"network": tenant.name, "addresses": ["192.0.2.21", "192.0.2.27"]}
    assert json.loads(record["message"]) == {"version": 1, "grant": grant, "keptMode": "dsr"}
    # Agents of the last release read this.
    assert tenant.condition("web", "AddressesGranted")["message"] == sentence
    tenant.expect_warning("rival", "AddressInUse")
    assert tenant.render()["web"] == before
