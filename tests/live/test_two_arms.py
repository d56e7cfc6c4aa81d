"""The kernel's TCP and UDP across two arms, with clients behind a router."""

import json
import os
import random
import select
import signal
import socket
from contextlib import suppress
from functools import partial

import pytest

from live.test_capture import pick, read, start
from live.test_ports import PAIRS
from live.test_shell import shell
from offline.scene import sidelane
from rig import binary, echo, wait_for
from rig.addressing import address, addresses, prefixes
from rig.background import repeating
from rig.campus import BALANCER, CLIENT, UNTUNNELED_MODES, config, forget_mtus, learned_mtus
from rig.crossing import (
    BACKENDS,
    CLIENT_SUBNETS,
    CLIENTS,
    GATEWAY,
    VIPS,
    TwoArms,
    networks,
    service,
)
from rig.echo import Tcp, Udp, are_alive, wait_for_answer
from rig.kubernetes.setup import set_up
from rig.lab import Host, family
from rig.peers import patch_panel
from rig.prometheus import ANY_PORT, fetch, lint, listening, samples
from rig.terminal import Terminal

BULK = random.Random(1).randbytes(100_000)
# The chance that so many flows miss one of two backends is one in 2^23.
FLOWS = 24
NARROW_MTU = 1300
CORES = sorted(os.sched_getaffinity(0))[:2]
VIP = dict(zip((4, 6), VIPS, strict=True))

every_mode = pytest.mark.parametrize("mode", UNTUNNELED_MODES)
on_two_ports = pytest.mark.parametrize("site", ["ports"], indirect=True)
on_both_layouts = pytest.mark.parametrize(
    "site", ["ports", pytest.param("vlans", marks=pytest.mark.full)], indirect=True
)


class Site(TwoArms):
    """With a balancer of two workers."""

    def __init__(self, layout):
        super().__init__()
        self.machine = Host("balancer", self)
        if layout == "ports":
            devices = self.attach(self.machine)
            self.places = [{"port": device} for device in devices]
        else:
            devices = [self.attach_by_trunk(self.machine, {10: "outside", 20: "inside"})]
            self.places = [{"vlan": 10}, {"vlan": 20}]
        settings = config(devices, cores=CORES, networks=networks("", *self.places))
        self.balancer = self.machine.start_balancer(settings, arguments=ANY_PORT)

    def use(self, mode, mtus=(1500, 1500), **settings):
        """Starts with no flows, and no path MTU that an earlier test has taught."""
        places = [place | {"mtu": mtu} for place, mtu in zip(self.places, mtus, strict=True)]
        tables = {"networks": networks("", *places)}
        self.balancer.apply(tables)
        self.balancer.apply(tables | {"services": [service(mode, **settings)]})
        for host in (self.client, *self.servers.values()):
            forget_mtus(host)
        wanted = {*VIPS, *addresses(GATEWAY)}
        wait_for(lambda: self.balancer.held() >= wanted, "it to answer for its addresses")
        return self.balancer


@pytest.fixture(scope="module")
def sites():
    made = {}
    yield made
    for site in made.values():
        site.close()


@pytest.fixture
def site(sites, request):
    if request.param not in sites:
        sites[request.param] = Site(request.param)
    yield sites[request.param]
    print("Drops so far:", sites[request.param].balancer.get("drops"))


def source_of(client):
    return client.socket.getsockname()[:2]


