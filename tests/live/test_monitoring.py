"""The dataplane's metrics and logs, and the listing of connections. The Kubernetes tests have
Prometheus itself, with both programs."""

import http.client
import json
import os
import re
import socket
import subprocess
import time
from contextlib import closing
from pathlib import Path

from rig import ROOT, binary, wait_for
from rig.echo import Udp
from rig.health import check
from rig.peers import Load, load_config, load_service, memif
from rig.prometheus import ANY_PORT, RULES, documented, families, fetch, lint, listening, samples

ODD = 'a"} 1 \\n é <b>\u202e'


def test_every_alert_rule_has_a_test_and_passes_it():
    tests = ROOT / "tests/monitoring/alerts.yaml"
    done = subprocess.run(["promtool", "test", "rules", tests], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    lines = RULES.read_text().splitlines()
    for alert in (line.split()[-1] for line in lines if "- alert:" in line):
        assert f"alertname: {alert}\n" in tests.read_text()
        assert f"`{alert}`" in (ROOT / "docs/reference/metrics.md").read_text()
    assert set(re.findall(r"sidelane_\w+", RULES.read_text())) <= documented().keys()


def test_metrics_count_traffic_keep_names_as_text_and_are_bounded(site):
    def apply(*services):
        balancer.apply({"networks": [site.network()], "services": services})
        return fetch(site.machine, address)

    balancer = site.machine.start_balancer(site.config(), arguments=ANY_PORT)
    address = listening(balancer)
    apply(site.service(name=ODD, health_check=check("ping")))
    for _ in range(30):
        Udp(site.client, site.vips[0]).ask()
    scrape = fetch(site.machine, address)
    assert lint(scrape) == ""
    assert families(scrape).items() <= documented().items()
    assert f"service_name={json.dumps(ODD, ensure_ascii=False)}}} 30" in scrape
    assert sum(samples(scrape, "sidelane_backend_packets_total")) == 30
    assert samples(scrape, "sidelane_forwarded_packets_total") == [30]

    scrape = apply(site.service("red", name=ODD))
    assert 'backend="green"' not in scrape
    assert samples(scrape, "sidelane_service_packets_total") == [30]

    def ownership():
        scrape = fetch(site.machine, address)
        return [samples(scrape, f"sidelane_{it}_addresses") for it in ("held", "unowned")]

    wait_for(lambda: ownership() == [[2], [0]], "it to own its VIPs")
    balancer.call("PUT", "forwarding", {"running": False})
    wait_for(lambda: ownership() == [[0], [2]], "a stopped balancer to give up its VIPs")

    many = [{"name": f"b{n}", "mac": "02:00:00:00:00:09", "weight": 0} for n in range(4001)]
    scrape = apply(site.service(), load_service([]) | {"name": "big", "backends": many})
    assert len(samples(scrape, "sidelane_backend_packets_total")) == 4000
    assert sorted(samples(scrape, "sidelane_metrics_omitted")) == [0, 4]
    assert sorted(samples(scrape, "sidelane_service_backends")) == [3, 4001]


def test_json_logs_keep_names_and_limit_each_kind_of_message(site):
    # Nobody has these MACs, so each fails its check and says so.
    backends = [{"name": f"{ODD}{n}", "mac": f"02:00:00:00:09:{n:02x}"} for n in range(250)]
    service = site.service(backends=backends, health_check=check("ping", fall=1))
    flags = [*ANY_PORT, "--log-format", "json"]
    balancer = site.machine.start_balancer(site.config(services=[service]), arguments=flags)
    balancer.wait_for_log("were left out")
    lines = [json.loads(line) for line in balancer.log.splitlines()]
    assert all({"timestamp", "level", "message"} <= line.keys() for line in lines)
    failures = [line["backend"] for line in lines if "backend" in line]
    assert len(failures) == 100
    assert set(failures) <= {backend["name"] for backend in backends}
    assert [line["count"] for line in lines if "count" in line] == [150]
    assert any("fails open" in line["message"] for line in lines)
    scrape = fetch(site.machine, listening(balancer))
    assert samples(scrape, "sidelane_log_messages_suppressed_total") == [150]


def test_text_logs_let_no_input_start_a_line_or_steer_the_terminal(site):
    balancer = site.machine.start_balancer(site.config())
    balancer.reload(site.config(**{"x\n2030-01-01 ERROR forged \x1b[2J\u202e": 1}))
    assert "forged" in balancer.log
    assert not any(part in balancer.log for part in ("\n2030", "\x1b", "\u202e"))


def test_a_listing_streams_and_a_stalled_reader_holds_nothing_up(lab, socket_path):
    """$SIDELANE_FLOWS gives it another size, and `-s` shows what it measured."""
    flows = int(os.environ.get("SIDELANE_FLOWS", 100_000))
    machine = lab.host("balancer")
    with Load(socket_path, "--flows", str(flows), "--mpps", str(flows / 1e7)) as load:
        load.wait_for_log("listening")
        config = load_config(memif(socket_path, "client"), connections=3 * flows)
        balancer = machine.start_balancer(config)
        load.wait_for_log("measuring")
        before = balancer.kilobytes("RssAnon")

        with closing(http.client.HTTPConnection("sidelane")) as stalled:
            stalled.sock = socket.socket(socket.AF_UNIX)
            stalled.sock.connect(str(balancer.socket))
            stalled.request("GET", "/v1/connections")
            listing = stalled.getresponse()
            assert json.loads(listing.readline())["service"] == "load"
            balancer.put_service(load_service(range(9)))
            balancer.wait_for_traffic(500)

            start, lines, peaks = time.monotonic(), 0, {"balancer": 0, "command": 0}
            command = [binary("sidelane"), "show", "connections", "--socket", balancer.socket]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as show:
                while part := show.stdout.read(1 << 18):
                    lines += part.count(b"\n")
                    peaks["balancer"] = max(
                        peaks["balancer"], balancer.kilobytes("RssAnon") - before
                    )
                    # One that has ended has no such line.
                    status = Path(f"/proc/{show.pid}/status").read_text()
                    own = map(int, re.findall(r"RssAnon:\s+(\d+)", status))
                    peaks["command"] = max(peaks["command"], *own, 0)
            seconds = time.monotonic() - start
        outcome = load.finish()
    print(f"{lines - 1} rows in {seconds:.1f} s, with at most these kilobytes: {peaks}\n{outcome}")
    assert show.returncode == 0
    # A few flows may have found no room.
    assert 0 <= flows - (lines - 1) <= flows // 20_000
    # Even at the least size, the rows are 17 MB of JSON.
    assert max(peaks.values()) < 8000
    assert (outcome["bad"], balancer.totals()["dropped"]) == (0, 0)
    assert outcome["moved"] <= flows - (lines - 1)
