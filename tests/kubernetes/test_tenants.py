"""What a tenant may name as its endpoints."""

import json

from rig import wait_for
from rig.kubernetes.chart import accept_attachments
from rig.kubernetes.objects import LOAD_BALANCER, network_status


def test_without_pod_subnets_the_ipams_ranges_count_or_else_the_balancers(tenant, start_balancer):
    def expect_backends(*names):
        wait_for(lambda: {row["name"] for row in dataplane.get("backends")} == set(names), "them")

    tenant.network()
    for number, address in enumerate(("10.1.0.10", "10.1.0.100", "10.9.0.1")):
        tenant.ghost(f"web-{number}", address)
    tenant.service("web")
    dataplane, agent = start_balancer(tenant)
    tenant.expect_warning("web", "AddressNotBelieved", "10.1.0.10 ", "set podSubnets")
    assert "set podSubnets" in tenant.expect_network("Valid", "False")["message"]
    expect_backends()

    agent.stop()
    dataplane, _ = start_balancer(tenant, "--address=10.1.0.2/24")
    expect_backends("web-0", "web-1")
    tenant.expect_addresses("web", "10.1.0.10", "10.1.0.100")

    accept_attachments(tenant.cluster)
    config = {"ipam": {"type": "whereabouts", "range": "10.1.0.10-10.1.0.99/24"}}
    definition = {
        "apiVersion": "k8s.cni.cncf.io/v1",
        "kind": "NetworkAttachmentDefinition",
        "metadata": {"name": "lan", "namespace": tenant.name},
        "spec": {"config": json.dumps(config)},
    }
    tenant.cluster.kubectl("apply", "-f", "-", stdin=json.dumps(definition))
    tenant.expect_warning("web", "AddressNotBelieved", "10.1.0.100", "10.1.0.10-10.1.0.99")
    expect_backends("web-0")


def test_no_endpoint_is_a_vip_a_gateway_a_balancer_or_another_namespaces_pod(tenant, new_tenant):
    other, lan, mac = new_tenant(), f"{tenant.name}/lan", "02:00:00:00:00:0a"
    routes = [{"to": "0.0.0.0/0", "via": "10.1.0.1"}]
    tenant.network(vipPools=["10.1.0.192/28"], routes=routes, namespaces=[tenant.name, other.name])
    other.ghost("victim-0", notes=network_status(lan, "10.1.0.11", mac=mac))
    other.service("victim", network=lan)
    for name, own, theirs in (("ping", 200, 201), ("pong", 201, 200)):
        tenant.service(name, LOAD_BALANCER, selector=None, vips=f"10.1.0.{own}")
        endpoints = [{"addresses": [f"10.1.0.{host}"]} for host in (theirs, 1, 2, 11, 12)]
        metadata = {"name": name, "labels": {"kubernetes.io/service-name": name}}
        body = {"ports": [{"name": "http", "port": 80}], "endpoints": endpoints}
        tenant.api.create("endpointslices", {"metadata": metadata, "addressType": "IPv4", **body})
    tenant.ghost("thief-0", "10.1.0.11")
    tenant.ghost("thief-1", notes=network_status(lan, mac=mac))
    tenant.service("thief")

    for service, words in (
        ("ping", "10.1.0.201 of a hand-written endpoint is a VIP"),
        ("pong", "10.1.0.200 of a hand-written endpoint is a VIP"),
        ("pong", "is a gateway"),
        ("thief", "10.1.0.11 of thief-0 is in use by a pod of another namespace"),
        ("thief", f"{mac} of thief-1"),
    ):
        tenant.expect_warning(service, "AddressNotBelieved", words)
    assert {name: set(each["backends"]) for name, each in tenant.render().items()} == {
        "ping": {"10.1.0.12"},
        "pong": {"10.1.0.12"},
        "thief": set(),
        "victim": {"victim-0"},
    }
    assert tenant.slices("thief") == []
