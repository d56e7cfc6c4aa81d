"""sidelane on vfio-pci in one emulated guest, with the clients and servers outside it.

The guest is slow to boot and DPDK to start in it, so the tests share both and go in order.
"""

import json
import random
import socket
import tempfile
from pathlib import Path

import pytest
from scapy.arch.linux import L2Socket
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Dot1Q, Ether
from scapy.layers.sctp import SCTP, SCTPChunkInit

from rig import binary, cards, wait_for
from rig.balancer import Balancer
from rig.cards import PF, VF_MACS, VFS, VIRTIO, Cards
from rig.echo import Tcp, wait_for_answer
from rig.guest import PATIENCE
from rig.lab import Lab
from rig.peers import patch_panel
from rig.site import Site

pytestmark = pytest.mark.full

DATA = random.Random(1).randbytes(100_000)
SENDER, BACKEND, TAGGED_VIP = "02:00:00:00:00:77", "02:00:00:00:00:88", "192.0.2.1"
VARIABLE = "PCIDEVICE_EXAMPLE_COM_VF"
PORTS = [
    {"name": "virtio", "device": VIRTIO},
    {"name": "vf0", "device": f"${VARIABLE}"},
    {"name": "vf1", "device": VFS[1]},
]


@pytest.fixture(scope="module")
def sites():
    """One on the virtio card's link, and one on the igb's."""
    with Lab() as lab:
        yield Site(lab, 1), Site(lab, 2)


@pytest.fixture(scope="module")
def guest(sites):
    lab = sites[0].lab
    path = Path(lab.enter_context(tempfile.TemporaryDirectory()), "vhost")
    patch_panel(sites[0].machine, f"net_vhost0,iface={path},iommu-support=1")
    wait_for(path.exists, "the vhost socket")
    guest = Cards(lab.switch, path)
    lab.switch.ip(f"link set igb master {sites[1].segment}")
    return guest


@pytest.fixture(scope="module")
def sidelane(guest):
    def sidelane(*arguments, under=()):
        return guest.call(cards.run, *under, str(binary("sidelane")), *map(str, arguments))

    return sidelane


@pytest.fixture(scope="module")
def config(sites):
    tagged = {"vlan": 100, "announce": "none"}
    return {
        "huge_pages": True,
        "connections": 10_000,
        "cores": [0, 1],
        "ports": PORTS,
        "networks": [
            sites[0].network(port="virtio"),
            sites[1].network(port="vf0"),
            {"name": "tagged-virtio", "port": "virtio", **tagged},
            {"name": "tagged-vf1", "port": "vf1", **tagged},
        ],
        "services": [
            *(site.service() for site in sites),
            *(
                {
                    "name": network,
                    "network": network,
                    "vips": [TAGGED_VIP],
                    "ports": [{"protocol": it, "port": 80} for it in ("udp", "sctp")],
                    "backends": [{"name": "only", "mac": BACKEND}],
                }
                for network in ("tagged-virtio", "tagged-vf1")
            ),
        ],
    }


@pytest.fixture(scope="module")
def balancer(guest, sidelane, config):
    """With the one capability that a pod needs for vfio."""
    assert sidelane("bind", VIRTIO, *VFS)[0] == 0
    confined = ["env", f"{VARIABLE}={VFS[0]}", "setpriv", "--bounding-set=-all,+ipc_lock"]
    balancer = guest.call(Balancer, config, confined)
    wait_for(lambda: balancer.check_alive() or "forwarding" in balancer.log, "the start", PATIENCE)
    yield balancer
    print(balancer.log)


def findings(sidelane, *arguments, under=()):
    status, output, _ = sidelane("doctor", "--json", *arguments, under=under)
    return status, [
        (it["level"], it["check"], it["message"], it["remedy"]) for it in json.loads(output)
    ]


def test_a_failed_start_says_what_doctor_says(guest, sidelane):
    status, found = findings(sidelane, VIRTIO)
    [(_, check, message, remedy)] = [it for it in found if it[0] == "failure"]
    assert (status, check, remedy) == (1, "driver", f"run `sidelane bind {VIRTIO}`")

    balancer = guest.call(Balancer, {"ports": PORTS[:1]})
    assert balancer.wait() == 1
    assert balancer.log == f"error: port `virtio`: {message}; {remedy}\n"


