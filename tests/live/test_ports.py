"""Every kind of port carries kernel traffic, waits for a late peer and outlives a dead one."""

import os
import random
import socket
import sys

import pytest

from rig import PATIENCE, ROOT, huge_pages, wait_for
from rig.balancer import Balancer
from rig.echo import Tcp, Udp, wait_for_answer
from rig.peers import Load, load_config, load_service, memif, patch_panel
from rig.process import Process

MEMIF = "net_memif0,socket={0},socket-abstract=no"
# Ours, and the peer's.
PAIRS = {
    "memif-server": (f"{MEMIF},role=server", f"{MEMIF},role=client"),
    "memif-client": (f"{MEMIF},role=client", f"{MEMIF},role=server"),
    "memif-zero-copy": (f"{MEMIF},role=client,zero-copy=yes", f"{MEMIF},role=server"),
    "virtio-user-client": ("net_virtio_user0,path={0}", "net_vhost0,iface={0}"),
    "virtio-user-server": ("net_virtio_user0,path={0},server=1", "net_vhost0,iface={0},client=1"),
    "vhost-server": ("net_vhost0,iface={0}", "net_virtio_user0,path={0}"),
    "vhost-client": ("net_vhost0,iface={0},client=1", "net_virtio_user0,path={0},server=1"),
}
DATA = random.Random(1).randbytes(300_000)
KILLS = 100


def carries_traffic(site):
    for vip in site.vips:
        wait_for_answer(site.client, vip)
        assert Tcp(site.client, vip).echo(DATA) == DATA
        assert Udp(site.client, vip).exchange(b"hello")[1] == b"hello"
    return True


@pytest.mark.parametrize(
    ("pair", "huge"),
    [(pair, False) for pair in PAIRS] + [("memif-zero-copy", True), ("virtio-user-client", True)],
)
def test_a_peer_may_start_late_die_and_return(site, socket_path, pair, huge):
    ours, theirs = (device.format(socket_path) for device in PAIRS[pair])
    if huge:
        huge_pages.reserve()
    balancer = site.machine.start_balancer(site.config(ours, huge_pages=huge))
    assert not balancer.port()["link_up"]

    peer = patch_panel(site.machine, theirs)
    balancer.wait_for_link()
    assert carries_traffic(site)
    connection = Tcp(site.client, site.vips[0])
    before = balancer.port()

    peer.kill()
    balancer.wait_for_link(up=False)
    if not pair.endswith("server"):
        socket_path.unlink()
    peer = patch_panel(site.machine, theirs)
    balancer.wait_for_link()
    assert carries_traffic(site)
    assert connection.echo(b"still here") == b"still here"
    after = balancer.port()
    assert after["mac"] == before["mac"]
    assert after["rx_packets"] > before["rx_packets"] > 0
    assert balancer.stop() == 0


@pytest.mark.parametrize("pair", ["memif-server", "virtio-user-server", "vhost-server"])
def test_a_listener_replaces_a_stale_socket_and_removes_its_own(socket_path, pair):
    config = {"ports": [{"name": "a", "device": PAIRS[pair][0].format(socket_path)}]}
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(socket_path))
    with Balancer(config) as balancer:
        balancer.wait_until_ready()
        with Balancer(config) as second:
            assert second.wait() == 1
            assert "another process is listening" in second.log
        assert balancer.stop() == 0
    assert not socket_path.exists()


@pytest.mark.parametrize(
    ("pair", "queues"), [("memif-server", 1), ("memif-client", 1), ("memif-zero-copy", 2)]
)
def test_two_workers_use_as_many_memif_queues_as_the_peer_has(site, socket_path, pair, queues):
    ours, theirs = (device.format(socket_path) for device in PAIRS[pair])
    cores = sorted(os.sched_getaffinity(0))[:2]
    balancer = site.machine.start_balancer(site.config(ours, cores=cores))
    patch_panel(site.machine, theirs, queues)
    balancer.wait_for_link()
    assert carries_traffic(site)
    for _ in range(30):
        Udp(site.client, site.vips[0]).ask()
    assert balancer.port()["queues"] == queues
    assert sum(row["packets"] > 0 for row in balancer.get("status")["workers"]) == 2


