"""One Helm release from install to uninstall, on a node of its own. The tests are its steps."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from rig import ROOT, huge_pages, wait_for
from rig.echo import Tcp, serve
from rig.kubernetes import objects
from rig.kubernetes.chart import CHART, accept_attachments, add_attachment, helm, import_image
from rig.kubernetes.cluster import IMAGE, SYSTEM, Cluster
from rig.kubernetes.objects import LOAD_BALANCER
from rig.kubernetes.setup import snapshot
from rig.kubernetes.site import EXAMPLES
from rig.kubernetes.tenant import Tenant

MODES = ("dsr", "full-nat")
ROLLOUT = 240
# Everything must fit on a node with two CPUs.
SMALL = {"cpu": "400m", "sidecarResources": {"cpu": "150m", "memory": "128Mi"}}


class Release:
    """The macvlan example, with a client and echo servers."""

    def __init__(self, cluster):
        self.cluster, self.system = cluster, cluster.api.within(SYSTEM)
        self.tenant = Tenant(cluster, "default")
        self.client = self.add_pod("client")
        self.servers = {}
        self.add_server()
        self.add_server()
        self.untouched = {host: snapshot(host) for host in (self.client, *self.servers.values())}

    def add_pod(self, name):
        notes = {"k8s.v1.cni.cncf.io/networks": "lan"}
        self.tenant.api.create("pods", objects.pod(name, name.split("-")[0], notes))
        host = self.cluster.enter_pod("default", name, self.cluster)
        wait_for(lambda: "tentative" not in host.ip("address"), "its IPv6 addresses")
        return host

    def add_server(self):
        name = f"echo-{len(self.servers)}"
        self.servers[name] = self.add_pod(name)
        serve(self.servers[name], ["0.0.0.0"])

    def helm(self, verb, balancer, **values):
        flags = ["--create-namespace"] if verb == "install" else []
        flags += ["--wait", f"--timeout={ROLLOUT}s", f"--values={EXAMPLES}/macvlan/values.yaml"]
        values["balancers"] = {"lan": {**SMALL, "hugePages": "96Mi", **balancer}}
        helm(self.cluster, verb, "sidelane", CHART, *flags, **values)

    def balancers(self):
        pods = self.system.items("pods?labelSelector=sidelane.io/balancer=lan")
        return {pod["metadata"]["name"]: pod for pod in pods}

    def show(self, pod, subject):
        command = ["sidelane", "show", subject, "--json"]
        return json.loads(self.cluster.kubectl("exec", "-n", SYSTEM, pod, "--", *command))

    def wait_for_backends(self):
        def served(pod):
            return [row["ready"] for row in self.show(pod, "services")] == [len(self.servers)] * 2

        wait_for(lambda: all(map(served, self.balancers())), "the backends in every balancer", 90)

    def connect(self, count):
        vips = [self.tenant.wait_for_vips(mode)[0] for mode in MODES]
        return [Tcp(self.client, vip) for vip in vips for _ in range(count)]

    def processes(self, *words):
        """The fields of /proc/PID/status, for each of the node's processes that starts so."""
        found = []
        for entry in Path(f"/proc/{self.cluster.node_pid}/root/proc").glob("[0-9]*"):
            try:
                if (entry / "cmdline").read_text().split("\0")[: len(words)] == list(words):
                    lines = (entry / "status").read_text().splitlines()
                    found.append(dict(line.split(":\t", 1) for line in lines))
            except OSError:
                continue
        return found

    def describe(self):
        print(self.cluster.kubectl("get", "pods,events", "--all-namespaces"))
        for pod in self.system.items("pods"):
            name = pod["metadata"]["name"]
            flags = ["--all-containers", "--prefix", "--ignore-errors", "--tail=25"]
            print(self.cluster.kubectl("logs", "-n", SYSTEM, name, *flags))


@pytest.fixture(scope="module")
def node():
    os.environ["PATH"] += f":{ROOT}/.cache/kubernetes/bin"
    # kubelet counts them as it starts.
    huge_pages.reserve(160)
    with Cluster(install=False) as cluster:
        for part in ("controllers", "node", "dns"):
            cluster.rig(part)
        import_image(cluster, IMAGE, f"{IMAGE}-next")
        cluster.switch.ip("link add eth1 up type veth peer wire", "link set wire up")
        accept_attachments(cluster)
        add_attachment(cluster, EXAMPLES / "macvlan/attachment.yaml")
        yield Release(cluster)


@pytest.fixture
def release(node, request):
    failures = request.session.testsfailed
    yield node
    if request.session.testsfailed > failures:
        node.describe()


