"""A guest with an IOMMU, two NUMA nodes and cards for vfio-pci: virtio, and an igb with VFs."""

import socket
import subprocess
import tempfile
from pathlib import Path

from . import PATIENCE, wait_for
from .guest import Guest
from .lab import Host

VIRTIO = "0000:00:10.0"
PF = "0000:01:00.0"
VFS = ("0000:01:10.0", "0000:01:10.2")
VF_MACS = ("02:00:00:00:01:00", "02:00:00:00:01:01")
PCI = Path("/sys/bus/pci/devices")
NODES = Path("/sys/devices/system/node")
HUGE_PAGES = "hugepages/hugepages-2048kB"


class Cards(Guest):
    """The virtio card's peer listens on `vhost_socket`. The igb's cable is `switch`'s tap `igb`."""

    def __init__(self, switch: Host, vhost_socket: Path) -> None:
        directory = switch.cleanup.enter_context(tempfile.TemporaryDirectory())
        self._monitor = Path(directory, "monitor")
        switch.ip("tuntap add igb mode tap", "link set igb up")
        options = [
            "-machine q35 -cpu max -smp 2,sockets=2 -m 1G",
            f"-monitor unix:{self._monitor},server,nowait",
            *(
                f"-object memory-backend-memfd,id=m{node},size=512M,share=on "
                f"-numa node,memdev=m{node},cpus={node}"
                for node in (0, 1)
            ),
            "-device intel-iommu,intremap=on,device-iotlb=on",
            f"-chardev socket,id=vhost,path={vhost_socket} -netdev vhost-user,id=v,chardev=vhost",
            "-device virtio-net-pci,id=virtio,netdev=v,addr=10.0,romfile=,"
            "disable-legacy=on,iommu_platform=on,ats=on",
            "-netdev tap,id=i,ifname=igb,script=no,downscript=no",
            "-device pcie-root-port,id=riser,chassis=1",
            "-device igb,id=igb,bus=riser,netdev=i,romfile=",
        ]
        super().__init__(switch, 0, " ".join(options).split(), "intel_iommu=on iommu=pt")
        self.pf: str = self.call(prepare)

    def set_cable(self, card: str, plugged: bool) -> None:
        """`card` is `virtio` or `igb`."""
        with socket.socket(socket.AF_UNIX) as monitor:
            monitor.settimeout(PATIENCE)
            monitor.connect(str(self._monitor))
            monitor.sendall(f"set_link {card} {'on' if plugged else 'off'}\n".encode())
            answer = b""
            while answer.count(b"(qemu)") < 2:
                if not (more := monitor.recv(4096)):
                    raise ChildProcessError(f"QEMU has ended:\n{self._qemu.log}")
                answer += more

    def ip(self, *lines: str) -> None:
        self.call(ip, *lines)


# The rest runs in the guest.


def run(*command: str) -> tuple[int, str, str]:
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


def ip(*lines: str) -> None:
    subprocess.run(["ip", "-batch", "-"], input="\n".join(lines), text=True, check=True)


def interface(address: str) -> str:
    def find() -> Path | None:
        return next((PCI / address).glob("**/net/*"), None)

    return wait_for(find, f"the interface of {address}").name


def driver(address: str) -> str | None:
    link = PCI / address / "driver"
    return link.resolve().name if link.exists() else None


def free_huge_pages() -> list[int]:
    return [int((NODES / f"node{n}" / HUGE_PAGES / "free_hugepages").read_text()) for n in (0, 1)]


def limit_huge_pages(mebibytes: int) -> list[str]:
    """Makes a cgroup as kubelet does for a pod. Gives a command that runs another in it."""
    top = Path("/sys/fs/cgroup")
    subprocess.run(["mount", "-t", "cgroup2", "cgroup2", top], check=True)
    (top / "cgroup.subtree_control").write_text("+hugetlb")
    (top / "pod/container").mkdir(parents=True)
    (top / "pod/hugetlb.2MB.max").write_text(str(mebibytes << 20))
    return ["sh", "-c", f'echo 0 >{top}/pod/container/cgroup.procs && exec "$@"', "sh"]


def prepare() -> str:
    """Makes the VFs, untrusted, with spoof checking and on node 1. Gives the PF's interface."""
    for node in (0, 1):
        (NODES / f"node{node}" / HUGE_PAGES / "nr_hugepages").write_text("80")
    pf = interface(PF)
    Path("/proc/sys/net/ipv6/conf", pf, "disable_ipv6").write_text("1")
    ip(f"link set {pf} up")
    (PCI / PF / "sriov_numvfs").write_text(str(len(VFS)))
    ip(*(f"link set {pf} vf {n} mac {mac} spoofchk on trust off" for n, mac in enumerate(VF_MACS)))
    for address in VFS:
        (PCI / address / "numa_node").write_text("1")
    return pf
