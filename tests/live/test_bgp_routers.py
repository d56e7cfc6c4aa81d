"""What routers ask of BGP: passwords, attributes, graceful restart and learned routes."""

import json
import stat

import pytest

from rig import wait_for
from rig.addressing import addresses, prefixes
from rig.echo import Tcp, are_alive, serve
from rig.routed import REPLICA_ASN, ROUTER_ASN, VIPS, Routed
from rig.routers import MANY, Attributes, BirdRouter, FrrRouter

PASSWORD, NEXT_PASSWORD = r"s3cr\n{e}t;'$/*\\", "an0ther-s3cret"
COMMUNITIES = ["64512:100", "4200000000:1:2", "no-export"]
FAR_SUBNETS = {"10.2.0.0/24", "fd00:2::/64"}


class Site:
    """A replica without configured routes, whose client and backend are behind the router."""

    def __init__(self, lab, router, **settings):
        self.routed = Routed(lab)
        self.router = router(self.routed, PASSWORD)
        far = lab.host("far", *prefixes(101, network=2), segment="outside")
        far.ip(*(f"route add default via {via}" for via in addresses(1, network=2)))
        serve(far, addresses(101, network=2))
        backends = [{"name": "far", "addresses": addresses(101, network=2)}]
        service = self.routed.service(mode="full-nat") | {"backends": backends}
        peers = [{"address": it, "asn": ROUTER_ASN, "password_file": "key"} for it in addresses(1)]
        bgp = {"local_asn": REPLICA_ASN, "learn_routes": True, "peers": peers, **settings}
        self.replica = self.routed.add_replica()
        # FRR sends to the link-local next hop, which must not be a random one.
        self.replica.host.sysctl("ipv6/conf/default/addr_gen_mode", 3)
        network = self.replica.network(routes=[], bgp=bgp)
        self.balancer = self.replica.start(self.replica.config(service, networks=[network]))
        self.key = self.balancer.file.with_name("key")

    def learned(self):
        return {row["to"] for row in self.balancer.get("routes") if row["peer"]}

    def wait_for_sessions(self, state, detail=""):
        def are_so():
            rows = self.balancer.get("bgp")
            return rows and all(
                row["state"] == state and detail in (row["detail"] or "") for row in rows
            )

        wait_for(are_so, f"sessions that are {state}: {detail}")

    def connect(self):
        wait_for(lambda: all(map(self.routed.next_hops, VIPS)), "the VIPs")
        wait_for(lambda: self.learned() == {*MANY, *FAR_SUBNETS}, "all routes")
        return [Tcp(self.routed.client, vip) for vip in VIPS]

    def all_that_it_tells(self):
        balancer, subjects = self.balancer, ("status", "config", "bgp", "routes", "owners")
        told = [balancer.log, self.replica.bird.log]
        told += [balancer.command("show", subject, "--json").stdout for subject in subjects]
        state = balancer.get("status")["state"]["directory"]
        grep = ["sh", "-c", 'grep -rl -e s3cr -e 172.16.0.2/32 "$0" | wc -l', state]
        assert self.replica.host.run(*grep).strip() == "0"
        return "".join(told)


