"""Locality and affinity on a running balancer, and what `explain` says of them."""

import json

import pytest

from rig import wait_for
from rig.balancer import Balancer
from rig.echo import Tcp, Udp, serve
from rig.site import SERVERS

NODE = "kubernetes.io/hostname"


def placed(site, *servers, **settings):
    """Each server stands on a node of its own name."""
    service = site.service(*servers, **settings)
    for backend in service["backends"]:
        backend["topology"] = {"node": backend["name"]}
    return service


def put_client(balancer, site, host, node):
    prefixes = [f"{a}/{n}" for a, n in zip(site.addresses(host), (32, 128), strict=True)]
    put = [{"prefix": prefix, "topology": {"node": node}} for prefix in prefixes]
    return balancer.call("PATCH", "clients", {"network": site.segment, "put": put})


def explain(balancer, protocol, source, destination):
    ends = ["{}:{}".format(*end) for end in (source, destination)]
    answer = json.loads(balancer.command("explain", protocol, *ends, "--json").stdout)
    return answer | {"steps": {step["topic"]: step["text"] for step in answer["story"]}}


def test_clients_on_different_nodes_reach_their_own(lab, site):
    required = {"locality": {"policy": "require", "key": "node"}}
    balancer = site.machine.start_balancer(site.config(services=[placed(site, **required)]))
    hosts = {
        node: lab.host(f"on-{node}", *site.prefixes(20 + number), segment=site.segment)
        for number, node in enumerate(SERVERS)
    }
    with pytest.raises(ConnectionRefusedError):
        Tcp(hosts["red"], site.vips[0])
    for number, node in enumerate(SERVERS):
        applied = put_client(balancer, site, 20 + number, node)
        assert (applied["services_changed"], applied["tables_built"]) == (0, 0)
    for number, (node, host) in enumerate(hosts.items()):
        for vip, own in zip(site.vips, site.addresses(20 + number), strict=True):
            greetings = [Tcp(host, vip).greeting, Udp(host, vip).exchange()[0]]
            assert {(each.server, each.address) for each in greetings} == {(node, own)}

    # Red's server is replaced, and its client waits it out elsewhere.
    preferred = {"locality": {"policy": "prefer", "key": "node", "rehome": True}}
    balancer.put_service(placed(site, "green", **preferred))
    connection, datagrams = Tcp(hosts["red"], site.vips[0]), Udp(hosts["red"], site.vips[0])
    assert (connection.server, datagrams.ask()) == ("green", "green")
    balancer.put_service(placed(site, **preferred))
    vip = (site.vips[0], 80)
    leaving = explain(balancer, "udp", datagrams.socket.getsockname(), vip)
    assert (leaving["backend"], leaving["tracked"]) == ("red", False)
    assert "for green" in leaving["steps"]["entry"] and "not local" in leaving["steps"]["entry"]
    staying = explain(balancer, "tcp", connection.socket.getsockname(), vip)
    assert (staying["backend"], staying["tracked"]) == ("green", True)
    wait_for(lambda: datagrams.ask() == "red", "the UDP flow to come home")
    assert connection.echo(b"still here") == b"still here"
    assert Tcp(hosts["red"], site.vips[0]).server == "red"

    running = balancer.get("config")
    assert len(running["networks"][0]["clients"]) == 6
    assert running["services"][0]["locality"]["rehome"] is True
    assert balancer.apply(running)["generation"] == balancer.generation()
    for wrong in ({"network": "wan"}, {"network": site.segment, "delete": ["10.1.0.300/32"]}):
        assert balancer.request("PATCH", "clients", wrong)[0] == 400
    assert balancer.get("config") == running


def test_explain_follows_affinity_translation_and_the_next_hop(site):
    serve(site.servers["red"], site.addresses(11)[:1], 8080)
    ports = [{"protocol": "tcp", "port": 80, "target_port": 8080}]
    settings = {"mode": "full-nat", "affinity": "1h", "ports": ports}
    balancer = site.machine.start_balancer(site.config(services=[site.service("red", **settings)]))
    connection, vip = Tcp(site.client, site.vips[0]), (site.vips[0], 80)
    client, seen = connection.socket.getsockname(), connection.greeting
    absent = {"name": "absent", "addresses": site.addresses(99), "weight": 60000}
    service = site.service("red", **settings)
    balancer.put_service(service | {"backends": [*service["backends"], absent]})

    assert Tcp(site.client, site.vips[0]).server == "red"
    held = explain(balancer, "tcp", (client[0], 1), vip)
    assert (held["backend"], held["next_hop"]) == ("red", site.servers["red"].mac())
    assert "affinity" in held["reason"] and "got red" in held["steps"]["affinity"]
    assert explain(balancer, "tcp", client, vip)["nat_source"] == f"{seen.address}:{seen.port}"
    reply = explain(balancer, "tcp", (site.addresses(11)[0], 8080), (seen.address, seen.port))
    assert "{}:{}".format(*client) in reply["reason"]
    assert (reply["verdict"], reply["next_hop"]) == ("forwarded", site.client.mac())
    lost = explain(balancer, "tcp", ("10.1.0.77", 1), vip)
    assert (lost["backend"], lost["drop_reason"]) == ("absent", "unresolved")


def daemon_set(nodes):
    """Two pods a node, as during an update, and four clients."""

    def address(number):
        return f"10.{number >> 16}.{number >> 8 & 255}.{number & 255}"

    def on(number):
        return {NODE: f"node-{number % nodes}"}

    clients = [{"prefix": f"{address(n)}/32", "topology": on(n)} for n in range(4 * nodes)]
    pods = [
        {"name": f"a{n}", "mac": "02:00:00:00:01:01", "topology": on(n)} for n in range(2 * nodes)
    ]
    service = {
        "name": "agent",
        "vips": ["192.0.2.10"],
        "ports": [{"protocol": "tcp", "port": 80}],
        "backends": pods,
        "locality": {"policy": "require", "key": NODE},
    }
    return {"networks": [{"name": "lan", "clients": clients}], "services": [service]}


def test_a_daemon_set_takes_memory_in_proportion_to_its_nodes():
    ports = [{"name": "uplink", "device": "net_null0,no-rx=1"}]
    with Balancer({"connections": 1000, "huge_pages": False, "ports": ports}) as balancer:
        balancer.wait_until_ready()
        resident, sizes = balancer.kilobytes("RssAnon"), {}
        for nodes in (1250, 5000):
            assert balancer.apply(daemon_set(nodes))["tables_built"] == 1
            sizes[nodes] = balancer.get("status")["tables"]["table_bytes"]
        print(sizes, balancer.kilobytes("RssAnon") - resident)
        assert sizes[5000] < 4 * sizes[1250] and sizes[5000] < 5000 * 1024
        # A table for each node would take 320 MB.
        assert balancer.kilobytes("RssAnon") - resident < 64 * 1024
        last = explain(balancer, "tcp", ("10.0.19.135", 1), ("192.0.2.10", 80))
        assert last["backend"] in ("a4999", "a9999")
