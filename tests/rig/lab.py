"""Hosts in network namespaces, joined by bridges.

The namespaces have no names and are held only by descriptors, so they go with this process however
it ends, and tests that run side by side can't meet.
"""

import ctypes
import http.client
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from . import PATIENCE, wait_for
from .balancer import Balancer, Config
from .process import Command, Process

CLONE_NEWNET = 0x40000000
ETH_P_ALL = 3
OWN_NAMESPACE = "/proc/thread-self/ns/net"
libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), "cannot change network namespace; this needs root")


@contextmanager
def _returning() -> Iterator[None]:
    with open(OWN_NAMESPACE) as home:
        try:
            yield
        finally:
            _check(libc.setns(home.fileno(), CLONE_NEWNET))


def family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


class Host:
    """A network namespace. What is started in it ends with its lab."""

    def __init__(self, name: str, cleanup: ExitStack) -> None:
        self.name = name
        self.cleanup = cleanup
        self.interfaces: list[str] = []
        # By interface: the switch, and the name there of the cable's other end.
        self.far_ends: dict[str, tuple[Host, str]] = {}
        with _returning():
            _check(libc.unshare(CLONE_NEWNET))
            self._descriptor = os.open(OWN_NAMESPACE, os.O_RDONLY)
        cleanup.callback(os.close, self._descriptor)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self.sysctl("ipv6/conf/default/accept_dad", 0)
        self.sysctl("ipv4/conf/all/rp_filter", 0)
        self.sysctl("ipv4/conf/default/rp_filter", 0)
        self.ip("link set lo up")

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Sockets and processes that this thread makes meanwhile belong to the host."""
        with _returning():
            _check(libc.setns(self._descriptor, CLONE_NEWNET))
            yield

    def run(self, *command: str | Path, stdin: str = "") -> str:
        with self.entered():
            done = subprocess.run(
                command, input=stdin, capture_output=True, text=True, timeout=PATIENCE
            )
        if done.returncode != 0:
            raise ChildProcessError(f"{self.name}: {command} {stdin}\n{done.stdout}{done.stderr}")
        return done.stdout

    def ip(self, *lines: str) -> str:
        return self.run("ip", "-batch", "-", stdin="".join(f"{line}\n" for line in lines))

    def file(self, text: str) -> Path:
        """In a directory of its own."""
        path = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory()), "file")
        path.write_text(text)
        return path

    def sysctl(self, name: str, value: int) -> None:
        """`name` is a path under /proc/sys/net."""
        with self.entered():
            Path("/proc/sys/net", name).write_text(str(value))

    def bypass_bridge_filters(self) -> None:
        """Where it is loaded, br_netfilter reassembles fragments and drops odd packets."""
        for table in ("iptables", "ip6tables"):
            if Path(f"/proc/sys/net/bridge/bridge-nf-call-{table}").exists():
                self.sysctl(f"bridge/bridge-nf-call-{table}", 0)

    def start(self, *command: str | Path) -> Process:
        with self.entered():
            return self.cleanup.enter_context(Process(command))

    def start_balancer(
        self, config: Config, wrapper: Command = (), wait: bool = True, arguments: Command = ()
    ) -> Balancer:
        with self.entered():
            balancer = self.cleanup.enter_context(Balancer(config, wrapper, arguments))
        if wait:
            balancer.wait_until_ready()
        return balancer

    def tap(self, interface: str = "eth0", ether_type: int = ETH_P_ALL) -> socket.socket:
        """Sends whole frames on the interface, and sees those that pass it."""
        made = self.socket(socket.AF_PACKET, socket.SOCK_RAW)
        made.bind((interface, ether_type))
        return made

    def receive_as_from_a_wire(self, interface: str = "eth0") -> None:
        """For a relay of frames, which would pass on unfinished what the kernel leaves undone."""
        switch, far_end = self.far_ends[interface]
        switch.run("ethtool", "-K", far_end, "tx", "off")

    def socket(self, domain: int, kind: int, protocol: int = 0) -> socket.socket:
        with self.entered():
            made = self.cleanup.enter_context(socket.socket(domain, kind, protocol))
        made.settimeout(PATIENCE)
        return made

    def http_get(self, address: str, path: str) -> tuple[int, str]:
        """The status and the body. `address` has a port."""
        with closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
            with self.entered():
                connection.connect()
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def mac(self, interface: str = "eth0") -> str:
        return self.ip(f"link show {interface}").split("link/ether ")[1].split()[0]

    def add_addresses(self, interface: str, addresses: Iterable[str]) -> None:
        """They can be bound at once."""
        flags = {socket.AF_INET: "", socket.AF_INET6: " nodad"}
        self.ip(*(f"address add {a} dev {interface}{flags[family(a)]}" for a in addresses))

    def accept_vips(self, vips: Iterable[str]) -> None:
        """What a backend needs for direct server return."""
        self.sysctl("ipv4/conf/all/arp_ignore", 1)
        self.sysctl("ipv4/conf/all/arp_announce", 2)
        self.add_addresses("lo", vips)


class Lab(ExitStack):
    """Makes hosts and cables them to named segments. Leaving it ends them all."""

    def __init__(self) -> None:
        super().__init__()
        self.switch = Host("switch", self)
        self.switch.sysctl("ipv6/conf/default/disable_ipv6", 1)
        self.switch.bypass_bridge_filters()
        self._segments: set[str] = set()

    def host(self, name: str, *addresses: str, segment: str = "lan", mtu: int = 1500) -> Host:
        """A host whose eth0 is on `segment`."""
        host = Host(name, self)
        self.connect(host, *addresses, segment=segment, mtu=mtu)
        return host

    def connect(self, host: Host, *addresses: str, segment: str = "lan", mtu: int = 1500) -> str:
        """Gives `host` its next interface. With no addresses, its kernel keeps quiet there."""
        if segment not in self._segments:
            self._segments.add(segment)
            self.switch.ip(f"link add {segment} up type bridge mcast_snooping 0")
        inner = f"eth{len(host.interfaces)}"
        host.interfaces.append(inner)
        outer = self.cable(host, inner)
        host.far_ends[inner] = (self.switch, outer)
        self.switch.ip(
            f"link add {outer} mtu {mtu} type veth peer {inner} mtu {mtu} netns {host.path}",
            f"link set {outer} master {segment} up",
        )
        if not addresses:
            host.sysctl(f"ipv6/conf/{inner}/disable_ipv6", 1)
        host.add_addresses(inner, addresses)
        host.ip(f"link set {inner} up")
        wait_for(
            lambda: (
                "state UP" in host.ip(f"link show {inner}")
                and "state forwarding" in self.switch.run("bridge", "link", "show", "dev", outer)
            ),
            f"{outer} to come up",
        )
        return inner

    def plug_in(self, card: str, segment: str = "lan", vlan: int | None = None) -> None:
        """Joins a segment to a network card of the machine, or to one VLAN on it."""
        lines = []
        if vlan:
            lines = [
                f"link set {card} up",
                f"link add {card}.{vlan} link {card} type vlan id {vlan}",
            ]
            card = f"{card}.{vlan}"
        lines.append(f"link set {card} netns {self.switch.path}")
        subprocess.run(["ip", "-batch", "-"], input="\n".join(lines), text=True, check=True)
        self.switch.ip(f"link set {card} master {segment} up")

    @staticmethod
    def cable(host: Host, interface: str = "eth0") -> str:
        """The name, in the switch, of the interface's other end."""
        return f"{host.name[:12]}-{interface.removeprefix('eth')}"
