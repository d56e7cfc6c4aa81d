"""The configuration that an agent makes of Services."""

import json
import subprocess

import yaml

from rig import ROOT, binary, wait_for
from rig.kubernetes import objects
from rig.kubernetes.objects import LOAD_BALANCER, network_status


def test_the_output_is_a_configuration_with_every_setting(tenant):
    routes = [{"to": "0.0.0.0/0", "via": "10.1.0.1"}]
    tenant.network(vlan=100, mtu=9000, routes=routes, natPools=["10.1.0.240/31"])
    tenant.ghost("amf-0", "10.1.0.11", ours={"backend-setup": "self", "weight": "3"})
    ports = {"ports": [{"port": 38412, "protocol": "SCTP"}]}
    options = {"hash": "Source", "association-group": "n2", "idle-timeout": "15m", "mode": "gre"}
    service = tenant.service("amf", {**LOAD_BALANCER, **ports}, **options)
    [vip] = tenant.wait_for_vips("amf")
    flags = ["--network", tenant.name, "--port", "uplink", "--address", "10.1.0.2/24"]
    text = tenant.run_render(*flags).stdout
    config = yaml.safe_load(text)
    assert config == json.loads(tenant.run_render("--json", *flags).stdout)
    assert config["networks"] == [
        {
            "name": tenant.name,
            "port": "uplink",
            "vlan": 100,
            "mtu": 9000,
            "announce": "arp",
            "addresses": ["10.1.0.2/24"],
            "nat_addresses": ["10.1.0.240", "10.1.0.241"],
            "routes": routes,
        }
    ]
    assert config["services"] == [
        {
            "name": f"{tenant.name}/amf",
            "network": tenant.name,
            "vips": [service["spec"]["clusterIP"], vip],
            "ports": [{"protocol": "sctp", "port": 38412}],
            "mode": "gre",
            "hash": "source",
            "association_group": f"{tenant.name}/n2",
            "idle_timeout": "15m",
            "backends": [
                {"name": "amf-0", "addresses": ["10.1.0.11"], "weight": 3, "state": "ready"}
            ],
        }
    ]
    file = tenant.cluster.directory / "rendered.yaml"
    file.write_text(text)
    subprocess.run([binary("sidelane"), "check", file], check=True)


def test_the_mode_is_the_annotations_or_follows_the_target_port(tenant):
    tenant.network()
    named = [
        {"name": "main", "image": "busybox:1", "ports": [{"name": "http", "containerPort": 81}]}
    ]
    tenant.ghost("web-0", "10.1.0.11", containers=named)
    modes = ["dsr", "ipip", "gre", "gue", "dnat", "full-nat"]
    for mode in modes:
        tenant.service(mode, selector="app=web", mode=mode)
    tenant.service("plain", selector="app=web")
    tenant.service("number", {"ports": [{"port": 80, "targetPort": 8080}]}, selector="app=web")
    tenant.service("named", {"ports": [{"port": 80, "targetPort": "http"}]}, selector="app=web")
    services = tenant.render()
    defaults = {"plain": "dsr", "number": "full-nat", "named": "full-nat"}
    assert {name: it["mode"] for name, it in services.items()} == {
        it: it for it in modes
    } | defaults
    assert all(set(each["backends"]) == {"web-0"} for each in services.values())
    assert services["number"]["ports"][0]["target_port"] == 8080
    assert services["named"]["backends"]["web-0"]["target_ports"] == {"80": 81}


def test_leaving_and_unready_pods_keep_their_connections(tenant):
    tenant.network()
    tenant.service("web")
    tenant.service("udp", {"ports": [{"port": 53, "protocol": "UDP"}]}, selector="app=web")
    tenant.ghost("web-ready", "10.1.0.11")
    tenant.ghost("web-unready", "10.1.0.12", ready=False)
    tenant.ghost("web-leaving", "10.1.0.13")
    tenant.api.delete("pods/web-leaving", grace=300)
    states = {
        name: {pod: (it["state"], it.get("weight", 1)) for pod, it in service["backends"].items()}
        for name, service in tenant.render().items()
    }
    serving = {"web-ready": ("ready", 1), "web-leaving": ("draining", 1)}
    assert states == {"web": {**serving, "web-unready": ("draining", 0)}, "udp": serving}


def test_dpdk_pods_are_backends_and_kernel_ones_wait_for_their_set_up(tenant):
    lan, mac = f"{tenant.name}/lan", "02:00:00:00:00:0a"
    tenant.network(podSubnets=["10.1.0.0/24"])
    tenant.service("upf")
    memif = {"device-info": {"type": "memif", "memif": {"role": "master", "path": "/run/m"}}}
    tenant.ghost("upf-vfio", notes=network_status(lan, mac=mac), ours={})
    tenant.ghost("upf-memif", notes=network_status(lan, "10.1.0.12", **memif), ours={})
    told = {"addresses": "10.1.0.13, 10.2.0.13", "mac": "02:00:00:00:00:0d"}
    tenant.ghost("upf-told", notes=network_status(lan), ours=told)
    tenant.ghost("upf-outside", notes=network_status(lan), ours={"addresses": "10.66.0.1"})
    tenant.ghost("upf-kernel", "10.1.0.15", ours={})
    assert tenant.render()["upf"]["backends"] == {
        "upf-vfio": {"name": "upf-vfio", "mac": mac, "state": "ready"},
        "upf-memif": {"name": "upf-memif", "addresses": ["10.1.0.12"], "state": "ready"},
        "upf-told": {
            "name": "upf-told",
            "addresses": ["10.1.0.13"],
            "mac": told["mac"],
            "state": "ready",
        },
    }
    tenant.expect_warning("upf", "AddressNotBelieved", "10.66.0.1")


