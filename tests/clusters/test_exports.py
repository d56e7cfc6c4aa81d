"""The Multi-Cluster Services API between two members."""

import subprocess

import pytest

from rig import binary, wait_for
from rig.kubernetes import objects
from rig.kubernetes.clusterset import (
    EXPORTED_NAME,
    MANAGED_BY,
    MANIFESTS,
    NAMESPACE,
    SOURCE_CLUSTER,
)
from rig.kubernetes.site import EXAMPLES

HTTP = {"name": "http", "port": 80}
BOTH = [{"cluster": "east"}, {"cluster": "west"}]


def ordinary(member, name, addresses=(), **spec):
    """A Service on the primary network, whose slices Kubernetes writes."""
    spec = {"selector": {"app": name}, "ports": [HTTP], **spec}
    member.default.create("services", {"metadata": {"name": name}, "spec": spec})
    add_pods(member, name, addresses)


def add_pods(member, name, addresses):
    for number, address in enumerate(addresses):
        pod = objects.pod(f"{name}-{number}", name, {}, nodeName=objects.GHOST)
        pod["spec"] |= {"hostname": f"{member.name}-{number}", "subdomain": name}
        member.default.create("pods", pod)
        set_status(member, f"{name}-{number}", address)


def set_status(member, pod, address, ready=True):
    status = objects.pod_status(ready)
    status["status"] |= {"podIP": address, "podIPs": [{"ip": address}]}
    member.default.patch(f"pods/{pod}/status", status)


def the_import(member, name):
    return wait_for(lambda: member.default.find(f"serviceimports/{name}"), f"the import {name}")


def foreign_slice(name, labels):
    labels = {MANAGED_BY: "lighthouse-agent.submariner.io", **labels}
    return {
        "metadata": {"name": name, "labels": labels},
        "addressType": "IPv4",
        "endpoints": [{"addresses": ["10.77.0.1"]}],
    }


def test_an_ordinary_service_from_export_to_unexport(broker, east, west):
    # Submariner's, for the same Service and even under our cluster's id.
    labels = {EXPORTED_NAME: "db", SOURCE_CLUSTER: "east"}
    foreign = [
        (api, api.create("endpointslices", foreign_slice("db-theirs", labels)))
        for api in (broker.shared, west.default)
    ]
    ordinary(east, "db", ["10.244.1.1"])
    ordinary(west, "db", ["10.244.2.1", "10.244.2.2"])
    east.export("db", metadata={"name": "db", "labels": {MANAGED_BY: "mine.example.com"}})
    east.expect_in_dns("db-clusterset", "10.244.1.1")
    west.export("db")
    east.expect_in_dns("db-clusterset", "10.244.1.1", "10.244.2.1", "10.244.2.2")
    east.expect_in_dns("west-1.db-clusterset", "10.244.2.2")
    west.expect_imported("db", "10.244.1.1", "10.244.2.1", "10.244.2.2", "10.77.0.1")

    for member in (east, west):
        for kind, reason in (
            ("Valid", "Valid"),
            ("Ready", "Exported"),
            ("Conflict", "NoConflicts"),
        ):
            member.expect_condition("serviceexports/db", kind, reason)
        wait_for(lambda m=member: the_import(m, "db")["status"]["clusters"] == BOTH, "its clusters")
        spec = the_import(member, "db")["spec"]
        assert (spec["type"], spec["ports"]) == ("ClusterSetIP", [HTTP | {"protocol": "TCP"}])
    assert the_import(east, "db")["spec"]["ipFamilies"] == ["IPv4"]
    for slices in (broker.slices("db"), east.imported_slices("db"), west.imported_slices("db")):
        ours = [each["metadata"] for each in slices if each["metadata"]["name"] != "db-theirs"]
        managers = {(each["labels"][SOURCE_CLUSTER], each["labels"][MANAGED_BY]) for each in ours}
        assert managers == {("east", "mine.example.com"), ("west", "sidelane.io")}
    assert {each["ownerReferences"][0]["uid"] for each in ours} == {
        the_import(west, "db")["metadata"]["uid"]
    }

    set_status(west, "db-1", "10.244.2.2", ready=False)
    east.expect_in_dns("db-clusterset", "10.244.1.1", "10.244.2.1")
    assert east.imported("db")["10.244.2.2"] == dict.fromkeys(
        ("ready", "serving", "terminating"), False
    )
    srv = [
        f"0 50 80 {host}.db-clusterset.default.svc.cluster.local." for host in ("east-0", "west-0")
    ]
    east.expect_in_dns("_http._tcp.db-clusterset", *srv, kind="SRV")

    west.default.delete("serviceexports/db")
    east.expect_in_dns("db-clusterset", "10.244.1.1")
    east.default.delete("serviceexports/db")
    for member, left in ((east, []), (west, ["10.77.0.1"])):
        member.expect_imported("db", *left)
        for path in ("serviceimports/db", "services/db-clusterset"):
            wait_for(lambda m=member, path=path: not m.default.find(path), f"{path} to go")
    assert [each["metadata"]["name"] for each in broker.slices("db")] == ["db-theirs"]
    for api, made in foreign:
        assert api.get("endpointslices/db-theirs") == made