def test_bind_spares_what_the_machine_depends_on(guest, sidelane):
    name = guest.call(cards.interface, VIRTIO)
    guest.ip("link add br0 up type bridge", f"link set {name} master br0")
    guest.ip("route add default dev br0 table 7")
    for device, words in [(name, "route `default dev br0`"), (PF, "has 2 VFs")]:
        status, _, error = sidelane("bind", VFS[0], device)
        assert (status, words in error) == (1, True), error
    assert [guest.call(cards.driver, it) for it in (VFS[0], VIRTIO, PF)] == [
        None,
        "virtio-pci",
        "igb",
    ]

    guest.ip("link delete br0")
    moves = json.loads(sidelane("bind", "--json", name, *VFS)[1])
    assert moves[0] == {"device": VIRTIO, "from": "virtio-pci", "to": "vfio-pci"}
    assert {guest.call(cards.driver, it) for it in (VIRTIO, *VFS)} == {"vfio-pci"}


def test_doctor_reads_the_vfs_settings_and_the_processs_limits(guest, sidelane, tmp_path):
    file = tmp_path / "own-mac.json"
    network = {"name": "n", "mac": "02:00:00:00:00:99"}
    file.write_text(json.dumps({"ports": PORTS[2:], "networks": [network]}))
    status, found = findings(sidelane, "--config", file)
    assert status == 0
    assert [remedy for level, check, _, remedy in found if (level, check) == ("warning", "vf")] == [
        f"remove `mac`, or run `ip link set {guest.pf} vf 1 {setting}`"
        for setting in ("spoofchk off", "trust on")
    ]

    status, found = findings(sidelane, VFS[1], under=["setpriv", "--bounding-set=-all"])
    assert (status, [it[1] for it in found if it[0] == "failure"]) == (1, ["memlock"])


def test_a_start_is_refused_beyond_the_cgroups_huge_page_limit(guest):
    under = guest.call(cards.limit_huge_pages, 16)
    balancer = guest.call(Balancer, {"huge_pages": True, "ports": PORTS[:1]}, under)
    assert balancer.wait() == 1
    assert "the cgroup's limit leaves 16 MiB; raise the pod's hugepages-2Mi limit" in balancer.log


def test_buffers_are_on_the_cards_node(guest, balancer):
    assert [port["numa_node"] for port in balancer.get("ports")] == [None, 1, 1]
    # DPDK's own memory and the virtio card's pool are on node 0, and take less than two pools.
    free = guest.call(cards.free_huge_pages)
    assert free[1] < free[0] and free[1] <= 80 - 36, free
    assert "the card is on node 1, but the workers on CPU 0 are not" in balancer.log


@pytest.mark.parametrize("card", [0, 1], ids=["virtio", "vf"])
def test_both_workers_carry_kernel_traffic_of_both_families(sites, balancer, card):
    site = sites[card]
    balancer.wait_for_link(index=card)
    for vip in site.vips:
        wait_for_answer(site.client, vip)
        assert Tcp(site.client, vip).echo(DATA) == DATA
    port = balancer.port(card)
    driver, queues = [("net_virtio", 1), ("net_e1000_igb_vf", 2)][card]
    assert (port["driver"], port["queues"], port["rss"]) == (driver, queues, "software")

    before = balancer.get("status")["workers"]
    # The emulated cards lose a frame now and then.
    assert {wait_for_answer(site.client, site.vips[0]) for _ in range(60)} == set(site.servers)
    after = balancer.get("status")["workers"]
    assert all(
        new["packets"] >= old["packets"] + 10 for old, new in zip(before, after, strict=True)
    )


def wire(host, interface):
    """A socket for whole frames, which puts back the tags that the kernel takes off."""
    with host.entered():
        return host.cleanup.enter_context(L2Socket(interface, promisc=False))


