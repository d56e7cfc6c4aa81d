"""The control plane's metrics follow what goes wrong, and its logs can be JSON."""

import json

from rig import wait_for
from rig.prometheus import ANY_PORT, fetch, listening, samples


def expect(cluster, role, name, holds):
    def values():
        return samples(fetch(cluster.switch, listening(role)), f"sidelane_control_{name}")

    wait_for(lambda: holds(sum(values())) and values(), f"the metric {name}")


def test_an_agent_shows_a_lost_dataplane_and_a_missing_network(cluster, tenant, cleanup):
    dataplane = cluster.start_dataplane(cluster.host("watched", segment="watched"))
    flags = [f"--network={tenant.name}", f"--socket={dataplane.socket}", "--log-format=json"]
    agent = cleanup.enter_context(cluster.start_role("agent", *ANY_PORT, *flags))
    expect(cluster, agent, "networks_left_out", lambda count: count == 1)
    tenant.network()
    expect(cluster, agent, "networks_left_out", lambda count: count == 0)
    expect(cluster, agent, "dataplane_configured", lambda is_so: is_so == 1)
    expect(cluster, agent, "push_seconds_count", lambda count: count > 0)
    dataplane.kill()
    expect(cluster, agent, "dataplane_configured", lambda is_so: is_so == 0)
    expect(cluster, agent, "push_errors_total", lambda count: count > 0)

    assert agent.stop() == 0
    lines = [json.loads(line) for line in agent.log.splitlines()]
    warnings = [line["message"] for line in lines if line["level"] == "WARN"]
    assert any(f"there is no ServiceNetwork {tenant.name}" in each for each in warnings)


def test_a_standby_does_not_lead_and_a_failing_watch_is_counted(cluster, controller, cleanup):
    controller.process.wait_for_log("leading")
    standby = cluster.start_role("controller", *ANY_PORT)
    expect(cluster, cleanup.enter_context(standby), "leader", lambda is_so: is_so == 0)
    # Nothing listens on that port.
    lost = cluster.start_role("agent", *ANY_PORT, "--network=lan", port=1)
    expect(cluster, cleanup.enter_context(lost), "watch_errors_total", lambda count: count > 0)