@pytest.mark.parametrize("router", [FrrRouter, pytest.param(BirdRouter, marks=pytest.mark.full)])
def test_a_signed_session_carries_attributes_out_and_routes_in(lab, router):
    site = Site(lab, router, communities=COMMUNITIES, med=70, prepend=2, restart_time="1h")
    site.wait_for_sessions("down", f"cannot read the password in {site.key}")
    bird_file = site.balancer.socket.with_suffix(".bird.conf")
    assert "protocol bgp" not in bird_file.read_text()
    site.key.write_text('s3cr"et')
    site.wait_for_sessions("down", "double quote")
    reasons = {row["reason"] for row in site.balancer.get("owners")}
    assert reasons == {"it has not learned the routers' routes yet"}

    site.key.write_bytes(f"\ufeff{PASSWORD}\r\n".encode())
    connections = site.connect()
    for vip in VIPS:
        assert site.router.attributes(vip) == Attributes([REPLICA_ASN] * 3, 70, set(COMMUNITIES))
    assert stat.S_IMODE(bird_file.stat().st_mode) == 0o600
    table = site.balancer.command("show", "routes").stdout
    assert ["inside", "10.2.0.0/24", "10.1.0.1", "10.1.0.1"] in map(str.split, table.splitlines())

    # Both sides keep their routes while BIRD is away, and when it is back.
    with site.routed.router.start("ip", "monitor", "route") as monitor:
        site.replica.bird.kill()
        site.wait_for_sessions("down", "BIRD is not running")
        assert are_alive(connections)
        site.replica.start_bird()
        site.replica.bird.wait_for_log("Graceful restart done")
        site.wait_for_sessions("established")
        assert are_alive(connections)
        assert "Deleted" not in monitor.log

    site.router.set_password(NEXT_PASSWORD)
    wait_for(lambda: not site.learned(), "the routes to go with their sessions")
    site.key.write_text(NEXT_PASSWORD)
    site.connect()

    site.key.unlink()
    site.wait_for_sessions("established", "keeping the earlier password")
    assert "s3cr" not in site.all_that_it_tells()


@pytest.mark.full
@pytest.mark.parametrize("router", [BirdRouter, FrrRouter])
def test_graceful_restart_does_not_keep_a_dead_replicas_routes(lab, router):
    site = Site(lab, router, restart_time="1h")
    site.key.write_text(PASSWORD)
    site.connect()
    site.balancer.kill()
    site.routed.wait_for_routes([])


@pytest.mark.full
def test_frr_with_bfd_drops_a_dead_replica_and_a_wrong_password_is_named(lab):
    peer = {"asn": ROUTER_ASN, "password_file": "key", "bfd": True}
    peers = [peer | {"address": address} for address in addresses(1)]
    site = Site(lab, FrrRouter, peers=peers, hold_time="3m", bfd_interval="1s")
    site.key.write_text(NEXT_PASSWORD)
    site.wait_for_sessions("connect", "password")
    site.key.write_text(PASSWORD)
    site.wait_for_sessions("established", "does not answer BFD")
    site.router.use_bfd()
    wait_for(lambda: site.router.vtysh("show bfd peers").count("Status: up") == 2, "BFD")
    wait_for(lambda: "BFD, so" not in str(site.balancer.get("bgp")), "the remark to go")
    assert are_alive(site.connect())
    site.balancer.kill()
    site.routed.wait_for_routes([])


def test_too_many_routes_are_refused_and_the_rest_outlast_the_routers_restart(lab):
    routed = Routed(lab)
    replica = routed.add_replica()
    routes = "".join(f"route 172.16.{n // 256}.{n % 256}/32 blackhole;\n" for n in range(20_001))
    # Within one AS, and with a next hop that is not on the link.
    routed.reconfigure(f"""
        ipv4 table many;
        protocol static {{ ipv4 {{ table many; }}; {routes} }}
        protocol bgp {{
          local as {REPLICA_ASN}; neighbor {replica.addresses[0]} as {REPLICA_ASN}; direct;
          graceful restart on; graceful restart time 4000;
          ipv4 {{ table many; import all; export all; next hop address 10.7.0.1; }};
        }}
    """)
    peers = [{"address": "10.1.0.1", "asn": REPLICA_ASN}]
    network = replica.network(bgp={"local_asn": REPLICA_ASN, "learn_routes": True, "peers": peers})
    balancer = replica.start(replica.config(networks=[network]))

    def gateways():
        return [row["via"] for row in balancer.get("routes") if row["peer"]]

    balancer.wait_for_log("more than 20000 routes")
    wait_for(lambda: gateways() == ["10.1.0.1"] * 20_000, "the routes up to the limit")
    routed.bird.kill()
    balancer.wait_for_log("a BGP session has ended")
    assert len(gateways()) == 20_000
    network["bgp"]["learn_routes"] = False
    balancer.apply({"networks": [network], "services": []})
    assert gateways() == []


