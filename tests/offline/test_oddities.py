"""Options, extension headers, padding, jumbo frames, tags, and frames that make no sense."""

import random

import pytest
from scapy.layers.inet import IP, IPOption_NOP, IPOption_Router_Alert, IPOption_RR
from scapy.layers.inet6 import (
    IPv6ExtHdrDestOpt,
    IPv6ExtHdrFragment,
    IPv6ExtHdrHopByHop,
    IPv6ExtHdrRouting,
    PadN,
)

from offline.packets import flow, flows, fragments, icmp_error, ip
from offline.scene import MODES, NATS, config, ethernet, network

each_mode = pytest.mark.parametrize("mode", MODES)
ALL = flows()
OPTIONS = [[IPOption_Router_Alert()], [IPOption_NOP(), IPOption_RR(routers=["0.0.0.0"] * 9)]]
EXTENSIONS = [
    IPv6ExtHdrHopByHop(),
    IPv6ExtHdrDestOpt(options=[PadN(optdata=bytes(200))]),
    IPv6ExtHdrFragment(id=5),
    IPv6ExtHdrHopByHop() / IPv6ExtHdrDestOpt() / IPv6ExtHdrRouting(type=253) / IPv6ExtHdrDestOpt(),
]


def decorated(each, ttl=64):
    """The flow's data packet with each set of options or extension headers."""
    transport = each.data().payload
    if each.family == 6:
        return [ip(each.source, each.destination, ttl) / extra / transport for extra in EXTENSIONS]
    ends = {"src": each.source, "dst": each.destination, "ttl": ttl}
    return [IP(**ends, options=options) / transport for options in OPTIONS]


@each_mode
def test_options_and_extension_headers_are_stepped_over(scene, mode):
    play = scene(config(mode=mode))
    opened = play.open(ALL)
    sent = [play.send_all(decorated(each)) for each in ALL]
    outcome = play.play()
    for each, first, steps in zip(ALL, opened, sent, strict=True):
        assert set(outcome.backends(steps)) == {outcome.one(first).backend}, each
        if mode in NATS:
            expected = decorated(each.seen_in(outcome.one(first).ip), ttl=63)
            for step, packet in zip(steps, expected, strict=True):
                # Full NAT may give a fragment header an identification of its own.
                start = 48 if IPv6ExtHdrFragment in packet else 0
                assert outcome.one(step).data[start:] == bytes(packet)[start:], packet.summary()


@each_mode
def test_padding_is_no_part_of_the_packet(scene, mode):
    play = scene(config(mode=mode))
    play.open(ALL)
    plain = play.send_all(each.data(b"odd") for each in ALL)
    padded = play.send_all(bytes(each.data(b"odd")) + b"\xee" * 17 for each in ALL)
    outcome = play.play()
    for one, other in zip(plain, padded, strict=True):
        assert meant(outcome.one(one)) == meant(outcome.one(other))


def meant(sent):
    """The IP packet up to its stated length, but for what a tunnel may number."""
    packet = sent.ip
    if packet.version == 6:
        return sent.data[: 40 + packet.plen]
    return sent.data[:4] + sent.data[12 : packet.len]


@each_mode
def test_jumbo_frames_pass_where_the_mtu_allows(scene, mode):
    play = scene(config(network(mtu=9216), mode=mode))
    opened = play.open(ALL)
    packets = [each.of_length(9000, df=True) for each in ALL]
    steps = play.send_all(packets)
    outcome = play.play()
    assert outcome.backends(steps) == outcome.backends(opened)
    for step, packet in zip(steps, packets, strict=True):
        assert outcome.one(step).data.endswith(bytes(packet)[-8900:])


@each_mode
def test_a_priority_tag_belongs_to_the_untagged_network(scene, mode):
    play = scene(config(mode=mode))
    opened = play.open(ALL)
    plain, tagged = play.send_data(ALL), play.send_data(ALL, vlan=5 << 13)
    outcome = play.play()
    assert outcome.backends(tagged) == outcome.backends(opened)
    for one, other in zip(plain, tagged, strict=True):
        assert outcome.one(other).vlan in (None, 0)
        assert meant(outcome.one(one)) == meant(outcome.one(other))


def test_each_unsupported_frame_has_a_reason_of_its_own(scene):
    frame = ethernet(flow("tcp", 4).first())
    unsupported = [
        frame[:30],
        frame[:12] + b"\x88\xcc" + frame[14:],
        frame[:12] + b"\x81\x00\x00\x07" + frame[12:],
        frame[:14] + b"\x43" + frame[15:],
        frame[:23] + b"\x32" + frame[24:],
        ethernet(flow("tcp", 4).but(port=81).first()),
    ]
    play = scene(config())
    for each in unsupported:
        play.send_frame(each)
    outcome = play.play()
    assert outcome.sent == []
    assert list(outcome.dropped.values()) == [1] * len(unsupported), outcome.dropped


@each_mode
def test_no_frame_however_short_or_garbled_stops_the_engine(scene, mode):
    models = [packet for each in ALL for packet in (each.first(), decorated(each)[-1])]
    models += [icmp_error(each.reversed().data()) for each in ALL]
    models += [piece for each in ALL for piece in fragments(each.of_length(120), 1, size=48)]
    chance = random.Random(1)
    play = scene(config(mode=mode))
    for model in map(ethernet, models):
        for length in range(len(model)):
            play.send_frame(model[:length])
        for _ in range(60):
            garbled = bytearray(model)
            for _ in range(2):
                garbled[chance.randrange(12, len(model))] = chance.choice([0, 1, 4, 44, 128, 255])
            play.send_frame(bytes(garbled))
    last = play.send(flow("tcp", 4, 9).first())
    outcome = play.play()
    assert outcome.one(last).backend is not None
    assert len(outcome.sent) + sum(outcome.dropped.values()) >= outcome.summary["received"]
