"""A real terminal: a shell in a tmux server of our own."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Self

from . import PATIENCE, wait_for
from .process import Command, Process

PROMPT = "shell$"


class Terminal:
    """Its programs are in the calling thread's network namespace, and have `home` as their home."""

    def __init__(self, columns: int = 80, lines: int = 24) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="sidelane-")
        self.home = Path(self._directory.name)
        self._tmux = ["tmux", "-u", "-f", os.devnull, "-S", str(self.home / "tmux")]
        self._server = Process([*self._tmux, "-D"])
        wait_for((self.home / "tmux").exists, "tmux to listen")
        # As it ends, bash would write its history into a home that is being removed.
        variables = [f"HOME={self.home}", "HISTFILE=", f"PS1={PROMPT} ", "LANG=C.UTF-8"]
        shell = ["env", *variables, "bash", "--norc"]
        self.tmux("set", "-g", "status", "off")
        self.tmux("new-session", "-d", "-x", str(columns), "-y", str(lines), *shell)
        self.wait_for(PROMPT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._server.stop()
        self._server.kill()
        self._directory.cleanup()

    def tmux(self, *words: str) -> str:
        line = [*self._tmux, *words]
        return subprocess.check_output(line, encoding="utf-8", timeout=PATIENCE)

    def type(self, text: str, *keys: str) -> None:
        """Then presses keys, by tmux's names for them."""
        if text:
            self.tmux("send-keys", "-l", text)
        for key in keys:
            self.tmux("send-keys", key)

    def run(self, command: Command) -> None:
        """The shell then shows its exit status."""
        self.type(f"clear; {shlex.join(map(str, command))}; echo status=$?", "Enter")

    def screen(self, *options: str) -> str:
        return self.tmux("capture-pane", "-p", *options)

    def wait_for(self, *texts: str) -> str:
        """Gives the first screen that has them all."""

        def showing() -> str | None:
            screen = self.screen()
            return screen if all(text in screen for text in texts) else None

        try:
            return wait_for(showing, f"{texts} on the screen")
        except TimeoutError as error:
            raise TimeoutError(f"{error}:\n{self.screen()}") from None
