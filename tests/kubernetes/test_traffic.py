"""Pods on the real node, reaching each other through the DPDK dataplane."""

import json

import pytest
import yaml

from rig import wait_for
from rig.echo import Tcp, Udp, serve, wait_for_answer
from rig.guides import blocks
from rig.kubernetes import objects
from rig.kubernetes.objects import LOAD_BALANCER, PROXY_NAME
from rig.kubernetes.site import EXAMPLES
from rig.kubernetes.tenant import Tenant

DUAL_STACK = {"ipFamilyPolicy": "RequireDualStack"}
BALANCER = {"10.1.0.2", "fd00:1::2"}


def ports(port, target):
    both = ("TCP", "UDP")
    return {
        "ports": [
            {"name": it.lower(), "protocol": it, "port": port, "targetPort": target} for it in both
        ]
    }


def addresses(host, interface="net1"):
    [link] = json.loads(host.run("ip", "-json", "address", "show", "dev", interface))
    return {each["local"] for each in link["addr_info"] if each["scope"] == "global"}


def wait_until_served(site, service, backends, vips):
    def served():
        rows = [
            row for row in site.dataplane.get("services") if row["name"] == f"default/{service}"
        ]
        return rows and rows[0]["vips"] == vips and site.backends(service) == set(backends)

    wait_for(served, f"{service} in the dataplane")
    for vip in vips:
        site.wait_for_route(vip)
    return vips


def publish(site, servers, name, spec, **ours):
    """Gives the VIPs, once they are served."""
    service = site.tenant.service(name, spec, selector="app=echo", **ours)
    pooled = site.tenant.wait_for_vips(name) if "type" in spec else []
    return wait_until_served(site, name, servers, service["spec"]["clusterIPs"] + pooled)


def test_replacing_every_pod_under_load_fails_no_request(site):
    before = site.dataplane.totals()["forwarded"]
    requests = site.start_requests()
    old, new = site.replace_web_pods(requests)
    answers = site.stop_requests(requests)
    assert set(answers) == old | new
    assert site.dataplane.totals()["forwarded"] - before >= 3 * len(answers)


def test_dsr_keeps_the_clients_address_on_every_vip(site, servers):
    vips = publish(site, servers, "dsr", {**DUAL_STACK, **LOAD_BALANCER})
    assert len(vips) == 4
    for vip in vips:
        # An answer to ARP or NDP by a backend would leave only one of them in this set.
        greetings = [Tcp(site.client, vip).greeting for _ in range(25)]
        assert {each.server for each in greetings} == set(servers)
        assert {each.address for each in greetings} <= addresses(site.client)


def test_a_udp_server_under_dsr_answers_from_the_vip(site, servers):
    vips = publish(site, servers, "bound", {**DUAL_STACK, **ports(53, 53)})
    for host in servers.values():
        serve(host, vips, 53)
    for vip in vips:
        assert {Udp(site.client, vip, 53).ask() for _ in range(25)} == set(servers)


