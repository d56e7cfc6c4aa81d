"""A memif client that starts at once and keeps its server busy, so that it can be killed often.

Run as `python memif_client.py SOCKET`. It sends one UDP frame over and over, for half a minute.
"""

import mmap
import os
import socket
import struct
import sys
import time

ACK, HELLO, INIT, ADD_REGION, ADD_RING, CONNECT, CONNECTED = range(1, 8)
VERSION = 0x0200
COOKIE = 0x3E31F20
LOG2_SLOTS = 10
SLOTS = 1 << LOG2_SLOTS
HEAD, TAIL, DESCRIPTORS = 6, 64, 128
RING_BYTES = DESCRIPTORS + 16 * SLOTS
BUFFER_BYTES = 2048
# 100.64.0.1:1024 to 192.0.2.1:80.
FRAME = bytes.fromhex(
    "020000000002 020000000001 0800 4500001c00000000 4011548f 64400001 c0000201 0400005000080000"
).ljust(60, b"\0")


def exchange(
    channel: socket.socket, kind: int, body: bytes, answer: int, descriptor: int | None = None
) -> None:
    message = (struct.pack("<H", kind) + body).ljust(128, b"\0")
    socket.send_fds(channel, [message], [] if descriptor is None else [descriptor])
    if (reply := channel.recv(128))[:1] != bytes([answer]):
        sys.exit(f"the server answered message {kind} with {reply!r}")


def main(path: str) -> None:
    region = os.memfd_create("rings")
    size = 2 * RING_BYTES + 2 * BUFFER_BYTES
    os.ftruncate(region, size)
    memory = mmap.mmap(region, size)
    # All the slots of a ring share one buffer.
    for ring, length in enumerate([len(FRAME), BUFFER_BYTES]):
        start, buffer = ring * RING_BYTES, 2 * RING_BYTES + ring * BUFFER_BYTES
        struct.pack_into("<IH", memory, start, COOKIE, 1)
        slot = struct.pack("<HHIII", 0, 0, length, buffer, 0)
        memory[start + DESCRIPTORS : start + RING_BYTES] = slot * SLOTS
        memory[buffer : buffer + len(FRAME)] = FRAME

    channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    channel.connect(path)
    channel.recv(128)
    exchange(channel, INIT, struct.pack("<HI", VERSION, 0), ACK)
    exchange(channel, ADD_REGION, struct.pack("<HQ", 0, size), ACK, region)
    for ring, to_server in enumerate([1, 0]):
        body = struct.pack("<HHHIB", to_server, 0, 0, ring * RING_BYTES, LOG2_SLOTS)
        exchange(channel, ADD_RING, body, ACK, os.eventfd(0, os.EFD_NONBLOCK))
    exchange(channel, CONNECT, b"", CONNECTED)

    words = memoryview(memory).cast("H")
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        for start in (RING_BYTES, 0):
            words[(start + HEAD) // 2] = (words[(start + TAIL) // 2] + SLOTS) & 0xFFFF
        time.sleep(0.0002)


if __name__ == "__main__":
    main(sys.argv[1])
