"""What ends a connection and what doesn't, and when a flow is decided anew."""

import pytest

from offline.packets import ABORT, SHUTDOWN_COMPLETE, VIP, chunk, client_address, flow, flows
from offline.scene import (
    DRAINED,
    MODES,
    NATS,
    backend,
    backend_mac,
    backends,
    config,
    network,
    ports,
)

each_kind = pytest.mark.parametrize("mode", ["dsr", "gue", *NATS])
each_nat = pytest.mark.parametrize("mode", NATS)
TCP, UDP, SCTP = (flows(protocols=[protocol]) for protocol in ("tcp", "udp", "sctp"))
SACK, SHUTDOWN, SHUTDOWN_ACK = 3, 7, 8
FROM_BACKEND = {"source": backend_mac(0)}


def first_only(mode, **settings):
    return config(mode=mode, backends=backends([0]), **settings)


def first_drains(mode, **settings):
    return config(mode=mode, backends=DRAINED, **settings)


def seen(play, clients, steps):
    """The flows as their backend has got them at these steps."""
    outcome = play.play()
    return [each.seen_in(outcome.one(step).ip) for each, step in zip(clients, steps, strict=True)]


def connect(play, mode, clients):
    """Goes through the handshakes. Under NAT it gives the flows on which the backend answers."""
    steps, replies = play.send_all(each.first() for each in clients), []
    if mode in NATS:
        replies = [each.reversed() for each in seen(play, clients, steps)]
        answers = (it.tcp("SA") if it.protocol == "tcp" else it.data() for it in replies)
        play.send_all(answers, **FROM_BACKEND)
    play.send_all(each.opening()[1] for each in clients)
    return replies


def assert_unbroken(play, clients, replies):
    back = play.send_data(replies, **FROM_BACKEND)
    there = play.send_data(clients)
    outcome = play.play()
    assert outcome.backends(there) == [0] * len(clients)
    if replies:
        assert [each.reversed() for each in seen(play, clients, there)] == replies
        expected = [bytes(each.reversed().data(ttl=63)) for each in clients]
        assert [outcome.one(step).data for step in back] == expected


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("oddity", ["R", "S", "FA"])
def test_a_stray_segment_or_a_half_close_ends_no_connection(scene, mode, oddity):
    play = scene(first_only(mode))
    replies = connect(play, mode, TCP)
    play.change(first_drains(mode))
    play.send_all(each.tcp(oddity) for each in TCP)
    play.send_all(each.tcp("A") for each in TCP)
    play.wait(5 * 3600)
    assert_unbroken(play, TCP, replies)


@each_nat
def test_it_takes_both_fins_to_end_a_translation(scene, mode):
    play = scene(first_only(mode))
    replies = connect(play, mode, TCP)
    for _ in range(2):
        play.send_all((each.tcp("FA") for each in replies), **FROM_BACKEND)
    play.wait(5 * 3600)
    assert_unbroken(play, TCP, replies)
    play.send_all(each.tcp("FA") for each in TCP)
    last_acks = play.send_all((each.tcp("A") for each in replies), **FROM_BACKEND)
    play.wait(300)
    late = play.send_data(replies, **FROM_BACKEND)
    outcome = play.play()
    assert (len(outcome.after(*last_acks)), outcome.after(*late)) == (2, [])


@each_nat
@pytest.mark.parametrize("is_answered", [False, True])
def test_a_backend_can_call_a_udp_client_for_all_of_its_timeout(scene, mode, is_answered):
    play = scene(first_only(mode, idle_timeout="1h"))
    replies = [each.reversed() for each in seen(play, UDP, play.send_data(UDP))]
    play.send_data(replies if is_answered else [], **FROM_BACKEND)
    play.wait(3590)
    assert_unbroken(play, UDP, replies)


