"""`configure`, for the devices that the node's CNI plugins cannot make."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from rig import binary, wait_for
from rig.balancer import Balancer
from rig.kubernetes import objects
from rig.kubernetes.chart import CHART, accept_attachments, documents, run_helm
from rig.kubernetes.cluster import SYSTEM
from rig.peers import Load, load_service

MAC = "02:00:00:00:00:02"
PCI = {"type": "pci", "version": "1.1.0", "pci": {"pci-address": "0000:3b:02.1"}}


class Pod:
    """A balancer's pod that no kubelet knows of, with one attachment."""

    def __init__(self, tenant, directory, limits):
        self.tenant, self.directory = tenant, directory
        self.api = tenant.cluster.api.within(SYSTEM)
        self.name = f"balancer-{tenant.name}"
        body = objects.pod(
            self.name, "balancer", {}, nodeName=objects.GHOST, serviceAccountName="sidelane-agent"
        )
        body["spec"]["containers"][0]["resources"] = {"limits": limits}
        self.api.create("pods", body)

    def attach(self, *addresses, device=None, **more):
        if device:
            more["device-info"] = device
        notes = objects.network_status(f"{self.tenant.name}/lan", *addresses, mac=MAC, **more)
        self.api.patch(f"pods/{self.name}", {"metadata": {"annotations": notes}})

    def annotate(self, notes):
        notes = {key: it if isinstance(it, str) else json.dumps(it) for key, it in notes.items()}
        self.api.patch(f"pods/{self.name}", {"metadata": {"annotations": notes}})

    def define(self, config, **notes):
        definition = {
            "apiVersion": "k8s.cni.cncf.io/v1",
            "kind": "NetworkAttachmentDefinition",
            "metadata": {"name": "lan", "namespace": self.tenant.name, "annotations": notes},
            "spec": {"config": json.dumps(config)},
        }
        self.tenant.cluster.kubectl("apply", "-f", "-", stdin=json.dumps(definition))

    def start(self, *flags, output=None):
        cluster = self.tenant.cluster
        environment = [
            f"KUBECONFIG={cluster.kubeconfig('sidelane-agent')}",
            f"POD_NAME={self.name}",
            f"POD_NAMESPACE={SYSTEM}",
        ]
        output = output or self.directory
        command = [binary("sidelane-control"), "configure", "--output", output, *flags]
        return cluster.switch.start("env", *environment, *command)

    def configure(self, *flags):
        process = self.start(*flags)
        assert process.wait() == 0, process.log
        return yaml.safe_load((self.directory / "sidelane.yaml").read_text())

    def render(self):
        flags = ["--network", self.tenant.name, f"--addresses-from={self.directory}/addresses.json"]
        return self.tenant.run_render("--json", *flags)

    def addresses(self):
        """As an agent would push them."""
        done = self.render()
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["networks"][0]["addresses"]


@pytest.fixture(scope="module")
def definitions(cluster):
    accept_attachments(cluster)


@pytest.fixture
def new_pod(tenant, cleanup, definitions):
    def make(limits):
        directory = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="sidelane-"))
        pod = Pod(tenant, Path(directory), limits)
        cleanup.callback(pod.api.delete, f"pods/{pod.name}")
        return pod

    return make


@pytest.fixture
def pod(new_pod):
    return new_pod({"memory": "128Mi"})


def test_a_memif_forwards_with_the_attachments_mac(pod):
    path = pod.directory / "memif.sock"
    memif = {"role": "slave", "path": str(path), "mode": "ethernet"}
    pod.attach(device={"type": "memif", "memif": memif})
    tables = {"networks": [{"name": "a", "announce": "none"}], "services": [load_service([1])]}
    with Load(path, "--flows", "256") as load, Balancer({**pod.configure(), **tables}) as balancer:
        balancer.wait_until_ready()
        wait_for(lambda: balancer.totals()["forwarded"] > 100, "traffic")
        assert balancer.port()["mac"] == MAC
        assert not balancer.get("status")["huge_pages"]
        load.check_alive()


