"""The kernel's DNAT by nftables, between two veth pairs."""

import json
import os
from contextlib import ExitStack

from .bench import Bench, Json, output_of
from .case import OWN_ADDRESS, Case, backend_address, backend_mac


class Nftables:
    """Receive packet steering moves all forwarding to the worker's core."""

    def __init__(self, bench: Bench, stack: ExitStack, case: Case) -> None:
        self.bench = bench
        self.ends, self.router = (f"sidelane-perf-{os.getpid()}-{n}" for n in ("ends", "router"))
        for namespace in (self.ends, self.router):
            output_of("ip", "netns", "add", namespace)
            stack.callback(output_of, "ip", "netns", "delete", namespace)
        links = [
            f"link add in address 02:00:00:00:00:02 up type veth peer client netns {self.ends}",
            f"link add out up type veth peer servers netns {self.ends}",
            "address add 100.64.0.0/10 dev in",
            f"address add {OWN_ADDRESS[4]}/8 dev out",
            *(
                f"neighbor add {backend_address(number)} lladdr {backend_mac(number)} dev out"
                for number in case.backends
            ),
        ]
        output_of("ip", "-n", self.router, "-batch", "-", stdin="\n".join(links))
        for end in ("client", "servers"):
            output_of("ip", "-n", self.ends, "link", "set", end, "up")
        self.in_router("sysctl", "net.ipv4.ip_forward=1", "net.ipv4.conf.in.accept_local=1")
        mask = f"{1 << bench.worker_cpu % 32:x}" + ",00000000" * (bench.worker_cpu // 32)
        self.in_router("tee", "/sys/class/net/in/queues/rx-0/rps_cpus", stdin=mask)
        choices = ", ".join(f"{number} : {backend_address(number)}" for number in case.backends)
        rules = f"""
            add table ip bench
            add chain ip bench services {{ type nat hook prerouting priority dstnat; }}
            add rule ip bench services ip daddr {case.vip(4)} udp dport 80 \
                dnat to numgen random mod {len(case.backends)} map {{ {choices} }}
        """
        self.in_router("nft", "-f", "-", stdin=rules)

    def in_router(self, *command: object, stdin: str = "") -> str:
        return output_of("ip", "netns", "exec", self.router, *command, stdin=stdin)

    def load(self, case: Case, *options: object) -> Json:
        place = ("ip", "netns", "exec", self.ends, "taskset", "-c", self.bench.generator_cpu)
        program = (self.bench.binaries / "sidelane-veth-load", "client", "--flows", case.flows)
        return dict(json.loads(output_of(*place, *program, *options)))

    def forwarded(self) -> int:
        names, values = self.in_router("cat", "/proc/net/snmp").splitlines()[:2]
        return int(values.split()[names.split().index("ForwDatagrams")])

    def open_flows(self, case: Case) -> None:
        found = self.load(case, "--check", "servers")
        right = found.pop("backends").keys() == case.destinations(case.backends)
        self.bench.expect(right and not found["bad"] and not found["moved"], f"nftables: {found}")

    def confirm_flows(self, case: Case) -> None:
        """conntrack keeps a flow from its first packet."""

    def measure(self, case: Case, seconds: float) -> dict[str, float]:
        before = self.forwarded()
        offered = self.load(case, "--seconds", seconds)
        forwarded = self.forwarded() - before
        tracked = int(self.in_router("sysctl", "-n", "net.netfilter.nf_conntrack_count"))
        return {
            "mpps": forwarded / offered["seconds"] / 1e6,
            "idle": offered["idle"],
            "untracked": max(0, 1 - tracked / case.flows),
        }