@pytest.mark.parametrize(("seconds", "is_kept"), [(3, False), (40, True)])
def test_dsr_believes_in_a_connection_without_a_handshake_once_it_has_lasted(
    scene, seconds, is_kept
):
    play = scene(first_only("dsr"))
    for _ in range(seconds):
        play.send_data(TCP + SCTP)
        play.wait(1)
    play.change(first_drains("dsr"))
    play.wait(300)
    steps = play.send_data(TCP + SCTP)
    assert play.play().backends(steps) == [0 if is_kept else 1] * 4


@each_kind
@pytest.mark.parametrize("gap", [1, 6])
@pytest.mark.parametrize("was_open", [False, True])
def test_a_client_that_retries_from_one_port_leaves_a_drained_backend(scene, mode, gap, was_open):
    clients = TCP + SCTP + [flow("sctp", 4, 1)]
    play = scene(first_only(mode))
    if was_open:
        connect(play, mode, clients)
    else:
        play.send_all(each.first() for each in clients)
    play.change(config(mode=mode, backends=[backend(0, weight=0), backend(1)]))
    for attempt in range(1, 5):
        play.wait(gap)
        # The last client keeps its tag, as in a retransmission.
        retries = [each.but(own_tag=each.own_tag + attempt) for each in clients[:-1]] + clients[-1:]
        steps = play.send_all(each.first() for each in retries)
    assert play.play().backends(steps) == [1] * 5


@each_kind
def test_stray_openings_move_no_connection_that_has_traffic_between_them(scene, mode):
    play = scene(first_only(mode))
    replies = connect(play, mode, TCP + SCTP)
    play.change(first_drains(mode))
    for attempt in range(1, 10):
        play.wait(3)
        play.send_all(each.but(own_tag=attempt).first() for each in TCP + SCTP)
        play.send_data(TCP + SCTP)
    play.wait(3600)
    assert_unbroken(play, TCP + SCTP, replies)


@pytest.mark.parametrize(
    ("mode", "closer"), [("dsr", "client"), ("dnat", "client"), *((nat, "backend") for nat in NATS)]
)
@pytest.mark.parametrize(
    "ending", [[ABORT], [SHUTDOWN, SHUTDOWN_COMPLETE], [SHUTDOWN_ACK]], ids=str
)
def test_closing_an_association_ends_every_path(scene, mode, closer, ending):
    first = flow("sctp", 4)
    others = [
        first.but(source=client_address(4, 9)),
        first.but(source=client_address(6, 9), destination=VIP[6]),
    ]
    play = scene(first_only(mode))
    opening = play.send(first.init([each.source for each in others]))
    play.send(first.cookie_echo())
    used = play.send_all(each.heartbeat() for each in others)
    play.wait(30)
    play.change(first_drains(mode))
    used += play.send_data([*others, first])
    if closer == "client":
        play.send_all(first.sctp(chunk(SACK, bytes(12)) + chunk(kind)) for kind in ending)
    else:
        reply = seen(play, [first], [opening])[0].reversed()
        play.send_all((reply.sctp(chunk(kind)) for kind in ending), **FROM_BACKEND)
    play.wait(70)
    late = play.send_data(others)
    outcome = play.play()
    assert (outcome.backends(used), outcome.backends(late)) == ([0] * 5, [1] * 2)


@each_nat
@pytest.mark.parametrize("flags", [0, 1], ids=["plain", "reflected"])
def test_a_backends_abort_without_the_tag_counts_for_nothing(scene, mode, flags):
    play = scene(first_only(mode))
    replies = connect(play, mode, SCTP)
    play.change(first_drains(mode))
    play.send_all((each.sctp(chunk(ABORT, flags=flags), tag=7) for each in replies), **FROM_BACKEND)
    play.wait(3600)
    assert_unbroken(play, SCTP, replies)


@pytest.mark.parametrize("mode", ["dsr", "gue"])
@pytest.mark.parametrize("is_real", [True, False])
def test_a_client_that_is_accepted_and_reset_unseen_leaves_a_drained_backend(scene, mode, is_real):
    """Forged SYNs look the same, but the client doesn't go on from their numbers."""

    def numbered(flags, sequence):
        packets = [each.tcp(flags) for each in TCP]
        for packet in packets:
            packet.payload.seq = sequence
        return packets

    play = scene(first_only(mode))
    connect(play, mode, TCP)
    play.change(first_drains(mode))
    for attempt in range(1, 4):
        play.wait(3)
        play.send_all(numbered("S", attempt << 20))
        steps = play.send_all(numbered("A", (attempt << 20) + 1 if is_real else 1001))
    assert play.play().backends(steps) == [is_real] * 2


