"""The process on its machine: cores, memory, signals and what it says when it can't start."""

import os
import signal
from pathlib import Path

import pytest

from rig import huge_pages, wait_for
from rig.balancer import Balancer
from rig.echo import Tcp
from rig.peers import load_config, memif
from rig.threads import threads

CPUS = sorted(os.sched_getaffinity(0))


@pytest.fixture
def idle(socket_path):
    """A configuration whose port has no peer."""
    return load_config(memif(socket_path, "server"))


def cpu_seconds(process, thread):
    fields = Path(f"/proc/{process.pid}/task/{thread}/schedstat").read_text().split()
    return int(fields[0]) / 1e9


def naps(process, thread):
    status = Path(f"/proc/{process.pid}/task/{thread}/status").read_text()
    return int(status.split("\nvoluntary_ctxt_switches:")[1].split()[0])


def test_workers_are_pinned_and_the_other_threads_keep_off_their_cores(idle):
    with Balancer(idle, ["taskset", "-c", f"{CPUS[0]},{CPUS[1]}"]) as balancer:
        balancer.wait_until_ready()
        places = {name: os.sched_getaffinity(task) for name, task in threads(balancer).items()}
    assert places.pop(f"worker-{CPUS[1]}") == {CPUS[1]}
    assert "housekeeping" in places
    assert all(place == {CPUS[0]} for place in places.values()), places


def test_a_cpuset_without_core_zero_is_enough(site):
    only = ["taskset", "-c", str(CPUS[-1])]
    balancer = site.machine.start_balancer(site.config(), only)
    assert [row["core"] for row in balancer.get("status")["workers"]] == [CPUS[-1]]
    assert all(os.sched_getaffinity(task) == {CPUS[-1]} for task in threads(balancer).values())
    assert Tcp(site.client, site.vips[0]).echo(b"hello") == b"hello"

    refused = site.machine.start_balancer(site.config(cores=[0]), only, wait=False)
    assert refused.wait() == 2
    assert f"may not use core 0; choose among {CPUS[-1]}" in refused.log


@pytest.mark.parametrize("spin", [False, True])
def test_an_idle_worker_backs_off_unless_told_to_spin(idle, spin):
    with Balancer({**idle, "spin": spin, "cores": [CPUS[-1]]}) as balancer:
        balancer.wait_until_ready()
        worker = threads(balancer)[f"worker-{CPUS[-1]}"]
        if spin:
            wait_for(lambda: cpu_seconds(balancer, worker) > 0.5, "half a second of polling")
            assert naps(balancer, worker) < 20
        else:
            wait_for(lambda: naps(balancer, worker) > 1000, "the worker to sleep between polls")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_and_frees_ports_and_huge_pages(pages, site, how):
    balancer = site.machine.start_balancer(site.config(huge_pages=None), pages.wrapper)
    assert Tcp(site.client, site.vips[0]).echo(b"hello") == b"hello"
    assert balancer.get("status")["huge_pages"]
    assert pages.used() > 0

    assert balancer.stop(how) == 0
    assert not balancer.socket.exists()
    assert "allmulti 0" in site.machine.run("ip", "-d", "link", "show", "eth0")
    wait_for(lambda: pages.used() == 0, "the huge pages to be freed")


class HugePageCgroup:
    """A cgroup of our own with the hugetlb controller, in whichever hierarchy has that."""

    def __init__(self):
        mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
        for _, place, kind, options, *_ in mounts:
            if kind == "cgroup" and "hugetlb" in options.split(","):
                self.files = "limit_in_bytes", "usage_in_bytes"
                break
            if kind == "cgroup2" and "hugetlb" in Path(place, "cgroup.controllers").read_text():
                Path(place, "cgroup.subtree_control").write_text("+hugetlb")
                self.files = "max", "current"
                break
        else:
            pytest.fail("no cgroup hierarchy has the hugetlb controller")
        self.path = Path(place, f"sidelane-test-{os.getpid()}")
        self.path.mkdir()
        self.wrapper = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', self.path / "cgroup.procs"]

    def limit(self, mebibytes):
        (self.path / f"hugetlb.2MB.{self.files[0]}").write_text(str(mebibytes << 20))

    def used(self):
        return int((self.path / f"hugetlb.2MB.{self.files[1]}").read_text())

    def remove(self):
        members = self.path / "cgroup.procs"
        wait_for(lambda: not members.read_text(), "the cgroup to empty")
        self.path.rmdir()


@pytest.fixture
def pages():
    huge_pages.reserve()
    cgroup = HugePageCgroup()
    yield cgroup
    cgroup.remove()


def test_the_cgroups_huge_page_limit_counts_and_not_the_hosts_free_pages(idle, pages):
    pages.limit(8)
    with Balancer({**idle, "huge_pages": True}, pages.wrapper) as balancer:
        assert balancer.wait() == 1
        assert "the cgroup's limit leaves 8 MiB; raise the pod's hugepages-2Mi" in balancer.log
        need = int(balancer.log.split("need ")[1].split()[0])

    with Balancer({**idle, "huge_pages": None}, pages.wrapper) as balancer:
        balancer.wait_until_ready()
        assert "running without huge pages" in balancer.log
        assert not balancer.get("status")["huge_pages"]

    # What it asked for is enough.
    pages.limit(need + need % 2)
    with Balancer({**idle, "huge_pages": True}, pages.wrapper) as balancer:
        balancer.wait_until_ready()
        assert balancer.get("status")["huge_pages"]


@pytest.mark.parametrize(
    ("device", "status", "words"),
    [
        (None, 2, "there is no port to forward on"),
        ("eth7", 2, "cannot open the interface `eth7`"),
        ("net_memif0,rol=server", 2, "memif does not know `rol=server`"),
        ("net_memif0,mac=01:00:00:00:00:01", 2, "not a unicast MAC"),
        ("net_af_packet0,iface=lo,qpairs=99", 2, "list more `cores`"),
        ("net_nonesuch0", 1, "no driver took the device"),
        ("ffff:ff:1f.7", 1, "bound to vfio-pci"),
    ],
)
def test_a_port_that_cannot_open_is_named_with_a_remedy(lab, device, status, words):
    config = {"huge_pages": False, "ports": [{"name": "a", "device": device}] if device else []}
    balancer = lab.switch.start_balancer(config, wait=False)
    assert balancer.wait() == status, balancer.log
    assert words in balancer.log
    assert not balancer.socket.exists()