def test_with_two_arms_only_the_vips_network_announces_and_replies_follow_its_routes(lab):
    routed = Routed(lab)
    BirdRouter(routed, PASSWORD)
    replica, gateways = routed.add_replica(), addresses(254, network=3)
    device = lab.connect(replica.host, segment="pods")
    backend = lab.host("pod", *prefixes(101, network=3), segment="pods")
    backend.ip(*(f"route add default via {via}" for via in gateways))
    backend.accept_vips(VIPS)
    serve(backend, VIPS)
    command = routed.other_bird("10.3.0.101", f"neighbor 10.3.0.2 as {REPLICA_ASN};")
    backend.start(*command)

    peers = [{"address": it, "asn": ROUTER_ASN, "password_file": "key"} for it in addresses(1)]
    bgp = {"local_asn": REPLICA_ASN, "learn_routes": True, "peers": peers}
    pods = {"name": "pods", "port": "pods", "addresses": prefixes(2, network=3), "announce": "bgp"}
    pods["gateway_addresses"] = gateways
    pods["bgp"] = {
        "local_asn": REPLICA_ASN,
        "peers": [{"address": "10.3.0.101", "asn": ROUTER_ASN}],
    }
    service = routed.service(network="inside", backend_network="pods")
    service["backends"] = [{"name": "pod", "addresses": addresses(101, network=3)}]
    service["egress"] = {"to": sorted(FAR_SUBNETS)}
    config = replica.config(service, networks=[replica.network(port="uplink", routes=[], bgp=bgp)])
    config["networks"].append(pods)
    config["ports"].append({"name": "pods", "device": device})
    balancer = replica.start(config)
    balancer.file.with_name("key").write_text(PASSWORD)

    routed.wait_for_routes([replica])
    assert all(Tcp(routed.client, vip).echo(b"hello") == b"hello" for vip in VIPS)
    serve(routed.client, addresses(10, network=2))
    assert [Tcp(backend, peer).greeting.address for peer in addresses(10, network=2)] == VIPS

    def sessions():
        return [(row["state"], row["routes"]) for row in balancer.get("bgp")]

    wait_for(
        lambda: sessions() == [("established", count) for count in (1, 1, 0)], "no more routes"
    )
    assert "/32" not in backend.run("birdc", "-s", command[-1], "show route")


def test_it_says_why_each_session_is_down(lab):
    routed = Routed(lab)
    replica = routed.add_replica()
    own, locked = replica.addresses[0], 'password "theirs"; connect delay time 1;'
    signed, usual = {"password_file": "key"}, f"neighbor {own} as {REPLICA_ASN};"
    # Each case has a router of its own: what we configure, what it does, and what we should say.
    cases = [
        ({"asn": 65000}, usual, "the router is not in AS 65000"),
        ({}, f"neighbor {own} as 65000;", f"the router expects another AS than {REPLICA_ASN}"),
        ({}, usual + locked, "the router uses a password"),
        (signed, usual + locked, "the router uses another password"),
        (signed, usual + "connect delay time 1;", "the router uses no password"),
        (signed, usual + locked + "passive;", "as a neighbour with the same password"),
        ({}, f"neighbor 10.1.0.99 as {REPLICA_ASN};", "the router hangs up"),
        ({}, None, "the router refuses the connection"),
    ]
    peers, expected = [{"address": "fd00:1::99", "asn": ROUTER_ASN}], ["does not answer NDP"]
    for number, (ours, theirs, words) in enumerate(cases, start=20):
        address = f"10.1.0.{number}"
        host = lab.host(f"router{number}", f"{address}/24", segment="inside")
        if theirs:
            host.start(*routed.other_bird(address, theirs))
        peers.append({"address": address, "asn": ROUTER_ASN, **ours})
        expected.append(words)
    network = replica.network(bgp={"local_asn": REPLICA_ASN, "peers": peers})
    balancer = replica.start(replica.config(networks=[network]))
    balancer.file.with_name("key").write_text("ours")

    unseen = dict(enumerate(expected))

    def has_said_all():
        for number, row in enumerate(balancer.get("bgp")):
            assert row["state"] != "established"
            if expected[number] in (row["detail"] or ""):
                unseen.pop(number, None)
        return not unseen

    try:
        wait_for(has_said_all, "a reason for each session")
    finally:
        print(unseen, json.dumps(balancer.get("bgp"), indent=1))
