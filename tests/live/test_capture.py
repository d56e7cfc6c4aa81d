"""`sidelane capture`, as tshark reads it."""

import json
import os
import signal
import socket
import subprocess
from collections import Counter
from pathlib import Path

from rig import PATIENCE, binary, echo, wait_for
from rig.echo import Udp
from rig.lab import family
from rig.peers import Load, load_config, memif
from rig.terminal import Terminal

FIELDS = {
    "comment": "frame.comment",
    "direction": "frame.packet_flags_direction",
    "port": "frame.interface_name",
    "time": "frame.time_epoch",
    "length": "frame.len",
    "kept": "frame.cap_len",
    "mac": "eth.dst",
    "source": "_ws.col.Source",
    "destination": "_ws.col.Destination",
    "protocols": "frame.protocols",
}
TSHARK = ["tshark", "-n", "-l", "-T", "fields", *(f"-e{field}" for field in FIELDS.values())]


def parse(text):
    rows = (line.split("\t") for line in text.splitlines() if "\t" in line)
    frames = [dict(zip(FIELDS, row, strict=True)) for row in rows]
    for frame in frames:
        place, frame["verdict"] = frame["comment"].split(": ", 1)
        frame["side"], frame["number"] = place.split()
        assert int(frame["direction"], 16) == {"in": 1, "out": 2}[frame["side"]]
    return frames


def read(file):
    """tshark fails on a file that is cut off."""
    return parse(subprocess.check_output([*TSHARK, "-r", file], text=True, timeout=PATIENCE))


def pick(frames, *keys):
    return [tuple(frame[key] for key in keys) for frame in frames]


def command(balancer, *arguments):
    return [binary("sidelane"), "capture", "--socket", balancer.socket, *arguments]


def start(host, balancer, *arguments):
    capture = host.start(*command(balancer, *arguments))
    capture.wait_for_log("capturing")
    return capture


def test_a_filter_follows_packets_through_rewriting(site, tmp_path):
    nat_vip, clients = site.addresses(101)[0], site.addresses(10)
    nat = site.service("blue", name="nat", vips=[nat_vip], mode="full-nat")
    echo.serve(site.servers["blue"], ["10.1.0.13"])
    balancer = site.machine.start_balancer(site.config(services=[site.service(), nat]))
    direct, other, translated = (Udp(site.client, vip) for vip in (*site.vips[::-1], nat_vip))
    server = direct.ask()
    other.ask()
    translated.ask()

    files = [tmp_path / name for name in ("direct", "translated", "backend")]
    captures = [
        start(site.machine, balancer, "-w", file, *arguments)
        for file, arguments in zip(
            files,
            (
                ["-c", "4", "-s", "100", "-i", "uplink", "ip6", "and", "udp"],
                ["-c", "3", f"udp and host {nat_vip}"],
                ["-c", "1", "--json", "dst host 10.1.0.13 and udp"],
            ),
            strict=True,
        )
    ]
    for flow, size in ((other, 4), (direct, 4), (translated, 4), (direct, 1000)):
        flow.exchange(bytes(size))
    assert [capture.wait() for capture in captures] == [0, 0, 0]
    assert "4 frames captured" in captures[0].log
    assert json.loads(captures[2].log.removeprefix("capturing")) == {"frames": 1, "missed": 0}
    assert files[0].stat().st_mode & 0o777 == 0o600

    frames = read(files[0])
    assert pick(frames, "side", "mac", "verdict") == 2 * [
        ("in", site.machine.mac(), f"forwarded to echo1/{server}"),
        ("out", site.servers[server].mac(), "forwarded"),
    ]
    assert set(pick(frames, "port", "source", "destination")) == {
        ("uplink", clients[1], site.vips[1])
    }
    assert pick(frames[1:3], "length", "kept") == [("66", "66"), ("1062", "100")]
    assert frames[0]["number"] == frames[1]["number"] != frames[2]["number"]
    assert abs(float(frames[0]["time"]) - files[0].stat().st_mtime) < PATIENCE

    # What matched as it came is followed out, and what matches only as it leaves is seen then.
    request = ("out", "10.1.0.2", "10.1.0.13")
    assert pick(read(files[1]), "side", "source", "destination") == [
        ("in", clients[0], nat_vip),
        request,
        ("out", nat_vip, clients[0]),
    ]
    assert pick(read(files[2]), "side", "source", "destination") == [request]


