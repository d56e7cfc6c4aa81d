"""The slices that the controller writes, and what CoreDNS makes of them."""

import json

from rig import binary, wait_for
from rig.kubernetes import objects
from rig.kubernetes.cluster import SYSTEM, Cluster
from rig.kubernetes.objects import NETWORK_STATUS, PROXY_NAME, network_status

HEADLESS = {"clusterIP": "None"}


def dig(tenant, name, kind="A"):
    full = f"{name}.{tenant.name}.svc.cluster.local"
    return set(tenant.cluster.switch.run("dig", "+short", "@10.96.0.10", full, kind).splitlines())


def versions(tenant, service):
    return {
        it["metadata"]["name"]: it["metadata"]["resourceVersion"] for it in tenant.slices(service)
    }


def port(name, number):
    return [
        {"name": "main", "image": "busybox:1", "ports": [{"name": name, "containerPort": number}]}
    ]


def test_slices_hold_only_the_addresses_on_the_network(tenant):
    notes = network_status(f"{tenant.name}/lan", "10.1.0.11", "fd00:1::11", "fe80::1")
    other = {"name": f"{tenant.name}/other", "interface": "net2", "ips": ["10.2.0.11"]}
    notes[NETWORK_STATUS] = json.dumps([*json.loads(notes[NETWORK_STATUS]), other])
    pod = tenant.ghost("web-0", notes=notes, hostname="web-0", subdomain="web")
    tenant.ghost("db-0", "10.1.0.12")
    service = tenant.service("web", HEADLESS)

    endpoints = tenant.expect_addresses("web", "10.1.0.11", "fd00:1::11")
    uid = pod["metadata"]["uid"]
    assert endpoints["10.1.0.11"] == {
        "addresses": ["10.1.0.11"],
        "conditions": {"ready": True, "serving": True, "terminating": False},
        "hostname": "web-0",
        "nodeName": "ghost",
        "zone": "east",
        "targetRef": {"kind": "Pod", "namespace": tenant.name, "name": "web-0", "uid": uid},
    }
    slices = tenant.slices("web")
    assert sorted(each["addressType"] for each in slices) == ["IPv4", "IPv6"]
    for each in slices:
        assert each["metadata"]["ownerReferences"][0]["uid"] == service["metadata"]["uid"]
        assert each["metadata"]["labels"]["endpointslice.kubernetes.io/managed-by"] == "sidelane.io"
    tenant.expect_condition("web")
    tenant.expect_condition("web", "Ready")


def test_named_target_ports_are_each_pods_own(tenant):
    tenant.ghost("web-0", "10.1.0.11", containers=port("http", 8080))
    tenant.ghost("web-1", "10.1.0.12", containers=port("http", 9090))
    tenant.ghost("web-2", "10.1.0.13")
    tenant.service("web", {**HEADLESS, "ports": [{"port": 80, "targetPort": "http"}]})
    tenant.expect_addresses("web", "10.1.0.11", "10.1.0.12")
    ports = {
        it["endpoints"][0]["addresses"][0]: it["ports"][0]["port"] for it in tenant.slices("web")
    }
    assert ports == {"10.1.0.11": 8080, "10.1.0.12": 9090}
    tenant.expect_warning("web", "PortMismatch", "web-2", "no TCP port named http")


def test_conditions_follow_a_pods_life(tenant):
    tenant.service("web", HEADLESS)
    tenant.service("all", {**HEADLESS, "publishNotReadyAddresses": True}, selector="app=web")
    tenant.ghost("web-0", "10.1.0.11", ready=False)

    def expect(service, ready, serving, terminating):
        wanted = {"ready": ready, "serving": serving, "terminating": terminating}
        wait_for(
            lambda: tenant.endpoints(service).get("10.1.0.11", {}).get("conditions") == wanted,
            str(wanted),
        )

    expect("web", False, False, False)
    expect("all", True, False, False)
    tenant.set_status("web-0", True)
    expect("web", True, True, False)
    tenant.api.delete("pods/web-0", grace=300)
    expect("web", False, True, True)
    # A restarted sandbox has another address.
    restarted = network_status(f"{tenant.name}/lan", "10.1.0.77")
    tenant.api.patch("pods/web-0", {"metadata": {"annotations": restarted}})
    tenant.expect_addresses("web", "10.1.0.77")
    tenant.set_status("web-0", False, "Succeeded")
    tenant.expect_addresses("web")