def test_the_shipped_server_block_resolves_the_ordinary_example(east, west):
    def ask():
        query = "dig +noall +answer +time=1 @127.0.0.1 stock.default.svc.clusterset.local || true"
        return east.switch.run("sh", "-c", query).split()[::4]

    west.kubectl("apply", "-f", EXAMPLES / "export-ordinary.yaml")
    add_pods(west, "stock", ["10.244.2.9"])
    access = f"kubeconfig {east.directory}/kubeconfig rig"
    usual = f"cluster.local:53 {{\n kubernetes {{\n {access}\n}}\n}}\n"
    corefile = east.directory / "Corefile"
    # The cluster's own CoreDNS has the port on its other address.
    blocks = usual + (MANIFESTS / "Corefile").read_text()
    corefile.write_text(blocks.replace(":53 {", ":53 {\n bind 127.0.0.1"))
    with east.switch.start("coredns", "-conf", corefile):
        wait_for(lambda: ask() == ["stock.default.svc.clusterset.local.", "10.244.2.9"], "its pod")


def test_the_oldest_export_wins_a_conflict_and_ports_are_joined(east, west):
    ordinary(east, "api", ["10.244.1.2"], clusterIP="None", ports=[{"port": 80}])
    ports = [{"name": "web", "port": 80, "targetPort": 8080}, {"name": "admin", "port": 90}]
    ordinary(west, "api", ["10.244.2.3"], sessionAffinity="ClientIP", ports=ports)
    east.export("api")
    west.export("api")
    reasons = "TypeConflict,PortConflict,SessionAffinityConflict,SessionAffinityConfigConflict"
    for member in (east, west):
        conflict = member.expect_condition("serviceexports/api", "Conflict", reasons)
        assert conflict["status"] == "True" and "as in east" in conflict["message"]
        member.expect_imported("api", "10.244.1.2", "10.244.2.3")
    spec = the_import(east, "api")["spec"]
    assert (spec["type"], spec["sessionAffinity"]) == ("Headless", "None")
    assert [(port["name"], port["port"]) for port in spec["ports"]] == [
        ("unnamed-80", 80),
        ("admin", 90),
    ]
    slices = east.imported_slices("api")
    targets = {(port["name"], port["port"]) for each in slices for port in each["ports"]}
    assert targets == {("unnamed-80", 80), ("unnamed-80", 8080), ("admin", 90)}

    east.default.delete("serviceexports/api")
    west.expect_condition("serviceexports/api", "Conflict", "NoConflicts")
    wait_for(lambda: the_import(east, "api")["spec"]["sessionAffinity"] == "ClientIP", "west's")
    wait_for(lambda: len(east.imported_slices("api")) == 1, "east's slice to go")


def test_an_import_waits_for_its_namespace_and_never_makes_it(east, west):
    # As long as a name may be, so that its Service's must be shortened.
    name = "n" * 63
    east.api.create("namespaces", {"metadata": {"name": "later"}})
    service = {"metadata": {"name": name}, "spec": {"ports": [HTTP]}}
    east.api.within("later").create("services", service)
    east.export(name, "later", spec={"exportedAnnotations": {"team": "shop"}})
    wait_for(lambda: east.api.within("later").find(f"serviceimports/{name}"), "east's import")
    assert not west.api.find("namespaces/later")
    west.api.create("namespaces", {"metadata": {"name": "later"}})
    there = west.api.within("later")
    [derived] = wait_for(lambda: there.items("services"), "west's Service")
    assert derived["metadata"]["name"].endswith("-clusterset")
    assert there.get(f"serviceimports/{name}")["metadata"]["annotations"] == {"team": "shop"}


