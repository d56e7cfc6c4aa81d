"""`sidelane top` in a terminal of 80 by 24."""

import re
import socket
from contextlib import suppress

from rig import binary, wait_for
from rig.background import repeating
from rig.echo import Udp
from rig.terminal import PROMPT, Terminal

HEADINGS = ("1 PORT", "2 WORKER", "3 SERVICE", "4 BACKEND", "5 DROP", "6 TABLE", "7 PEER")
SPARK = "[▁▂▃▄▅▆▇]"


def keep_busy(site):
    """One flow to the service, and one to a port that it doesn't have."""
    flow = Udp(site.client, site.vips[0])
    stray = site.client.socket(socket.AF_INET, socket.SOCK_DGRAM)
    server = flow.ask()

    def send():
        with suppress(OSError):
            flow.socket.send(b"ping")
            stray.sendto(b"ping", (site.vips[0], 81))

    site.lab.enter_context(repeating(send, pause_seconds=0.005))
    return server


def test_top_shows_everything_on_a_small_screen_and_outlasts_a_restart(site, tmp_path):
    (tmp_path / "key").write_text(32 * "k")
    sync = {"listen": "127.0.0.1:7946", "peers": ["127.0.0.1:9"], "secret_file": f"{tmp_path}/key"}
    idle = [{"name": f"pod-{number:02}", "mac": "02:00:00:00:00:09"} for number in range(40)]
    checked = {"health_check": {"protocol": "tcp", "port": 9, "interval": "100ms"}}
    services = [
        site.service(),
        site.service(name="a\u202e" + 60 * "é", vips=site.addresses(101), backends=idle),
        site.service("red", name="sick", vips=site.addresses(102), **checked),
    ]
    config = site.config(services=services, sync=sync)
    balancer = site.machine.start_balancer(config)
    server = keep_busy(site)

    def wait_for_rows(*patterns):
        def shown():
            screen = terminal.screen()
            return all(re.search(it, screen, re.MULTILINE) for it in patterns) and screen

        try:
            return wait_for(shown, str(patterns))
        except TimeoutError:
            raise AssertionError(terminal.screen()) from None

    with Terminal() as terminal:
        terminal.run([binary("sidelane"), "top", "-d", "0.2", "--socket", balancer.socket])
        screen = wait_for_rows(
            *HEADINGS,
            rf"^uplink +up .* [1-9]\d* {SPARK}{{3}}",
            rf"^core \d+ .* \d\d?\.\d% *{SPARK}",
            rf"^echo1 +dsr +3/3 .* [1-9]\d* {SPARK}{{3}}",
            r"^sick +fails open",
            r"^sick/red +failing",
            rf"^echo1/{server} +ready +33.3% .* {SPARK}{{3}}",
            rf"^unknown_port +lan1 .* {SPARK}",
            r"^ipv4_flows +10.0k +1 ",
            r"^127.0.0.1:9 +down",
            r"1-\d of 44",
        )
        assert "\u202e" not in screen
        assert len(screen.splitlines()) == 24

        terminal.type("4", "End")
        assert "1 PORT" not in terminal.wait_for("24-44 of 44")
        terminal.type("3")
        terminal.wait_for(r"a\u{202e", "…")
        for columns, lines in ((20, 5), (1, 1), (200, 70)):
            terminal.tmux("resize-window", "-x", str(columns), "-y", str(lines))
        terminal.type("0")
        terminal.wait_for("pod-00", "pod-39", *HEADINGS)

        balancer.call("PUT", "forwarding", {"running": False})
        # It still polls, and that is no load.
        wait_for_rows("^STOPPED", r"^core \d+ +- +0 +0\.0%")
        balancer.kill()
        terminal.wait_for("NO ANSWER", "cannot reach a balancer")
        run = [binary("sidelane"), "run", "--config", balancer.file, "--socket", balancer.socket]
        site.machine.start(*run)
        wait_for_rows(r"^sidelane  packets/s: [1-9]\d* in")

        terminal.type("q")
        assert "PORT" not in terminal.wait_for("status=0", PROMPT)

    refused = balancer.command("top")
    assert (refused.returncode, "needs a terminal" in refused.stderr) == (2, True)
