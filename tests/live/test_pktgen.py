"""`sidelane pktgen` against a real balancer, whose own counters must agree with its report."""

import json
import signal
import subprocess

import pytest
from scapy.layers.inet import TCP, UDP
from scapy.layers.l2 import Ether
from scapy.layers.sctp import SCTP

from rig import PATIENCE, binary, wait_for
from rig.balancer import Balancer
from rig.peers import load_config, load_service, memif
from rig.process import Process

MAC = "02:00:00:00:00:02"
# Fewer than any ring holds, so that nothing is lost however late a process runs.
COUNT = 200


def command(device, line):
    """Times that `line` leaves out are long enough for a busy machine."""
    times = [name for name in ("--wait", "--duration", "--linger") if name not in line]
    options = [f"{name}={PATIENCE:g}s" for name in times]
    return [binary("sidelane"), "pktgen", "--no-huge", "--device", device, *options, *line.split()]


def pktgen(device, line, status=0):
    done = subprocess.run(command(device, line), capture_output=True, text=True, timeout=90)
    assert done.returncode == status, done.stderr
    return done


def report(device, line):
    return json.loads(pktgen(device, f"{line} --json").stdout)


def service(number, mode):
    """At port `number`, on three backends that nobody but the generator answers for."""
    return {
        "name": mode,
        "mode": mode,
        "vips": ["192.0.2.1", "2001:db8::1"],
        "ports": [{"protocol": protocol, "port": number} for protocol in ("tcp", "udp", "sctp")],
        "backends": [{"addresses": [f"10.1.0.{n}", f"fd00:1::{n}"]} for n in (11, 12, 13)],
    }


def three_backends(device, modes, **network):
    network = {"name": "lan", "addresses": ["10.1.0.2/24", "fd00:1::2/64"], **network}
    services = [service(number, mode) for number, mode in enumerate(modes, 1)]
    ports = [{"name": "a", "device": device}]
    return load_config("", ports=ports, networks=[network], services=services)


def agrees(balancer, mode, device, protocol, vip, more=""):
    prefix = "fd00:1::" if "[" in vip else "10.1.0."
    backends = [f"{prefix}{n}" for n in (11, 12, 13)]
    line = f"{protocol} {vip} --backends {','.join(backends)} --flows 60 --count {COUNT} {more}"
    found = report(device, line)
    assert (found["sent"], found["received"], found["lost"], found["moved"]) == (COUNT, COUNT, 0, 0)
    assert [row["address"] for row in found["backends"]] == backends
    assert sum(row["flows"] for row in found["backends"]) == 60
    counted = [row["packets"] for row in balancer.get("backends") if row["service"] == mode]
    assert [row["packets"] for row in found["backends"]] == counted
    latency = list(found["latency"].values())
    assert latency == sorted(latency) and 0 < latency[0] <= latency[-1] < PATIENCE * 1e6


def test_each_protocol_family_and_mode_is_measured_over_memif(socket_path):
    cases = [
        ("dsr", "udp", "[2001:db8::1]", "--size 301"),
        ("ipip", "sctp", "192.0.2.1", "--size mix"),
        ("gue", "udp", "192.0.2.1", ""),
        ("dnat", "tcp", "[2001:db8::1]", "--rate max"),
        ("full-nat", "sctp", "[2001:db8::1]", ""),
    ]
    modes = [mode for mode, *_ in cases]
    with Balancer(three_backends(memif(socket_path, "server"), modes)) as balancer:
        balancer.wait_until_ready()
        for number, (mode, protocol, vip, more) in enumerate(cases, 1):
            balancer.wait_for_link(up=False)
            agrees(balancer, mode, memif(socket_path, "client"), protocol, f"{vip}:{number}", more)


def test_virtio_user_with_a_vlan(socket_path):
    with Balancer(three_backends(f"net_vhost0,iface={socket_path}", ["full-nat"], vlan=7)) as it:
        it.wait_until_ready()
        agrees(
            it, "full-nat", f"net_virtio_user0,path={socket_path}", "tcp", "192.0.2.1:1", "--vlan 7"
        )


