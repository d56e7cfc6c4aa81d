"""Conditions and Events say what is so, also to a tenant."""

import json

from rig import wait_for
from rig.kubernetes import objects
from rig.kubernetes.cluster import SYSTEM
from rig.kubernetes.objects import LOAD_BALANCER, PROXY_NAME


def expect_ready(tenant, service, reason):
    wait_for(lambda: tenant.condition(service, "Ready").get("reason") == reason, reason)
    return tenant.condition(service, "Ready")["message"]


def test_a_service_is_ready_only_while_a_balancer_serves_it(tenant, start_balancer):
    tenant.network(podSubnets=["10.1.0.0/24"])
    tenant.ghost("web-0", "10.1.0.11")
    tenant.service("web", LOAD_BALANCER)
    tenant.service("nat", selector="app=web", mode="full-nat")
    expect_ready(tenant, "web", "NotServed")
    tenant.expect_network("Served", "False")

    dataplane, agent = start_balancer(tenant)
    expect_ready(tenant, "web", "EndpointsReady")
    wait_for(lambda: "--address" in expect_ready(tenant, "nat", "NotServed"), "its balancer's word")
    wait_for(lambda: tenant.network_status()["poolUsage"] == "1/16", "the pool's usage")
    tenant.expect_network("Served", "True")
    [balancer] = tenant.network_status()["balancers"]
    assert balancer["serving"] and f"{tenant.name}/nat: mode full-nat" in balancer["errors"][0]
    header, row = tenant.cluster.kubectl("get", "servicenetwork", tenant.name).splitlines()
    assert header.split()[-5:-1] == ["USED", "BALANCERS", "SERVED", "VALID"]
    assert row.split()[-5:-1] == ["1/16", "1", "True", "True"]

    dataplane.kill()
    assert "cannot configure the dataplane" in expect_ready(tenant, "web", "NotServed")
    # A killed agent withdraws nothing. Its term is cut short, to spare the wait.
    agent.kill()
    system = tenant.cluster.api.within(SYSTEM)
    for lease in system.items("leases?labelSelector=sidelane.io/report"):
        if f'"{tenant.name}"' in lease["metadata"]["annotations"]["sidelane.io/report"]:
            path = f"leases/{lease['metadata']['name']}"
            system.patch(path, {"spec": {"leaseDurationSeconds": 1}})
    wait_for(lambda: tenant.network_status()["balancers"] == [], "its report to run out")


def test_a_tenant_sees_each_current_mistake_and_its_end(tenant, start_balancer):
    def describe(service):
        user = f"--as=system:serviceaccount:{SYSTEM}:{tenant.name}"
        return tenant.cluster.kubectl(user, "-n", tenant.name, "describe", "service", service)

    def explain(service):
        done = tenant.run_control("explain", f"{tenant.name}/{service}", "--json", account=account)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    tenant.network(podSubnets=["10.1.0.0/24"])
    tenant.service("lost", selector="app=wbe")
    account = tenant.add_viewer()
    start_balancer(tenant)
    tenant.ghost("web-0", "10.1.0.11")
    tenant.ghost("web-1", "10.2.0.11")
    tenant.service("web", LOAD_BALANCER)
    proxy = objects.service("proxy", LOAD_BALANCER, selector="app=web")
    proxy["metadata"]["labels"][PROXY_NAME] = "sidelan"
    note = objects.service("note", LOAD_BALANCER, network=None, netwrok="lan")
    del note["metadata"]["labels"]
    for service in (proxy, note):
        tenant.api.create("services", service)

    mistakes = {"proxy": "`sidelan`", "note": "sidelane.io/netwrok is not", "web": "10.2.0.11"}
    for service, words in (mistakes | {"lost": "app=wbe matches no pod"}).items():
        wait_for(lambda it=service, words=words: words in describe(it), f"{words} for the tenant")
    # As the API server does after an hour.
    tenant.api.call("DELETE", "events")
    for service, words in mistakes.items():
        wait_for(lambda it=service, words=words: words in describe(it), f"{words} again")

    expect_ready(tenant, "web", "EndpointsReady")
    story = explain("web")
    assert story["forwarding"]["vips"][1:] == tenant.vips("web")
    assert [each["name"] for each in story["endpoints"]] == ["web-0"]
    [left_out] = story["left_out"]
    assert left_out["name"] == "web-1" and "podSubnets" in left_out["reason"]
    assert any("netwrok" in problem for problem in explain("note")["problems"])

    tenant.api.delete("pods/web-1")
    resolved = "no longer so: 10.2.0.11 of web-1"
    wait_for(
        lambda: resolved in (text := describe("web")) and "Warning" not in text, "the recovery"
    )


def test_a_rollout_whose_pods_lack_the_network_stalls(site):
    def ask_for(networks):
        template = {"metadata": {"annotations": {"k8s.v1.cni.cncf.io/networks": networks}}}
        site.api.patch("deployments/web", {"spec": {"template": template}})

    def held():
        for name in site.web_pods() - old:
            status = site.api.get(f"pods/{name}")["status"]
            conditions = {each["type"]: each for each in status.get("conditions", ())}
            why = conditions.get("sidelane.io/configured", {}).get("message", "")
            if "not attached" in why and conditions["ContainersReady"]["status"] == "True":
                return conditions

    site.wait_for_web()
    old = site.web_pods()
    ask_for(None)
    try:
        conditions = wait_for(held, "a new pod that runs, and waits at its gate", 90)
        assert conditions["sidelane.io/configured"]["status"] == "False"
        assert conditions["Ready"]["status"] == "False"
        assert site.backends("web") == old
    finally:
        ask_for("lan")
    site.wait_for_web()
    assert site.web_pods() == old