def test_a_filter_on_the_client_shows_the_replies_that_were_dropped(site, tmp_path):
    far, backend = ["198.51.100.7", "2001:db8:c::7"], site.addresses(13)
    site.client.add_addresses("eth0", far)
    echo.serve(site.servers["blue"], backend)
    nat = site.service("blue", mode="full-nat")
    balancer = site.machine.start_balancer(site.config(services=[nat]))
    wanted = "udp and (host {} or host {})".format(*far)
    captures = [
        start(site.machine, balancer, "-w", tmp_path / "all", "-c", "6", wanted),
        start(site.machine, balancer, "-w", tmp_path / "drops", "-c", "2", "--drops", wanted),
    ]
    for client, vip in zip(far, site.vips, strict=True):
        # With the backend resolved, no packet is held and so shown twice.
        Udp(site.client, vip).ask()
        sender = site.client.socket(family(vip), socket.SOCK_DGRAM)
        sender.bind((client, 0))
        sender.sendto(b"from afar", (vip, echo.PORT))
    assert [capture.wait() for capture in captures] == [0, 0]
    for name in ("all", "drops"):
        dropped = [it for it in read(tmp_path / name) if it["verdict"] == "dropped as no_route"]
        assert sorted(pick(dropped, "side", "source")) == [("in", address) for address in backend]


def test_every_verdict_is_told_and_drops_can_be_had_alone(site, tmp_path):
    # The first is on the link only once a packet waits for it, and the second never.
    services = [
        site.service(name=name, vips=[f"10.1.0.{vip}"], backends=[{"addresses": [f"10.1.0.{at}"]}])
        for name, vip, at in (("late", 100, 50), ("gone", 101, 51))
    ]
    balancer = site.machine.start_balancer(site.config(services=services))
    everything = start(site.machine, balancer, "-w", tmp_path / "all", "ip or arp")
    drops = start(site.machine, balancer, "-w", tmp_path / "drops", "--drops", "-c", "2", "ip")

    site.client.run("ping", "-c1", "10.1.0.2")
    sender = site.client.socket(socket.AF_INET, socket.SOCK_DGRAM)
    sender.sendto(b"stray", ("10.1.0.100", 81))
    sender.sendto(b"lost", ("10.1.0.101", 80))
    assert drops.wait() == 0
    assert pick(read(tmp_path / "drops"), "side", "destination", "verdict") == [
        ("in", "10.1.0.100", "dropped as unknown_port"),
        ("in", "10.1.0.101", "dropped as unresolved"),
    ]

    site.servers["red"].add_addresses("eth0", ["10.1.0.50/24"])
    Udp(site.client, "10.1.0.100").ask()
    wait_for(lambda: b"after being held" in (tmp_path / "all").read_bytes(), "the last frame")
    assert everything.stop(signal.SIGINT) == 0
    frames = read(tmp_path / "all")
    assert pick([it for it in frames if ":ip:" in it["protocols"]], "side", "verdict") == [
        ("in", "answered"),
        ("out", "answered"),
        ("in", "dropped as unknown_port"),
        ("in", "held"),
        ("in", "dropped as unresolved"),
        ("in", "held"),
        ("out", "forwarded after being held"),
    ]
    assert ("eth:ethertype:arp", "generated") in pick(frames, "protocols", "verdict")


def test_the_workers_copies_make_one_file(site, tmp_path):
    balancer = site.machine.start_balancer(site.config(cores=sorted(os.sched_getaffinity(0))[:2]))
    flows = [Udp(site.client, site.vips[0]) for _ in range(30)]
    servers = [flow.ask() for flow in flows]
    capture = start(site.machine, balancer, "-w", tmp_path / "file", "-c", "60", "udp")
    for flow in flows:
        flow.ask()
    assert capture.wait() == 0
    arrivals = [frame for frame in read(tmp_path / "file") if frame["side"] == "in"]
    arrivals.sort(key=lambda frame: frame["time"])
    assert [it["verdict"] for it in arrivals] == [f"forwarded to echo1/{it}" for it in servers]
    assert {frame["number"].split(".")[0] for frame in arrivals} == {"0", "1"}


