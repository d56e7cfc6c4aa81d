"""Workers share a port that has one queue."""

import os
import random
import struct
from collections import defaultdict

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether
from scapy.layers.sctp import SCTP, SCTPChunkData
from scapy.utils import RawPcapReader, RawPcapWriter

from rig import wait_for
from rig.balancer import Balancer
from rig.peers import Load, load_config, load_service, memif

CORES = sorted(os.sched_getaffinity(0))[:2]
MAC = "02:00:00:00:00:02"
PACKETS = 60_000
NUMBER = struct.Struct("!HI")


def flows():
    """The start of each flow's frames. All associations are between the same two addresses."""
    link, room = Ether(src="02:00:00:00:00:01", dst=MAC), bytes(24)
    for ip in (IP(src="198.18.0.1", dst="192.0.2.1"), IPv6(src="2001:db8:c::1", dst="2001:db8::1")):
        for port in range(5000, 5016):
            yield link / ip / UDP(sport=port, dport=80) / room
            yield link / ip / SCTP(sport=port, dport=80, tag=port) / SCTPChunkData(data=room)


@pytest.mark.parametrize(("wish", "rss"), [({}, "software"), ({"software_rss": False}, "none")])
def test_each_flow_stays_whole_and_in_order(tmp_path, wish, rss):
    starts = [bytes(frame)[: -NUMBER.size] for frame in flows()]
    sent, rng = defaultdict(list), random.Random(1)
    with RawPcapWriter(str(tmp_path / "in"), linktype=1) as writer:
        for number in range(PACKETS):
            flow = rng.randrange(len(starts))
            sent[flow].append(number)
            writer.write(starts[flow] + NUMBER.pack(flow, number))
    device = f"net_pcap0,rx_pcap={tmp_path}/in,tx_pcap={tmp_path}/out"
    ports = [{"protocol": protocol, "port": 80} for protocol in ("udp", "sctp")]
    config = {
        **load_config(device, cores=CORES),
        "ports": [{"name": "file", "device": device, **wish}],
        "networks": [{"name": "load", "announce": "none", "mac": MAC}],
        "services": [load_service(range(4), vips=["192.0.2.1", "2001:db8::1"], ports=ports)],
    }
    with Balancer(config) as balancer:
        balancer.wait_until_ready()
        wait_for(lambda: balancer.port()["tx_packets"] == PACKETS, "every packet")
        assert balancer.port()["rss"] == rss
        least = min(worker["packets"] for worker in balancer.get("status")["workers"])
        assert least > PACKETS / 3 if rss == "software" else least == 0
        assert balancer.stop() == 0

    received = defaultdict(list)
    with RawPcapReader(str(tmp_path / "out")) as reader:
        for frame, _ in reader:
            flow, number = NUMBER.unpack(frame[-NUMBER.size :])
            received[flow].append(number)
    assert received == sent


def test_packets_between_workers_survive_the_reclaiming_of_their_pool(socket_path):
    config = load_config(memif(socket_path, "client,zero-copy=yes"), cores=CORES)
    with Balancer(config) as balancer:
        balancer.wait_until_ready()
        for _ in range(10):
            with Load(socket_path, "--flows", "256"):
                balancer.wait_for_traffic(3000)
            balancer.wait_for_link(up=False)
        with Load(socket_path, "--flows", "256") as load:
            load.wait_for_log("measuring")
            balancer.wait_for_traffic(20_000)
            assert balancer.port()["rss"] == "software"
            report = load.finish()
        assert (report["lost"], report["bad"]) == (0, 0), report
        totals = balancer.totals()
        assert totals["received"] == totals["forwarded"] + totals["dropped"]
        assert balancer.stop() == 0
