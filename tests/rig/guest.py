"""Debian's kernel in QEMU, for what a host's may lack: SCTP, tunnels, VLANs and PCI cards.

The guest sees the host's files, and runs `guest_agent`, which calls the same rigs there that other
tests call here. Its cards are taps of a host in the lab, for sidelane to attach to.
"""

import os
import pickle
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from . import ROOT, binary
from .lab import Host

CACHE = ROOT / ".cache/guest"
# The CPU is emulated, and may be shared with a build.
PATIENCE = 180.0
# Frames must leave the guest whole and with their checksums, as they would on a wire.
NO_OFFLOADS = "csum=off,gso=off,host_tso4=off,host_tso6=off,host_ufo=off,romfile="


class Remote:
    """An object in the guest."""

    def __init__(self, guest: "Guest", number: int) -> None:
        self._guest = guest
        self._number = number

    def __getattr__(self, name: str) -> Any:
        return self._guest.call(getattr, self, name)

    def __call__(self, *arguments: object, **named: object) -> Any:
        return self._guest.call(self, *arguments, **named)


class Guest:
    """The guest's ethN is `machine`'s tapN. It ends with `machine`'s lab.

    `hardware` has more arguments for QEMU, and `kernel_options` for the kernel.
    """

    def __init__(
        self, machine: Host, cards: int, hardware: Sequence[str] = (), kernel_options: str = ""
    ) -> None:
        if not (CACHE / "recipe").is_file():
            raise FileNotFoundError(f"{CACHE} has no kernel; run scripts/install/guest.sh")
        machine.sysctl("ipv6/conf/default/disable_ipv6", 1)
        for card in range(cards):
            machine.ip(f"tuntap add tap{card} mode tap", f"link set tap{card} up")
        with tempfile.TemporaryDirectory() as directory, socket.socket(socket.AF_UNIX) as listener:
            path = Path(directory, "agent")
            listener.bind(str(path))
            listener.listen()
            listener.settimeout(0.1)
            self._qemu = machine.start(*_command(path, cards, kernel_options), *hardware)
            while not (connection := _accept(listener)):
                self._qemu.check_alive()
        connection.settimeout(PATIENCE)
        machine.cleanup.enter_context(connection)
        self._channel = machine.cleanup.enter_context(connection.makefile("rwb"))
        self._receive()

    def call(self, function: Callable[..., object], *arguments: object, **named: object) -> Any:
        """Calls it in the guest. Plain data comes back as a copy, and the rest as a `Remote`."""

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: object) -> int | None:
                return value._number if isinstance(value, Remote) else None

        Pickler(self._channel).dump((function, arguments, named))
        self._channel.flush()
        return self._receive()

    def _receive(self) -> Any:
        guest = self

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> Remote:
                return Remote(guest, number)

        try:
            result, error = Unpickler(self._channel).load()
        except (EOFError, OSError) as cause:
            raise ChildProcessError(f"the guest does not answer:\n{self._qemu.log}") from cause
        if error:
            raise error
        return result


def _accept(listener: socket.socket) -> socket.socket | None:
    try:
        return listener.accept()[0]
    except TimeoutError:
        return None


def _command(agent_socket: Path, cards: int, kernel_options: str) -> list[str | Path]:
    environment = {
        "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
        "PYTHONPATH": ROOT / "tests",
        "SIDELANE_BIN": binary("sidelane").parent,
        "TMPDIR": "/run",
    }
    kernel_line = [
        "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check",
        # Hardening that only slows an emulated CPU.
        "init_on_alloc=0 audit=0 lsm=capability randomize_kstack_offset=off norandmaps",
        kernel_options,
        *(f'{name}="{value}"' for name, value in environment.items()),
        f'-- "{os.path.realpath(sys.executable)}" -S -m rig.guest_agent',
    ]
    options = [
        "-nodefaults -display none -no-reboot -m 768",
        # It has what sidelane needs, and no wide vectors, which are slow to emulate.
        "-cpu Westmere",
        # With a thread for each CPU, QEMU can abort when one of them remaps a card's memory.
        "-accel tcg,thread=single",
        "-chardev stdio,id=console,signal=off -serial chardev:console",
        "-device virtio-serial-pci -device virtserialport,chardev=agent",
        "-virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
    ]
    for card in range(cards):
        options.append(f"-netdev tap,id=n{card},ifname=tap{card},script=no,downscript=no")
        options.append(f"-device virtio-net-pci,netdev=n{card},{NO_OFFLOADS}")
    return [
        "qemu-system-x86_64",
        *" ".join(options).split(),
        *("-chardev", f"socket,id=agent,path={agent_socket}"),
        *("-kernel", CACHE / "kernel", "-initrd", CACHE / "initrd"),
        *("-append", " ".join(kernel_line)),
    ]
