"""The guest's only program. It makes the calls that `guest.Guest` sends over a serial port."""

import pickle
import traceback
from pathlib import Path

from . import wait_for
from .echo import Greeting

COPIED = (type(None), int, float, str, bytes, tuple, list, set, dict, type, Exception, Greeting)
kept: list[object] = []


class Pickler(pickle.Pickler):
    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, COPIED):
            return None
        kept.append(value)
        return len(kept) - 1


class Unpickler(pickle.Unpickler):
    def persistent_load(self, number: int) -> object:
        return kept[number]


def main() -> None:
    port = wait_for(lambda: next(Path("/dev").glob("vport*"), None), "the serial port")
    with port.open("r+b", buffering=0) as device:
        reader = open(device.fileno(), "rb", closefd=False)  # noqa: SIM115
        writer = open(device.fileno(), "wb", closefd=False)  # noqa: SIM115
        answer: tuple[object, Exception | None] = None, None
        while True:
            Pickler(writer).dump(answer)
            writer.flush()
            function, arguments, named = Unpickler(reader).load()
            try:
                answer = function(*arguments, **named), None
            except Exception as error:
                error.add_note(f"In the guest:\n{traceback.format_exc()}")
                answer = None, error


if __name__ == "__main__":
    main()
