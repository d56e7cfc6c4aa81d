"""ICMP and ICMPv6 errors follow the flow that they quote."""

import pytest

from offline.packets import VIP, flows, fragments, icmp_error, parse_ip
from offline.scene import GATEWAY_MAC, MODES, NATS, backend_mac, backends, config, ports

CLIENTS = flows(2)


def least_quote(each):
    """RFC 792 asks for eight bytes after the IP header. ICMPv6 quotes what fits."""
    return 28 if each.family == 4 else 100


def message(data):
    return data[20:] if data[0] >> 4 == 4 else data[40:]


@pytest.mark.parametrize("mode", MODES)
def test_errors_reach_the_backend_that_owns_the_flow(scene, mode):
    play = scene(config(mode=mode))
    opened = play.open(CLIENTS)
    play.change(config(mode=mode, backends=backends(range(10))))
    big = play.send_all(
        icmp_error(f.reversed().of_length(400), quote=least_quote(f)) for f in CLIENTS
    )
    closed = play.send_all(icmp_error(f.reversed().data(), too_big=False) for f in CLIENTS)
    outcome = play.play()
    assert outcome.backends(big) == outcome.backends(closed) == outcome.backends(opened)


def test_without_an_entry_errors_follow_the_hash_and_make_none(scene):
    play = scene(config())
    errors = [icmp_error(each.reversed().data()) for each in CLIENTS]
    steps, hashed = play.send_all(errors), play.send_data(CLIENTS)
    outcome = play.play()
    assert outcome.backends(steps) == outcome.backends(hashed)
    assert [outcome.one(step).data for step in steps] == [bytes(error) for error in errors]

    play = scene(config(backends=backends([0])))
    play.send_all(errors)
    play.change(config(backends=backends([0], state="draining") + backends([1])))
    steps = play.send_data(CLIENTS)
    assert set(play.play().backends(steps)) == {1}


@pytest.mark.parametrize("mode", NATS)
@pytest.mark.parametrize("short", [False, True], ids=["whole", "short"])
def test_nat_translates_errors_both_ways(scene, mode, short):
    play = scene(config(mode=mode, ports=ports(target_port=8080)))
    opened = play.open(CLIENTS)
    outcome = play.play()
    cases = []
    for client, step in zip(CLIENTS, opened, strict=True):
        inside = client.seen_in(outcome.one(step).ip)
        # A CRC cannot be mended from part of its packet, so SCTP is cut before it or not at all.
        cut = short and (client.protocol, client.family) != ("sctp", 6)
        quote = least_quote(client) if cut else None
        reply, own_reply = client.reversed().of_length(200), inside.reversed().of_length(200)
        cases.append((play.send(icmp_error(reply, quote=quote)), own_reply, quote, None))
        refusal = icmp_error(inside.of_length(200), quote=quote, sender=inside.destination)
        step = play.send(refusal, source=backend_mac(0))
        cases.append((step, client.of_length(200), quote, VIP[client.family]))
    outcome = play.play()
    for step, original, quote, sender in cases:
        sent = outcome.one(step)
        error = parse_ip(sent.data)
        assert error.dst == original.src
        if sender:
            assert (error.src, sent.destination) == (sender, GATEWAY_MAC)
        expected = icmp_error(original, quote=quote, sender=error.src)
        assert message(sent.data) == message(bytes(expected)), original.summary()


@pytest.mark.parametrize("mode", ["dsr", "ipip", "full-nat"])
def test_errors_about_other_traffic_are_dropped_in_silence(scene, mode):
    play = scene(config(mode=mode))
    for each in flows():
        reply = each.reversed()
        play.send(icmp_error(reply.but(source_port=81).data()))
        play.send(icmp_error(reply.data(), quote={4: 22, 6: 42}[each.family]))
        stranger = icmp_error(reply.but(source=each.source).data())
        stranger.dst = each.destination
        play.send(stranger)
    outcome = play.play()
    assert (outcome.sent, sum(outcome.dropped.values())) == ([], 18)


def test_an_error_too_big_for_the_tunnel_gets_no_error(scene):
    play = scene(config(mode="gre"))
    for each in flows():
        error = icmp_error(each.reversed().of_length({4: 1472, 6: 1452}[each.family]))
        if each.family == 4:
            error.flags = "DF"
        play.send(error)
    outcome = play.play()
    assert [sent for sent in outcome.sent if sent.backend is None] == []
    assert outcome.sent or sum(outcome.dropped.values()) == 6


@pytest.mark.parametrize("mode", ["dsr", *NATS])
def test_an_error_may_quote_a_first_fragment(scene, mode):
    play = scene(config(mode=mode))
    opened = play.open(CLIENTS)
    steps = play.send_all(
        icmp_error(fragments(each.reversed().of_length(1700), 3)[0], quote=200) for each in CLIENTS
    )
    outcome = play.play()
    assert outcome.backends(steps) == outcome.backends(opened)


def test_nothing_is_refused_to_a_source_that_is_no_single_host(scene):
    sources = {4: ["224.0.0.5", "255.255.255.255", "0.0.0.0"], 6: ["ff02::1", "::"]}
    play = scene(config(backends=[]))
    play.send_all(f.but(source=source).first() for f in flows() for source in sources[f.family])
    assert play.play().sent == []
