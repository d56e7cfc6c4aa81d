"""What the chart renders, and the examples that need hardware to run."""

import json
import subprocess
import tomllib

import pytest

from rig import ROOT, wait_for
from rig.kubernetes.chart import CHART, accept_attachments, documents, run_helm
from rig.kubernetes.cluster import SYSTEM
from rig.kubernetes.site import EXAMPLES
from rig.kubernetes.tenant import Tenant

LAN = {"serviceNetwork": "lan", "attachment": "default/lan"}


def template(**values):
    return run_helm("template", "sidelane", CHART, "--kube-version=1.34.0", values=values)


def balancer(**values):
    """Its objects, by kind."""
    done = template(balancers={"a": {"networks": [LAN], **values}})
    assert done.returncode == 0, done.stderr
    ours = (it for it in documents(done.stdout) if it["metadata"]["name"] == "sidelane-balancer-a")
    return {each["kind"]: each for each in ours}


def containers(workload):
    pod = workload["spec"]["template"]["spec"]
    return {each["name"]: each for each in pod["initContainers"] + pod["containers"]}


def test_the_plain_manifests_are_the_charts():
    done = subprocess.run([ROOT / "deploy/generate", "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_chart_and_the_image_follow_the_workspace():
    package = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]
    [chart] = documents((CHART / "Chart.yaml").read_text())
    assert chart["appVersion"] == package["version"]
    assert f"rust:{package['rust-version']}-" in (ROOT / "deploy/Containerfile").read_text()


def test_every_value_is_in_the_manual():
    [values] = documents((CHART / "values.yaml").read_text())
    manual = (ROOT / "docs/reference/chart.md").read_text()
    names = [f"{part}.{key}" for part in values for key in values[part]]
    assert [it for it in names if f"`{it.removeprefix('balancerDefaults.')}`" not in manual] == []


@pytest.mark.parametrize(
    ("values", "word"),
    [
        ({"networks": [LAN], "replica": 3}, "replica"),
        ({"replicas": 3}, "networks"),
        ({"networks": [{**LAN, "attachment": "lan"}]}, "attachment"),
        ({"networks": [{**LAN, "mac": "01:00:5e:00:00:01"}], "replicas": 1}, "mac"),
        ({"networks": [{**LAN, "ips": ["10.1.0.2/24"]}]}, "set `replicas: 1`"),
        ({"networks": [LAN], "kind": "StatefulSet"}, "DaemonSet"),
        ({"networks": [LAN], "hugePages": "1GB"}, "hugePages"),
        ({"networks": [LAN], "settings": {"services": []}}, "services"),
    ],
)
def test_a_mistaken_value_is_refused_by_name(values, word):
    done = template(balancers={"a": values})
    assert done.returncode != 0
    assert word in done.stderr


def test_only_the_dataplane_gets_the_bgp_passwords():
    peers = [{"address": "10.1.0.1", "asn": 2, "passwordSecret": name} for name in ("tor", "both")]
    networks = {"lan": {"attachments": ["default/lan"], "bgp": {"localASN": 1, "peers": peers}}}
    values = {"networks": [LAN], "bgp": True, "bgpSecrets": ["both", "spine"]}
    rendered = documents(template(serviceNetworks=networks, balancers={"a": values}).stdout)
    [pod] = (it for it in rendered if it["kind"] == "Deployment" and "dataplane" in str(it))
    [volume] = (it for it in pod["spec"]["template"]["spec"]["volumes"] if it["name"] == "bgp")
    assert [source["secret"] for source in volume["projected"]["sources"]] == [
        {"name": name, "optional": True, "items": [{"key": "password", "path": f"{name}/password"}]}
        for name in ("both", "spine", "tor")
    ]
    users = [name for name, it in containers(pod).items() if "/etc/sidelane-bgp" in str(it)]
    assert users == ["dataplane"]
    assert not any("spine" in str(it) for it in rendered if "Role" in it["kind"])


def test_an_attachment_that_the_network_does_not_list_is_refused():
    networks = {"lan": {"attachments": ["default/other"]}}
    done = template(serviceNetworks=networks, balancers={"a": {"networks": [LAN]}})
    assert "does not list the attachment default/lan" in done.stderr


def test_an_attachment_is_asked_for_by_name_and_with_its_addresses():
    fixed = {"ips": ["10.1.0.2/24", "fd00:1::2/64"], "mac": "02:00:00:00:00:02"}
    spec = balancer(networks=[{**LAN, **fixed}], replicas=1)["Deployment"]["spec"]
    asked = json.loads(spec["template"]["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"])
    assert asked == [{"namespace": "default", "name": "lan", "interface": "sidelane1", **fixed}]
    assert spec["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}


def test_every_pod_takes_a_digest_and_annotations_and_has_probes():
    digest, notes = f"sha256:{'0' * 64}", {"podAnnotations": {"example.com/team": "core"}}
    balancers = {"a": {"networks": [LAN], **notes}}
    done = template(image={"digest": digest}, controller=notes, node=notes, balancers=balancers)
    made = documents(done.stdout)
    pods = [it["spec"]["template"] for it in made if it["kind"] in ("Deployment", "DaemonSet")]
    assert len(pods) == 3
    for pod in pods:
        assert pod["metadata"]["annotations"]["example.com/team"] == "core"
        [main] = pod["spec"]["containers"]
        assert main["image"] == f"localhost/sidelane@{digest}"
        assert {"livenessProbe", "readinessProbe"} <= set(main)
    # Argo CD leaves these out.
    assert "Lease" not in {it["kind"] for it in made}


@pytest.mark.parametrize("example", ["5g-n2", "macvlan", "memif"])
def test_namespace_isolation_admits_an_examples_balancer(example):
    files = [file for file in (EXAMPLES / example).iterdir() if file.name != "values.yaml"]
    everything = [each for file in files for each in documents(file.read_text())]
    names = {
        (it["kind"], it["metadata"].get("namespace"), it["metadata"]["name"]) for it in everything
    }
    [pod] = (
        it["spec"]["template"]
        for it in everything
        if it["metadata"]["name"].startswith("sidelane-balancer") and "template" in it["spec"]
    )
    for asked in json.loads(pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"]):
        assert asked["namespace"] in (SYSTEM, "default")
        assert ("NetworkAttachmentDefinition", asked["namespace"], asked["name"]) in names


def test_replicas_keep_apart_and_stop_one_at_a_time():
    made = balancer()
    spec = made["Deployment"]["spec"]
    assert spec["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert made["PodDisruptionBudget"]["spec"]["maxUnavailable"] == 1
    assert "requiredDuringScheduling" in json.dumps(spec["template"]["spec"]["affinity"])


def test_a_lone_replica_stays_until_its_successor_is_ready():
    made = balancer(replicas=1)
    spec = made["Deployment"]["spec"]
    assert spec["strategy"]["rollingUpdate"] == {"maxSurge": 1, "maxUnavailable": 0}
    assert "PodDisruptionBudget" not in made
    assert "requiredDuringScheduling" not in json.dumps(spec["template"]["spec"]["affinity"])


def test_networks_on_one_attachment_share_its_port_and_its_device():
    networks = [
        {"serviceNetwork": name, "attachment": f"telco/{attachment}", "resource": "intel.com/vf"}
        for name, attachment in (("a", "trunk"), ("b", "other"), ("c", "trunk"))
    ]
    found = containers(balancer(networks=networks)["Deployment"])
    ports = [word for word in found["agent"]["command"] if word.startswith("--port")]
    assert ports == ["--port=a=net1", "--port=b=net2", "--port=c=net1"]
    assert found["dataplane"]["resources"]["limits"]["intel.com/vf"] == 2


@pytest.mark.parametrize(
    ("example", "namespace", "vips"),
    [
        ("5g-n2", "telco", {"amf-a": "10.1.0.200", "amf-b": "10.2.0.200"}),
        ("memif", "default", {"upf": "10.4.0.200"}),
    ],
)
def test_an_example_is_accepted_and_gets_its_vips(cluster, controller, example, namespace, vips):
    accept_attachments(cluster)
    tenant = Tenant(cluster, namespace)
    files = [file for file in (EXAMPLES / example).iterdir() if file.name != "values.yaml"]
    cluster.kubectl("apply", "--dry-run=server", *(f"--filename={file}" for file in files))
    everything = [each for file in files for each in documents(file.read_text())]
    wanted = [each for each in everything if each["kind"] in ("Service", "ServiceNetwork")]
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": wanted})
    cluster.kubectl("apply", "-f", "-", stdin=listed)
    try:
        for service, vip in vips.items():
            assert tenant.wait_for_vips(service) == [vip]
            tenant.expect_condition(service)
    finally:
        cluster.kubectl("delete", "-f", "-", stdin=listed)


def test_the_rdma_example_names_its_pods_by_their_rdma_addresses(cluster, tenant):
    accept_attachments(cluster)
    files = [f"--filename={EXAMPLES}/rdma/{name}.yaml" for name in ("attachment", "trainers")]
    cluster.kubectl("apply", "--namespace", tenant.name, *files)
    # No node has the VFs, so the pods get what a node and Multus would give them.
    pod = wait_for(lambda: tenant.api.find("pods/trainer-1"), "the StatefulSet's pods")
    status = json.dumps([{"name": f"{tenant.name}/roce", "ips": ["10.3.0.7"]}])
    notes = {"k8s.v1.cni.cncf.io/network-status": status}
    tenant.api.patch(f"pods/{pod['metadata']['name']}", {"metadata": {"annotations": notes}})
    tenant.set_status("trainer-1", ready=False)
    dig = ["dig", "+short", "@10.96.0.10", f"trainer-1.trainers.{tenant.name}.svc.cluster.local"]
    wait_for(lambda: cluster.switch.run(*dig).split() == ["10.3.0.7"], "its name")
    tenant.api.delete("statefulsets/trainer")