def test_a_switch_brings_back_the_frames_of_the_backends_that_it_stands_in_for(lab):
    balancer = lab.host("balancer").start_balancer(three_backends("eth0", ["dsr"]))
    with lab.host("generator").entered():
        agrees(balancer, "dsr", "eth0", "tcp", "192.0.2.1:1")


@pytest.mark.parametrize(
    ("line", "layer", "lengths"),
    [
        ("tcp 192.0.2.1:80 --size 333", TCP, [64] * 2 + [333] * 12),
        ("udp [2001:db8::1]:80 --size mix", UDP, [74] * 9 + [570] * 4 + [1400]),
        ("sctp 192.0.2.1:80", SCTP, [74] * 12 + [82] * 2),
    ],
)
def test_frames_are_as_asked_for_and_are_lost_without_a_balancer(lab, line, layer, lengths):
    generator, wire = lab.host("generator"), lab.host("wire")
    tap = wire.tap()
    with generator.entered():
        done = pktgen("eth0", f"{line} --mac {MAC} --flows 2 --count 14 --linger 1ms")
    assert "lost      14 (100.000%)" in done.stdout and "nothing came back" in done.stderr

    frames = [Ether(tap.recv(2000)) for _ in lengths]
    assert sorted(map(len, frames)) == lengths
    assert {(it.src, it.dst, it[layer].dport) for it in frames} == {(generator.mac(), MAC, 80)}
    assert len({(it.payload.src, it[layer].sport) for it in frames}) == 2
    for frame in frames:
        again = frame.copy()
        del again[layer].chksum
        assert Ether(bytes(again))[layer].chksum == frame[layer].chksum


def test_it_stops_by_itself_keeps_under_its_rate_and_counts_refusals(socket_path):
    config = load_config(memif(socket_path, "client"), services=[load_service([])])
    with Balancer(config) as balancer:
        balancer.wait_until_ready()
        line = f"udp 192.0.2.1:80 --mac {MAC} --rate 100 --duration 500ms --linger 1s"
        found = report(memif(socket_path, "server"), line)
    assert found["seconds"] >= 0.5 and 0 < found["sent"] <= 50
    assert (found["lost"], found["latency"], found["backends"]) == (found["sent"], None, [])
    assert 0 < found["answered"] <= found["sent"]


def test_a_signal_ends_it_with_a_report_even_after_the_balancer_has_died(socket_path):
    line = f"udp 192.0.2.1:80 --mac {MAC} --rate 1k --duration 2m --linger 2m"
    with (
        Balancer(load_config(memif(socket_path, "client"))) as balancer,
        Process(command(memif(socket_path, "server"), line)) as generator,
    ):
        balancer.wait_until_ready()
        wait_for(lambda: balancer.totals()["forwarded"] > 200, "traffic")
        balancer.kill()
        generator.wait_for_log("link down")
        assert generator.stop(signal.SIGINT) == 0
        assert "p99.9" in generator.log and "02:00:00:01:00:07" in generator.log
    assert not socket_path.exists()


def test_it_gives_up_on_a_link_or_a_vip_that_is_not_there(lab, socket_path):
    line = "udp 192.0.2.1:80 --wait 1ms"
    assert "link did not come up" in pktgen(memif(socket_path, "client"), line, status=1).stderr
    with lab.host("generator").entered():
        assert "nobody answered ARP" in pktgen("eth0", line, status=1).stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("udp", "<VIP:PORT>"),
        ("udp 224.0.0.1:80", "unicast"),
        ("udp 192.0.2.1:80 --mac ff:ff:ff:ff:ff:ff", "unicast"),
        ("udp 192.0.2.1:80 --duration 0s", "above 0"),
        ("udp 192.0.2.1:80 --duration 1year", "up to 24h"),
        ("udp 192.0.2.1:80 --rate NaN", "10k"),
        ("udp 192.0.2.1:80 --size 63", "from 64"),
        ("udp 192.0.2.1:80 --size 1515", "raise --mtu"),
        ("udp 192.0.2.1:80 --core 99999", "choose among"),
        ("udp 192.0.2.1:80 --backends 192.0.2.1", "own addresses"),
    ],
)
def test_a_job_that_cannot_be_is_refused(socket_path, line, words):
    assert words in pktgen(memif(socket_path, "client"), line, status=2).stderr
