"""A real Prometheus scrapes two balancers and the three roles, and answers the dashboard."""

import json
import tempfile
from contextlib import suppress

from rig import ROOT, echo, wait_for
from rig.health import check
from rig.kubernetes.objects import LOAD_BALANCER
from rig.peers import load_service
from rig.prometheus import ANY_PORT, Prometheus, documented, families, fetch, lint, listening

VARIABLES = {"$__rate_interval": "1m", "$instance": ".*", "$service": ".*"}
REPLICAS = ["10.78.0.2", "10.78.0.3"]


def dashboard_queries():
    text = (ROOT / "deploy/monitoring/dashboard.json").read_text()
    for variable, value in VARIABLES.items():
        text = text.replace(variable, value)
    dashboard = json.loads(text)
    for panel in dashboard["panels"]:
        yield from (target["expr"] for target in panel.get("targets", ()))
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            metric, label = variable["query"].removeprefix("label_values(")[:-1].split(", ")
            yield f'{metric}{{{label}!=""}}'


def start_replica(cluster, cleanup, address, key, **tables):
    machine = cluster.host(f"watched{address[-1]}", segment="watched")
    cluster.connect(machine, f"{address}/24", segment="watching")
    state = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="sidelane-", dir="/dev/shm"))
    config = {
        "huge_pages": False,
        "connections": 1000,
        "ports": [{"name": "eth0", "device": "eth0"}],
        "sync": {"listen": f"{address}:7946", "peers": REPLICAS, "secret_file": str(key)},
        **tables,
    }
    arguments = ["--metrics", f"{address}:0", "--state-dir", state]
    return cleanup.enter_context(machine.start_balancer(config, arguments=arguments))


def test_prometheus_has_what_the_manual_lists_and_the_dashboard_asks(
    cluster, controller, tenant, cleanup, tmp_path
):
    (key := tmp_path / "key").write_text(32 * "k")
    # One replica has an agent. The other has a file, with BGP and a health check.
    managed = start_replica(cluster, cleanup, REPLICAS[0], key)
    bgp = {"local_asn": 64512, "peers": [{"address": "10.77.0.1", "asn": 64513}]}
    network = {"name": "routed", "addresses": ["10.77.0.3/24"], "announce": "bgp", "bgp": bgp}
    checked = load_service([], health_check=check("ping"))
    checked |= {"limits": {"connections": 10}, "quota": {"name": "team", "connections": 10}}
    checked["backends"] = [{"addresses": ["10.77.0.11"]}]
    other = start_replica(
        cluster, cleanup, REPLICAS[1], key, networks=[network], services=[checked]
    )
    cluster.switch.add_addresses("watching", ["10.78.0.1/24"])

    tenant.network(vipPools=["10.77.0.96/28"])
    controller.process.stop()
    controller.process = controller.start_another(*ANY_PORT)
    agent = ["--network", tenant.name, "--address", "10.77.0.2/24", "--socket", managed.socket]
    node = ["--node-name", "empty", "--runtime-endpoint", tmp_path / "cri", "--state-dir", tmp_path]
    roles = [
        cleanup.enter_context(cluster.start_role(role, *flags, *ANY_PORT))
        for role, flags in (("agent", agent), ("node", node))
    ]
    targets = [listening(process) for process in (managed, other, controller.process, *roles)]
    prometheus = Prometheus(cluster.switch, targets)
    cleanup.enter_context(prometheus.process)

    tenant.ghost("web-0", "10.77.0.11")
    tenant.service("web", {**LOAD_BALANCER, "ports": [{"port": 80, "protocol": "UDP"}]})
    [vip] = tenant.wait_for_vips("web")
    server = cluster.host("watched-web", "10.77.0.11/24", segment="watched")
    server.accept_vips([vip])
    echo.serve(server, [vip])
    client = cluster.host("watched-ask", "10.77.0.10/24", segment="watched")
    echo.wait_for_answer(client, vip)

    waiting = [
        *dashboard_queries(),
        f'sidelane_backend_packets_total{{service_name="{tenant.name}/web",backend="web-0"}} > 0',
        "sidelane_table_entries > 0",
        "sidelane_held_addresses > 0",
        "sum(sidelane_peer_synced) == 2",
        'ALERTS{alertname="SidelaneReplicasDisagree"}',
        'ALERTS{alertname="SidelaneBgpSessionDown"}',
    ]

    def all_answered():
        waiting[:] = [query for query in waiting if not prometheus.query(query)]
        return not waiting

    with suppress(TimeoutError):
        wait_for(all_answered, "data for every query")
    assert waiting == []
    assert "the agent will undo" in managed.command("apply", managed.file).stderr
    served = {}
    for target in targets:
        scrape = fetch(cluster.switch, target)
        assert lint(scrape) == ""
        served |= families(scrape)
    assert served == documented()