def test_a_changed_pod_rewrites_one_slice_and_a_restart_writes_nothing(tenant, controller):
    def reports():
        leases = tenant.cluster.api.within(SYSTEM).items("leases?labelSelector=sidelane.io/report")
        return {each["metadata"]["resourceVersion"] for each in leases}

    earlier = reports()
    addresses = [f"10.1.0.{host}" for host in range(1, 121)]
    for number, address in enumerate(addresses):
        tenant.ghost(f"web-{number}", address)
    tenant.network()
    tenant.service("web", objects.LOAD_BALANCER, hash="nonsense")
    tenant.expect_addresses("web", *addresses)
    tenant.expect_warning("web", "InvalidAnnotation")
    tenant.wait_for_vips("web")
    # The end of another test's balancer would change that test's Services.
    wait_for(lambda: not earlier & reports(), "each report to be renewed or to run out", 60)
    tenant.service("early", HEADLESS)
    tenant.expect_condition("early")
    before = versions(tenant, "web")
    assert len(before) == 2

    tenant.set_status("web-7", False)
    wait_for(lambda: not tenant.endpoints("web")["10.1.0.8"]["conditions"]["ready"], "the change")
    assert len(before.items() - versions(tenant, "web").items()) == 1

    def writes():
        """Counted by the API server, which also sees those that change nothing."""
        lines = tenant.cluster.kubectl("get", "--raw", "/metrics").splitlines()
        counted = (line for line in lines if line.startswith("apiserver_request_total"))
        ours = (
            'resource="endpointslices"',
            'resource="services",scope="resource",subresource="status"',
        )
        return sum(
            float(line.split()[-1])
            for line in counted
            if any(kind in line for kind in ours)
            and not any(f'verb="{verb}"' in line for verb in ("GET", "LIST", "WATCH"))
        )

    path = "events?fieldSelector=involvedObject.name=web"
    at_rest, events = writes(), tenant.api.items(path)
    controller.restart()
    controller.process.wait_for_log("caches are whole")
    # The queue is in order, so this comes after every Service has been looked at.
    tenant.service("marker", HEADLESS)
    tenant.expect_condition("marker")
    assert writes() == at_rest + 1
    assert tenant.api.items(path) == events


def test_a_tampered_slice_is_restored(tenant):
    tenant.ghost("web-0", "10.1.0.11")
    tenant.service("web", HEADLESS)
    tenant.expect_addresses("web", "10.1.0.11")
    [name] = versions(tenant, "web")
    tenant.api.patch(f"endpointslices/{name}", {"endpoints": [{"addresses": ["10.1.0.99"]}]})
    tenant.expect_addresses("web", "10.1.0.11")
    tenant.api.delete(f"endpointslices/{name}")
    tenant.expect_addresses("web", "10.1.0.11")


def test_a_service_that_stops_being_ours_is_cleaned_up(tenant):
    tenant.network()
    tenant.ghost("web-0", "10.1.0.11")
    tenant.service("web", objects.LOAD_BALANCER)
    tenant.wait_for_vips("web")
    tenant.expect_addresses("web", "10.1.0.11")
    tenant.api.annotate("services/web", network=None)
    wait_for(lambda: tenant.api.get("services/web")["status"] == {"loadBalancer": {}}, "no status")
    assert tenant.slices("web") == []


def test_dns_gives_secondary_addresses_and_never_a_primary_one(tenant):
    watch = tenant.api.within(tenant.name).open("GET", "endpointslices?watch=1")
    tenant.service("rdma", HEADLESS)
    tenant.ghost("rdma-0", notes={}, hostname="rdma-0", subdomain="rdma")
    tenant.expect_warning("rdma", "PodNotAttached", "rdma-0")
    assert dig(tenant, "rdma") == set()
    notes = network_status(f"{tenant.name}/lan", "10.1.0.11", "fd00:1::11")
    tenant.api.patch("pods/rdma-0", {"metadata": {"annotations": notes}})
    tenant.ghost("rdma-1", "10.1.0.12", hostname="rdma-1", subdomain="rdma")

    wait_for(lambda: dig(tenant, "rdma") == {"10.1.0.11", "10.1.0.12"}, "A records")
    wait_for(lambda: dig(tenant, "rdma", "AAAA") == {"fd00:1::11"}, "AAAA records")
    assert dig(tenant, "rdma-1.rdma") == {"10.1.0.12"}
    assert {tuple(line.split()[2:]) for line in dig(tenant, "_http._tcp.rdma", "SRV")} == {
        ("80", f"rdma-{number}.rdma.{tenant.name}.svc.cluster.local.") for number in (0, 1)
    }
    for line in watch:
        assert b"10.244." not in line
        if b"10.1.0.12" in line:
            break
    watch.close()