def exchange(site, mac, payload):
    """Sends a frame on VLAN 100 until it comes back for the backend."""
    link = wire(site.client, "eth0")
    frame = (
        Ether(src=SENDER, dst=mac)
        / Dot1Q(vlan=100)
        / IP(src="198.18.0.1", dst=TAGGED_VIP)
        / payload
    )

    def attempt():
        link.send(frame)
        return link.sniff(count=1, timeout=0.5, lfilter=lambda it: it.dst == BACKEND)

    [forwarded] = wait_for(attempt, "the tagged frame")
    assert (forwarded.src, bytes(forwarded)[12:]) == (mac, bytes(frame)[12:])
    return True


@pytest.mark.parametrize(("site", "port"), [(0, 0), (1, 2)], ids=["virtio", "vf"])
def test_tagged_frames_pass_the_cards_filter_and_keep_their_tags(sites, balancer, site, port):
    init = SCTP(sport=38412, dport=80) / SCTPChunkInit(init_tag=1, n_out_streams=1, n_in_streams=1)
    assert exchange(sites[site], balancer.port(port)["mac"], init)


def test_an_untrusted_vf_finds_new_ipv6_vips_and_sends_only_as_itself(sites, balancer):
    site = sites[1]
    tap = site.lab.switch.tap("igb")
    vip = site.addresses(200)[1]
    vips = [*site.vips, vip]
    balancer.put_service(site.service(vips=vips, mode="full-nat"))
    tap.setblocking(False)
    # Announcements don't make entries, so the client has to ask the VIP's multicast group.
    site.client.run("ping", "-c", "1", "-w", "20", vip)
    balancer.put_service(site.service())

    sources = set()
    with pytest.raises(BlockingIOError):
        while True:
            frame, (_, _, direction, *_) = tap.recvfrom(2048)
            if direction != socket.PACKET_OUTGOING:
                sources.add(Ether(frame).src)
    assert VF_MACS[0] in sources and sources <= set(VF_MACS)


def test_a_mac_that_a_vf_may_not_use_is_warned_of(balancer, config):
    *others, last = config["networks"]
    balancer.apply({**config, "networks": [*others, {**last, "mac": "02:00:00:00:00:99"}]})
    balancer.wait_for_log("trust on spoofchk off")
    balancer.apply(config)


def test_connections_outlast_a_pulled_cable(guest, sites, balancer):
    connections = [Tcp(site.client, site.vips[0]) for site in sites]
    assert [port["resets"] for port in balancer.get("ports")] == [0, 0, 0], "they were only idle"
    for plugged in (False, True):
        for card in ("virtio", "igb"):
            guest.set_cable(card, plugged)
        for index in range(3):
            balancer.wait_for_link(plugged, index)
    for connection in connections:
        assert connection.echo(DATA) == DATA


def test_connections_and_filters_outlast_a_reset_of_the_pf(guest, sites, balancer):
    site = sites[1]
    connection = Tcp(site.client, site.vips[0])
    before = balancer.port(1)
    guest.ip(f"link set {guest.pf} down")
    balancer.wait_for_link(False, 1)
    guest.ip(f"link set {guest.pf} up")
    wait_for(
        lambda: all(it["resets"] and it["link_up"] for it in balancer.get("ports")[1:]),
        "the VFs to be restarted",
    )
    assert connection.echo(DATA) == DATA
    site.client.ip("neigh flush all")
    wait_for_answer(site.client, site.vips[1])
    assert exchange(site, VF_MACS[1], UDP(dport=80) / bytes(30))
    assert 0 < balancer.port(1)["rx_packets"] - before["rx_packets"] < 10_000


def test_unbind_waits_for_the_balancer_to_stop(guest, sidelane, balancer):
    status, _, error = sidelane("unbind", VIRTIO)
    assert (status, "a process is using" in error) == (1, True), error
    assert balancer.stop() == 0
    assert sidelane("unbind", VIRTIO)[:2] == (0, f"{VIRTIO} moved from vfio-pci to virtio-pci\n")
    assert guest.call(cards.interface, VIRTIO)
    assert guest.call(cards.free_huge_pages) == [80, 80]