@pytest.mark.parametrize(("mode", "switch"), [("client", ""), ("server", ",client=1")])
def test_a_vhost_user_socket_meets_the_switch_in_either_mode(pod, mode, switch):
    path = pod.directory / "vhost.sock"
    pod.attach(device={"type": "vhost-user", "vhost-user": {"mode": mode, "path": str(path)}})
    config = pod.configure()
    ports = [{"name": "a", "device": f"net_vhost0,iface={path}{switch}"}]
    with Balancer(config) as balancer, Balancer({**config, "ports": ports}):
        balancer.wait_until_ready()
        balancer.wait_for_link()
        assert balancer.port()["mac"] == MAC


def test_a_vf_gets_its_subnets_and_mtu_from_what_the_cluster_knows(pod, tenant):
    tenant.network(podSubnets=["fd00:7::/64"], mtu=9000)
    ipam = {"routes": [{"dst": "10.0.0.0/8"}], "range": "10.7.0.10-10.7.0.99/23"}
    pod.define({"plugins": [{"type": "sriov", "ipam": ipam}]})
    pod.attach("10.7.0.11", "fd00:7::11", device=PCI)
    assert pod.configure()["ports"] == [{"name": "net1", "device": "0000:3b:02.1", "mtu": 9000}]
    assert pod.addresses() == ["10.7.0.11/23", "fd00:7::11/64"]


def test_userspace_cni_names_the_socket_in_annotations_of_its_own(pod, tenant):
    def data(sandbox):
        memif = {"role": "slave", "mode": "ethernet", "socketfile": f"memif-{sandbox}-net1.sock"}
        config = {"iftype": "memif", "netType": "interface", "memif": memif, "vhost": {}}
        result = {"ips": [{"address": "10.4.0.11/23"}]}
        return {"containerId": sandbox, "ifName": "net1", "config": config, "ipResult": result}

    tenant.network()
    pod.annotate(
        {
            **objects.network_status(f"{tenant.name}/lan", "10.4.0.11"),
            "userspace/configuration-data": [data("earlier"), data("0958c8871b32")],
            "userspace/mapped-dir": f"{pod.directory}/",
        }
    )
    tables = {"networks": [{"name": "a", "announce": "none"}], "services": [load_service([1])]}
    config, path = pod.configure(), pod.directory / "memif-0958c8871b32-net1.sock"
    assert pod.addresses() == ["10.4.0.11/23"]
    with Load(path, "--flows", "256"), Balancer({**config, **tables}) as balancer:
        balancer.wait_until_ready()
        wait_for(lambda: balancer.totals()["received"] > 100, "traffic")


@pytest.mark.parametrize("interface", [None, "sidelane1"])
def test_a_default_network_of_multus_is_left_alone(pod, tenant, interface):
    other = {"type": "pci", "pci": {"pci-address": "0000:01:00.1"}}
    management = {"name": "kube-system/mgmt", "interface": "net1", "device-info": other}
    ours = {"name": f"{tenant.name}/lan", "interface": interface or "net2", "device-info": PCI}
    request = f"{tenant.name}/lan" + (f"@{interface}" if interface else "")
    pod.annotate({"k8s.v1.cni.cncf.io/networks": request, objects.NETWORK_STATUS: [management]})
    refused = pod.start("--wait", "0")
    assert refused.wait() == 1
    assert f"no interface for {tenant.name}/lan" in refused.log
    pod.annotate({objects.NETWORK_STATUS: [management, ours]})
    assert pod.configure()["ports"] == [{"name": "net1", "device": "0000:3b:02.1"}]


def test_a_network_is_not_served_on_an_attachment_that_it_does_not_list(pod, tenant):
    tenant.network(attachments=[f"{tenant.name}/other"])
    pod.attach("10.7.0.11/24", device=PCI)
    pod.configure()
    refused = pod.render()
    assert refused.returncode == 2
    assert f"does not list the balancer's attachment {tenant.name}/lan" in refused.stderr
    listed = {"spec": {"attachments": [f"{tenant.name}/lan"]}}
    tenant.cluster.api.patch(f"servicenetworks/{tenant.name}", listed)
    assert pod.addresses() == ["10.7.0.11/24"]


