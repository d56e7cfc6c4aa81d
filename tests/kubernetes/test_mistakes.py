"""Every mistake is a condition and an Event with the remedy, and disturbs no other Service."""

import json

import pytest

from rig.kubernetes import objects

LOCAL = {**objects.LOAD_BALANCER, "externalTrafficPolicy": "Local"}
RANGES = {**objects.LOAD_BALANCER, "loadBalancerSourceRanges": ["::ffff:10.0.0.0/104"]}
MAPPED = {"ports": [{"port": 80, "targetPort": 8080}]}

# The spec, the annotations, the reason, words of the message, and whether it is still forwarded.
MISTAKES = [
    ({}, {"network": "nowhere"}, "UnknownNetwork", "attachments", False),
    ({}, {"network": "a b"}, "UnknownNetwork", "namespace/name", False),
    ({}, {"network": None, "netwrok": "lan"}, "UnknownNetwork", "sidelane.io/netwrok", False),
    ({}, {"selector": "app in web"}, "InvalidSelector", "as for kubectl", True),
    ({}, {"selector": ""}, "EmptySelector", "app=amf", True),
    ({}, {"interface": "net7"}, "PodNotAttached", "by net7", True),
    ({}, {"mode": "nat"}, "InvalidAnnotation", "dnat, full-nat", False),
    ({}, {"mode": "dnat", "tracking": "false"}, "InvalidAnnotation", "tracking", False),
    ({}, {"idle-timeout": "5"}, "InvalidAnnotation", "give a unit", True),
    ({}, {"selectr": "app=web"}, "InvalidAnnotation", "sidelane.io/selectr", True),
    (MAPPED, {"mode": "dsr"}, "PortMismatch", "full-nat or dnat", False),
    ({}, {"vips": "192.0.2.20"}, "NotHonoured", "type LoadBalancer", True),
    ({}, {"locality": "local"}, "InvalidAnnotation", "prefer, require", False),
    ({}, {"locality": "prefer", "topology-key": "rack"}, "NotHonoured", "label rack", True),
    ({}, {"rehome": "true"}, "NotHonoured", "sidelane.io/rehome", True),
    ({}, {"health-check": "{protocol: tcp, prot: 80}"}, "InvalidAnnotation", "mean `p", True),
    ({}, {"health-check": "sctp"}, "InvalidAnnotation", "no single sctp port", True),
    ({"sessionAffinity": "ClientIP"}, {"tracking": "false"}, "NotHonoured", "Affinity", True),
    (LOCAL, {"locality": "require"}, "NotHonoured", "externalTrafficPolicy", True),
    (RANGES, {}, "InvalidAnnotation", "loadBalancerSourceRanges", False),
    ({}, {"vip-network": "nowhere"}, "UnknownNetwork", "is no ServiceNetwork", False),
    ({}, {"egress": "198.51.100.0/24"}, "NotHonoured", "gatewayAddresses", True),
    ({}, {"port-ranges": "10000-20000"}, "InvalidAnnotation", "udp/10000-20000", True),
    ({}, {"limits": "{conections: 5}"}, "InvalidAnnotation", "`connections`", True),
    ({}, {"balance": "least-connections"}, "InvalidAnnotation", "sidelane.io/balance", True),
]


@pytest.mark.parametrize(
    ("spec", "ours", "reason", "words", "forwarded"), MISTAKES, ids=[it[3] for it in MISTAKES]
)
def test_a_mistake_is_told_on_its_service_alone(tenant, spec, ours, reason, words, forwarded):
    tenant.network()
    tenant.ghost("web-0", "10.1.0.11")
    tenant.service("web")
    tenant.service("wrong", spec, **{"selector": "app=web", **ours})
    tenant.expect_warning("wrong", reason, words)
    assert tenant.condition("wrong")["status"] == "False"
    tenant.expect_condition("web")
    services = tenant.render()
    assert set(services["web"]["backends"]) == {"web-0"}
    assert ("wrong" in services) == forwarded


def test_bgp_settings_reach_the_dataplane_and_a_wrong_community_stops_announcements(tenant):
    peer = {"address": "10.1.0.1", "asn": 2}
    same = {"communities": ["64512:100", "64512:1:2", "no-export"], "med": 7, "prepend": 2}
    bgp = {"localASN": 1, "learnRoutes": True, "gracefulRestart": True, "restartTimeSeconds": 30}
    tenant.network(announce="bgp", bgp=bgp | same | {"peers": [peer | {"passwordSecret": "tor"}]})
    tenant.service("web")

    def rendered():
        flags = ["--network", tenant.name, "--address=10.1.0.2/24", "--json"]
        return json.loads(tenant.run_render(*flags).stdout)["networks"][0]

    assert rendered()["bgp"] == same | {
        "local_asn": 1,
        "learn_routes": True,
        "graceful_restart": True,
        "restart_time": "30s",
        "peers": [peer | {"bfd": False, "password_file": "/etc/sidelane-bgp/tor/password"}],
    }
    wrong = {"spec": {"bgp": {"communities": ["70000:1"]}}}
    tenant.cluster.api.patch(f"servicenetworks/{tenant.name}", wrong)
    tenant.expect_warning("web", "InvalidNetwork", "`70000:1` is not a community")
    assert rendered()["announce"] == "none"


def test_bgp_without_peers_is_reported_and_nothing_is_announced(tenant):
    tenant.network(announce="bgp")
    tenant.service("web")
    tenant.expect_warning("web", "InvalidNetwork", "announce: bgp", "localASN and peers")
    assert "announce: none" in tenant.run_render("--network", tenant.name).stdout


def test_a_missing_proxy_name_is_reported(tenant):
    tenant.network()
    service = objects.service("web")
    del service["metadata"]["labels"]
    tenant.api.create("services", service)
    tenant.expect_warning("web", "MissingProxyName", objects.PROXY_NAME)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--network", "absent"], "there is no ServiceNetwork absent"),
        (["--network", "a", "--address", "10.1.0.2"], "10.1.0.2/24"),
        (["--network", "a", "b", "--port", "uplink"], "NETWORK="),
    ],
)
def test_render_refuses_wrong_flags(tenant, arguments, words):
    done = tenant.run_render(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
