"""What the connection table remembers, and when it lets go."""

import pytest
from scapy.layers.inet import ICMP, TCP
from scapy.layers.inet6 import ICMPv6DestUnreach
from scapy.layers.sctp import SCTP, SCTPChunkAbort

from offline.packets import ABORT, IP_HEADER, SHUTDOWN_COMPLETE, chunk, flow, flows, icmp_error
from offline.scene import DRAINED, GATEWAY_MAC, backend, backends, config, ports

# Each kind of connection record.
each_kind = pytest.mark.parametrize("mode", ["dsr", "dnat", "full-nat"])
ALL = flows()


def first_only(**settings):
    return config(backends=backends([0]), **settings)


def first_drains(**settings):
    return config(backends=DRAINED, **settings)


@each_kind
@pytest.mark.parametrize(
    "later",
    [
        DRAINED,
        [backend(1), backend(0, weight=0)],
        [backend(1, weight=60000), backend(0)],
    ],
    ids=["draining", "weightless", "outweighed"],
)
def test_flows_stay_while_new_ones_go_elsewhere(scene, mode, later):
    play = scene(first_only(mode=mode))
    play.open(ALL)
    play.change(config(mode=mode, backends=later))
    old, new = play.send_data(ALL), play.open(flows(start=1))
    outcome = play.play()
    assert (outcome.backends(old), outcome.backends(new)) == ([0] * 6, [1] * 6)


def test_dsr_adopts_flows_in_mid_stream(scene):
    play = scene(first_only())
    play.send_data(ALL)
    play.change(first_drains())
    steps = play.send_data(ALL)
    assert play.play().backends(steps) == [0] * 6


def test_without_tracking_flows_follow_the_hash(scene):
    play = scene(first_only(tracking=False))
    play.establish(ALL)
    play.change(first_drains(tracking=False))
    steps = play.send_data(ALL)
    assert play.play().backends(steps) == [1] * 6


@each_kind
def test_a_flow_whose_backend_is_removed_goes_to_a_live_one(scene, mode):
    datagrams = flows(protocols=["udp", "sctp"])
    play = scene(first_only(mode=mode))
    play.establish(datagrams)
    play.change(config(mode=mode, backends=backends([1])))
    moved = play.send_data(datagrams)
    # A namesake that comes later is another backend, and must not get the flows back.
    play.change(config(mode=mode, backends=[backend(0), backend(1, state="draining")]))
    stayed = play.send_data(datagrams)
    outcome = play.play()
    assert outcome.backends(moved + stayed) == [1] * 8
    assert outcome.summary["backends"] == {"web/b0": 12, "web/b1": 8}


@each_kind
@pytest.mark.parametrize(("ending", "pause"), [("FA", 0), ("R", 0), (None, 300)])
def test_a_reused_source_port_gets_a_ready_backend(scene, mode, ending, pause):
    connections = flows(protocols=["tcp"])
    play = scene(first_only(mode=mode))
    play.establish(connections)
    play.change(first_drains(mode=mode))
    closing = play.send_all(each.tcp(ending) for each in connections if ending)
    play.wait(pause)
    reopened = play.open(connections) + play.send_data(connections)
    outcome = play.play()
    assert set(outcome.backends(closing)) <= {0}
    assert outcome.backends(reopened) == [1] * 4


@each_kind
def test_a_stray_syn_does_not_move_a_busy_connection(scene, mode):
    connections = flows(protocols=["tcp"])
    play = scene(first_only(mode=mode))
    play.establish(connections)
    play.change(first_drains(mode=mode))
    steps = play.open(connections) + play.send_data(connections)
    assert play.play().backends(steps) == [0] * 4


@each_kind
def test_a_service_without_backends_refuses_until_one_appears(scene, mode):
    play = scene(config(mode=mode, backends=[]))
    refused = play.send_all(each.first() for each in ALL)
    play.change(first_only(mode=mode))
    served = play.send_all(each.first() for each in ALL)
    outcome = play.play()
    assert outcome.backends(served) == [0] * 6
    for each, step in zip(ALL, refused, strict=True):
        sent = outcome.one(step)
        answer = sent.ip
        assert sent.destination == GATEWAY_MAC
        assert (answer.src, answer.dst) == (each.destination, each.source)
        if each.protocol == "tcp":
            assert (answer[TCP].flags, answer[TCP].ack) == ("RA", 1001)
        elif each.protocol == "sctp":
            assert (answer[SCTP].tag, answer[SCTPChunkAbort].TCB) == (each.own_tag, 0)
        elif each.family == 4:
            assert (answer[ICMP].type, answer[ICMP].code) == (3, 3)
        else:
            assert answer[ICMPv6DestUnreach].code == 4
        assert with_fresh_checksums(answer) == sent.data[: len(with_fresh_checksums(answer))]


def with_fresh_checksums(packet):
    packet = packet.copy()
    for layer in (packet, packet.payload):
        for field in {"chksum", "cksum"} & set(layer.fields):
            delattr(layer, field)
    return bytes(packet)


def test_resets_aborts_and_errors_get_no_refusal(scene):
    play = scene(config(backends=[]))
    play.send_all(each.tcp("R") for each in flows(protocols=["tcp"]))
    play.send_all(each.sctp(chunk(ABORT)) for each in flows(protocols=["sctp"]))
    play.send_all(icmp_error(each.reversed().data()) for each in ALL)
    outcome = play.play()
    assert (outcome.sent, sum(outcome.dropped.values())) == ([], 10)


