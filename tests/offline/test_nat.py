"""dnat and full-nat. Results are compared, byte for byte, with packets that scapy builds anew."""

import pytest
from scapy.layers.inet import UDP, IPOption_Router_Alert
from scapy.layers.inet6 import IPv6ExtHdrDestOpt

from offline.packets import FAMILIES, PORT, flow, flows
from offline.scene import (
    GATEWAY_MAC,
    NATS,
    OWN,
    backend,
    backend_address,
    backend_mac,
    backends,
    config,
    network,
    ports,
    service,
)

each_nat = pytest.mark.parametrize("mode", NATS)
ALL = flows()


def translated(play, clients):
    """Opens the flows, and gives them as their backends see them."""
    steps = play.open(clients)
    outcome = play.play()
    return [each.seen_in(outcome.one(step).ip) for each, step in zip(clients, steps, strict=True)]


@each_nat
def test_there_and_back(scene, mode):
    pool = [backend(0, target_ports={PORT: 8081}), backend(1)]
    play = scene(config(mode=mode, ports=ports(target_port=8080), backends=pool))
    clients = flows(4)
    inside = translated(play, clients)
    there = play.send_all(each.data(tos=0xB9) for each in clients)
    back = play.send_all((each.reversed().data() for each in inside), source=backend_mac(0))
    outcome = play.play()
    assert set(outcome.backends(there)) == {0, 1}
    for client, seen, request, reply in zip(clients, inside, there, back, strict=True):
        number = outcome.one(request).backend
        assert seen.destination == backend_address(number, client.family)
        assert seen.port == (8081, 8080)[number]
        if mode == "dnat":
            assert (seen.source, seen.source_port) == (client.source, client.source_port)
        else:
            assert seen.source == OWN[client.family]
        assert outcome.one(request).data == bytes(seen.data(ttl=63, tos=0xB9))
        assert outcome.one(reply).data == bytes(client.reversed().data(ttl=63))
        assert outcome.one(reply).destination == GATEWAY_MAC


@each_nat
def test_a_range_without_a_target_keeps_the_port(scene, mode):
    play = scene(config(mode=mode, ports=ports("5000-5999")))
    assert {seen.port for seen in translated(play, [f.but(port=5432) for f in ALL])} == {5432}


@each_nat
def test_a_bad_checksum_stays_bad(scene, mode):
    def damaged(packet):
        return bytes(packet)[:-1] + b"?"

    play = scene(config(mode=mode))
    inside = translated(play, ALL)
    steps = play.send_all(damaged(each.data()) for each in ALL)
    outcome = play.play()
    for seen, step in zip(inside, steps, strict=True):
        assert outcome.one(step).data == damaged(seen.data(ttl=63))


@each_nat
def test_udp_checksums_of_zero(scene, mode):
    def without_checksum(packet):
        packet[UDP].chksum = 0
        return bytes(packet)

    clients = flows(protocols=["udp"])
    play = scene(config(mode=mode))
    inside = translated(play, clients)
    absent = play.send(without_checksum(clients[0].data()))
    # With its own checksum as the payload, a datagram sums to zero, which is sent as ffff.
    payloads = [bytes(seen.data(bytes(24)))[-26:-24] + bytes(22) for seen in inside]
    all_ones = play.send_all(f.data(p) for f, p in zip(clients, payloads, strict=True))
    outcome = play.play()
    assert outcome.one(absent).data == without_checksum(inside[0].data(ttl=63))
    assert [outcome.one(step).ip[UDP].chksum for step in all_ones] == [0xFFFF] * 2


@each_nat
def test_a_packet_whose_ttl_runs_out_is_not_forwarded(scene, mode):
    play = scene(config(mode=mode))
    steps = play.send_all(each.first(ttl=1) for each in ALL)
    assert [sent.backend for sent in play.play().after(*steps) if sent.backend is not None] == []


@each_nat
def test_a_backend_can_be_its_own_client(scene, mode):
    clients = [each.but(source=backend_address(0, each.family)) for each in ALL]
    play = scene(config(mode=mode, backends=backends([0])))
    inside = translated(play, clients)
    back = play.send_all((each.reversed().data() for each in inside), source=backend_mac(0))
    outcome = play.play()
    for client, seen, step in zip(clients, inside, back, strict=True):
        # A reply to its own address would never leave the backend.
        assert seen.source != seen.destination
        assert outcome.one(step).backend == 0
        assert outcome.one(step).data == bytes(client.reversed().data(ttl=63))


@each_nat
def test_one_client_port_to_two_vips_of_one_backend_is_not_confused(scene, mode):
    other = {4: "192.0.2.11", 6: "2001:db8::11"}
    configuration = config(mode=mode, backends=backends([0]))
    twin = service(name="twin", vips=[*other.values()], mode=mode, backends=backends([0]))
    configuration["services"].append(twin)
    first = flows(protocols=["tcp", "udp"])
    clients = first + [each.but(destination=other[each.family]) for each in first]
    play = scene(configuration)
    inside = translated(play, clients)
    back = play.send_all(each.reversed().data() for each in inside)
    outcome = play.play()
    for client, step in zip(clients, back, strict=True):
        assert outcome.one(step).data == bytes(client.reversed().data(ttl=63))


