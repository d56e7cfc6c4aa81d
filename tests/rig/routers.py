"""BIRD and FRR as the router of a routed lab, behind one interface.

Both keep their default timers. They peer with the first replica in each family, and send it their
own subnets and `MANY` further routes.
"""

import json
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import wait_for
from .addressing import addresses
from .routed import REPLICA_ASN, ROUTER_ASN, Routed

# Enough to fill many segments.
MANY = [f"172.16.{number // 128}.{number % 128 * 2}/32" for number in range(1500)]
MANY += [f"2001:db8:f:{number:x}::/64" for number in range(1, 501)]
OWN, REPLICA = addresses(1), addresses(2)


@dataclass
class Attributes:
    path: list[int]
    med: int | None
    communities: set[str]


class BirdRouter:
    def __init__(self, routed: Routed, password: str) -> None:
        self.routed = routed
        self.set_password(password)

    def set_password(self, password: str) -> None:
        text = 'protocol direct { ipv4; ipv6; interface "eth1"; }\n'
        for own, replica, family in zip(OWN, REPLICA, ("ipv4", "ipv6"), strict=True):
            routes = [f"route {to} blackhole;" for to in MANY if (":" in to) == (":" in own)]
            text += f"""
                protocol static {{ {family}; {" ".join(routes)} }}
                protocol bgp replica_{family} {{
                  local {own} as {ROUTER_ASN};
                  neighbor {replica} as {REPLICA_ASN};
                  password "{password}";
                  {family} {{ import all; export all; }};
                }}
            """
        self.routed.reconfigure(text)

    def attributes(self, vip: str) -> Attributes:
        lines = self.routed.birdc(f"show route all for {vip}")
        found = dict(re.findall(r"BGP\.(\w+): (.*)", lines))
        tuples = re.findall(r"\((.*?)\)", found["community"] + found["large_community"])
        names = {":".join(re.findall(r"\d+", each)) for each in tuples}
        communities = {name.replace("65535:65281", "no-export") for name in names}
        return Attributes(list(map(int, found["as_path"].split())), int(found["med"]), communities)


class FrrRouter:
    def __init__(self, routed: Routed, password: str) -> None:
        routed.bird.kill()
        self.host = routed.router
        self.directory = Path(routed.lab.enter_context(tempfile.TemporaryDirectory()))
        # The daemons become the user frr.
        self.directory.chmod(0o777)
        self._start("zebra", "")
        wait_for((self.directory / "zserv").exists, "zebra")
        # FRR exchanges no routes without a policy. Nothing else differs from its defaults.
        lines = ["route-map all permit 1", "exit", f"router bgp {ROUTER_ASN}"]
        lines += ["no bgp network import-check"]
        for replica in REPLICA:
            lines += [f"neighbor {replica} remote-as {REPLICA_ASN}"]
            lines += [f"neighbor {replica} password {password}"]
        for replica, family in zip(REPLICA, ("ipv4", "ipv6"), strict=True):
            lines += [f"address-family {family} unicast", "redistribute connected"]
            lines += [f"network {to}" for to in MANY if (":" in to) == (":" in replica)]
            lines += [f"neighbor {replica} activate"]
            lines += [f"neighbor {replica} route-map all {way}" for way in ("in", "out")]
            lines += ["exit-address-family"]
        self._start("bgpd", "\n".join(lines))

    def _start(self, daemon: str, configuration: str, *more: str | Path) -> None:
        file = self.directory / f"{daemon}.conf"
        file.write_text(configuration + "\n")
        self.host.start(
            f"/usr/lib/frr/{daemon}",
            *("--config_file", file, "--pid_file", file.with_suffix(".pid")),
            *("--socket", self.directory / "zserv", "--vty_socket", self.directory),
            *("--vty_port", "0", "--log", "stdout", *more),
        )

    def vtysh(self, *commands: str) -> str:
        line = ["vtysh", "--vty_socket", str(self.directory)]
        return subprocess.check_output([*line, *(f"-c{each}" for each in commands)], text=True)

    def _configure_neighbors(self, setting: str) -> None:
        lines = (f"neighbor {replica} {setting}" for replica in REPLICA)
        self.vtysh("configure", f"router bgp {ROUTER_ASN}", *lines)

    def set_password(self, password: str) -> None:
        self._configure_neighbors(f"password {password}")

    def use_bfd(self) -> None:
        self._start("bfdd", "", "--bfdctl", self.directory / "bfdd.sock")
        wait_for((self.directory / "bfdd.vty").exists, "bfdd")
        self._configure_neighbors("bfd")

    def attributes(self, vip: str) -> Attributes:
        family = "ipv6" if ":" in vip else "ipv4"
        [route] = json.loads(self.vtysh(f"show bgp {family} unicast {vip} json"))["paths"]
        names = " ".join(route[kind]["string"] for kind in ("community", "largeCommunity"))
        path = list(map(int, route["aspath"]["string"].split()))
        return Attributes(path, route["metric"], set(names.split()))
