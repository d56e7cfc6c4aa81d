"""Runs a balancer under load, and writes its `top` screen as SVG."""

import html
import re
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rig import binary
from rig.balancer import Balancer, Config
from rig.peers import load_config, memif
from rig.process import Process
from rig.terminal import Terminal

COLUMNS, LINES = 80, 24
REPLICAS = ["127.0.0.2", "127.0.0.3"]
# In pixels.
WIDTH, HEIGHT, MARGIN = 9, 19, 12
PAPER, INK, FAINT = "#14181f", "#d5dae2", "#667080"
# By the terminal's numbers.
COLORS = {0: PAPER, 1: "#f2706b", 2: "#6fcf85", 3: "#e8c15c", 6: "#62bfd4", 8: FAINT}
BLOCKS = "▁▂▃▄▅▆▇█"


def service(number: int, name: str, weights: list[int]) -> Config:
    backends = [
        {"name": f"{name}-{index}", "mac": f"02:00:00:01:{number:02x}:{index:02x}", "weight": it}
        for index, it in enumerate(weights)
    ]
    ports = [{"protocol": "udp", "port": 2152}]
    return {"name": name, "vips": [f"192.0.2.{number}"], "ports": ports, "backends": backends}


def replica(directory: Path, address: str) -> Config:
    """Its port is the memif whose socket has the name of its address."""
    shares = {"upf": [3, 2, 1, 1], "sip": [1, 1, 1], "dns": [1, 1]}
    services = [service(number, *each) for number, each in enumerate(shares.items(), 1)]
    sync = {"listen": f"{address}:7946", "peers": REPLICAS, "secret_file": f"{directory}/key"}
    device = memif(directory / address, "client")
    return load_config(device, services=services, sync=sync, huge_pages=None)


def capture(directory: Path) -> str:
    (directory / "key").write_text(secrets.token_hex())
    load_socket = directory / REPLICAS[0]
    traffic = ["--port", "2152", "--vips", "3", "--flows", "60000", "--seconds", "60"]
    with (
        Process([binary("sidelane-load"), "--socket", load_socket, *traffic]) as load,
        Balancer(replica(directory, REPLICAS[0])) as balancer,
        Balancer(replica(directory, REPLICAS[1]) | {"huge_pages": False}),
        Terminal(COLUMNS, LINES) as terminal,
    ):
        load.wait_for_log("measuring")
        terminal.run([binary("sidelane"), "top", "-d", "0.5", "--socket", balancer.socket])
        terminal.wait_for("BACKEND")
        time.sleep(6)
        # So that the picture has something to tell.
        for line in ("drain backend sip sip-2", "flush connections backend sip-2"):
            (directory / "script").write_text(line)
            balancer.command("shell", directory / "script").check_returncode()
        time.sleep(3)
        return terminal.screen("-e", "-N")


def runs(screen: str) -> Iterator[tuple[int, int, str, str, str]]:
    """Each run of like characters: its line, column, text, colour and background."""
    ink, paper = INK, PAPER
    for row, line in enumerate(screen.splitlines()):
        column = 0
        for codes, text in re.findall(rf"\x1b\[([\d;]*)m|([{BLOCKS}]|[^\x1b{BLOCKS}]+)", line):
            if text:
                yield row, column, text, ink, paper
                column += len(text)
            for code in re.findall(r"[34]8;5;\d+|\d+", codes):
                number = int(code.split(";")[-1])
                color = COLORS.get(number if ";" in code else number % 10, INK)
                if code in ("0", "39", "2"):
                    ink = FAINT if code == "2" else INK
                if code in ("0", "49"):
                    paper = PAPER
                elif code.startswith("4") and code != "4":
                    paper = color
                elif code.startswith("3") and code not in ("3", "39"):
                    ink = color


def shapes(screen: str) -> Iterator[str]:
    """Blocks are drawn and words are placed one by one, so that no font can shift the columns."""
    for row, column, text, ink, paper in runs(screen):
        x, bottom = MARGIN + column * WIDTH, MARGIN + (row + 1) * HEIGHT
        if paper != PAPER:
            size = f'width="{len(text) * WIDTH}" height="{HEIGHT - 2}"'
            yield f'<rect x="{x}" y="{bottom - HEIGHT + 1}" {size} fill="{paper}"/>'
        if text in BLOCKS:
            height = 2 * (BLOCKS.index(text) + 1)
            size = f'width="{WIDTH - 1}" height="{height}"'
            yield f'<rect x="{x}" y="{bottom - 2 - height}" {size} fill="{ink}"/>'
            continue
        for word in re.finditer(r"\S+", text):
            place = f'x="{x + word.start() * WIDTH}" y="{bottom - 5}"'
            length = f'textLength="{len(word[0]) * WIDTH}"'
            yield f'<text {place} {length} fill="{ink}">{html.escape(word[0])}</text>'


def svg(screen: str) -> str:
    size = f'width="{COLUMNS * WIDTH + 2 * MARGIN}" height="{LINES * HEIGHT + 2 * MARGIN}"'
    font = 'font-family="DejaVu Sans Mono,Menlo,Consolas,monospace" font-size="15"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>\n<title>sidelane top</title>'
    return "\n".join([head, f'<rect {size} rx="8" fill="{PAPER}"/>', *shapes(screen), "</svg>\n"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="sidelane-") as name:
        Path(sys.argv[1]).write_text(svg(capture(Path(name))), encoding="utf-8")
