"""ARP, NDP and ping."""

import socket

import pytest
from scapy.layers.inet import ICMP
from scapy.layers.inet6 import (
    ICMPv6EchoReply,
    ICMPv6EchoRequest,
    ICMPv6ND_NA,
    ICMPv6ND_NS,
    ICMPv6NDOptDstLLAddr,
    ICMPv6NDOptSrcLLAddr,
)
from scapy.layers.l2 import ARP, Ether
from scapy.utils6 import in6_getnsma

from offline.packets import FAMILIES, VIP, client_address, flow, ip
from offline.scene import (
    GATEWAY,
    GATEWAY_MAC,
    OWN,
    OWN_MAC,
    backend_address,
    backend_mac,
    backends,
    config,
    network,
)

each_family = pytest.mark.parametrize("family", FAMILIES)
NAT = {4: "10.1.0.200", 6: "fd00:1::200"}
STRANGER = {4: "10.1.0.99", 6: "fd00:1::99"}


def solicited_group(address):
    return socket.inet_ntop(
        socket.AF_INET6, in6_getnsma(socket.inet_pton(socket.AF_INET6, address))
    )


def who_has(address, hop_limit=255):
    if ":" not in address:
        return ARP(hwsrc=GATEWAY_MAC, psrc=GATEWAY[4], pdst=address)
    header = ip(GATEWAY[6], solicited_group(address), ttl=hop_limit)
    return header / ICMPv6ND_NS(tgt=address) / ICMPv6NDOptSrcLLAddr(lladdr=GATEWAY_MAC)


def is_at(address, mac, solicited=True):
    if ":" not in address:
        asker = OWN[4] if solicited else address
        return ARP(op=2 if solicited else 1, hwsrc=mac, psrc=address, hwdst=OWN_MAC, pdst=asker)
    header = ip(address, OWN[6] if solicited else "ff02::1", ttl=255)
    advertisement = ICMPv6ND_NA(tgt=address, R=0, S=solicited, O=1)
    return header / advertisement / ICMPv6NDOptDstLLAddr(lladdr=mac)


def asked_for(outcome):
    frames = [Ether(sent.frame) for sent in outcome.sent]
    requests = [f.pdst for f in frames if ARP in f and f[ARP].op == 1 and f.pdst != f.psrc]
    return requests + [f.tgt for f in frames if ICMPv6ND_NS in f]


def unresolved(**settings):
    return config(network(neighbors=[]), **({"backends": backends([0])} | settings))


@each_family
def test_it_answers_for_its_addresses_and_no_others(scene, family):
    play = scene(config(network(nat_addresses=[*NAT.values()])))
    ours = [VIP[family], OWN[family], NAT[family]]
    steps = play.send_all(map(who_has, ours), destination="ff:ff:ff:ff:ff:ff")
    others = play.send_all(map(who_has, [STRANGER[family], backend_address(0, family)]))
    outcome = play.play()
    assert outcome.after(*others) == []
    for address, step in zip(ours, steps, strict=True):
        sent = outcome.one(step)
        assert (sent.source, sent.destination) == (OWN_MAC, GATEWAY_MAC)
        answer = Ether(sent.frame).payload
        if family == 4:
            assert (answer.op, answer.psrc, answer.hwsrc) == (2, address, OWN_MAC)
            assert (answer.pdst, answer.hwdst) == (GATEWAY[4], GATEWAY_MAC)
        else:
            assert (answer.tgt, answer.lladdr, answer.S) == (address, OWN_MAC, 1)
            assert (answer.dst, answer.hlim) == (GATEWAY[6], 255)
            checksum = answer.cksum
            del answer[ICMPv6ND_NA].cksum
            assert type(answer)(bytes(answer)).cksum == checksum


@each_family
def test_announce_none_is_silent_about_vips_only(scene, family):
    play = scene(config(network(announce="none")))
    steps = play.send_all(map(who_has, [VIP[family], OWN[family]]))
    outcome = play.play()
    assert [len(outcome.after(step)) for step in steps] == [0, 1]


def test_a_solicitation_that_crossed_a_router_is_ignored(scene):
    play = scene(config())
    play.send(who_has(VIP[6], hop_limit=254))
    assert play.play().sent == []


def test_vips_answer_ping(scene):
    four, six = client_address(4, 0), client_address(6, 0)
    echo = {"id": 7, "seq": 9}
    play = scene(config())
    first = play.send(ip(four, VIP[4]) / ICMP(**echo) / b"an odd count")
    second = play.send(ip(six, VIP[6]) / ICMPv6EchoRequest(**echo, data=b"hello"))
    outcome = play.play()
    answer = outcome.one(first).ip
    assert (answer.src, answer.dst) == (VIP[4], four)
    assert outcome.one(first).data[20 : answer.len] == bytes(ICMP(type=0, **echo) / b"an odd count")
    expected = bytes(ip(VIP[6], six) / ICMPv6EchoReply(**echo, data=b"hello"))
    assert outcome.one(second).data[8:] == expected[8:]


