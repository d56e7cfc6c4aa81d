"""The SCTP hosts of the routed lab. They live in a guest, whose kernel has SCTP.

The guest's eth0 is on the clients' segment, and its eth1 on the backends'.
"""

import subprocess

from . import sctp
from .addressing import addresses, prefixes
from .crowd import Crowd
from .guest import Guest
from .lab import Host, Lab
from .routed import VIPS

PORT = 38412
# On the backends' own addresses, for NAT.
TARGET_PORT = 38413
CLIENT = 20
FIRST_BACKEND = 151
SEGMENTS = ("outside", "inside")


def build(lab: Lab, backends: int) -> tuple[Guest, "Annex"]:
    guest = Guest(lab.switch, cards=len(SEGMENTS))
    lab.switch.ip(*(f"link set tap{card} master {name}" for card, name in enumerate(SEGMENTS)))
    return guest, guest.call(Annex, backends)


class Annex(Lab):
    """Each association has two paths, one to the VIP of each family."""

    def __init__(self, backends: int) -> None:
        super().__init__()
        for card, segment in enumerate(SEGMENTS):
            subprocess.run(f"ip link set eth{card} netns {self.switch.path}".split(), check=True)
            self.switch.ip(
                f"link add {segment} up type bridge mcast_snooping 0",
                f"link set eth{card} master {segment} up",
            )
        self.client = self._host("client", CLIENT, network=2)
        for number in range(backends):
            host = self._host(f"b{number}", FIRST_BACKEND + number, network=1)
            host.accept_vips(VIPS)
            sctp.serve(host, VIPS, PORT)
            sctp.serve(host, addresses(FIRST_BACKEND + number), TARGET_PORT)

    def _host(self, name: str, number: int, network: int) -> Host:
        """With fewer processes than `host` starts, since each is slow here."""
        host = Host(name, self)
        self.switch.ip(
            f"link add {name} type veth peer eth0 netns {host.path}",
            f"link set {name} master {SEGMENTS[2 - network]} up",
        )
        host.ip(
            *(f"address add {own} dev eth0" for own in prefixes(number, network)),
            "link set eth0 up",
            *(f"route add default via {via}" for via in addresses(1, network)),
        )
        # An emulated CPU can fall seconds behind. Shorter timers would then bury it in
        # retransmissions, and a path that was given up would wait 30 s for its next probe.
        for name, value in {"rto_initial": 1000, "rto_max": 4000}.items():
            host.sysctl(f"sctp/{name}", value)
        for limit in ("max_init_retransmits", "path_max_retrans", "association_max_retrans"):
            host.sysctl(f"sctp/{limit}", 1000)
        # Linux would keep the client's private address out of an association with a public VIP.
        host.sysctl("sctp/addr_scope_policy", 0)
        return host

    def crowd(self) -> Crowd:
        def connect(vip: str) -> sctp.Sctp:
            mapped = vip if ":" in vip else f"::ffff:{vip}"
            return sctp.Sctp(self.client, mapped, PORT, addresses(CLIENT, network=2))

        return Crowd(connect, VIPS)

    def working_paths(self) -> int:
        return sum(works for _, works in sctp.paths(self.client))
