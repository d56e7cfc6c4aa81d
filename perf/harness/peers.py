"""What sidelane is compared with on memif: testpmd as the ceiling, and VPP's balancer."""

import re
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

from .bench import Bench, BenchError, require_huge_pages
from .case import OWN_ADDRESS, Case, backend_address, backend_mac
from .memif import MemifSubject

# VPP's modes, and what the generator expects of each.
VPP_MODES = {"l3dsr": "l3dsr", "gre4": "gre", "nat4": "dnat"}


class Testpmd(MemifSubject):
    # It keeps nothing outside its memory, and takes a second to stop in good order.
    end_with = signal.SIGKILL

    def __init__(self, bench: Bench, stack: ExitStack) -> None:
        super().__init__(bench, stack, "testpmd")
        require_huge_pages(64)
        self.start(
            [
                "dpdk-testpmd",
                f"--lcores=0@{bench.generator_cpu},1@{bench.worker_cpu}",
                *("--in-memory", "--single-file-segments", "--no-pci", "--no-telemetry"),
                f"--vdev={bench.memif(self.socket)}",
                "--",
                *("--forward-mode=macswap", "--port-topology=loop", "--no-flush-rx"),
                *("--no-lsc-interrupt", "--disable-link-check"),
                f"--burst={bench.testpmd_burst}",
                f"--mbcache={min(512, max(250, 2 * bench.testpmd_burst))}",
                f"--total-num-mbufs={4 * bench.ring}",
            ]
        )

    def destinations(self, case: Case) -> set[str]:
        return {"02:00:00:00:00:01"}


class Vpp(MemifSubject):
    def __init__(self, bench: Bench, stack: ExitStack, mode: str, case: Case) -> None:
        super().__init__(bench, stack, f"VPP {mode}")
        assert bench.vpp
        # A bucket holds four flows. With one for each flow, under 0.5% stay untracked.
        buckets = max(1024, 1 << (case.flows - 1).bit_length())
        heap = 512 + (2 * buckets * 64 >> 20)
        require_huge_pages(heap + 64)
        here = self.directory
        (here / "setup").write_text("\n".join(self.commands(mode, case, buckets)) + "\n")
        (here / "startup").write_text(f"""
            unix {{ nodaemon runtime-dir {here} cli-listen {here}/cli }}
            api-segment {{ prefix {here.name} }}
            statseg {{ socket-name {here}/stats }}
            cpu {{ main-core {bench.worker_cpu} }}
            memory {{ main-heap-size {heap}M main-heap-page-size 2M }}
            buffers {{ buffers-per-numa 16384 page-size 2M }}
            plugins {{
                path {plugins_of(bench.vpp)}
                plugin default {{ disable }}
                plugin memif_plugin.so {{ enable }}
                plugin lb_plugin.so {{ enable }}
            }}
        """)
        self.start([bench.vpp, "-c", here / "startup"])

    def commands(self, mode: str, case: Case, buckets: int) -> list[str]:
        vip = f"{case.vip(4)}/32" + (" protocol udp port 80" if mode == "nat4" else "")
        details = {"l3dsr": "dscp 7", "gre4": "", "nat4": "type clusterip target_port 80"}[mode]
        return [
            f"create memif socket id 1 filename {self.socket}",
            f"create interface memif id 0 socket-id 1 slave ring-size {self.bench.ring}"
            " hw-addr 02:00:00:00:00:02",
            f"set interface ip address memif1/0 {OWN_ADDRESS[4]}/8",
            *(
                f"set ip neighbor memif1/0 {backend_address(number)} {backend_mac(number)} static"
                for number in case.backends
            ),
            f"lb conf ip4-src-address {OWN_ADDRESS[4]} buckets {buckets} timeout 600",
            f"lb vip {vip} encap {mode} {details} new_len 65536",
            f"lb as {vip} {' '.join(map(backend_address, case.backends))}",
            # Last, so that the generator's first frame finds everything in place.
            "set interface state memif1/0 up",
        ]

    def configure(self) -> None:
        """VPP would run a startup-config only after two seconds."""
        self.await_socket(self.directory / "cli")
        self.untracked(after=f"exec {self.directory}/setup\n")

    def untracked(self, after: str = "") -> int:
        with socket.socket(socket.AF_UNIX) as cli:
            cli.settimeout(30)
            cli.connect(str(self.directory / "cli"))
            # The console is Telnet, and waits for a terminal type.
            cli.sendall(b"\xff\xfa\x18\x00dumb\xff\xf0")
            cli.sendall(f"{after}show lb vips verbose\n".encode())
            answer = b""
            while not (count := re.search(rb"untracked packet: (\d+)\s", answer)):
                if not (part := cli.recv(65536)):
                    raise self.failure("its console gave no counters")
                answer += part
            return int(count[1])


def plugins_of(vpp: Path) -> Path:
    for plugin in vpp.resolve().parents[1].glob("lib*/**/vpp_plugins/lb_plugin.so"):
        return plugin.parent
    raise BenchError(f"no lib/vpp_plugins/lb_plugin.so beside {vpp}; install VPP's core plugins")