@each_kind
def test_paths_that_a_restarted_client_has_left_end_too(scene, mode):
    first = flow("sctp", 4)
    second = first.but(source=client_address(4, 9))
    play = scene(first_only(mode))
    play.send_all([first.init([second.source]), first.cookie_echo(), second.heartbeat()])
    play.wait(30)
    play.open([first.but(tag=5, own_tag=6)])
    play.change(first_drains(mode))
    play.wait(300)
    steps = play.send_data([second, first.but(tag=5)])
    assert play.play().backends(steps) == [1, 0]


OTHER = {4: "10.1.0.3", 6: "fd00:1::3"}
MOVED = network(addresses=[f"{OTHER[4]}/24", f"{OTHER[6]}/64"])
# The configurations before and after, and what the backend must see then of a client's flow.
CHANGES = {
    **{
        f"target port in {mode}": (
            first_only(mode, ports=ports(target_port=8080)),
            first_only(mode, ports=ports(target_port=9090)),
            lambda client, seen: seen.port == 9090,
        )
        for mode in NATS
    },
    "a backend's own target port": (
        first_only("full-nat"),
        config(mode="full-nat", backends=[backend(0, target_ports={80: 9090})]),
        lambda client, seen: seen.port == 9090,
    ),
    "the network's address": (
        first_only("full-nat"),
        config(MOVED, mode="full-nat", backends=backends([0])),
        lambda client, seen: seen.source == OTHER[client.family],
    ),
    # These leave a UDP flow as it is, since it still works.
    "to dnat": (
        first_only("full-nat"),
        first_only("dnat"),
        lambda client, seen: (seen.source == client.source) == (client.protocol != "udp"),
    ),
    "to full-nat": (
        first_only("dnat"),
        first_only("full-nat"),
        lambda client, seen: (seen.source == client.source) == (client.protocol == "udp"),
    ),
}


@pytest.mark.parametrize("case", CHANGES)
def test_the_next_datagram_or_opening_is_translated_by_the_new_configuration(scene, case):
    before, after, is_right = CHANGES[case]
    running = flows(protocols=["tcp", "sctp"], start=1)
    play = scene(before)
    replies = connect(play, "full-nat", UDP + running)
    play.send_all(each.first() for each in TCP + SCTP)
    # The backend's own traffic must not hide the change from the client's.
    play.wait(9)
    play.send_data(UDP)
    play.change(after)
    play.send_data(replies[:2], **FROM_BACKEND)
    clients = UDP + TCP + SCTP
    inside = seen(play, clients, play.send_all(each.first() for each in clients))
    assert [is_right(*pair) for pair in zip(clients, inside, strict=True)] == [True] * 6
    # A connection can't follow, so it goes on as it was.
    assert_unbroken(play, running, replies[2:])


def test_a_change_of_one_target_port_leaves_the_flows_of_another(scene):
    def settings(target):
        return first_only("full-nat", ports=ports() + ports(81, target_port=target))

    play = scene(settings(8080))
    replies = connect(play, "full-nat", UDP)
    play.change(settings(9090))
    assert_unbroken(play, UDP, replies)


@pytest.mark.parametrize("meanwhile", [{"tracking": False}, {"mode": "dnat"}], ids=str)
def test_an_entry_that_its_service_had_no_use_for_does_not_come_back(scene, meanwhile):
    clients = TCP + UDP + SCTP
    play = scene(first_only("dsr"))
    play.establish(clients)
    play.change(config(backends=DRAINED, **meanwhile))
    play.change(first_drains("dsr"))
    steps = play.send_data(clients)
    assert play.play().backends(steps) == [1] * 6