def test_replicas_that_start_together_agree_on_a_key_that_no_render_changes(pod, tenant):
    networks = [{"serviceNetwork": "lan", "attachment": "default/lan"}]
    values = {"balancers": {tenant.name: {"networks": networks}}}
    arguments = ["template", "sidelane", CHART, "--kube-version=1.34.0"]
    first, second = (run_helm(*arguments, values=values).stdout for _ in range(2))
    assert first == second
    secret = f"sidelane-balancer-{tenant.name}"
    ours = [it for it in documents(first) if it["metadata"]["name"] == secret]
    access = yaml.safe_dump_all(it for it in ours if it["kind"].startswith(("Secret", "Role")))
    pod.attach(device=PCI)
    may = ["auth", "can-i", f"-n={SYSTEM}", f"--as=system:serviceaccount:{SYSTEM}:sidelane-agent"]

    def has_access():
        with suppress(ChildProcessError):
            return tenant.cluster.kubectl(*may, "patch", f"secrets/{secret}")

    keys = set()
    for _ in range(2):
        tenant.cluster.kubectl("apply", "-f", "-", stdin=access)
        wait_for(has_access, "the role to count")
        places = [Path(tempfile.mkdtemp(dir=pod.directory)) for _ in range(3)]
        replicas = [
            pod.start(f"--sync-secret={secret}", f"--sync-key-file={it}/key", output=it)
            for it in places
        ]
        assert [replica.wait() for replica in replicas] == [0] * 3
        keys |= {(it / "key").read_bytes() for it in places}
    assert [len(key) for key in keys] == [64]


def test_without_device_info_the_device_plugins_variable_names_the_device(pod):
    pod.define({"type": "sriov"}, **{"k8s.v1.cni.cncf.io/resourceName": "intel.com/n2_vfio"})
    pod.attach()
    config, variable = pod.configure(), "PCIDEVICE_INTEL_COM_N2_VFIO"
    with Balancer(config, ["env", f"{variable}=net_null0"]) as balancer:
        balancer.wait_until_ready()
        assert balancer.port()["driver"] == "net_null"
    for setting, complaint in [
        ("PCIDEVICE_INTEL_COM_N3=0000:3b:02.1", "plugin has set PCIDEVICE_INTEL_COM_N3"),
        (f"{variable}=0000:3b:02.1,0000:3b:02.2", "lists several devices"),
    ]:
        with Balancer(config, ["env", setting]) as refused:
            assert refused.wait() == 2
            assert complaint in refused.log


def test_memory_follows_the_limits_unless_a_setting_says_otherwise(new_pod):
    pod = new_pod({"memory": "128Mi", "hugepages-2Mi": "1Gi"})
    pod.attach(device=PCI)
    config = pod.configure()
    assert (config["huge_pages"], config["connections"]) == (True, 314_000)
    config = pod.configure("--settings", "{connections: 5000, ports: [{name: net1, mtu: 2000}]}")
    assert config["connections"] == 5000
    assert config["ports"] == [{"name": "net1", "device": "0000:3b:02.1", "mtu": 2000}]


def test_it_waits_for_the_network_status(pod):
    impatient, patient = pod.start("--wait", "0"), pod.start()
    assert impatient.wait() == 1
    assert "check that Multus runs" in impatient.log
    patient.wait_for_log("waiting for the pod's network-status")
    pod.attach(device=PCI)
    assert patient.wait() == 0
    assert "0000:3b:02.1" in (pod.directory / "sidelane.yaml").read_text()


def test_being_stopped_is_no_success(pod):
    process = pod.start()
    process.wait_for_log("waiting for the pod's network-status")
    assert process.stop() == 1
    assert "stopped before the files were written" in process.log


@pytest.mark.parametrize(
    ("device", "complaint"),
    [
        (None, "no kernel interface, no device-info"),
        ({"type": "pci"}, "no usable `pci-address`"),
        ({"type": "memif", "memif": {"role": "slave", "path": "/s", "mode": "ip"}}, "`ethernet`"),
        ({"type": "vdpa", "vdpa": {"driver": "vhost"}}, "cannot drive a vdpa device"),
    ],
)
def test_an_unusable_attachment_is_named(pod, tenant, device, complaint):
    pod.attach(device=device)
    process = pod.start()
    assert process.wait() == 2
    assert f"attachment {tenant.name}/lan (net1)" in process.log
    assert complaint in process.log
    assert list(pod.directory.iterdir()) == []