def test_a_new_vip_waits_for_the_set_up_and_the_old_one_goes_on(tenant):
    tenant.network()
    cluster_ip = tenant.service("web", LOAD_BALANCER)["spec"]["clusterIP"]
    [vip] = tenant.wait_for_vips("web")
    tenant.ghost("web-0", "10.1.0.11", ours={})
    wait_for(lambda: tenant.condition("web", "Ready")["reason"] == "AwaitingSetup", "the reason")

    def served_when_set_up_for(*vips):
        status = objects.pod_status()
        lines = "\n".join(f"dsr {each} on net1 (10.1.0.11)" for each in vips)
        done = {"type": "sidelane.io/configured", "status": "True", "reason": "SetUpByNode"}
        status["status"]["conditions"].append({**done, "message": lines})
        tenant.api.patch("pods/web-0/status", status)
        service = tenant.render()["web"]
        assert service["backends"]["web-0"]["state"] == "ready"
        return service["vips"]

    assert served_when_set_up_for(cluster_ip) == [cluster_ip]
    assert served_when_set_up_for(cluster_ip, vip) == [cluster_ip, vip]


def test_danms_services_work_as_they_are(tenant):
    tenant.network()
    tenant.ghost("web-0", "10.1.0.11")
    for key in ("network", "tenantNetwork", "clusterNetwork"):
        notes = {"danm.io/selector": '{"app":"web"}', f"danm.io/{key}": "lan"}
        metadata = {"name": key.lower(), "annotations": notes}
        tenant.api.create("services", {"metadata": metadata, "spec": {"ports": [{"port": 80}]}})
        tenant.expect_addresses(key.lower(), "10.1.0.11")
        tenant.expect_condition(key.lower())
    assert [set(each["backends"]) for each in tenant.render().values()] == [{"web-0"}] * 3


def test_hand_written_slices_give_the_backends(tenant):
    tenant.network()
    tenant.service("db", selector=None)
    endpoints = [
        {"addresses": ["10.1.0.11"], "hostname": "primary"},
        {"addresses": ["10.1.0.12"], "conditions": {"serving": True, "terminating": True}},
    ]
    metadata = {"name": "mine", "labels": {"kubernetes.io/service-name": "db"}}
    body = {
        "addressType": "IPv4",
        "ports": [{"name": "http", "port": 8080}],
        "endpoints": endpoints,
    }
    tenant.api.create("endpointslices", {"metadata": metadata, **body})
    service = tenant.render()["db"]
    assert service["mode"] == "full-nat"
    assert {
        name: (it["state"], it["target_ports"]) for name, it in service["backends"].items()
    } == {
        "primary": ("ready", {"80": 8080}),
        "10.1.0.12": ("draining", {"80": 8080}),
    }
    wait_for(lambda: tenant.condition("db", "Ready").get("reason") == "NotServed", "the reason")
    assert tenant.slices("db") == []


def test_the_api_server_accepts_the_plain_manifests(cluster):
    """The chart's examples, and those for several clusters, need CRDs and have their own tests."""
    files = [*ROOT.glob("deploy/*.yaml"), *ROOT.glob("deploy/examples/*.yaml")]
    flags = [f"-f{file}" for file in files if "multicluster.x-k8s.io" not in file.read_text()]
    output = cluster.kubectl("apply", "--dry-run=server", *flags)
    assert "deployment.apps/sidelane-controller" in output and "service/sip" in output


def test_one_pod_on_another_named_port_changes_no_mode(tenant):
    def ghost(name, address, port, ready):
        ports = [{"name": "http", "containerPort": port}]
        containers = [{"name": "main", "image": "none", "ports": ports}]
        tenant.ghost(name, address, ready=ready, containers=containers)

    def modes():
        return {name: service["mode"] for name, service in tenant.render().items()}

    tenant.network()
    named = {"ports": [{"port": 80, "targetPort": "http"}]}
    tenant.service("web", named)
    tenant.service("pinned", named, selector="app=web", mode="dsr")
    for pod in (("web-0", "10.1.0.11", 80, True), ("web-1", "10.1.0.12", 8080, False)):
        ghost(*pod)
        assert modes() == {"web": "full-nat", "pinned": "dsr"}
    tenant.expect_warning("pinned", "PortMismatch", "web-1")