def test_a_pipe_shows_packets_as_they_come_and_mistakes_are_refused(site, tmp_path):
    balancer = site.machine.start_balancer(site.config())
    flow = Udp(site.client, site.vips[0])
    server = flow.ask()
    pipeline = f'"$@" | {" ".join(TSHARK)} -r -'
    both = site.machine.start("sh", "-c", pipeline, "sh", *command(balancer, "-i", "any", "udp"))
    both.wait_for_log("capturing")
    flow.ask()
    both.wait_for_log("out 0.")
    assert parse(both.log)[0]["verdict"] == f"forwarded to echo1/{server}"

    file = tmp_path / "older"
    file.write_text("kept")

    def refused(status, words, *arguments):
        done = balancer.command("capture", "-w", file, *arguments)
        assert (done.returncode, words in done.stderr) == (status, True), done.stderr
        assert file.read_text() == "kept"

    refused(2, "as for tcpdump", "hots 10.1.0.7")
    refused(2, "choose among uplink", "-i", "eth9")
    with Terminal() as terminal:
        terminal.run(command(balancer))
        terminal.wait_for("not for a terminal", "status=2")

    # A capture whose client dies gives its place back, though no packet ever matches.
    idle = [start(site.machine, balancer, "-w", tmp_path / f"{n}", "sctp") for n in range(3)]
    refused(1, "4 captures are running")
    idle[0].kill()
    timed = ["capture", "-w", file, "--duration", "50ms", "sctp"]
    wait_for(lambda: balancer.command(*timed).returncode == 0, "a free place")
    assert read(file) == []

    balancer.stop()
    assert (idle[1].wait(), both.wait()) == (1, 0)
    assert "the balancer has stopped" in idle[1].log


def test_a_reader_that_cannot_keep_up_costs_copies_and_no_traffic(lab, socket_path, tmp_path):
    machine = lab.host("balancer")
    pipe, file = tmp_path / "pipe", tmp_path / "file"
    os.mkfifo(pipe)
    with Load(socket_path, "--flows", "1000") as load:
        load.wait_for_log("listening")
        balancer = machine.start_balancer(load_config(memif(socket_path, "client")))
        load.wait_for_log("measuring")
        memory = balancer.kilobytes("RssAnon")
        capture = machine.start(*command(balancer, "-w", pipe, "--json", "-c", "40000"))
        with pipe.open("rb") as stalled:
            capture.wait_for_log("capturing")
            balancer.wait_for_traffic(300_000, timeout=90)
            assert balancer.kilobytes("RssAnon") - memory < 20_000
            file.write_bytes(stalled.read())
        assert capture.wait() == 0

        # Signals end a capture that is stuck in a write.
        stuck = machine.start(*command(balancer, "-w", pipe))
        with pipe.open("rb"):
            waits_in = Path(f"/proc/{stuck.pid}/wchan")
            wait_for(lambda: "pipe_write" in waits_in.read_text(), "the pipe to fill")
            wait_for(lambda: stuck.popen.terminate() or stuck.popen.poll() is not None, "its end")
        assert "cut off" in stuck.log
        outcome = load.finish()
    assert (outcome["moved"], outcome["bad"], balancer.totals()["dropped"]) == (0, 0, 0)
    assert outcome["received"] >= outcome["sent"] > 300_000

    summary = json.loads(capture.log.removeprefix("capturing"))
    assert summary["frames"] == 40_000
    assert summary["missed"] > 200_000
    # Its first frames are whole pairs, whose comments name the backend that each went to.
    subprocess.run(["editcap", "-r", file, tmp_path / "first", "1-200"], check=True)
    frames = read(tmp_path / "first")
    assert set(Counter(frame["number"] for frame in frames).values()) == {2}
    macs = {frame["number"]: frame["mac"] for frame in frames if frame["side"] == "out"}
    for frame in (frame for frame in frames if frame["side"] == "in"):
        assert frame["verdict"] == f"forwarded to load/b{macs[frame['number']][-1]}"
