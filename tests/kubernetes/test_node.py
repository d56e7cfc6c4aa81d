"""What the node role changes in pods, and that it changes nothing else."""

import json
from contextlib import contextmanager

import pytest

from rig import ROOT, binary, wait_for
from rig.kubernetes import objects
from rig.kubernetes.cluster import SYSTEM
from rig.kubernetes.objects import LOAD_BALANCER
from rig.kubernetes.setup import snapshot
from rig.kubernetes.tenant import Tenant


@pytest.fixture(scope="module")
def twice(cluster, controller):
    """The pod both-0, attached to two networks whose pools are the same."""
    tenant = Tenant(cluster, "twice")
    for name, number in (("red", 2), ("blue", 3)):
        cluster.add_link(name, number)
        tenant.network(
            name,
            attachments=[f"twice/{name}"],
            podSubnets=[f"10.{number}.0.0/24", f"fd00:{number}::/64"],
        )
    tenant.api.create(
        "pods", objects.pod("both-0", "both", {"k8s.v1.cni.cncf.io/networks": "red,blue"})
    )
    host = cluster.enter_pod("twice", "both-0", cluster)
    wait_for(lambda: "tentative" not in host.ip("address"), "its addresses to settle")
    return tenant, host


@pytest.fixture
def pod(twice):
    """After each test its Services go, and the pod must then be as it was."""
    tenant, host = twice
    before = snapshot(host)
    yield tenant, host
    for service in tenant.api.items("services"):
        tenant.api.delete(f"services/{service['metadata']['name']}")
    wait_for(lambda: not configured(tenant), "the condition to go")
    wait_for(lambda: snapshot(host) == before, "everything to be undone")


@contextmanager
def without_node_role(cluster):
    cluster.kubectl("delete", "-f", ROOT / "deploy/node.yaml")
    try:
        wait_for(lambda: not cluster.api.within(SYSTEM).items("pods"), "the node role to end")
        yield
    finally:
        cluster.kubectl("apply", "-f", ROOT / "deploy/node.yaml")


def configured(tenant):
    conditions = tenant.api.get("pods/both-0")["status"]["conditions"]
    return next((it["message"] for it in conditions if it["type"] == "sidelane.io/configured"), "")


def publish(tenant, name, network, vip, **ours):
    spec = {**LOAD_BALANCER, "ipFamilyPolicy": "RequireDualStack"}
    tenant.service(name, spec, network=network, selector="app=both", vips=vip, **ours)


def test_a_backend_gets_the_vip_arp_settings_and_a_route_for_replies(pod):
    tenant, host = pod
    publish(tenant, "a", "blue", "192.0.2.20")
    wait_for(lambda: "dsr 192.0.2.20 on net2" in configured(tenant), "the set-up")
    assert "192.0.2.20/32" in host.ip("address show dev lo")
    assert "arp_ignore:1" in snapshot(host)
    assert "dev net2" in host.ip("route get 198.51.100.7 from 192.0.2.20")
    assert "dev eth0" in host.ip("route get 198.51.100.7")


def test_what_was_there_before_is_left_there(pod):
    tenant, host = pod
    host.ip("address add 192.0.2.20/32 dev lo")
    publish(tenant, "a", "red", "192.0.2.20")
    wait_for(lambda: "192.0.2.20" in configured(tenant), "the set-up")
    tenant.api.delete("services/a")
    wait_for(lambda: not configured(tenant), "the undoing")
    # This fails if the address is gone.
    host.ip("address del 192.0.2.20/32 dev lo")


def test_the_same_vip_from_a_second_network_is_left_out(pod):
    tenant, host = pod
    publish(tenant, "z", "red", "192.0.2.20")
    wait_for(lambda: "192.0.2.20 on net1" in configured(tenant), "the set-up")
    publish(tenant, "a", "blue", "192.0.2.20")
    tenant.expect_warning("a", "BackendLeftOut", "both-0", "192.0.2.20 from two networks")
    output = tenant.run_render("--json", "--network", "red", "blue").stdout
    services = {each["name"]: len(each["backends"]) for each in json.loads(output)["services"]}
    assert services == {"twice/z": 1, "twice/a": 0}
    assert "dev net1" in host.ip("route get 198.51.100.7 from 192.0.2.20")

    tenant.api.delete("services/z")
    wait_for(lambda: "192.0.2.20 on net2" in configured(tenant), "the other network's turn")
    tenant.expect_condition("a")


def test_a_tunnels_far_end_is_set_up_or_the_missing_module_is_named(pod):
    tenant, host = pod
    probe = tenant.cluster.host("probe", segment="probe")
    publish(tenant, "a", "red", "192.0.2.20", mode="ipip")
    try:
        probe.ip("link add probe type ipip local 192.0.2.1")
    except ChildProcessError:
        tenant.expect_warning("a", "BackendLeftOut", "load the kernel module")
    else:
        wait_for(lambda: "ipip 192.0.2.20 on net1" in configured(tenant), "the set-up")
        assert "sl-ipip-" in host.ip("link")


def test_the_probes_of_the_node_role_pass(twice):
    def is_ready(pod):
        return any(it["ready"] for it in pod["status"].get("containerStatuses", ()))

    system = twice[0].cluster.api.within(SYSTEM)
    [pod] = wait_for(lambda: [*filter(is_ready, system.items("pods"))], "a ready node role")
    for probe in ("livenessProbe", "readinessProbe"):
        path = pod["spec"]["containers"][0][probe]["httpGet"]["path"]
        address = f"{pod['status']['podIP']}:9465"
        assert twice[0].cluster.switch.http_get(address, path) == (200, "ok\n")


def test_a_new_node_role_undoes_what_the_last_one_did(pod):
    tenant, host = pod
    publish(tenant, "a", "red", "192.0.2.20")
    publish(tenant, "b", "blue", "192.0.2.21", mode="dnat")
    wait_for(lambda: all(f"192.0.2.{it}" in configured(tenant) for it in (20, 21)), "the set-up")
    during = snapshot(host)
    with without_node_role(tenant.cluster):
        assert snapshot(host) == during
        tenant.api.delete("services/a")
    wait_for(lambda: "192.0.2.20" not in snapshot(host), "the VIP to go")
    assert "sport 80" in snapshot(host)


def test_undo_takes_everything_back_for_an_uninstall(twice):
    tenant, host = twice
    cluster, before = tenant.cluster, snapshot(host)
    publish(tenant, "a", "red", "192.0.2.20")
    wait_for(lambda: "192.0.2.20" in configured(tenant), "the set-up")
    with without_node_role(cluster):
        enter = ["nsenter", "--target", cluster.node_pid, "--mount"]
        kubeconfig = f"KUBECONFIG={cluster.kubeconfig('sidelane-node')}"
        undo = [binary("sidelane-control"), "node", "--node-name", "node1", "--undo"]
        cluster.switch.run(*enter, "env", kubeconfig, *undo)
        assert (snapshot(host), configured(tenant)) == (before, "")
    wait_for(lambda: "192.0.2.20" in configured(tenant), "the set-up by a new node role")
    tenant.api.delete("services/a")