def test_a_ping_from_a_group_address_gets_no_answer(scene):
    play = scene(config())
    play.send(ip("224.0.0.1", VIP[4]) / ICMP())
    play.send(ip("ff02::1", VIP[6]) / ICMPv6EchoRequest())
    outcome = play.play()
    assert (outcome.sent, outcome.dropped) == ([], {"unsupported_icmp": 2})


@each_family
@pytest.mark.parametrize("mode", ["dsr", "gre", "full-nat"])
def test_packets_wait_in_order_for_a_first_resolution(scene, family, mode):
    play = scene(unresolved(mode=mode))
    payloads = [b"packet number %d, in order" % number for number in range(3)]
    play.send_all(flow("udp", family).data(payload) for payload in payloads)
    play.wait(0.05)
    address = backend_address(0, family)
    answer = play.send(is_at(address, backend_mac(0)), source=backend_mac(0))
    outcome = play.play()
    assert asked_for(outcome) == [address]
    released = [(sent.backend, sent.data[-len(payloads[0]) :]) for sent in outcome.after(answer)]
    assert released == [(0, payload) for payload in payloads]


@each_family
def test_a_silent_backend_is_asked_again_and_its_packets_are_counted(scene, family):
    play = scene(unresolved())
    for _ in range(5):
        play.send(flow("udp", family).data())
        play.wait(2)
    play.wait(60)
    play.send(is_at(backend_address(0, family), backend_mac(0)), source=backend_mac(0))
    outcome = play.play()
    assert 3 <= len(asked_for(outcome)) <= 80
    assert [sent for sent in outcome.sent if sent.backend is not None] == []
    assert outcome.dropped["unresolved"] == 5


@each_family
def test_a_changed_mac_is_noticed_unless_the_neighbor_is_static(scene, family):
    address = backend_address(0, family)
    for configuration, expected in ((unresolved(), 5), (config(backends=backends([0])), 0)):
        play = scene(configuration)
        play.send(flow("tcp", family).first())
        play.send(is_at(address, backend_mac(0)), source=backend_mac(0))
        play.wait(2)
        play.send(is_at(address, backend_mac(5), solicited=False), source=backend_mac(5))
        step = play.send(flow("tcp", family).data())
        assert play.play().one(step).backend == expected


@each_family
def test_a_distant_backend_is_reached_by_the_longest_route(scene, family):
    far, prefix = {4: ("10.7.1.1", "10.7.0.0/16"), 6: ("fd00:7::1", "fd00:7::/32")}[family]
    lan = network(neighbors=[])
    lan["routes"].append({"to": prefix, "via": STRANGER[family]})
    play = scene(config(lan, mode="ipip", backends=[{"addresses": far}]))
    play.send(flow("udp", family).data())
    answer = play.send(is_at(STRANGER[family], backend_mac(9)), source=backend_mac(9))
    outcome = play.play()
    assert asked_for(outcome) == [STRANGER[family]]
    assert (outcome.one(answer).backend, outcome.one(answer).ip.dst) == (9, far)


def advertisement(mac=None, to=OWN[6], **flags):
    message = ICMPv6ND_NA(tgt=backend_address(0, 6), R=0, **flags)
    packet = ip(backend_address(0, 6), to, ttl=255) / message
    return packet / ICMPv6NDOptDstLLAddr(lladdr=mac) if mac else packet


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (advertisement(S=1, O=1), 0),
        (advertisement(S=0, O=0), 0),
        (advertisement(backend_mac(5), S=1, O=0), 0),
        (advertisement(backend_mac(5), S=0, O=0), 0),
        (advertisement(backend_mac(5), to="ff02::1", S=1, O=1), 0),
        (advertisement(backend_mac(5), S=1, O=1), 5),
        (advertisement(backend_mac(5), S=0, O=1), 5),
    ],
    ids=["no_mac", "nothing", "no_override", "no_flags", "invalid", "override", "unsolicited"],
)
def test_only_an_advertisement_that_overrides_replaces_a_mac(scene, later, expected):
    """RFC 4861, sections 7.1.2 and 7.2.5. The frames' own source is no answer."""
    play = scene(unresolved())
    play.send(flow("udp", 6).data())
    nameless = play.send(advertisement(S=1, O=1), source=backend_mac(7))
    first = play.send(advertisement(backend_mac(0), S=1, O=0), source=backend_mac(7))
    play.send(later, source=backend_mac(7))
    step = play.send(flow("udp", 6).data())
    outcome = play.play()
    assert outcome.after(nameless) == []
    assert outcome.backends([first, step]) == [0, expected]


def test_any_arp_message_updates_a_known_sender_and_adds_no_other(scene):
    """RFC 826."""
    play = scene(unresolved(mode="full-nat"))
    known = backend_address(0, 4)
    play.send(flow("udp", 4).data())
    play.send(is_at(known, backend_mac(0)))
    play.send(ARP(hwsrc=backend_mac(5), psrc=known, pdst=STRANGER[4]))
    play.send(is_at(STRANGER[4], backend_mac(6), solicited=False))
    step = play.send(flow("udp", 4).but(source=STRANGER[4]).data())
    sent = play.play().one(step)
    assert sent.backend == 5
    play.send(flow("udp", 4).seen_in(sent.ip).reversed().data())
    assert asked_for(play.play()) == [known, STRANGER[4]]