def test_a_udp_server_on_all_addresses_needs_nothing_under_pod_security(site, cleanup):
    cluster, tenant = site.cluster, Tenant(site.cluster, "restricted")
    level = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.api.patch("namespaces/restricted", {"metadata": {"labels": level}})
    cluster.api.patch("servicenetworks/lan", {"spec": {"namespaces": ["default", "restricted"]}})
    pod = objects.pod("sip-0", "sip", {"k8s.v1.cni.cncf.io/networks": "default/lan"})
    pod["spec"]["containers"][0]["securityContext"] = {
        "runAsNonRoot": True,
        "runAsUser": 1000,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    tenant.api.create("pods", pod)
    server = cluster.enter_pod("restricted", "sip-0", cleanup)
    server.sysctl("ipv6/bindv6only", 1)
    wait_for(lambda: "tentative" not in server.ip("address"), "its addresses to settle")
    serve(server, ["0.0.0.0", "::"], 5060)
    service = tenant.service("sip", {**DUAL_STACK, **ports(5060, 5060)}, network="default/lan")
    for vip in service["spec"]["clusterIPs"]:
        site.wait_for_route(vip)
        wait_for_answer(site.client, vip, 5060)
        greeting, _ = Udp(site.client, vip, 5060).exchange()
        assert greeting.address in addresses(site.client)
    tenant.api.delete("services/sip")
    tenant.api.delete("pods/sip-0")


def test_a_client_with_source_based_routing_reaches_a_service_by_name(site, cleanup):
    cluster = site.cluster
    lan = json.loads((cluster.directory / "networks/lan.json").read_text())
    (cluster.directory / "networks/lan-sbr.json").write_text(json.dumps({**lan, "then": "sbr"}))
    attachments = ["default/lan", "default/lan-sbr"]
    cluster.api.patch("servicenetworks/lan", {"spec": {"attachments": attachments}})
    site.api.create("pods", objects.pod("sbr", "sbr", {"k8s.v1.cni.cncf.io/networks": "lan-sbr"}))
    client = cluster.enter_pod("default", "sbr", cleanup)
    assert "default via 10.1.0.1 dev net1" in client.ip("route show table 100")
    vip = site.api.get("services/web")["spec"]["clusterIP"]
    wait_for(lambda: vip in client.ip("route show table 100"), "its route")
    assert cluster.kubectl("exec", "sbr", "--", "wget", "-qO-", "http://web/").startswith("web-")
    site.api.delete("pods/sbr")


def test_replies_reach_a_client_behind_a_router(site, servers):
    cluster = site.cluster
    router = cluster.host("router", "10.1.0.1/24")
    cluster.connect(router, "198.51.100.1/24", segment="outside")
    router.sysctl("ipv4/ip_forward", 1)
    far = cluster.host("far", "198.51.100.7/24", segment="outside")
    far.ip("route add default via 198.51.100.1")
    routes = [{"to": "198.51.100.0/24", "via": "10.1.0.1"}]
    cluster.api.patch("servicenetworks/lan", {"spec": {"routes": routes}})
    for name, spec in [("dsr", {}), ("dnat", ports(80, 8081)), ("full-nat", {})]:
        _, vip = publish(site, servers, f"far-{name}", {**LOAD_BALANCER, **spec}, mode=name)
        greeting = Tcp(far, vip).greeting
        assert greeting.address == ("10.1.0.2" if name == "full-nat" else "198.51.100.7")


@pytest.mark.parametrize("mode", [None, "dnat"], ids=["default", "dnat"])
def test_a_target_port_that_differs_carries_traffic(site, servers, mode):
    target = 8081 if mode else 8080
    spec = {**DUAL_STACK, **ports(90, target)}
    seen = addresses(site.client) if mode else BALANCER
    for vip in publish(site, servers, f"mapped-{target}", spec, mode=mode):
        connections = [Tcp(site.client, vip, 90) for _ in range(25)]
        datagrams = [Udp(site.client, vip, 90).exchange()[0] for _ in range(25)]
        for greetings in ([each.greeting for each in connections], datagrams):
            assert {each.server for each in greetings} == set(servers)
            assert {each.address for each in greetings} <= seen
        assert connections[0].echo(b"x" * 200_000) == b"x" * 200_000
    # The pods' other traffic, and that port on their own addresses, go their usual way.
    for address in addresses(servers["echo-0"]):
        assert Tcp(site.client, address, 80).server == "echo-0"
        assert Tcp(site.client, address, target).server == Udp(site.client, address, target).ask()
    [primary] = addresses(servers["echo-0"], "eth0")
    assert Tcp(site.client, primary, target).server == Udp(site.client, primary, target).ask()


def test_an_unchanged_multus_service_carries_traffic(site, servers):
    service = yaml.safe_load(blocks("migrating", "yaml")[0])
    assert service["metadata"]["labels"] == {PROXY_NAME: "multus-proxy"}
    vip = site.api.create("services", service)["spec"]["clusterIP"]
    wait_for(
        lambda: "10.244." in json.dumps(site.tenant.slices("multus", "kubernetes.io/service-name")),
        "Kubernetes' own slice",
    )
    wait_until_served(site, "multus", servers, [vip])
    greetings = [Tcp(site.client, vip).greeting for _ in range(25)]
    assert {(it.server, it.address) for it in greetings} == {(it, "10.1.0.2") for it in servers}
    rows = site.dataplane.get("backends")
    assert not any(address.startswith("10.244.") for row in rows for address in row["addresses"])
    site.tenant.expect_condition("multus")


def test_hand_written_sctp_endpoints_are_explained_and_then_carry_sctp(site):
    metadata = objects.service("n2", selector=None)["metadata"]
    spec = {"type": "NodePort", "ports": [{"name": "n2", "port": 38412, "protocol": "SCTP"}]}
    vip = site.api.create("services", {"metadata": metadata, "spec": spec})["spec"]["clusterIP"]
    subset = {"addresses": [{"ip": "10.100.100.12"}], "ports": [{"port": 38412}]}
    site.api.create("endpoints", {"metadata": {"name": "n2"}, "subsets": [subset]})
    words = ["name n2, protocol SCTP", "38412 (no name, protocol TCP)"]
    site.tenant.expect_warning("n2", "PortMismatch", *words)
    site.tenant.expect_warning("n2", "NodePortsIgnored", "node ports are ignored")

    subset["ports"] = spec["ports"]
    site.api.patch("endpoints/n2", {"subsets": [subset]})
    network = site.cluster.api.get("servicenetworks/lan")["spec"]
    wider = {
        "podSubnets": [*network["podSubnets"], "10.100.100.0/24"],
        "routes": [*network.get("routes", ()), {"to": "10.100.100.0/24"}],
    }
    site.cluster.api.patch("servicenetworks/lan", {"spec": wider})
    amf = site.cluster.host("amf", "10.100.100.12/24")
    amf.accept_vips([])
    wait_until_served(site, "n2", ["10.100.100.12"], [vip])

    # This kernel may have no SCTP. usrsctp speaks it, though not from an address on lo.
    amf.ip("link add vip up type veth peer vip-peer", f"address add {vip} dev vip")
    gnb = site.cluster.host("gnb", "10.100.100.5/24")
    gnb.ip(f"route add {vip} dev eth0")
    tsctp = ["stdbuf", "-oL", "/usr/lib/usrsctp/tsctp", "-E", "0", "-p", "38412"]
    server = amf.start(*tsctp, "-L", vip)
    server.wait_for_log("Bind called")
    client = gnb.start(*tsctp, "-U", "0", "-n", "50", "-l", "1000", vip)
    assert client.wait() == 0, client.log
    server.wait_for_log("1000, 50, 50")
    [row] = (row for row in site.dataplane.get("backends") if row["service"] == "default/n2")
    assert row["bytes"] > 50_000


def test_sctp_gets_the_mode_that_suits_a_server_on_all_addresses(site, servers):
    """tests/live/test_guest.py has the kernel's SCTP in that mode."""
    publish(site, servers, "diameter", {"ports": [{"port": 3868, "protocol": "SCTP"}]})
    modes = {row["name"]: row["mode"] for row in site.dataplane.get("services")}
    assert modes["default/diameter"] == "full-nat"
    site.api.delete("services/diameter")


def test_an_init_container_gives_a_server_its_vip_before_it_starts(site, cleanup):
    site.cluster.kubectl("apply", "-f", EXAMPLES / "sctp.yaml")
    amf = site.cluster.enter_pod("default", "amf-0", cleanup)
    assert "10.1.0.210/32" in amf.ip("address show dev lo")
    wait_for(lambda: site.backends("amf") == {"amf-0"}, "the backend")
    assert "dev net1" in amf.ip("route get 198.51.100.7 from 10.1.0.210")
