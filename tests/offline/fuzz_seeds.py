"""Writes these tests' inputs into the directory given, as the first corpus of the fuzz targets."""

import ipaddress
import struct
import sys
from pathlib import Path

from offline import test_configuration, test_replay
from offline.packets import ABORT, INIT_ACK, VIP, chunk, flows, fragments, icmp_error, init_chunk
from offline.scene import MODES, backend_address, backend_mac, ethernet
from offline.test_neighbors import is_at, who_has
from offline.test_oddities import decorated

# The bits of a step's control byte, as in fuzz/src.
TWO_SECONDS, CHANGE, MIRROR, BATCH = 11, 0x20, 0x40, 0x80
A_MOMENT = 7
# The bits of the engine's first byte for egress with two arms, and with one.
GATEWAYS = {0x40: 7, 0x50: None}
RELEASED_SYNC = Path(__file__).parents[2] / "dataplane/engine/tests/engine/replicas/flow-sync-1.txt"


def steps(frames):
    return b"".join(struct.pack("!BH", control, len(frame)) + frame for control, frame in frames)


def stories(each):
    """Series of (control, packet) for one flow."""
    opening = [(MIRROR, packet) for packet in each.opening()]
    reply = each.reversed().data()
    yield [*opening, (TWO_SECONDS, each.data()), (MIRROR, icmp_error(reply))]
    yield [(MIRROR, packet) for packet in decorated(each)]
    yield [(0, piece) for piece in fragments(each.of_length(160), 1, size=56)[::-1]]
    yield [(BATCH, each.first()), (0, each.of_length(1280))]
    neighbor = is_at(backend_address(1, each.family), backend_mac(1))
    yield [(CHANGE, each.first()), (0, neighbor), (CHANGE, each.data()), (CHANGE, each.first())]
    yield [(0, who_has(VIP[each.family]))]
    if each.protocol == "sctp":
        second = each.but(source="198.19.0.1", destination="192.0.2.11")
        listed = [second.source, "2001:db8:d::1"]
        yield [
            (MIRROR, each.init(listed)),
            (MIRROR, each.sctp(init_chunk(each.tag, listed, INIT_ACK))),
            (0, each.cookie_echo()),
            (MIRROR, second.heartbeat()),
            (0, second.sctp(chunk(ABORT, flags=1), tag=each.own_tag)),
        ]


def egress_story(client, mode, vlan):
    """A client's flow, and flows that a backend opens to it from two ports."""
    yield from ((MIRROR, ethernet(packet)) for packet in client.opening())
    own = client.reversed()
    own = own.but(source=backend_address(0, client.family)) if mode == "full-nat" else own
    for each in (own, own.but(source_port=5000)):
        packets = [*each.opening(), each.of_length(1320), icmp_error(each.reversed().data())]
        for packet in packets + fragments(each.of_length(160), 1, size=56):
            yield MIRROR, ethernet(packet, vlan, source=backend_mac(0))
    yield CHANGE | TWO_SECONDS, ethernet(client.data())


def engine_seeds():
    for story in (story for each in flows() for story in stories(each)):
        series = steps((control, ethernet(packet)) for control, packet in story)
        yield from (bytes([mode]) + series for mode in range(len(MODES)))
    for bits, vlan in GATEWAYS.items():
        for each in flows():
            for mode in ("dsr", "gue", "full-nat"):
                series = steps(egress_story(each, mode, vlan))
                yield bytes([bits | MODES.index(mode)]) + series


def sync_seeds():
    """Each message that a release has sent, after its hello and twice, so that damage conflicts."""
    lines = RELEASED_SYNC.read_text().splitlines()
    hello, want, *rest = (bytes.fromhex(line)[4:] for line in lines if " " not in line)
    affinity = b"\2\1\7vlan0-0\0\0\x08backend0\0\1" + bytes([0, 3, 0, 9, 7, 0, 10, 2, 0, 1])
    for message in [*rest, affinity]:
        start = [(0, hello), (0, want), (A_MOMENT, message)]
        yield steps([*start, (A_MOMENT, message), (TWO_SECONDS, want), (A_MOMENT, message)])
        yield steps([*start, (CHANGE, message), (CHANGE, want), (TWO_SECONDS, message)])


def heartbeat(sequence, rank, flags):
    """A bid for each address of the target's replica."""

    def address(text):
        parsed = ipaddress.ip_address(text)
        return bytes([parsed.version]) + parsed.packed

    addresses = [*map(address, ["192.0.2.10", "192.0.2.20", "192.0.2.21", "2001:db8::10"])]
    header = b"SDLN\1\0" + struct.pack("!6sQQ", b"\2\0\0\0\0\2", 7, sequence) + b"\4peer"
    bids = b"".join(each + bytes([rank, flags, 0]) for each in addresses)
    return header + addresses[0] + addresses[-1] + struct.pack("!H", len(addresses)) + bids


def heartbeat_seeds():
    for rank in (0, 2, 255):
        for flags in range(8):
            yield steps(
                (A_MOMENT, heartbeat(number, rank, flags * (number > 2))) for number in range(6)
            )


def main(corpus):
    configs = [*test_configuration.ALIKE.values(), *(row[0] for row in test_configuration.REFUSED)]
    targets = {
        "config": configs,
        "capture": test_replay.FORMATS.values(),
        "engine": engine_seeds(),
        "heartbeat": heartbeat_seeds(),
        "sync": sync_seeds(),
    }
    for target, seeds in targets.items():
        (corpus / target).mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds):
            content = seed.encode() if isinstance(seed, str) else seed
            (corpus / target / f"seed-{number:04}").write_bytes(content)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
