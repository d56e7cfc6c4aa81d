"""What stands at the far end of a memif or virtio port."""

import json
import os
import signal
from pathlib import Path
from typing import Any

from . import binary
from .balancer import Config
from .lab import Host
from .process import Process


def patch_panel(host: Host, device: str, queues: int = 1) -> Process:
    """Has dpdk-testpmd carry frames between the host's eth0 and the vdev `device`."""
    host.receive_as_from_a_wire()
    cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    eal = (
        f"--lcores=0@({cpus}),1@({cpus}) --no-huge --no-shconf --no-pci --no-telemetry -m 128 "
        f"--single-file-segments --vdev=net_af_packet0,iface=eth0,qpairs={queues}"
    )
    options = f"--total-num-mbufs=8192 --rxq={queues} --txq={queues} --no-flush-rx --no-mlockall"
    # It polls without pause, and the test needs the CPU more.
    testpmd = ["nice", "dpdk-testpmd", *eal.split(), f"--vdev={device}", "--", *options.split()]
    return host.start(*testpmd, "--disable-link-check", "--no-lsc-interrupt")


def memif(socket: Path, role: str, *more: str) -> str:
    """A vdev string."""
    return ",".join([f"net_memif0,role={role},socket={socket},socket-abstract=no", *more])


class Load(Process):
    """`sidelane-load`: a memif server that sends UDP flows and checks every frame that returns."""

    def __init__(self, socket: Path, *options: str) -> None:
        bounded = ["--check", "all", "--seconds", "150"]
        super().__init__([binary("sidelane-load"), "--socket", socket, *bounded, *options])

    def finish(self) -> Any:
        self.stop(signal.SIGINT)
        return json.loads(next(line for line in self.log.splitlines() if line.startswith("{")))


def load_service(backends: range | list[int], **more: Any) -> Config:
    """The service that `Load` and `memif_client` send to."""
    return {
        "name": "load",
        "vips": ["192.0.2.1"],
        "ports": [{"protocol": "udp", "port": 80}],
        "backends": [{"name": f"b{n}", "mac": f"02:00:00:01:00:{n:02x}"} for n in backends],
        **more,
    }


def load_config(device: str, **more: Any) -> Config:
    return {
        "huge_pages": False,
        "connections": 100_000,
        "ports": [{"name": "shared", "device": f"{device},mac=02:00:00:00:00:02"}],
        "networks": [{"name": "load", "announce": "none"}],
        "services": [load_service(range(8))],
        **more,
    }