def test_refusals_are_rate_limited_and_resume(scene):
    play = scene(config(backends=[]))
    flood = play.send_all([bytes(each.first()) for each in ALL] * 1000)
    play.wait(5)
    later = play.send(ALL[0].first())
    outcome = play.play()
    answered = len(outcome.after(*flood))
    assert 0 < answered < 3000
    assert sum(outcome.dropped.values()) == 6000 - answered
    assert TCP in outcome.one(later).ip


@each_kind
def test_draining_backends_serve_until_one_is_ready(scene, mode):
    play = scene(config(mode=mode, backends=backends([0], state="draining")))
    before = play.open(ALL)
    play.change(first_drains(mode=mode))
    after = play.open(flows(start=1))
    assert play.play().backends(before + after) == [0] * 6 + [1] * 6


def test_every_port_of_a_wide_service_follows_a_change(scene):
    wide = [port for number in range(1000, 1268, 2) for port in ports(number)]
    packets = [bytes(flow("udp", 4).but(port=port["port"]).data()) for port in wide[::3]]
    play = scene(first_only(ports=wide))
    before = play.send_all(packets)
    play.change(config(ports=wide, backends=backends([1])))
    after = play.send_all(packets)
    outcome = play.play()
    assert (set(outcome.backends(before)), set(outcome.backends(after))) == ({0}, {1})


@each_kind
def test_a_flood_of_new_flows_leaves_confirmed_ones_alone(scene, mode):
    confirmed = flows(4)
    play = scene(first_only(mode=mode, connections=200))
    play.establish(confirmed)
    play.change(first_drains(mode=mode, connections=200))
    flood = []
    for each in ALL:
        # Nothing on the way verifies these checksums.
        packet, at = bytes(each.first()), IP_HEADER[each.family]
        flood += play.send_all(
            packet[:at] + port.to_bytes(2) + packet[at + 2 :] for port in range(1, 1501)
        )
    steps = play.send_data(confirmed)
    outcome = play.play()
    assert outcome.backends(steps) == [0] * len(confirmed)
    if mode == "dsr":
        assert set(outcome.backends(flood)) == {1}
    assert len(outcome.after(*flood)) + sum(outcome.dropped.values()) == len(flood)


def close(each):
    return each.tcp("FA") if each.protocol == "tcp" else each.sctp(chunk(SHUTDOWN_COMPLETE))


def reset(each):
    return each.tcp("R") if each.protocol == "tcp" else each.sctp(chunk(ABORT))


STREAMS = flows(protocols=["tcp", "sctp"])
# The flows, whether they get confirmed, their last packet, settings, the silence, remembered.
TIMEOUTS = {
    "unconfirmed flows outlast a retransmission": (ALL, False, None, {}, 4, True),
    "unconfirmed flows go soon": (ALL, False, None, {}, 600, False),
    "established flows idle for two hours": (STREAMS, True, None, {}, 7300, True),
    "established flows go in the end": (ALL, True, None, {}, 10 * 86400, False),
    "udp idles for a minute": (flows(protocols=["udp"]), True, None, {}, 60, True),
    "closed flows take their last packets": (STREAMS, True, close, {}, 1, True),
    "closed associations go soon": (flows(protocols=["sctp"]), True, close, {}, 900, False),
    "one FIN is not the end": (flows(protocols=["tcp"]), True, close, {}, 7300, True),
    "a reset may be a stray one": (flows(protocols=["tcp"]), True, reset, {}, 235, True),
    "one datagram is a flow": (flows(protocols=["udp"]), False, None, {}, 295, True),
    "reset flows go soon": (STREAMS, True, reset, {}, 600, False),
    "no stamp wraps round": (ALL, True, None, {"idle_timeout": "5d"}, 2**20 + 100, False),
    "nor after years": (ALL, True, None, {}, 100 * 2**20 + 100, False),
    "within idle_timeout": (ALL, True, None, {"idle_timeout": "2d"}, 47 * 3600, True),
    "past idle_timeout": (ALL, True, None, {"idle_timeout": "20s"}, 30, False),
}


@pytest.mark.parametrize("case", TIMEOUTS)
def test_timeouts(scene, case):
    idle, confirm, last, settings, silence, remembered = TIMEOUTS[case]
    play = scene(first_only(**settings))
    if confirm:
        play.establish(idle)
    else:
        play.send_all(each.first() for each in idle)
    play.send_all(last(each) for each in idle if last)
    play.change(first_drains(**settings))
    play.wait(silence)
    steps = play.send_data(idle)
    assert play.play().backends(steps) == [0 if remembered else 1] * len(idle)


@each_kind
def test_traffic_keeps_a_flow_alive_past_its_timeout(scene, mode):
    play = scene(first_only(mode=mode, idle_timeout="20s"))
    play.establish(ALL)
    play.change(first_drains(mode=mode, idle_timeout="20s"))
    for _ in range(6):
        play.wait(15)
        steps = play.send_data(ALL)
    assert play.play().backends(steps) == [0] * 6


def test_a_half_closed_download_keeps_its_backend(scene):
    connections = flows(protocols=["tcp"])
    play = scene(first_only())
    play.establish(connections)
    play.send_all(each.tcp("FA") for each in connections)
    play.change(first_drains())
    for _ in range(60):
        play.wait(5)
        steps = play.send_all(each.tcp("A") for each in connections)
    assert play.play().backends(steps) == [0, 0]
