"""`replay` of two arms that no VLAN tag tells apart."""

import json
import subprocess

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import ARP

from offline.packets import PORT, VIP
from offline.scene import GATEWAY_MAC, START, backends, ethernet, network, pcap, service, sidelane

MACS = {"outside": "02:00:00:00:0a:01", "inside": "02:00:00:00:0b:01"}
CLIENT, STRANGER = "198.51.100.7", "02:00:00:00:0c:01"
REQUEST = IP(src=CLIENT, dst=VIP[4]) / UDP(sport=5000, dport=PORT)
REPLY = IP(src=VIP[4], dst=CLIENT) / UDP(sport=PORT, dport=5000)


@pytest.fixture
def replay(tmp_path):
    def replay(frames, *arguments, macs=MACS, status=0, **settings):
        outside = {
            "name": "outside",
            "addresses": ["10.2.0.2/24"],
            "routes": [{"to": "0.0.0.0/0", "via": "10.2.0.1"}],
            "neighbors": [{"address": "10.2.0.1", "mac": GATEWAY_MAC}],
        }
        inside = network(name="inside", gateway_addresses=["10.1.0.254"])
        arms = {"network": "outside", "backend_network": "inside", "vips": [VIP[4]]}
        config = {
            "networks": [it | {"mac": macs.get(it["name"])} for it in (outside, inside)],
            "services": [service(**arms, backends=backends([0]), **settings)],
        }
        (tmp_path / "in").write_bytes(pcap(enumerate(frames, START)))
        files = [tmp_path / "in", tmp_path / "out"]
        line = ["replay", "--json", "--config", "-", *arguments, *files]
        return sidelane(*line, stdin=config, status=status)

    return replay


def test_macs_tell_where_frames_come_from_and_interfaces_where_they_go(replay, tmp_path):
    question = ARP(hwsrc=STRANGER, psrc="10.1.0.77", pdst="10.1.0.254")
    frames = [
        ethernet(REQUEST, destination=MACS["outside"]),
        ethernet(question, source=STRANGER, destination="ff:ff:ff:ff:ff:ff"),
        ethernet(REPLY, destination=MACS["inside"]),
        ethernet(REQUEST, destination=STRANGER),
    ]
    done = replay(frames, "--pcapng")
    summary = json.loads(done.stdout)
    assert summary["sent_by"] == {"inside": 2, "outside": 1}
    assert summary["dropped"] == {"unknown_network": 1}
    assert "1 packets could be on several networks" in done.stderr
    fields = ["-Tfields", "-eframe.interface_name", "-eeth.src", "-eip.dst"]
    shown = subprocess.check_output(["tshark", "-r", tmp_path / "out", *fields], text=True)
    assert [line.split() for line in shown.splitlines()] == [
        ["inside", MACS["inside"], VIP[4]],
        ["inside", MACS["inside"]],
        ["outside", MACS["outside"], CLIENT],
    ]


def test_without_macs_the_network_must_be_named(replay):
    assert "--network" in replay([ethernet(REQUEST)], macs={}, status=2).stderr
    for packet, arrival, way_out in ((REQUEST, "outside", "inside"), (REPLY, "inside", "outside")):
        done = replay([ethernet(packet)], "--network", arrival, macs={})
        assert json.loads(done.stdout)["sent_by"] == {way_out: 1}


def test_the_report_counts_refusals(replay):
    packets = [IP(src=CLIENT, dst=VIP[4]) / UDP(sport=port, dport=PORT) for port in (1, 2)]
    packets.append(IP(src="203.0.113.1", dst=VIP[4]) / UDP(dport=PORT))
    frames = [ethernet(packet, destination=MACS["outside"]) for packet in packets]
    summary = json.loads(replay(frames, allow=CLIENT, limits={"new_per_second": 1}).stdout)
    assert summary["dropped"] == {"not_allowed": 1, "new_flow_limit": 1}
    assert summary["sent_by"] == {"inside": 1, "outside": 1}