def test_spec_selector_on_a_headless_service_is_explained_and_its_leftovers_go(tenant):
    tenant.ghost("web-0", "10.1.0.11")
    tenant.service("web", {**HEADLESS, "selector": {"app": "web"}}, selector=None)
    tenant.expect_warning("web", "PrimaryAddressesInDNS", "mix", "remove spec.selector")
    wait_for(lambda: dig(tenant, "web") == {"10.1.0.11", "10.244.9.9"}, "DNS to mix them")

    remedy = {"metadata": {"annotations": {"sidelane.io/selector": "app=web"}}}
    tenant.api.patch("services/web", {**remedy, "spec": {"selector": None}})
    wait_for(
        lambda: dig(tenant, "web") == {"10.1.0.11"} and not tenant.api.find("endpoints/web"),
        "the primary address to go",
    )
    tenant.expect_condition("web")


def test_another_proxy_gets_slices_and_no_forwarding(tenant):
    tenant.network()
    tenant.ghost("web-0", "10.1.0.11")
    service = objects.service("web", objects.LOAD_BALANCER)
    service["metadata"]["labels"][PROXY_NAME] = "other"
    tenant.api.create("services", service)
    tenant.expect_addresses("web", "10.1.0.11")
    tenant.expect_condition("web")
    assert tenant.slices("web")[0]["metadata"]["labels"][PROXY_NAME] == "other"
    assert (tenant.vips("web"), tenant.render()) == ([], {})


def test_each_shape_of_network_status_is_read_or_skips_that_pod_alone(tenant):
    lan = f"{tenant.name}/lan"
    old_key = {
        f"{NETWORK_STATUS.removesuffix('-status')}s-status": json.dumps(
            [{"name": lan, "ips": ["10.1.0.1"]}]
        )
    }
    request = {"k8s.v1.cni.cncf.io/networks": "lan"}
    twice = [{"name": lan, "interface": f"net{n}", "ips": [f"10.1.0.{n + 3}"]} for n in (1, 2)]
    device = {
        "device-info": {"type": "pci", "version": "1.1.0", "pci": {"pci-address": "0:3b:2.1"}}
    }
    shapes = {
        "oldkey": old_key,
        "bare": network_status("lan", "10.1.0.2"),
        "empty": {**network_status("", "10.1.0.3"), **request},
        "twice": {NETWORK_STATUS: json.dumps(twice)},
        "prefix": network_status(lan, "10.1.0.6/24"),
        "zeromac": network_status(lan, "10.1.0.7", mac="00:00:00:00:00:00"),
        "device": network_status(lan, "10.1.0.8", **device),
        "maconly": network_status(lan, mac="02:00:00:00:00:09"),
        "nameless": network_status("", "10.1.0.10"),
        "broken": {NETWORK_STATUS: '[{"name": '},
        "garbage": network_status(lan, "10.1.0.300"),
    }
    for name, notes in shapes.items():
        tenant.ghost(f"web-{name}", notes=notes)
    tenant.network()
    tenant.service("web")
    tenant.service("second", HEADLESS, selector="app=web", interface="net2")

    tenant.expect_addresses("web", *(f"10.1.0.{host}" for host in range(1, 9)))
    tenant.expect_addresses("second", "10.1.0.5")
    tenant.expect_warning("web", "InvalidNetworkStatus", "web-broken", "not JSON")
    tenant.expect_warning("web", "InvalidNetworkStatus", "web-garbage", "10.1.0.300")
    tenant.expect_warning("web", "PodNotAttached", "web-nameless")
    assert tenant.events("web-broken", "InvalidNetworkStatus")
    backends = tenant.render(own="10.1.0.254/24")["web"]["backends"]
    assert len(backends) == 9
    assert backends["web-maconly"]["mac"] == "02:00:00:00:00:09"
    assert "mac" not in backends["web-zeromac"]


def test_headless_services_need_nothing_installed(cluster):
    with Cluster(install=False) as bare:
        api = bare.api.within("default")
        api.create("serviceaccounts", {"metadata": {"name": "default"}})
        api.create("pods", objects.pod("web-0", "web", network_status("lan", "10.1.0.11")))
        api.create("services", objects.service("web", HEADLESS))
        kubeconfig = f"KUBECONFIG={bare.directory}/kubeconfig"
        bare.switch.start("env", kubeconfig, binary("sidelane-control"), "controller")
        path = "endpointslices?labelSelector=sidelane.io/owner"
        [written] = wait_for(lambda: api.items(path), "a slice")
        assert written["endpoints"][0]["addresses"] == ["10.1.0.11"]
