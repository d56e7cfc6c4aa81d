"""`sidelane doctor` where no card is needed. `test_vfio.py` has the rest."""

import json
import os
import re
import subprocess

from rig import PATIENCE, binary


def doctor(host, config, under=()):
    with host.entered():
        done = subprocess.run(
            [*under, binary("sidelane"), "doctor", "--json", "--config", "-"],
            input=json.dumps(config),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
    return done.returncode, json.loads(done.stdout)


def failures(findings):
    return {it["check"]: it for it in findings if it["level"] == "failure"}


def test_offloads_are_warned_of_only_where_they_lose_traffic(site):
    site.machine.ip("link add sibling link eth0 up type macvlan mode bridge")

    def offloads(device):
        findings = doctor(site.machine, site.config(device))[1]
        return [(it["level"], it.get("remedy")) for it in findings if it["check"] == "offloads"]

    assert offloads("net_af_xdp0,iface=eth0") == [("ok", None)]
    assert offloads("net_af_xdp0,iface=sibling") == [
        ("warning", "write `device: sibling` for AF_PACKET")
    ]
    kernel = [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]]
    old = ("warning", "use Linux 6.2 or later, if they do")
    assert offloads("eth0") == [("ok", None) if kernel >= [6, 2] else old]


def test_every_fault_is_found_in_one_go(site):
    first, last = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
    ports = [{"name": "uplink", "device": "eth9"}, {"name": "card", "device": "ffff:ff:1f.7"}]
    config = {"cores": [first], "ports": ports}
    status, findings = doctor(site.machine, config, ["taskset", "-c", str(last)])
    assert (status, set(failures(findings))) == (1, {"cpuset", "device", "driver"})
    assert f"choose among {last}" in failures(findings)["cpuset"]["remedy"]


def test_a_start_without_net_admin_says_what_doctor_says(site):
    confined = ["setpriv", "--bounding-set=-net_admin"]
    fault = failures(doctor(site.machine, site.config(), confined)[1])["permissions"]
    assert fault["remedy"] == "grant CAP_NET_ADMIN"
    balancer = site.machine.start_balancer(site.config(), confined, wait=False)
    assert balancer.wait() == 1
    assert balancer.log.endswith(f"error: port `uplink`: {fault['message']}; {fault['remedy']}\n")


def test_a_start_fails_for_locked_memory_exactly_when_doctor_says_so(site):
    def limited(mebibytes):
        return ["prlimit", f"--memlock={mebibytes << 20}", "setpriv", "--bounding-set=-ipc_lock"]

    config = site.config(cores=[max(os.sched_getaffinity(0))])
    fault = failures(doctor(site.machine, config, limited(3))[1])["memlock"]
    balancer = site.machine.start_balancer(config, limited(3), wait=False)
    assert balancer.wait() == 1
    assert balancer.log.endswith(f"error: {fault['message']}; {fault['remedy']}\n")

    assert doctor(site.machine, config, limited(4))[0] == 0
    site.machine.start_balancer(config, limited(4))