@pytest.mark.parametrize("site", ["ports", "vlans"], indirect=True)
@every_mode
def test_flows_spread_and_the_backend_sees_the_modes_source(site, mode):
    site.use(mode)
    for version, vip in VIP.items():
        connections = [Tcp(site.client, vip) for _ in range(FLOWS // 2)]
        flows = [Udp(site.client, vip) for _ in range(FLOWS // 2)]
        greetings = [it.greeting for it in connections] + [it.exchange()[0] for it in flows]
        assert {it.server for it in greetings} == set(BACKENDS)
        if mode == "full-nat":
            assert {it.address for it in greetings} == {address(version, BALANCER)}
        else:
            sources = [source_of(client) for client in connections + flows]
            assert [(it.address, it.port) for it in greetings] == sources
        assert [flow.exchange()[0] for flow in flows] == greetings[len(connections) :]
        assert connections[0].echo(BULK) == BULK


@on_both_layouts
@every_mode
def test_large_datagrams_cross_in_fragments_both_ways(site, mode):
    site.use(mode)
    for vip in VIPS:
        for size in (1600, 5000, 20_000):
            assert Udp(site.client, vip).exchange(BULK[:size])[1] == BULK[:size]


@on_both_layouts
@every_mode
def test_each_side_discovers_that_the_other_is_narrower(site, mode):
    site.use(mode, mtus=(1500, NARROW_MTU))
    for version, vip in VIP.items():
        assert Tcp(site.client, vip).echo(BULK) == BULK
        assert learned_mtus(site.client, version) == {NARROW_MTU}
    site.use(mode, mtus=(NARROW_MTU, 1500))
    for version, vip in VIP.items():
        connection = Tcp(site.client, vip)
        assert connection.echo(BULK) == BULK
        assert learned_mtus(site.servers[connection.server], version) == {NARROW_MTU}


@on_two_ports
@every_mode
def test_a_routers_error_reaches_the_backend(site, mode):
    site.use(mode)
    routes = [f"{client} dev eth1 mtu lock {NARROW_MTU}" for client in addresses(CLIENT, CLIENTS)]
    site.router.ip(*(f"route add {route}" for route in routes))
    try:
        for version, vip in VIP.items():
            connection = Tcp(site.client, vip)
            assert connection.echo(BULK) == BULK
            assert learned_mtus(site.servers[connection.server], version) == {NARROW_MTU}
    finally:
        site.router.ip(*(f"route delete {route}" for route in routes))


@on_two_ports
def test_a_routers_error_reaches_egress_from_an_unbound_socket(site, tmp_path):
    """The backend has a primary network too, so unbound sockets have routes of their own."""
    host = site.host("dialler", *prefixes(20), segment="inside")
    site.connect(host, *prefixes(20, 9), segment="primary")
    host.ip(*(f"route add default via {via}" for via in addresses(1, 9)))
    wait_for(lambda: "tentative" not in host.ip("address"), "its addresses to settle")
    flags = [
        *(f"--vip=eth0={vip}" for vip in VIPS),
        *(f"--gateway={gateway}" for gateway in addresses(GATEWAY)),
        *(f"--egress={to}" for to in (*CLIENT_SUBNETS, "0.0.0.0/0", "::/0")),
    ]
    backends = [{"name": host.name, "addresses": addresses(20)}]
    peers, datagram = addresses(CLIENT, CLIENTS), BULK[: NARROW_MTU + 50]
    routes = [f"{peer} dev eth1 mtu lock {NARROW_MTU}" for peer in peers]
    site.router.ip(*(f"route add {route}" for route in routes))
    try:
        for mode in UNTUNNELED_MODES:
            site.use(mode, backends=backends, egress={"to": CLIENT_SUBNETS})
            ports = ["--port=udp/80"] if mode == "dnat" else []
            set_up(host, tmp_path, f"--mode={mode}", *ports, *flags)
            for version, peer in zip(VIP, peers, strict=True):
                wait_for_answer(host, peer)
                assert learned_mtus(host, version) == set()
                with host.socket(family(peer), socket.SOCK_DGRAM) as unbound:
                    unbound.sendto(datagram, (peer, echo.PORT))
                    wait_for(partial(learned_mtus, host, version), "the router's error")
                    assert f"mtu {NARROW_MTU}" in host.ip(f"route get {peer}"), mode
                    unbound.sendto(datagram, (peer, echo.PORT))
                    assert unbound.recv(2000).endswith(datagram)
            set_up(host, tmp_path, "--undo")
    finally:
        site.router.ip(*(f"route delete {route}" for route in routes))


@on_both_layouts
@every_mode
def test_a_client_on_the_backends_network_reaches_the_vip(site, mode):
    site.use(mode)
    for vip in VIPS:
        assert Tcp(site.neighbor, vip).echo(BULK) == BULK
        assert Udp(site.neighbor, vip).ask() in BACKENDS


@on_two_ports
def test_nothing_crosses_that_no_service_allows(site):
    balancer = site.use("dsr")
    listener = site.client.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    listener.bind(("::", 9))
    for version, vip in VIP.items():
        before = balancer.drops("unknown_vip")
        Udp(site.servers["red"], address(version, CLIENT, CLIENTS), 9).socket.send(b"no egress")
        wait_for(lambda before=before: balancer.drops("unknown_vip") > before, "the drop")
        Udp(site.client, vip).ask()
    assert select.select([listener], [], [], 0)[0] == []


def dial(server, peer, kind, source):
    """A socket of the backend that has been greeted by the peer, and the greeting."""
    made = server.socket(family(peer), kind)
    made.bind(source)
    made.connect((peer, echo.PORT))
    if kind == socket.SOCK_DGRAM:
        made.send(b"hello")
    return made, echo.Greeting.parse(made.recv(100).partition(b"\n")[0])


@on_both_layouts
@every_mode
def test_the_peer_sees_egress_come_from_the_vip(site, mode):
    balancer = site.use(mode, egress={"to": CLIENT_SUBNETS})
    for version, vip in VIP.items():
        peer = address(version, CLIENT, CLIENTS)
        # Both backends use one port, which only the first can keep.
        port = 4000 + 10 * version + UNTUNNELED_MODES.index(mode)
        source = (vip if mode == "dsr" else "", port)
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            dialled = [dial(server, peer, kind, source) for server in site.servers.values()]
            first, second = (greeting for _, greeting in dialled)
            assert (first.address, first.port, second.address) == (vip, port, vip)
            assert second.port != port
            for (made, _), name in zip(dialled, BACKENDS, strict=True):
                made.send(name.encode())
                assert made.recv(100).endswith(name.encode())
                made.close()
        assert Tcp(site.servers["red"], peer).echo(BULK) == BULK
        assert Udp(site.servers["green"], peer).exchange(BULK[:5000])[1] == BULK[:5000]
    flows = [row for row in balancer.get("connections") if row["client"].endswith(":80")]
    assert {(row["egress"], row["backend"]) for row in flows} >= {(True, it) for it in BACKENDS}
    lines = balancer.command("show", "connections").stdout.splitlines()
    assert {line.split()[-1] for line in lines} >= {"OPENED-BY", "backend"}


@on_two_ports
@pytest.mark.parametrize("mode", ["dsr", pytest.param("dnat", marks=pytest.mark.full), "full-nat"])
def test_connections_and_egress_outlast_a_crash_under_traffic(site, mode):
    balancer = site.use(mode, egress={"to": CLIENT_SUBNETS})
    connections = [Tcp(site.client, vip) for vip in VIPS for _ in range(4)]
    connections += [Tcp(site.servers["red"], peer) for peer in addresses(CLIENT, CLIENTS)]
    busy = Tcp(site.client, VIPS[0])
    assert are_alive(connections)
    # From now on only their entries lead flows to red.
    settings = json.loads(balancer.file.read_text())
    draining = service(mode, egress={"to": CLIENT_SUBNETS})
    draining["backends"][0]["state"] = "draining"
    balancer.reload(settings | {"services": [draining]})

    def talk():
        assert busy.echo(BULK[:5000]) == BULK[:5000]

    with repeating(talk, pause_seconds=0.005), site.machine.entered():
        balancer.restart()
        assert are_alive(connections)


@on_two_ports
def test_a_capture_shows_each_side_on_its_port_and_can_be_replayed(site, tmp_path):
    balancer = site.use("dsr", servers=("red",))
    flow = Udp(site.client, VIPS[0])
    flow.ask()
    files = {port: tmp_path / port for port in ("any", "eth0", "eth1")}
    captures = [
        start(site.machine, balancer, "-i", port, "-w", file, "-c", count, "udp port 80")
        for (port, file), count in zip(files.items(), "422", strict=True)
    ]
    flow.ask()
    assert [capture.wait() for capture in captures] == [0, 0, 0]
    client = address(4, CLIENT, CLIENTS)
    everything = [
        ("eth0", "in", client, "forwarded to echo/red"),
        ("eth1", "out", client, "forwarded"),
        ("eth1", "in", VIPS[0], "forwarded"),
        ("eth0", "out", VIPS[0], "forwarded"),
    ]
    for port, file in files.items():
        frames = pick(read(file), "port", "side", "source", "verdict")
        assert sorted(frames) == sorted(it for it in everything if port in ("any", it[0]))

    settings = balancer.get("config")
    for network in settings["networks"]:
        known = [row for row in balancer.get("neighbors") if row["network"] == network["name"]]
        network["neighbors"] = [
            {"address": row["address"], "mac": row["mac"]} for row in known if row.get("mac")
        ]
    replay = ["replay", "--json", "--config", "-", files["any"], tmp_path / "out"]
    summary = json.loads(sidelane(*replay, stdin=settings).stdout)
    assert (summary["received"], summary["sent_by"]) == (2, {"inside": 1, "outside": 1})


@pytest.fixture
def fresh_site():
    """No packet of an earlier test's connections opens a flow here."""
    with Site("ports") as site:
        yield site


def test_refusals_and_egress_show_in_captures_metrics_and_top(fresh_site, tmp_path):
    site = fresh_site
    restrictions = {
        "allow": CLIENT_SUBNETS[0],
        "limits": {"connections": 2},
        "quota": {"name": "team", "connections": 5},
        "egress": {"to": CLIENT_SUBNETS},
    }
    balancer = site.use("dsr", **restrictions)
    connections = [Tcp(site.client, VIPS[0]), Tcp(site.servers["red"], address(4, CLIENT, CLIENTS))]
    assert are_alive(connections)
    wait_for(lambda: balancer.get("services")[0]["connections"] == 2, "both flows to count")
    refused = site.client.socket(socket.AF_INET, socket.SOCK_STREAM)
    refused.bind(("", 4100))
    capture = start(site.machine, balancer, "-w", tmp_path / "refusal", "-c2", "tcp port 4100")
    with pytest.raises(ConnectionRefusedError):
        refused.connect((VIPS[0], echo.PORT))
    assert capture.wait() == 0
    assert pick(read(tmp_path / "refusal"), "port", "side", "verdict") == [
        ("eth0", "in", "dropped as connection_limit"),
        ("eth0", "out", "generated"),
    ]
    Udp(site.client, VIPS[1]).socket.send(b"not allowed")
    wait_for(lambda: balancer.get("services")[0]["not_allowed"], "the drop")

    scrape = fetch(site.machine, listening(balancer))
    assert lint(scrape) == ""
    for name, value in {
        "service_connections": 2,
        "service_connection_limit": 2,
        "quota_connections": 2,
        "quota_connection_limit": 5,
    }.items():
        assert samples(scrape, f"sidelane_{name}") == [value]
    for name in ("limited_flows", "not_allowed_packets", "egress_packets"):
        assert samples(scrape, f"sidelane_service_{name}_total")[0] > 0
    headings, cells = map(str.split, balancer.command("show", "services").stdout.splitlines())
    shown = dict(zip(headings, cells, strict=True))
    assert (shown["NETWORK"], shown["BACKEND-NETWORK"], shown["FLOWS"]) == (
        "outside",
        "inside",
        "2",
    )
    with Terminal() as terminal:
        terminal.run([binary("sidelane"), "top", "--socket", balancer.socket])
        terminal.wait_for("8 ACCESS", "inside")


def test_the_shell_builds_two_arms_and_saves_them():
    with TwoArms() as site:
        machine = Host("balancer", site)
        outside, inside = networks("", *({"port": port} for port in site.attach(machine)))
        gateways = inside.pop("gateway_addresses")
        balancer = machine.start_balancer(config(["eth0", "eth1"], networks=[outside, inside]))
        script = f"""
            set network inside gateway_addresses {",".join(gateways)}
            add service echo {VIPS[0]} tcp/80,udp/80 network outside backend_network inside
            add backend echo red 10.1.0.11
            set service echo allow 10.3.0.0/24 egress "{{to: 10.3.0.10}}"
            set service echo limits "{{connections: 50}}" quota "{{name: team, connections: 99}}"
            save {balancer.file}
        """
        shell(balancer, script)
        assert wait_for_answer(site.client, VIPS[0]) == "red"
        saved = json.loads(sidelane("check", "--print", balancer.file).stdout)
        running = balancer.get("config")
        assert (saved["networks"], saved["services"]) == (running["networks"], running["services"])
        assert "1 service with `egress`" in sidelane("check", balancer.file).stdout.decode()
        findings = machine.run(binary("sidelane"), "doctor", "--config", balancer.file)
        assert "between ports `eth0` and `eth1` cross without a copy" in findings

        ambiguous = """
            add service twin 192.0.2.11 tcp/80 network outside backend_network inside mode dnat
            set service twin egress "{to: 10.3.0.0/24}"
            add backend twin red 10.1.0.11
        """
        assert "could reach 10.3.0.10/32" in shell(balancer, ambiguous, status=2)


def test_two_tenants_with_the_same_addresses_on_both_sides_never_meet():
    """The west's backends have jumbo frames, and so their port has buffers of another size."""
    with TwoArms("east-") as east, TwoArms("west-", inside_mtu=9000) as west:
        machine, tenants, places = Host("balancer", west), {"east-": east, "west-": west}, []
        for owner, site in tenants.items():
            outside, inside = ({"port": port} for port in site.attach(machine))
            places += networks(owner, outside, inside | {"mtu": 9000 if site is west else 1500})
        balancer = machine.start_balancer(config(machine.interfaces, networks=places))
        for port, mode in enumerate(UNTUNNELED_MODES, 4000):
            egress = {"to": CLIENT_SUBNETS}
            services = [service(mode, owner, egress=egress) for owner in tenants]
            balancer.apply({"networks": places, "services": services})
            for version, vip in VIP.items():
                for owner, site in tenants.items():
                    wait_for_answer(site.client, vip)
                    _, greeting = dial(
                        site.client, vip, socket.SOCK_STREAM, ("", port + 10 * version)
                    )
                    assert greeting.server.startswith(owner)
                    assert Tcp(site.client, vip).echo(BULK) == BULK
                    peer, source = address(version, CLIENT, CLIENTS), ("", port + 10 * version)
                    _, greeting = dial(site.servers["red"], peer, socket.SOCK_DGRAM, source)
                    assert (greeting.address, greeting.port) == (vip, source[1])


@pytest.mark.parametrize(
    "pair",
    [
        "memif-zero-copy",
        *(pytest.param(it, marks=pytest.mark.full) for it in PAIRS if it != "memif-zero-copy"),
    ],
)
def test_a_port_of_another_kind_may_stall_die_and_return(socket_path, pair):
    """Its one queue leaves a worker that must send through the other."""
    with TwoArms() as site:
        machine = site.host("balancer", segment="outside")
        panel = site.host("panel", segment="inside")
        ours, theirs = (device.format(socket_path) for device in PAIRS[pair])
        near = service("full-nat", name="near", backend_network="outside")
        near |= {"vips": ["10.2.0.100"], "backends": [{"addresses": ["10.3.0.10"]}]}
        settings = config(["eth0"], cores=CORES, services=[service("dsr"), near])
        settings["ports"].append({"name": "shared", "device": ours, "software_rss": False})
        settings["networks"] = networks("", {"port": "eth0"}, {"port": "shared"})
        balancer = machine.start_balancer(settings)

        def carries_traffic():
            balancer.wait_for_link(index=1)
            for vip in VIPS:
                wait_for_answer(site.client, vip)
                assert are_alive(Tcp(site.client, vip) for _ in range(8))
                assert Tcp(site.client, vip).echo(BULK) == BULK
            return True

        def floods_in_vain():
            before, flows = balancer.drops("tx_full"), [Udp(site.client, VIPS[0]) for _ in range(8)]

            def overflows():
                for flow in 20 * flows:
                    with suppress(OSError):
                        flow.socket.send(b"flood")
                return balancer.drops("tx_full") > before

            wait_for(overflows, "the port to overflow")
            wait_for_answer(site.router, "10.2.0.100")
            return Tcp(site.router, "10.2.0.100").echo(BULK) == BULK

        peer = patch_panel(panel, theirs)
        assert carries_traffic()
        peer.popen.send_signal(signal.SIGSTOP)
        assert floods_in_vain()
        peer.kill()
        balancer.wait_for_link(up=False, index=1)
        if not pair.endswith("server"):
            socket_path.unlink()
        patch_panel(panel, theirs)
        assert carries_traffic()
        assert balancer.stop() == 0
