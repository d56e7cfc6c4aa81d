"""The kernel's SCTP on the routes that `host` sets up. Plain routers stand in for the balancers.

Each router knows only its own path, so a path that takes the wrong VIP or interface stays down.
"""

from pathlib import Path

import pytest

from rig import sctp, wait_for
from rig.guest import Guest
from rig.kubernetes.setup import set_up
from rig.lab import Host, Lab

pytestmark = pytest.mark.full

# An address by its subnet and its number there, and a subnet's length.
FORMS = {"ipv4": ("10.{}.0.{}", 24), "ipv6": ("fd00:{}::{}", 64)}
# Each path's subnets. A VIP is most like the peer of the other path, which misleads Linux.
PATHS = [{"inside": 1, "vip": 33, "far": 16}, {"inside": 2, "vip": 17, "far": 32}]


@pytest.fixture(scope="module")
def guest():
    with Lab() as lab:
        yield Guest(Host("machine", lab), cards=0)


@pytest.mark.parametrize("dials", [True, False], ids=["dialling", "answering"])
@pytest.mark.parametrize("version", FORMS)
def test_both_paths_of_a_multi_homed_backend_work(guest, version, dials):
    form, length = FORMS[version]
    lab = guest.call(Lab)
    backend, peer = guest.call(Host, "backend", lab), guest.call(Host, "peer", lab)
    vips, peers, flags = [], [], []
    for at, path in enumerate(PATHS):
        gateway, own = (form.format(path["inside"], number) for number in (1, 11))
        border, far, subnet = (form.format(path["far"], number) for number in (1, 7, 0))
        vip = form.format(path["vip"], 10)
        router = lab.host(f"router{at}", f"{gateway}/{length}", segment=f"inside{at}")
        lab.connect(router, f"{border}/{length}", segment=f"far{at}")
        lab.connect(backend, f"{own}/{length}", segment=f"inside{at}")
        lab.connect(peer, f"{far}/{length}", segment=f"far{at}")
        router.sysctl("ipv4/ip_forward", 1)
        router.sysctl("ipv6/conf/all/forwarding", 1)
        router.ip(f"route add {vip} via {own}")
        peer.ip(f"route add {vip} via {border}")
        vips.append(vip)
        peers.append(far)
        flags += [f"--vip=eth{at}={vip}", f"--gateway={gateway}"]
        flags.append(f"--{'egress' if dials else 'route'}={subnet}/{length}={gateway}")
    guest.call(set_up, backend, Path(f"/run/{version}-{dials}"), *flags)

    ends = [(backend, vips), (peer, peers)]
    (client, own), (server, theirs) = ends if dials else reversed(ends)
    for host in (client, server):
        guest.call(sctp.hurry, host)
    guest.call(sctp.serve, server, theirs, 3868)
    association = guest.call(sctp.Sctp, client, theirs[1], 3868, own)
    assert association.greeting.address == own[1]
    both = {(address, True) for address in peers}
    wait_for(lambda: set(guest.call(sctp.paths, backend)) == both, "both paths")
