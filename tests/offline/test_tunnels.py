"""ipip, gre and gue."""

import pytest
from scapy.layers.inet import ICMP, IP, UDP, defragment
from scapy.layers.inet6 import ICMPv6PacketTooBig, IPv6ExtHdrFragment

from offline.packets import FAMILIES, IP_HEADER, flow, flows, icmp_error, ip, parse_ip, unwrap
from offline.scene import GATEWAY_MAC, OWN, TUNNELS, backend_address, config, ports, service

each_tunnel = pytest.mark.parametrize("mode", TUNNELS)
each_outer = pytest.mark.parametrize("outer", FAMILIES)


def tunnel(mode, outer, **settings):
    return config(mode=mode, backends=[{"addresses": backend_address(0, outer)}], **settings)


def hops_aside(data):
    """A tunnel's entry may count as a hop or not."""
    return data[:7] + data[8:] if data[0] >> 4 == 6 else data[:8] + data[9:10] + data[12:]


@each_tunnel
@each_outer
def test_the_packet_arrives_whole_with_its_dscp_and_ecn(scene, mode, outer):
    packets = [each.data(tos=tos) for each in flows() for tos in (0, 0xB9, 0x2A, 0x03)]
    play = scene(tunnel(mode, outer))
    steps = play.send_all(packets)
    outcome = play.play()
    for packet, step in zip(packets, steps, strict=True):
        sent = outcome.one(step)
        header = sent.ip
        assert (sent.backend, header.src, header.dst) == (0, OWN[outer], backend_address(0, outer))
        assert hops_aside(unwrap(mode, sent.data)) == hops_aside(bytes(packet))
        inner_class = packet.tos if packet.version == 4 else packet.tc
        assert (header.tos if outer == 4 else header.tc) == inner_class
        if outer == 4:
            del header.chksum
            assert bytes(header)[:20] == sent.data[:20]


def test_gue_over_ipv6_sums_what_the_inner_checksum_leaves_out(scene):
    client = flow("udp", 6)
    unsummed, with_trailer = client.data(b"no checksum"), client.data(b"summed") / b"and not"
    unsummed[UDP].chksum = 0
    summed = parse_ip(bytes(client.data(b"summed")))[UDP]
    with_trailer[UDP].len, with_trailer[UDP].chksum = summed.len, summed.chksum
    packets = [client.data(b"odd", tos=0xB9), unsummed, with_trailer]
    play = scene(tunnel("gue", 6))
    steps = play.send_all(packets)
    outcome = play.play()
    for packet, step in zip(packets, steps, strict=True):
        assert hops_aside(unwrap("gue", outcome.one(step).data)) == hops_aside(bytes(packet))


def test_gue_source_ports_vary_by_flow_and_stay_within_one(scene):
    clients = flows(5)
    play = scene(config(mode="gue", gue_port=7000))
    first, second = play.open(clients), play.send_data(clients)
    outcome = play.play()
    assert {outcome.one(step).ip[UDP].dport for step in first} == {7000}
    source_ports = [outcome.one(step).ip[UDP].sport for step in first]
    assert source_ports == [outcome.one(step).ip[UDP].sport for step in second]
    assert len(set(source_ports)) >= 9


@each_tunnel
@each_outer
def test_too_big_names_an_mtu_that_just_fits(scene, mode, outer):
    clients = flows()
    play = scene(tunnel(mode, outer))
    packets = [each.of_length(1500, df=True) for each in clients]
    steps = play.send_all(packets)
    outcome = play.play()
    retries = []
    for client, packet, step in zip(clients, packets, steps, strict=True):
        sent = outcome.one(step)
        error = sent.ip
        assert (sent.destination, error.dst) == (GATEWAY_MAC, client.source)
        if client.family == 4:
            assert (error[ICMP].type, error[ICMP].code) == (3, 4)
            mtu, most = error[ICMP].nexthopmtu, 576
        else:
            mtu, most = error[ICMPv6PacketTooBig].mtu, 1280
        quoted = sent.data[IP_HEADER[client.family] + 8 :]
        assert len(sent.data) <= most
        assert len(quoted) >= IP_HEADER[client.family] + 8
        assert hops_aside(bytes(packet)).startswith(hops_aside(quoted))
        retries.append(play.send(client.of_length(mtu, df=True)))
    outcome = play.play()
    assert [len(outcome.one(step).data) for step in retries] == [1500] * 6


@each_tunnel
@each_outer
def test_a_big_packet_that_may_be_fragmented_is(scene, mode, outer):
    packet = flow("udp", 4).of_length(1500)
    play = scene(tunnel(mode, outer))
    step = play.send(packet)
    sent = play.play().after(step)
    assert [each.backend for each in sent] == [0, 0]
    assert max(len(each.data) for each in sent) <= 1500
    # The RFCs allow fragmenting either the inner packet or the outer.
    first = sent[0].ip
    if outer == 4 and first.flags.MF:
        [whole] = defragment([each.ip for each in sent])
        inner = unwrap(mode, bytes(whole))
    elif outer == 6 and first.nh == 44:
        header = ip(first.src, first.dst)
        header.nh = first[IPv6ExtHdrFragment].nh
        inner = unwrap(mode, bytes(header / b"".join(each.data[48:] for each in sent)))
    else:
        [whole] = defragment([IP(unwrap(mode, each.data)) for each in sent])
        inner = bytes(whole)
    assert inner[12:] == bytes(packet)[12:]


