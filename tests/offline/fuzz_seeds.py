"""Writes these tests' inputs into the directory given, as the first corpus of the fuzz targets."""

import struct
import sys
from pathlib import Path

from offline import test_configuration, test_replay
from offline.packets import ABORT, INIT_ACK, VIP, chunk, flows, fragments, icmp_error, init_chunk
from offline.scene import MODES, backend_address, backend_mac, ethernet
from offline.test_neighbors import is_at, who_has
from offline.test_oddities import decorated

# The bits of a step's control byte, as in fuzz/fuzz_targets/engine.rs.
TWO_SECONDS, CHANGE, MIRROR, BATCH = 11, 0x20, 0x40, 0x80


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


def engine_seeds():
    for story in (story for each in flows() for story in stories(each)):
        frames = [(control, ethernet(packet)) for control, packet in story]
        steps = b"".join(struct.pack("!BH", control, len(f)) + f for control, f in frames)
        yield from (bytes([mode]) + steps for mode in range(len(MODES)))


def main(corpus):
    configs = [*test_configuration.ALIKE.values(), *(row[0] for row in test_configuration.REFUSED)]
    targets = {"config": configs, "capture": test_replay.FORMATS.values(), "engine": engine_seeds()}
    for target, seeds in targets.items():
        (corpus / target).mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds):
            content = seed.encode() if isinstance(seed, str) else seed
            (corpus / target / f"seed-{number}").write_bytes(content)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