def test_the_privileged_balancer_comes_up_on_huge_pages(release):
    release.helm("install", {"privileged": True})
    assert [pod["status"]["qosClass"] for pod in release.balancers().values()] == ["Guaranteed"] * 2
    dataplanes = release.processes("sidelane", "run")
    assert len(dataplanes) == 2
    for status in dataplanes:
        assert int(status["HugetlbPages"].split()[0]) > 0
        assert int(status["CapEff"], 16).bit_count() > 30
    for role in ("controller", "agent"):
        found = release.processes("sidelane-control", role)
        assert [(it["Uid"].split()[0], int(it["CapEff"], 16)) for it in found] == [("65532", 0)] * 2


def test_a_client_pod_reaches_a_service(release):
    for mode in MODES:
        release.tenant.service(mode, LOAD_BALANCER, selector="app=echo", mode=mode)
    release.wait_for_backends()
    connections = release.connect(15)
    assert {each.server for each in connections} == set(release.servers)
    # A macvlan leaves this in segments of 64 KiB, with no checksums.
    bulk = os.urandom(300_000)
    assert connections[0].echo(bulk) == connections[-1].echo(bulk) == bulk
    cluster_ip = release.tenant.api.get("services/dsr")["spec"]["clusterIP"]
    wait_for(lambda: "dev net1" in release.client.ip(f"route get {cluster_ip}"), "its route")
    greeting = release.cluster.kubectl("exec", "client", "--", "sh", "-c", "nc dsr 80 </dev/null")
    assert greeting.split()[0] in release.servers


def test_a_dataplane_that_is_killed_comes_back_with_its_flows(release):
    connections = release.connect(10)
    # Both at once, so that neither can have the flows from its peer.
    for status in release.processes("sidelane", "run"):
        inside = ["nsenter", f"--target={release.cluster.node_pid}", "--pid"]
        release.cluster.switch.run(*inside, "kill", f"-{signal.SIGKILL}", status["Pid"])

    def restarted(pod):
        [status] = pod["status"]["containerStatuses"]
        return status["restartCount"] == 1 and status["ready"]

    wait_for(lambda: all(map(restarted, release.balancers().values())), "the restarts", ROLLOUT)
    assert all(each.echo(b"again") == b"again" for each in connections)


def test_an_upgrade_to_the_unprivileged_balancer_breaks_no_connection(release):
    connections = release.connect(25)
    # A third of them would now hash elsewhere.
    release.add_server()
    release.wait_for_backends()
    old, tag = set(release.balancers()), f"{IMAGE.split(':')[1]}-next"
    with ThreadPoolExecutor(1) as pool:
        upgrade = pool.submit(release.helm, "upgrade", {}, image={"tag": tag})
        rounds = 0
        while not upgrade.done() or old & set(release.balancers()):
            assert not upgrade.done() or upgrade.result() is None
            fresh = release.connect(1)
            for each in connections + fresh:
                assert each.echo(b"still here") == b"still here"
            for each in fresh:
                each.close()
            rounds += 1
        upgrade.result()
    assert rounds > 10
    assert all(each.echo(b"after") == b"after" for each in connections)
    assert {each.server for each in release.connect(15)} == set(release.servers)
    ipc_lock, net_raw, sys_nice = 1 << 14, 1 << 13, 1 << 23
    dataplanes = release.processes("sidelane", "run")
    assert [int(it["CapEff"], 16) for it in dataplanes] == [ipc_lock | net_raw | sys_nice] * 2
    assert all(int(it["HugetlbPages"].split()[0]) > 0 for it in dataplanes)


def test_uninstalling_leaves_nothing_stuck(release):
    cluster = release.cluster
    assert all(snapshot(host) != before for host, before in release.untouched.items())
    helm(cluster, "uninstall", "sidelane", "--wait", f"--timeout={ROLLOUT}s")
    wait_for(lambda: not release.system.items("pods"), "the pods to end", ROLLOUT)
    assert release.processes("sidelane") == release.processes("sidelane-control") == []
    kinds = "all,secrets,leases,pdb,serviceaccounts,roles,rolebindings,servicenetworks"
    assert cluster.kubectl("get", "-n", SYSTEM, "-oname", kinds).split() == [
        "serviceaccount/default"
    ]
    assert "sidelane" not in cluster.kubectl("get", "-oname", "clusterroles,clusterrolebindings")
    for host, before in release.untouched.items():
        assert snapshot(host) == before
    for mode in MODES:
        release.tenant.api.delete(f"services/{mode}")
        wait_for(lambda mode=mode: not release.tenant.slices(mode), "its slices to go")
        assert not release.tenant.api.find(f"services/{mode}")
