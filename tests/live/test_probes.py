"""What kubelet and an agent without root need of the process."""

import os
import re
import stat
import subprocess

import pytest

from rig import ROOT, binary, wait_for
from rig.threads import frozen

UNITS = sorted((ROOT / "deploy/systemd").glob("*.service"))


def start(site, config, *flags):
    """Gives the balancer, and a function that asks one of its probes."""
    balancer = site.machine.start_balancer(config, arguments=["--metrics", ":0", *flags])
    port = int(re.search(r"listening on http://\S+:(\d+)", balancer.log)[1])

    def probe(path):
        return site.machine.http_get(f"127.0.0.1:{port}", path)

    return balancer, probe


def test_it_is_ready_while_it_has_tables_and_a_link(site):
    site.machine.ip("link add outer up type veth peer far", "link set far up")
    ports = [{"name": "uplink", "device": "eth0", "relayed_from": "outer"}]
    balancer, probe = start(site, site.config(ports=ports, networks=[], services=[]))
    assert "port `uplink` has been given no network yet" in probe("/readyz")[1]
    balancer.apply({"networks": [site.network()]})
    wait_for(lambda: probe("/readyz") == (200, "ok\n"), "readiness")
    for interface in ("eth0", "far"):
        site.machine.ip(f"link set {interface} down")
        wait_for(lambda: "the link of port `uplink` is down" in probe("/readyz")[1], "the reason")
        assert (probe("/readyz")[0], probe("/livez")[0]) == (503, 200)
        site.machine.ip(f"link set {interface} up")
        wait_for(lambda: probe("/readyz")[0] == 200, "readiness")


def test_it_is_alive_while_its_workers_go_round(site):
    core = max(os.sched_getaffinity(0))
    balancer, probe = start(site, site.config(cores=[core]))
    with frozen(balancer, f"worker-{core}"):
        wait_for(lambda: "a worker is stuck" in probe("/readyz")[1], "the reason")
        wait_for(lambda: probe("/livez")[0] == 503, "the liveness probe to fail")
        assert probe("/livez")[1] == f"the worker on core {core} has made no progress for 10s\n"
    wait_for(lambda: probe("/livez") == probe("/readyz") == (200, "ok\n"), "both probes")


def test_a_group_can_be_let_in_to_the_socket(site):
    balancer, _ = start(site, site.config(), "--socket-group", "65532")
    found = os.stat(balancer.socket)
    assert (found.st_gid, stat.S_IMODE(found.st_mode)) == (65532, 0o660)


def test_an_address_that_is_taken_or_misspelt_is_refused(site):
    balancer, _ = start(site, site.config())
    taken = re.search(r"http://\S+(:\d+)", balancer.log)[1]
    for address, status, words in ((taken, 1, "choose another"), ("9464", 2, "127.0.0.1:9464")):
        flags = ["--metrics", address]
        refused = site.machine.start_balancer(site.config(), wait=False, arguments=flags)
        assert refused.wait() == status
        assert words in refused.log


@pytest.mark.parametrize("file", UNITS, ids=lambda it: it.stem)
def test_systemd_accepts_the_unit(tmp_path, file):
    text, unit = file.read_text(), tmp_path / file.name
    unit.write_text(text.replace("/usr/bin/sidelane", str(binary("sidelane"))))
    command = ["systemd-analyze", "verify", "--man=no", unit]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "sidelane" not in done.stderr, done.stderr