@each_tunnel
def test_ipv6_is_never_told_of_an_mtu_below_its_minimum(scene, mode):
    configuration = tunnel(mode, 6)
    configuration["networks"][0]["mtu"] = 1280
    play = scene(configuration)
    least, larger = play.send_all(flow("udp", 6).of_length(length) for length in (1280, 1284))
    outcome = play.play()
    assert [(sent.backend, len(sent.data) <= 1280) for sent in outcome.after(least)] == [
        (0, True)
    ] * 2
    assert outcome.one(larger).ip[ICMPv6PacketTooBig].mtu == 1280


@each_tunnel
@each_outer
def test_a_narrow_link_inside_the_tunnel_is_reported_to_the_client(scene, mode, outer):
    """RFC 2003, section 5.1, and RFC 2473, section 8: relayed at once, or for the next packet."""
    client = flow("tcp", 4)
    play = scene(tunnel(mode, outer))
    first = play.send(client.of_length(1400, df=True))
    error = play.send(icmp_error(play.play().one(first).ip, quote=500))
    again = play.send(client.of_length(1400, df=True))
    told = [s.ip for s in play.play().after(error, again) if s.backend is None]
    assert {(each.dst, each[ICMP].code) for each in told} == {(client.source, 4)}
    assert all(1200 <= each[ICMP].nexthopmtu <= 1260 for each in told)


def narrow(about, mtu, quote):
    error = icmp_error(about, quote=quote)
    setattr(error.payload, "nexthopmtu" if about.version == 4 else "mtu", mtu)
    return error


def told_mtu(sent):
    return sent.ip[ICMP].nexthopmtu if sent.ip.version == 4 else sent.ip[ICMPv6PacketTooBig].mtu


@each_tunnel
@each_outer
def test_a_paths_mtu_is_remembered_for_ten_minutes_and_for_that_backend_alone(scene, mode, outer):
    """RFC 2003, section 5: the error may quote too little to name the client."""
    configuration = tunnel(mode, outer)
    wide = service(name="wide", mode=mode, ports=ports(81))
    configuration["services"].append(
        wide | {"backends": [{"addresses": backend_address(1, outer)}]}
    )
    clients = flows()
    play = scene(configuration)
    first = play.send(clients[0].of_length(1440, df=True))
    wrapped = play.play().one(first)
    left = 1400 - (len(wrapped.data) - 1440)
    play.open(clients)
    # A later error can't widen the path.
    play.send_all(narrow(wrapped.ip, mtu, IP_HEADER[outer] + 8) for mtu in (1420, 1400, 1410))
    play.wait(590)
    refused = play.send_all(each.of_length(left + 4, df=True) for each in clients)
    fitting = play.send_all(each.of_length(left, df=True) for each in clients)
    elsewhere = play.send_all(each.but(port=81).of_length(1440, df=True) for each in clients)
    fragmented = play.send(flow("udp", 4).of_length(1440))
    play.wait(20)
    later = play.send_all(each.of_length(1440, df=True) for each in clients)
    outcome = play.play()
    assert [told_mtu(outcome.one(step)) for step in refused] == [left] * 6
    assert [len(outcome.one(step).data) for step in fitting] == [1400] * 6
    assert [len(sent.data) <= 1400 for sent in outcome.after(fragmented)] == [True] * 2
    assert outcome.backends(elsewhere + later) == [1] * 6 + [0] * 6
    assert outcome.dropped == {"path_mtu": 3}


@each_tunnel
@each_outer
def test_the_least_ipv6_packet_crosses_a_narrow_path_in_fragments(scene, mode, outer):
    """RFC 2473, section 7.1."""
    packet = flow("udp", 6).of_length(1280)
    play = scene(tunnel(mode, outer))
    first = play.send(packet)
    play.send(narrow(play.play().one(first).ip, 1280, 500))
    again = play.send(packet)
    sent = play.play().after(again)
    assert [(each.backend, len(each.data) <= 1280) for each in sent] == [(0, True)] * 2


@pytest.mark.parametrize(
    ("outer", "given", "taken"), [(4, 0, 1006), (4, 68, 552), (4, 1490, 1500), (6, 1279, 1500)]
)
def test_an_mtu_that_cannot_be_true_is_not_believed(scene, outer, given, taken):
    client = flow("tcp", 4)
    play = scene(tunnel("ipip", outer))
    first = play.send(client.of_length(1400, df=True))
    play.send(narrow(play.play().one(first).ip, given, IP_HEADER[outer] + 8))
    step = play.send(client.of_length(1500, df=True))
    assert told_mtu(play.play().one(step)) == taken - IP_HEADER[outer]