def test_clients_of_one_source_port_get_sources_of_their_own(scene):
    pool = ["10.1.0.200", "10.1.0.201", "fd00:1::200", "fd00:1::201"]
    play = scene(config(network(nat_addresses=pool), mode="full-nat", backends=backends([0])))
    inside = translated(play, [each.but(source_port=38412) for each in flows(12)])
    assert len({(seen.protocol, seen.source, seen.source_port) for seen in inside}) == len(inside)
    assert set(pool) <= {seen.source for seen in inside} <= {*pool, *OWN.values()}


@pytest.mark.parametrize("family", FAMILIES)
def test_full_nat_lets_no_stranger_reach_a_client(scene, family):
    play = scene(config(mode="full-nat", backends=backends([0])))
    [reply] = [seen.reversed() for seen in translated(play, [flow("udp", family)])]
    strays = [
        reply.but(source=backend_address(1, family)),
        reply.but(source_port=81),
        reply.but(port=reply.port ^ 1),
        reply.but(protocol="tcp"),
    ]
    steps = play.send_data(strays)
    client = flow("udp", family).source
    assert [sent for sent in play.play().after(*steps) if sent.ip.dst == client] == []


def test_running_out_of_ports_is_counted_and_takes_none_from_a_live_flow(scene):
    play = scene(config(mode="full-nat", backends=backends([0]), connections=200_000))
    live = flow("udp", 4)
    [first] = play.establish([live])
    packet = bytes(flow("udp", 4, 1).data(b""))
    other = bytes(flow("udp", 4, 2).data(b""))
    flood = play.send_all(
        each[:20] + port.to_bytes(2) + each[22:]
        for each in (packet, other)
        for port in range(1, 33500)
    )
    last = play.send(live.data())
    outcome = play.play()
    assert outcome.one(last).data == outcome.one(first).data
    sources = [sent.data[20:22] for sent in outcome.after(*flood) if sent.backend == 0]
    assert 50_000 < len(sources) == len(set(sources) - {outcome.one(first).data[20:22]})
    assert len(outcome.after(*flood)) + sum(outcome.dropped.values()) == len(flood)


@each_nat
def test_replies_alone_keep_a_translation_alive_and_silence_ends_it(scene, mode):
    # SCTP acknowledges all data, so its client is never silent.
    clients = flows(protocols=["tcp", "udp"])
    play = scene(config(mode=mode, idle_timeout="100s"))
    replies = [bytes(seen.reversed().data()) for seen in translated(play, clients)]
    play.wait(2)
    play.send_data(clients)
    for _ in range(12):
        play.wait(30)
        kept = play.send_all(replies)
    play.wait(200)
    late = play.send_all(replies)
    outcome = play.play()
    expected = [bytes(each.reversed().data(ttl=63)) for each in clients]
    assert ([sent.data for sent in outcome.after(*kept)], outcome.after(*late)) == (expected, [])


def in_subnet(number, host):
    return {4: f"10.{number}.0.{host}", 6: f"fd00:{number}::{host}"}


@pytest.mark.parametrize(
    ("where", "subnet"), [(1, 1), (2, 2), (3, 2)], ids=["first", "second", "beyond_the_second"]
)
@pytest.mark.parametrize("options", [False, True], ids=["burst_path", "general_path"])
def test_the_source_is_in_the_subnet_of_the_backend_or_its_gateway(scene, where, subnet, options):
    length = {4: 24, 6: 64}
    lan = network(
        addresses=[f"{in_subnet(n, 2)[f]}/{length[f]}" for n in (1, 2) for f in FAMILIES],
        nat_addresses=[in_subnet(n, 200)[f] for n in (1, 2, 9) for f in FAMILIES],
    )
    far = [{"to": f"{in_subnet(3, 0)[f]}/{length[f]}", "via": in_subnet(2, 1)[f]} for f in FAMILIES]
    lan["routes"] += far
    pool = [{"addresses": [*in_subnet(where, 11).values()], "mac": backend_mac(0)}]
    play = scene(config(lan, mode="full-nat", backends=pool))
    clients = flows(9)
    steps = play.send_all(with_options(it.first()) if options else it.first() for it in clients)
    outcome = play.play()
    # An address outside the link's subnets is routed to the balancer, and serves every backend.
    places = [in_subnet(subnet, 2), in_subnet(subnet, 200), in_subnet(9, 200)]
    assert {
        (it.protocol, outcome.one(step).ip.src) for it, step in zip(clients, steps, strict=True)
    } == {(it.protocol, place[it.family]) for it in clients for place in places}


def with_options(packet):
    header = packet.copy()
    header.remove_payload()
    if packet.version == 6:
        return header / IPv6ExtHdrDestOpt() / packet.payload
    header.options = [IPOption_Router_Alert()]
    return header / packet.payload
