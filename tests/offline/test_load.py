"""Many flows through `replay`: all are tracked, and short ones hand on their NAT ports."""

import struct

import pytest

from offline.packets import flow
from offline.scene import DRAINED, backend_mac, backends, config, ethernet

# In an untagged IPv4 frame. Nothing on the way verifies the checksums.
SOURCE, SOURCE_PORT, PORT = 26, 34, 36


def from_client(frame, number):
    address, port = struct.pack("!I", 0x6440_0001 + number // 50), 2000 + number % 50
    return (
        frame[:SOURCE] + address + frame[SOURCE + 4 : SOURCE_PORT] + port.to_bytes(2) + frame[PORT:]
    )


@pytest.mark.parametrize("mode", ["dsr", "full-nat"])
def test_every_flow_up_to_connections_is_tracked(scene, mode):
    count, datagram = 20_000, ethernet(flow("udp", 4).data())
    play = scene(config(mode=mode, backends=backends([0]), connections=count))
    for number in range(count):
        play.send_frame(from_client(datagram, number))
        play.wait(0.001)
    play.change(config(mode=mode, backends=DRAINED, connections=count))
    for number in range(count):
        play.send_frame(from_client(datagram, number))
    summary = play.play().summary
    assert (summary["backends"], summary["dropped"]) == ({"web/b0": 2 * count}, {})


def test_one_address_and_one_backend_carry_20000_connections_a_second(scene):
    """Each of 100,000 is reset by its client, and a few that stay open keep their ports."""
    client, lasting = flow("tcp", 4), [flow("tcp", 4, number) for number in range(1, 20)]
    play = scene(config(mode="full-nat", backends=backends([0]), connections=200_000))
    opened = play.send_all(each.first() for each in lasting)
    outcome = play.play()
    inside = [it.seen_in(outcome.one(step).ip) for it, step in zip(lasting, opened, strict=True)]
    play.send_all((each.reversed().tcp("SA") for each in inside), source=backend_mac(0))
    before = play.send_data(lasting)
    frames = [ethernet(client.tcp(flags)) for flags in ("S", "R")]
    for number in range(100_000):
        for frame in frames:
            play.send_frame(from_client(frame, number))
        play.wait(30e-6)
    after = play.send_data(lasting)
    outcome = play.play()
    assert outcome.dropped == {}
    assert [it.data for it in outcome.after(*after)] == [it.data for it in outcome.after(*before)]
