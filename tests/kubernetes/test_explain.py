"""`sidelane-control explain` says which pods are endpoints, which are left out, and why."""

import json

from rig.kubernetes import objects


def explain(tenant, service):
    done = tenant.run_control("explain", f"{tenant.name}/{service}", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_every_selected_pod_is_accounted_for(tenant):
    tenant.network(podSubnets=["10.1.0.0/24"])
    tenant.ghost("web-ready", "10.1.0.11")
    tenant.ghost("web-unready", "10.1.0.12", ready=False)
    tenant.ghost("web-leaving", "10.1.0.13")
    tenant.api.delete("pods/web-leaving", grace=600)
    tenant.ghost("web-outside", "10.2.0.14")
    tenant.ghost("web-elsewhere", notes=objects.network_status("other/wan", "10.1.0.15"))
    tenant.ghost("web-broken", notes={objects.NETWORK_STATUS: "[{"})
    tenant.ghost("web-waiting", "10.1.0.17", ours={})
    tenant.ghost("web-done", "10.1.0.18")
    tenant.set_status("web-done", False, "Succeeded")
    tenant.api.create("pods", objects.pod("web-starting", "web", {}, nodeName=objects.GHOST))
    tenant.ghost("wbe-0", "10.1.0.20")
    tenant.service("web", {"sessionAffinity": "ClientIP"}, locality="prefer", hash="flwo")
    tenant.expect_warning("web", "InvalidAnnotation", "sidelane.io/hash")

    story = explain(tenant, "web")
    assert (story["service_network"], story["selector"]) == (tenant.name, "app=web")
    assert (story["forwarding"]["mode"], story["forwarding"]["affinity"]) == ("dsr", "3h")
    [problem] = story["problems"]
    assert "sidelane.io/hash" in problem
    endpoints = {each["name"]: each for each in story["endpoints"]}
    assert set(endpoints) == set(tenant.render()["web"]["backends"])
    assert {name: each["state"].split(":")[0] for name, each in endpoints.items()} == {
        "web-ready": "ready",
        "web-unready": "not ready",
        "web-leaving": "terminating",
    }
    assert [name for name, each in endpoints.items() if each["takes_new_flows"]] == ["web-ready"]
    words = {
        "web-broken": "not JSON",
        "web-done": "has ended",
        "web-elsewhere": "not attached",
        "web-outside": "podSubnets",
        "web-starting": "no network-status",
        "web-waiting": "node role",
    }
    assert [each["name"] for each in story["left_out"]] == list(words)
    assert all(words[each["name"]] in each["reason"] for each in story["left_out"])
    assert story["not_selected"] == [{"name": "wbe-0", "reason": "its labels are app=wbe"}]

    text = tenant.run_control("explain", f"{tenant.name}/web").stdout
    print(text)
    assert all(each in text for each in [*words, *words.values(), "prefer kubernetes.io/hostname"])


def test_services_that_are_not_forwarded(tenant):
    tenant.ghost("web-0", "10.1.0.11")
    tenant.service("names", {"clusterIP": "None"}, selector="app in (web, api),!canary")
    tenant.service("web")
    headless, lost = explain(tenant, "names"), explain(tenant, "web")
    assert "headless" in headless["summary"] and headless["endpoints"][0]["takes_new_flows"]
    assert headless["selector"] == "app in (web,api),!canary"
    assert lost["forwarding"] is None and not lost["endpoints"][0]["takes_new_flows"]
    assert any("no ServiceNetwork lists" in problem for problem in lost["problems"])
    for name, status, words in (
        (f"{tenant.name}/absent", 1, "there is no Service"),
        ("kubernetes", 1, "sidelane.io/network"),
        ("a/b/c", 2, "like telco/amf"),
    ):
        done = tenant.run_control("explain", name)
        assert (done.returncode, words in done.stderr) == (status, True), done.stderr
