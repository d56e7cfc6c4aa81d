"""`sidelane replay` as a command: capture formats, damaged input, and its files."""

import contextlib
import gzip
import json
import lzma
import os
import pty
import struct
import subprocess

import pytest

from offline.packets import flows
from offline.scene import START, backends, config, ethernet, network, pcap, read_pcap, sidelane
from rig import binary

PACKETS = [bytes(packet) for each in flows() for packet in (each.first(), each.of_length(300))]
TIMES = [START + 250_001 * number for number in range(len(PACKETS))]
SENDER = bytes.fromhex("0200000000fe0000")


def capture(frame=ethernet, link_type=1):
    return pcap(zip(TIMES, map(frame, PACKETS), strict=True), link_type)


def ether_type(packet):
    return ethernet(packet)[12:14]


def cooked(packet):
    return struct.pack("!HHH", 0, 1, 6) + SENDER + ether_type(packet) + packet


def cooked_v2(packet):
    return ether_type(packet) + struct.pack("!HIHBB", 0, 2, 1, 0, 6) + SENDER + packet


def classic(order, magic, per_microsecond):
    records = (
        struct.pack(f"{order}II", time // 10**6, time % 10**6 * per_microsecond)
        + struct.pack(f"{order}I", len(frame)) * 2
        + frame
        for time, frame in zip(TIMES, map(ethernet, PACKETS), strict=True)
    )
    return struct.pack(f"{order}IHHiIII", magic, 2, 4, 0, 0, 65535, 1) + b"".join(records)


def section(order, interfaces, timed_packets):
    """A pcapng section whose packets take turns on the interfaces: (link type, framing)."""

    def block(kind, body):
        body += bytes(-len(body) % 4)
        length = struct.pack(f"{order}I", len(body) + 12)
        return struct.pack(f"{order}I", kind) + length + body + length

    nanoseconds = struct.pack(f"{order}HHB3xI", 9, 1, 9, 0)
    blocks = [block(0x0A0D0D0A, struct.pack(f"{order}IHHq", 0x1A2B3C4D, 1, 0, -1))]
    blocks += [block(1, struct.pack(f"{order}HHI", t, 0, 0) + nanoseconds) for t, _ in interfaces]
    blocks.append(block(0x1234, b"a block of an unknown kind"))
    for number, (time, packet) in enumerate(timed_packets):
        interface = number % len(interfaces)
        frame = interfaces[interface][1](packet)
        fields = (interface, *divmod(time * 1000, 2**32), len(frame), len(frame))
        blocks.append(block(6, struct.pack(f"{order}5I", *fields) + frame))
    return b"".join(blocks)


TIMED = list(zip(TIMES, PACKETS, strict=True))
PLAIN = capture()
PCAPNG = section("<", [(1, ethernet)], TIMED)


class Files:
    def __init__(self, directory):
        self.config, self.source, self.result = (directory / n for n in ("lb.json", "in", "out"))
        self.config.write_text(json.dumps(config()))
        self.source.write_bytes(PLAIN)

    def replay(self, *arguments, content=None, status=0):
        if content is not None:
            self.source.write_bytes(content)
        arguments = ("--config", self.config, self.source, self.result, *arguments)
        return sidelane("replay", *arguments, status=status)

    def packets(self):
        return [(time, frame[14:]) for time, frame in read_pcap(self.result)]

    def editcap(self, *arguments):
        command = ["editcap", *arguments, "-", "-"]
        return subprocess.run(command, input=PLAIN, capture_output=True, check=True).stdout


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


FORMATS = {
    "pcap": PLAIN,
    "big-endian": classic(">", 0xA1B2C3D4, 1),
    "nanosecond": classic("<", 0xA1B23C4D, 1000),
    "big-endian nanosecond": classic(">", 0xA1B23C4D, 1000),
    "cooked": capture(cooked, 113),
    "cooked v2": capture(cooked_v2, 276),
    "raw ip": capture(bytes, 101),
    "bsd loopback": capture(lambda packet: b"\2\0\0\0" + packet, 0),
    "gzip": gzip.compress(PLAIN, mtime=0),
    "gzip in two members": gzip.compress(PLAIN[:100], mtime=0)
    + gzip.compress(PLAIN[100:], mtime=0),
    "pcapng": PCAPNG,
    "gzipped pcapng": gzip.compress(PCAPNG, mtime=0),
    "pcapng of several sections and interfaces": section("<", [(1, ethernet)], TIMED[:3])
    + section(">", [(113, cooked), (101, bytes), (1, ethernet)], TIMED[3:]),
}


@pytest.mark.parametrize("case", FORMATS)
def test_every_format_gives_the_same_packets(files, case):
    assert files.replay(content=FORMATS[case]).stderr == ""
    assert files.packets() == TIMED


def test_nanoseconds_are_kept(files):
    files.replay(content=files.editcap("-F", "nsecpcap", "-t", "0.000000007"))
    assert struct.unpack_from("<I24xI", files.result.read_bytes()) == (0xA1B23C4D, 7)


def test_pipes_give_what_files_do_and_every_run_the_same(files):
    files.config.write_text(json.dumps(config(mode="full-nat")))
    summary = json.loads(files.replay("--json").stdout)
    piped = sidelane("replay", "--config", files.config, "-", "-", "--json", stdin=FORMATS["gzip"])
    assert (piped.stdout, json.loads(piped.stderr)) == (files.result.read_bytes(), summary)
    assert list(summary) == ["received", "sent", "dropped", "backends"]
    assert summary["received"] == summary["sent"] == sum(summary["backends"].values()) == 12


PARTLY_READABLE = {
    "cut in a packet": (PLAIN[:-10], 11, "cut off"),
    "cut in a record's header": (PLAIN[: 24 + 16 + 54 + 5], 1, "cut off"),
    "cut pcapng": (PCAPNG[:-10], 11, "cut off"),
    "cut gzip": (gzip.compress(PLAIN, 0)[:-30], 11, "cut off"),
    "damaged pcapng": (PCAPNG[:-4] + b"junk", 11, "damaged"),
    "joined with cat": (PLAIN + PLAIN, 12, "mergecap"),
}


@pytest.mark.parametrize("case", PARTLY_READABLE)
def test_a_broken_capture_gives_what_came_before_and_a_warning(files, case):
    content, count, words = PARTLY_READABLE[case]
    assert words in files.replay(content=content).stderr
    assert files.packets() == TIMED[:count]


@pytest.mark.parametrize("kind", ["pcap", "pcapng"])
def test_a_short_snap_length_is_forwarded_as_short(files, kind):
    assert "snap length" in files.replay(content=files.editcap("-F", kind, "-s", "96")).stderr
    assert files.packets() == [(time, packet[: 96 - 14]) for time, packet in TIMED]


def test_a_snap_length_that_cuts_the_ports_makes_up_no_flow(files):
    done = files.replay("--json", content=files.editcap("-s", "37"))
    assert "snap length" in done.stderr
    assert (files.packets(), sum(json.loads(done.stdout)["dropped"].values())) == ([], 12)


def test_an_interface_of_another_link_type_is_counted(files):
    done = files.replay("--json", content=section("<", [(1, ethernet), (105, bytes)], TIMED))
    assert json.loads(done.stdout)["dropped"] == {"unsupported_link_type": 6}
    assert files.packets() == TIMED[::2]


def test_a_capture_without_packets_gives_one(files):
    files.replay(content=pcap([]))
    assert files.packets() == []


def test_timestamps_may_jump_and_go_backwards(files):
    times = [START, 2**31 * 10**6, 5, *TIMES[3:][::-1]]
    files.replay(content=pcap(zip(times, map(ethernet, PACKETS), strict=True)))
    assert files.packets() == list(zip(times, PACKETS, strict=True))


def test_changes_apply_in_time_order_and_removed_backends_are_still_counted(files, tmp_path):
    arguments = []
    for seconds, number in (("2", 4), ("1.1", 5), ("0", 4), ("1h", 6)):
        path = tmp_path / f"{seconds}.json"
        path.write_text(json.dumps(config(backends=backends([number]))))
        arguments += ["--change", f"{seconds}={path}"]
    done = files.replay("--json", *arguments)
    assert [frame[5] for _, frame in read_pcap(files.result)] == [4] * 5 + [5] * 3 + [4] * 4
    assert json.loads(done.stdout)["backends"] == {"web/b4": 9, "web/b5": 3}
    assert "3600s was not applied" in done.stderr


REFUSED = {
    "an empty file": (b"", [], "empty"),
    "text": (b"No.  Time  Source\n", [], "not a pcap"),
    "half a header": (PLAIN[:10], [], "cut off"),
    "xz": (lzma.compress(PLAIN), [], "compressed with xz"),
    "wireless": (capture(bytes, 105), [], "link type 105"),
    "an unknown network": (PLAIN, ["--network", "wan"], "one of lan"),
    "a change without a time": (PLAIN, ["--change", "next.yaml"], "2.5=next.yaml"),
    "a change without a file": (PLAIN, ["--change", "1=/no/such.yaml"], "/no/such.yaml"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_bad_input_leaves_the_output_as_it_was(files, case):
    content, arguments, words = REFUSED[case]
    files.result.write_text("yesterday's")
    assert words in files.replay(*arguments, content=content, status=2).stderr
    assert files.result.read_text() == "yesterday's"
    assert len(list(files.result.parent.iterdir())) == 3


def test_two_untagged_networks_need_a_choice(files):
    files.config.write_text(json.dumps({"networks": [network(), network(name="wan")]}))
    assert "--network" in files.replay(status=2).stderr


@pytest.mark.parametrize(("key", "value"), [("hash_seed", 9), ("topology", {"zone": "b"})])
def test_a_change_cannot_alter_what_is_fixed_at_start(files, tmp_path, key, value):
    path = tmp_path / "next.json"
    path.write_text(json.dumps(config() | {key: value}))
    assert f"{key}: it is fixed" in files.replay("--change", f"1={path}", status=2).stderr


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("victim", ["source", "config"])
def test_no_input_is_overwritten_under_another_name(files, link, victim):
    path = getattr(files, victim)
    before = path.read_bytes()
    link(path, files.result)
    assert "would be lost" in files.replay(status=2).stderr
    assert path.read_bytes() == before


def test_an_output_that_cannot_be_written_fails(files):
    message = sidelane("replay", "--config", files.config, files.source, "/dev/full", status=1)
    assert "No space left" in message.stderr


def test_a_terminal_gets_a_progress_bar(files):
    screen, terminal = pty.openpty()
    command = [binary("sidelane"), "replay", "--config", files.config, files.source, files.result]
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run(command, stderr=terminal, stdout=subprocess.DEVNULL, env=environment, check=True)
    os.close(terminal)
    with contextlib.closing(os.fdopen(screen, "rb", buffering=0)) as shown:
        assert b"left" in shown.read(4096)


def test_memory_does_not_grow_with_the_capture(files):
    megabyte = pcap([(START, ethernet(flows()[0].of_length(1500)))] * 700)[24:]
    command = [binary("sidelane"), "replay", "--config", files.config, "-", "/dev/null"]

    def feed(process, megabytes):
        process.stdin.writelines([megabyte] * megabytes)
        process.stdin.flush()
        with open(f"/proc/{process.pid}/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        process.stdin.write(pcap([]))
        early, late = feed(process, 4), feed(process, 40)
    assert process.returncode == 0
    assert late - early < 4096
