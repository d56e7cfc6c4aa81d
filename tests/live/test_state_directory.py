"""What a balancer makes of the state directory that it finds, and of the file system under it."""

import json
import os
import re
import shutil
import struct
import subprocess
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from live.stored_state import Bench, backdate, config, overwrite, sealed, services, set_boot
from rig import ROOT, huge_pages, wait_for
from rig.balancer import Balancer
from rig.peers import Load, load_config, load_service, memif

CONNECTIONS = 48
FLOWS = "sidelane.ipv4_flows.table"


@pytest.fixture(scope="module")
def bench():
    with Bench() as bench:
        yield bench


@pytest.fixture(scope="module")
def original(bench):
    """The directory of a balancer that was killed, and the frames of its flows."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        with bench.start(config(), directory) as balancer:
            expected = bench.open_flows(balancer)
        yield Path(directory), expected


@pytest.fixture
def copy(original, state_dir):
    shutil.copytree(original[0], state_dir)
    backdate(state_dir)
    return state_dir


@pytest.fixture
def expected(original):
    return original[1]


@contextmanager
def mounted(kind, options):
    with tempfile.TemporaryDirectory() as place:
        subprocess.run(["mount", "-t", kind, "-o", options, "none", place], check=True)
        try:
            yield Path(place)
        finally:
            subprocess.run(["umount", "--lazy", place], check=True)


def state(balancer):
    return balancer.get("status")["state"]


def backends(balancer):
    return len(balancer.get("config")["services"][0]["backends"])


def contents(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def meta_words(table):
    """The offsets of the meta words in a table of IPv4 flows, and whether each has an entry."""
    content = table.read_bytes()
    (words,) = struct.unpack_from("<Q", content, len(content) - 24)
    offsets = [bucket + 8 * way for bucket in range(0, 8 * words, 64) for way in range(4)]
    return {at: struct.unpack_from("<Q", content, at)[0] >> 20 & 0x3FFFF != 0 for at in offsets}


def flip(file, offset, bits=1):
    overwrite(file, offset, bytes([file.read_bytes()[offset] ^ bits]))


def first_entry(table):
    return next(offset for offset, used in meta_words(table).items() if used)


def scramble_keys(table):
    """Gives every slot an entry with a wrong key.

    A key may spill into half the buckets of so small a table, so a few could all pass by chance.
    """
    entry = table.read_bytes()[first_entry(table) :][:8]
    for offset in meta_words(table):
        overwrite(table, offset, entry)
        overwrite(table, offset + 32, struct.pack("<Q", offset))


def cut(file, length):
    file.write_bytes(file.read_bytes()[:length])


@pytest.mark.parametrize("archive", sorted(Path(__file__).parent.glob("state-format-*.tar.xz")))
def test_the_state_of_every_released_format_is_taken_up(bench, state_dir, archive):
    state_dir.mkdir()
    with tarfile.open(archive) as packed:
        for member in packed:
            (state_dir / member.name).write_bytes(packed.extractfile(member).read())
    facts = json.loads((state_dir / "facts.json").read_text())
    frames = [tuple(map(bytes.fromhex, pair)) for pair in facts["frames"]]
    backdate(state_dir)
    with bench.start(facts["file"], state_dir) as balancer:
        assert state(balancer)["restored_connections"] == CONNECTIONS, balancer.log
        assert backends(balancer) == 10
        assert bench.strays(frames) == 0
        # The files are first looked at before forwarding starts.
        assert not re.search(rf"WARN.*{re.escape(str(state_dir))}", balancer.log), balancer.log
    assert (state_dir / "facts.json").exists(), "a file that is not the balancer's was removed"


def test_flows_ports_and_tags_are_carried_into_larger_and_smaller_tables(bench, copy, expected):
    for connections in (5000, 100):
        with bench.start(config(connections=connections), copy) as balancer:
            assert state(balancer)["restored_connections"] == CONNECTIONS
    with bench.start(config(connections=100), copy) as balancer:
        assert bench.strays(expected) == 0
        assert not balancer.get("drops")


def test_a_start_that_is_killed_while_it_carries_flows_over_loses_none(bench, copy, expected):
    draft, interrupted = copy / "sidelane.draft", 0
    # Each start is killed at the table after the one that the last start was killed at.
    sizes = {file: file.stat().st_size for file in copy.glob("*.table")}
    for done in range(0, len(sizes), 3):
        with bench.start(config(connections=50_000), copy, wait=False) as balancer:
            while "forwarding" not in balancer.log:
                balancer.check_alive()
                grown = sum(file.stat().st_size != size for file, size in sizes.items())
                if grown >= max(done, 1) and draft.exists():
                    break
        interrupted += draft.exists()
        draft.unlink(missing_ok=True)
    assert interrupted > 0
    with bench.start(config(connections=1000), copy) as balancer:
        assert "damaged" not in balancer.log
        assert bench.strays(expected) == 0


def test_half_written_slots_and_files_are_cleared(bench, copy, expected):
    claim = struct.pack("<Q", 1 << 38 | 0x12345)
    for offset, used in meta_words(copy / FLOWS).items():
        if not used:
            overwrite(copy / FLOWS, offset, claim)
    journal = copy / "sidelane.journal"
    overwrite(journal, 8 + struct.unpack_from("<I", journal.read_bytes())[0], b'{"services":{"dir')
    flip(copy / "sidelane.header", 72)
    (copy / "sidelane.draft").write_text("half a table")
    with bench.start(config(), copy) as balancer:
        assert "damaged" not in balancer.log
        assert bench.strays(expected) == 0
    assert claim not in (copy / FLOWS).read_bytes()
    assert not (copy / "sidelane.draft").exists()


def test_a_table_that_is_absent_is_made_and_an_unknown_one_is_removed(bench, copy):
    (copy / FLOWS).rename(copy / "sidelane.of_a_later_release.table")
    with bench.start(config(), copy) as balancer:
        assert "damaged" not in balancer.log
        assert state(balancer)["restored_connections"] == CONNECTIONS - 8
    assert (copy / FLOWS).exists()
    assert not (copy / "sidelane.of_a_later_release.table").exists()


# Each with the words of its warning, and the connections that it leaves.
DAMAGES = {
    "version": (lambda d: flip(d / "sidelane.header", 8, 2), "has a damaged header", 0),
    "no header": (lambda d: (d / "sidelane.header").unlink(), "has no header", 0),
    "boot": (lambda d: set_boot(d, 7), "is from another boot", 0),
    "journal": (lambda d: flip(d / "sidelane.journal", 900), "has a damaged journal", 0),
    "no journal": (lambda d: (d / "sidelane.journal").unlink(), "has no journal", 0),
    "short table": (lambda d: cut(d / FLOWS, 4000), "is damaged", 40),
    "other table": (
        lambda d: shutil.copy(d / "sidelane.ipv6_flows.table", d / FLOWS),
        "it has another table",
        40,
    ),
    "keys": (lambda d: scramble_keys(d / FLOWS), "out of its place", 40),
    # From one of the backends 1 and 2 to one of 3 and 4, which are the other service's.
    "backend": (
        lambda d: overwrite(d / FLOWS, first_entry(d / FLOWS), b"\3"),
        "another service's backend",
        40,
    ),
}


@pytest.mark.parametrize("name", DAMAGES)
def test_damaged_state_is_set_aside_with_a_warning(bench, copy, name):
    damage, words, left = DAMAGES[name]
    damage(copy)
    with bench.start(config(), copy) as balancer:
        assert any(words in line and "WARN" in line for line in balancer.log.splitlines())
        assert len(balancer.get("connections")) == state(balancer)["restored_connections"] == left
        assert backends(balancer) == (10 if left else 2)
    assert (copy / "sidelane.damaged/ipv4_flows.table").exists()
    assert (copy / FLOWS).exists()


@pytest.mark.parametrize(("seconds", "left"), [(600, CONNECTIONS - 16), (8 * 3600, 0)])
def test_flows_age_while_no_balancer_runs(bench, copy, seconds, left):
    backdate(copy, seconds)
    with bench.start(config(), copy) as balancer:
        rows = balancer.get("connections")
        assert len(rows) == left
        assert all(row["protocol"] != "udp" and row["idle_seconds"] >= 598 for row in rows)


def test_a_newer_format_is_refused_and_left_as_it_is(bench, copy):
    overwrite(copy / "sidelane.header", 0, sealed([int.from_bytes(b"sidelane", "little"), 99]))
    (copy / "sidelane.draft").write_text("its own business")
    before = contents(copy)
    with bench.start(config(), copy, wait=False) as balancer:
        assert balancer.wait() == 1
        assert "has format 99" in balancer.log
    assert contents(copy) == before


def test_two_balancers_cannot_share_a_directory(bench, copy, expected):
    with bench.start(config(), copy), bench.start(config(), copy, wait=False) as second:
        assert second.wait() == 1
        assert "another balancer is using the state directory" in second.log
        assert bench.strays(expected) == 0


def test_the_last_applied_configuration_holds_until_the_file_changes(bench, copy, expected):
    with bench.start(config(networks=[], services=[]), copy) as balancer:
        assert backends(balancer) == 10
    renamed = [{"name": "uplink", "device": "eth0"}]
    with bench.start(config(ports=renamed, services=services(range(7))), copy) as balancer:
        assert backends(balancer) == 7
        assert bench.strays(expected) == 0
        balancer.reload(config(ports=renamed, services=services(range(5))))
        balancer.call("PATCH", "services", {"put": services(range(1, 6))})
    with bench.start(config(services=services(range(5))), copy) as balancer:
        assert balancer.get("backends")[0]["name"] == "b1"
        assert "b0" not in {row["backend"] for row in balancer.get("connections")}


def test_a_directory_on_a_disk_is_refused_with_a_remedy(bench):
    directory = ROOT / "target/state-on-disk"
    with bench.start(config(), directory, wait=False) as balancer:
        assert balancer.wait() == 2
        assert "use a directory on a tmpfs or hugetlbfs" in balancer.log
    assert not directory.exists()


def test_tables_on_hugetlbfs_are_on_huge_pages_and_survive(bench):
    huge_pages.reserve()
    with mounted("hugetlbfs", "pagesize=2M") as directory:
        with bench.start(config(), directory) as balancer:
            expected = bench.open_flows(balancer)
            assert balancer.kilobytes("HugetlbPages") >= 12 * 2048
        for connections in (200, 20_000):
            with bench.start(config(connections=connections), directory) as balancer:
                assert state(balancer)["restored_connections"] == CONNECTIONS
        with bench.start(config(connections=20_000), directory):
            assert bench.strays(expected) == 0


def test_a_full_file_system_never_stops_forwarding_and_loses_nothing(bench, original, expected):
    with mounted("tmpfs", "size=2m") as directory:
        shutil.copytree(original[0], directory, dirs_exist_ok=True)
        backdate(directory)
        with bench.start(config(connections=100_000), directory, wait=False) as balancer:
            assert balancer.wait() == 1
            assert "put `connections` back, or enlarge the tmpfs" in balancer.log

        with bench.start(config(), directory) as balancer:
            assert bench.strays(expected) == 0
            filler = directory / "filler"
            filler.write_bytes(bytes(shutil.disk_usage(directory).free))
            many = [{"name": f"{n:0200}", "mac": "02:00:00:00:00:09"} for n in range(500)]
            large = services(range(1))[0] | {"name": "large", "vips": ["192.0.2.99"]}
            balancer.put_service(large | {"backends": many})
            assert state(balancer)["unsaved"] == ["configuration"]
            shown = balancer.command("show", "status").stdout
            assert re.search(rf"state directory +{directory}\nunsaved +configuration\n", shown)
            assert (directory / "sidelane.journal").exists()
            filler.unlink()
            wait_for(lambda: not state(balancer)["unsaved"], "the configuration to be saved")
        with bench.start(config(), directory) as balancer:
            assert len(balancer.get("services")) == 3
            assert bench.strays(expected) == 0

    with (
        mounted("tmpfs", "size=2m") as small,
        bench.start(config(connections=100_000), small) as it,
    ):
        assert "ipv4_flows" in state(it)["unsaved"]
        assert "will not survive a restart" in it.log
        assert bench.exchange(expected[0][0])


def test_a_restart_on_a_full_file_system_keeps_the_journal(bench, original, expected):
    with mounted("tmpfs", "size=2m") as directory:
        shutil.copytree(original[0], directory, dirs_exist_ok=True)
        backdate(directory)
        (directory / "filler").write_bytes(bytes(shutil.disk_usage(directory).free))
        with bench.start(config(), directory) as balancer:
            balancer.put_service(services(range(11))[0])
            assert state(balancer)["unsaved"] == []
            many = [{"name": f"{n:0900}", "mac": "02:00:00:00:00:09"} for n in range(500)]
            large = {"name": "large", "vips": ["192.0.2.99"], "backends": many}
            balancer.put_service(services(range(1))[0] | large)
            assert state(balancer)["unsaved"] == ["configuration"]
            assert "a restart would lose the latest changes" in balancer.log
        with bench.start(config(), directory) as balancer:
            assert backends(balancer) == 11
            assert bench.strays(expected) == 0


def wait_until_written(balancer, files):
    for file in files:
        balancer.wait_for_log(f"{file} is written again")
    wait_for(lambda: not state(balancer)["unsaved"], "everything to be saved")


def test_a_directory_that_is_removed_is_written_again_whole(bench, copy, expected):
    with bench.start(config(), copy) as balancer:
        files = [file for file in copy.iterdir() if file.name != "sidelane.lock"]
        shutil.rmtree(copy.rename(copy.with_name("gone")))
        wait_until_written(balancer, files)
        assert f"{copy / FLOWS} was removed" in balancer.log
        with bench.start(config(), copy, wait=False) as second:
            assert second.wait() == 1
    with bench.start(config(), copy) as balancer:
        assert state(balancer)["restored_connections"] == CONNECTIONS
        assert bench.strays(expected) == 0


@pytest.mark.parametrize(("kind", "options"), [("tmpfs", "size=2m"), ("hugetlbfs", "pagesize=2M")])
def test_truncated_files_end_nothing_and_are_written_again(bench, kind, options):
    if kind == "hugetlbfs":
        huge_pages.reserve()
    with mounted(kind, options) as directory:
        with bench.start(config(), directory) as balancer:
            expected = bench.open_flows(balancer)
            files = [directory / it for it in ("sidelane.header", "sidelane.journal", FLOWS)]
            for file in files:
                os.truncate(file, 0)
            balancer.put_service(services(range(10))[0] | {"idle_timeout": "1h"})
            # The flows of that table choose again.
            expected = [(frame, bench.exchange(frame)) for frame, _ in expected]
            wait_until_written(balancer, files)
            assert "was truncated" in balancer.log
            balancer.call("PATCH", "services", {"put": services(range(20))})
        with bench.start(config(), directory) as balancer:
            assert "damaged" not in balancer.log
            assert backends(balancer) == 20
            assert bench.strays(expected) == 0


def test_a_removed_table_is_written_again_where_there_is_room_for_only_one(bench):
    with mounted("tmpfs", "size=2m") as directory, bench.start(config(), directory) as balancer:
        expected = bench.open_flows(balancer)
        (directory / "filler").write_bytes(bytes(shutil.disk_usage(directory).free))
        (directory / FLOWS).unlink()
        wait_until_written(balancer, [directory / FLOWS])
        with bench.machine.entered():
            balancer.restart()
        assert bench.strays(expected) == 0


def test_a_table_that_is_written_again_under_load_loses_no_flow(socket_path):
    settings = load_config(memif(socket_path, "client"))
    with Load(socket_path, "--flows", "4096") as load, Balancer(settings) as balancer:
        load.wait_for_log("measuring")
        table = Path(state(balancer)["directory"], FLOWS)
        # Now only its entry keeps a flow on its backend.
        balancer.put_service(load_service(range(32)))
        for round in range(1, 3):
            table.unlink()
            balancer.wait_for_log(f"{table} is written again", round)
            balancer.wait_for_traffic(20_000)
        report = load.finish()
    assert (report["bad"], report["moved"]) == (0, 0), report
