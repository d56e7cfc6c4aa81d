"""One Helm release from install to uninstall, on a node of its own. The tests are its steps."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig import ROOT, huge_pages, wait_for
from rig.echo import are_alive, wait_for_answer
from rig.kubernetes.chart import helm, import_image
from rig.kubernetes.cluster import IMAGE, SYSTEM, Cluster
from rig.kubernetes.objects import LOAD_BALANCER
from rig.kubernetes.release import ROLLOUT, SERVICES, Release
from rig.kubernetes.setup import snapshot

NET_BIND_SERVICE, NET_ADMIN, NET_RAW, IPC_LOCK, SYS_NICE = (1 << n for n in (10, 12, 13, 14, 23))
NEEDED = IPC_LOCK | NET_ADMIN | NET_RAW | SYS_NICE


@pytest.fixture(scope="module")
def node():
    # kubelet counts them as it starts.
    huge_pages.reserve(160)
    with Cluster(install=False) as cluster:
        for part in ("controllers", "node", "dns"):
            cluster.rig(part)
        import_image(cluster, IMAGE, f"{IMAGE}-next")
        yield Release(cluster)


@pytest.fixture
def release(node, request):
    failures = request.session.testsfailed
    yield node
    if request.session.testsfailed > failures:
        print(node.describe())


def capabilities(processes):
    return [int(status["CapEff"], 16) for status in processes]


def are_on_huge_pages(processes):
    return [int(status["HugetlbPages"].split()[0]) > 0 for status in processes]


def test_the_privileged_balancer_comes_up_on_huge_pages(release):
    release.helm("install", {"privileged": True})
    assert [pod["status"]["qosClass"] for pod in release.balancers().values()] == ["Guaranteed"] * 2
    dataplanes = release.processes("sidelane", "run")
    assert are_on_huge_pages(dataplanes) == [True] * 2
    assert all(each.bit_count() > 30 for each in capabilities(dataplanes))
    assert capabilities(release.processes("bird")) == [NET_ADMIN | NET_BIND_SERVICE | NET_RAW] * 2
    for role in ("controller", "agent"):
        found = release.processes("sidelane-control", role)
        assert [status["Uid"].split()[0] for status in found] == ["65532"] * 2
        assert capabilities(found) == [0] * 2


def test_a_client_pod_reaches_a_service(release):
    for name, (network, mode) in SERVICES.items():
        release.tenant.service(name, LOAD_BALANCER, network=network, selector="app=echo", mode=mode)
    release.wait_until_served()
    assert {each.server for each in release.connect(10)} == set(release.servers)
    # A macvlan leaves this in segments of 64 KiB, with no checksums.
    bulk = os.urandom(300_000)
    assert all(each.echo(bulk) == bulk for each in release.connect(1))
    cluster_ip = release.tenant.api.get("services/dsr")["spec"]["clusterIP"]
    wait_for(lambda: "dev net1" in release.client.ip(f"route get {cluster_ip}"), "its route")
    greeting = release.cluster.kubectl("exec", "client", "--", "sh", "-c", "nc dsr 80 </dev/null")
    assert greeting.split()[0] in release.servers


def test_every_port_for_metrics_has_them(release):
    scraped = []
    for pod in release.system.items("pods"):
        for container in pod["spec"]["containers"] + pod["spec"].get("initContainers", []):
            for port in container.get("ports", ()):
                if port["name"].endswith("metrics"):
                    address = f"{pod['metadata']['name']}:{port['containerPort']}"
                    path = f"/api/v1/namespaces/{SYSTEM}/pods/{address}/proxy/metrics"
                    assert "sidelane_" in release.cluster.kubectl("get", "--raw", path)
                    scraped.append(container["name"])
    assert set(scraped) == {"agent", "controller", "dataplane", "node"}


def test_dataplanes_that_are_killed_come_back_with_their_flows(release):
    connections = release.connect(10)
    # Both at once, so that neither can have the flows from its peer.
    pids = [status["Pid"] for status in release.processes("sidelane", "run")]
    inside = ["nsenter", f"--target={release.cluster.node_pid}", "--pid"]
    release.cluster.switch.run(*inside, "kill", f"-{signal.SIGKILL}", *pids)

    def restarted(pod):
        [status] = pod["status"]["containerStatuses"]
        return status["restartCount"] == 1 and status["ready"]

    wait_for(lambda: all(map(restarted, release.balancers().values())), "the restarts", ROLLOUT)
    release.wait_until_served()
    assert are_alive(connections)


def test_an_upgrade_to_the_unprivileged_balancer_breaks_no_connection(release):
    network = release.cluster.api.get("servicenetworks/lan")
    assert "natPools" not in network["spec"]
    busy, idle = release.connect(10), release.connect(10)
    assert {each.greeting.address for each in busy[10:20]} <= set(network["status"]["natAddresses"])
    # A third of them would now hash elsewhere.
    release.add_servers(1)
    release.wait_until_served()
    old, tag = set(release.balancers()), f"{IMAGE.split(':')[1]}-next"
    with ThreadPoolExecutor(1) as pool:
        upgrade = pool.submit(release.helm, "upgrade", {}, image={"tag": tag})
        rounds = 0
        while not upgrade.done() or (not upgrade.exception() and old & set(release.balancers())):
            fresh = release.connect(1)
            assert are_alive(busy + fresh)
            for each in fresh:
                each.close()
            rounds += 1
            # Leaves the node some CPU.
            time.sleep(0.05)
    upgrade.result()
    assert rounds > 10
    assert are_alive(busy + idle)
    release.wait_until_served()
    assert {each.server for each in release.connect(15)} == set(release.servers)
    dataplanes = release.processes("sidelane", "run")
    assert capabilities(dataplanes) == [NEEDED] * 2
    assert are_on_huge_pages(dataplanes) == [True] * 2


def test_uninstalling_leaves_nothing_stuck(release):
    cluster = release.cluster
    assert all(snapshot(host) != before for host, before in release.untouched.items())
    helm(cluster, "uninstall", "sidelane", "--wait", f"--timeout={ROLLOUT}s")
    wait_for(lambda: not release.system.items("pods"), "the pods to end", ROLLOUT)
    for program in ("sidelane", "sidelane-control", "bird"):
        assert release.processes(program) == []
    kinds = "all,secrets,leases,pdb,serviceaccounts,roles,rolebindings,servicenetworks"
    left = ["get", "-n", SYSTEM, "-oname", kinds]
    # Kubernetes collects the Lease once its owner is gone.
    wait_for(lambda: cluster.kubectl(*left).split() == ["serviceaccount/default"], "the rest to go")
    assert "sidelane" not in cluster.kubectl("get", "-oname", "clusterroles,clusterrolebindings")
    # On a busy machine the farewell may be lost, and the route then lasts for the hold time.
    wait_for(lambda: "bird" not in release.router.ip("route"), "the routes to go")
    for host, before in release.untouched.items():
        assert snapshot(host) == before
    for pod in release.tenant.api.items("pods"):
        conditions = {each["type"]: each for each in pod["status"]["conditions"]}
        reason = conditions.get("sidelane.io/configured", {}).get("reason")
        assert reason == ("Uninstalled" if pod["spec"].get("readinessGates") else None)
        assert conditions["Ready"]["status"] == "True"
    for name in SERVICES:
        status = release.tenant.api.get(f"services/{name}")["status"]
        assert [(each["type"], each["status"]) for each in status["conditions"]] == [
            ("sidelane.io/Record", "False")
        ]
        assert (status["loadBalancer"], release.tenant.slices(name)) == ({}, [])
        release.tenant.api.delete(f"services/{name}")
        assert not release.tenant.api.find(f"services/{name}")


def test_the_plain_manifests_serve_unprivileged_and_without_huge_pages(release):
    cluster = release.cluster
    parts = ("crds", "rbac", "controller", "node", "examples/macvlan/balancer")
    cluster.kubectl("apply", *(f"--filename={ROOT}/deploy/{part}.yaml" for part in parts))
    key = f"--from-literal=key={os.urandom(32).hex()}"
    cluster.kubectl("create", "-n", SYSTEM, "secret", "generic", "sidelane-sync", key)
    ports = [{"port": 80, "protocol": "UDP"}]
    release.tenant.service(
        "plain", {**LOAD_BALANCER, "ports": ports}, selector="app=echo", mode="full-nat"
    )
    # A node with two CPUs has room for only one replica.
    path = "deployments/sidelane-balancer-lan"
    wait_for(lambda: release.system.get(path)["status"].get("readyReplicas"), "a replica", ROLLOUT)
    [vip] = release.tenant.wait_for_vips("plain")
    assert wait_for_answer(release.client, vip) in release.servers
    dataplanes = release.processes("sidelane", "run")
    assert set(capabilities(dataplanes)) == {NEEDED}
    assert not any(are_on_huge_pages(dataplanes))