def test_the_log_says_why_a_memif_server_refuses(lab, socket_path):
    host = lab.host("machine")
    patch_panel(host, memif(socket_path, "server", "secret=right"))
    balancer = host.start_balancer(load_config(memif(socket_path, "client", "secret=wrong")))
    balancer.wait_for_log("Incorrect secret")
    assert not balancer.port()["link_up"]


def test_af_xdp_carries_traffic(site):
    balancer = site.machine.start_balancer(site.config("net_af_xdp0,iface=eth0"))
    assert carries_traffic(site)
    assert balancer.port()["driver"] == "net_af_xdp"
    assert balancer.stop() == 0
    assert "xdp" not in site.machine.ip("link show eth0")


def descriptors(process):
    return len(os.listdir(f"/proc/{process.pid}/fd"))


@pytest.mark.parametrize(
    "role", ["server", "client", pytest.param("client,zero-copy=yes", marks=pytest.mark.full)]
)
@pytest.mark.parametrize("kills", [25, pytest.param(KILLS, marks=pytest.mark.full)])
def test_memif_survives_many_kills_of_its_peer_under_load(socket_path, role, kills):
    def start_peer():
        if role == "server":
            return Process([sys.executable, "-IS", ROOT / "tests/rig/memif_client.py", socket_path])
        return Load(socket_path, "--flows", "256")

    with Balancer(load_config(memif(socket_path, role))) as balancer:
        balancer.wait_until_ready()
        for kill in range(kills):
            with start_peer():
                balancer.wait_for_traffic(3000)
            balancer.wait_for_link(up=False)
            if kill == 5:
                early = descriptors(balancer), balancer.kilobytes("VmRSS")
        assert balancer.port()["link_ups"] == kills
        assert descriptors(balancer) <= early[0] + 2
        assert balancer.kilobytes("VmRSS") <= early[1] + 1024

        if role != "server":
            with Load(socket_path, "--flows", "256") as load:
                load.wait_for_log("measuring")
                balancer.wait_for_traffic(20_000)
                report = load.finish()
            assert (report["lost"], report["bad"]) == (0, 0), report
        assert balancer.stop() == 0


def test_a_vhost_server_that_keeps_hanging_up_costs_no_descriptors(socket_path):
    config = {"ports": [{"name": "a", "device": f"net_virtio_user0,path={socket_path}"}]}
    with socket.socket(socket.AF_UNIX) as server, Balancer(config) as balancer:
        balancer.wait_until_ready()
        before = descriptors(balancer)
        server.settimeout(PATIENCE)
        server.bind(str(socket_path))
        server.listen()
        for _ in range(20):
            server.accept()[0].close()
        assert descriptors(balancer) <= before + 2


def test_a_memif_server_survives_clients_that_die_before_its_greeting(socket_path):
    with Balancer(load_config(memif(socket_path, "server"))) as balancer:
        balancer.wait_until_ready()
        for _ in range(KILLS):
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
                client.connect(str(socket_path))
        with Process([sys.executable, ROOT / "tests/rig/memif_client.py", socket_path]):
            wait_for(lambda: balancer.totals()["forwarded"], "traffic")


@pytest.mark.full
def test_a_zero_copy_port_keeps_its_buffers_while_their_pool_is_reclaimed(socket_path):
    """The two ports share it. It would run dry if twenty peers' rings were lost."""
    other = socket_path.with_name("other.sock")
    config = load_config(memif(socket_path, "client,zero-copy=yes"))
    device = config["ports"][0]["device"].replace("memif0", "memif1")
    config["ports"].append({"name": "other", "device": device.replace("port.sock", other.name)})
    names = [port["name"] for port in config["ports"]]
    config["networks"] = [{"name": name, "port": name, "announce": "none"} for name in names]
    config["services"] = [load_service(range(8), name=name, network=name) for name in names]
    with Balancer(config) as balancer, Load(socket_path, "--flows", "256") as steady:
        steady.wait_for_log("measuring")
        for _ in range(20):
            goal = balancer.port(1)["tx_packets"] + 1000
            with Load(other, "--flows", "256"):
                wait_for(lambda goal=goal: balancer.port(1)["tx_packets"] > goal, "traffic")
            balancer.wait_for_link(up=False, index=1)
        report = steady.finish()
        assert (report["lost"], report["bad"], report["moved"]) == (0, 0, 0), report
        assert balancer.stop() == 0