def test_an_export_that_cannot_work_says_why(broker, east):
    east.export("alias")
    assert east.expect_condition("serviceexports/alias", "Valid", "NoService")["status"] == "False"
    spec = {"type": "ExternalName", "externalName": "example.com"}
    east.default.create("services", {"metadata": {"name": "alias"}, "spec": spec})
    east.expect_condition("serviceexports/alias", "Valid", "InvalidServiceType")
    ordinary(east, "stolen")
    labels = {MANAGED_BY: "endpointslice-controller.k8s.io"}
    east.export("stolen", metadata={"name": "stolen", "labels": labels})
    east.expect_condition("serviceexports/stolen", "Valid", "InvalidManager")
    assert broker.slices("alias") == broker.slices("stolen") == []


def test_what_others_made_under_our_names_is_left_alone(east, west):
    service = {"metadata": {"name": "taken-clusterset"}, "spec": {"ports": [HTTP]}}
    service = east.default.create("services", service)
    theirs = {"apiVersion": "multicluster.x-k8s.io/v1alpha1", "kind": "ServiceImport"}
    theirs |= {"metadata": {"name": "taken"}, "spec": {"type": "Headless", "ports": []}}
    theirs = west.default.create("serviceimports", theirs)
    ordinary(east, "taken", ["10.244.1.3"])
    east.export("taken")
    east.expect_condition("serviceimports/taken", "Ready", "NameInUse")
    west.expect_imported("taken", "10.244.1.3")
    east.default.delete("serviceexports/taken")
    wait_for(lambda: not west.default.find("services/taken-clusterset"), "our Service to go")
    wait_for(lambda: not east.default.find("serviceimports/taken"), "our import to go")
    assert east.default.get("services/taken-clusterset") == service
    assert west.default.get("serviceimports/taken") == theirs


def test_the_oldest_crds_show_one_of_two_vips(west):
    west.tenant.network("dual", vipPools=["192.0.2.16/28", "2001:db8::10/124"])
    west.tenant.service("dual", {"clusterIP": "None"})
    west.tenant.ghost("dual-0", "10.2.0.50", "fd00:2::50")
    west.export("dual")
    the_import(west, "dual")
    west.default.annotate("serviceimports/dual", network="lan")
    wait_for(lambda: west.default.find("services/dual-clusterset-vip"), "the VIP's Service")
    wait_for(lambda: len(west.tenant.vips("dual-clusterset-vip")) == 2, "both VIPs")
    wait_for(lambda: the_import(west, "dual")["spec"].get("ips") == ["192.0.2.16"], "the first")
    west.default.annotate("serviceimports/dual", network=None)
    wait_for(lambda: not the_import(west, "dual")["spec"].get("ips"), "the VIP to go")
    assert not west.default.find("services/dual-clusterset-vip")


def test_a_members_credentials_reach_one_namespace(east):
    def may(*request):
        command = ["kubectl", f"--kubeconfig={east.broker_kubeconfig}", "auth", "can-i", *request]
        with east.switch.entered():
            cache = f"--cache-dir={east.directory}/state/cache"
            return subprocess.run([*command, cache], capture_output=True, text=True).stdout.strip()

    assert may("create", "endpointslices", "-n", NAMESPACE) == "yes"
    assert may("list", "endpointslices", "--all-namespaces") == "no"
    assert may("get", "secrets", "-n", NAMESPACE) == "no"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--cluster-id east", "--broker-kubeconfig"),
        ("--broker-namespace ns", "--cluster-id"),
        ("--cluster-id East --broker-namespace ns --broker-kubeconfig x", "lower-case"),
        ("--cluster-id east --broker-namespace ns --broker-kubeconfig absent", "absent"),
    ],
)
def test_wrong_flags_are_refused(tmp_path, flags, words):
    command = [binary("sidelane-control"), "controller", *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env={})
    assert done.returncode == 2 and words in done.stderr
