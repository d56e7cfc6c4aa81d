"""`sidelane shell`, `flush`, and `run` with its prompt and DPDK's flags."""

import json
import os
import re
import subprocess
import time

import pytest

from live.stored_state import Bench, config
from rig import PATIENCE, ROOT, binary, echo, wait_for
from rig.echo import Tcp, Udp
from rig.terminal import Terminal

CPUS = sorted(os.sched_getaffinity(0))


def shell(balancer, script, status=0):
    line = [binary("sidelane"), "shell", "--socket", balancer.socket]
    done = subprocess.run(line, input=script, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def figures(text, name):
    return [int(figure) for figure in re.findall(rf"{name}: +(\d+)", text)]


def backends(balancer):
    return {row["name"]: (row["state"], row["weight"]) for row in balancer.get("backends")}


def test_testpmds_commands_count_clear_stop_and_start(site):
    balancer = site.machine.start_balancer(site.config())
    flow = Udp(site.client, site.vips[0])
    server = flow.ask()
    for _ in range(200):
        flow.ask()

    shown = shell(balancer, "show port stats all\nshow port xstats 0\nshow fwd stats all\n")
    assert "NIC statistics for port 0" in shown
    assert min(figures(shown, "RX-packets") + figures(shown, "rx_good_packets")) > 200
    assert figures(shown, "Forwarded") == [201]
    for what, name in (("port stats", "TX-packets"), ("port xstats", "tx_good_packets")):
        assert figures(shell(balancer, f"show {what} uplink"), name)[0] > 200
        shell(balancer, f"clear {what} all")
        assert figures(shell(balancer, f"show {what} uplink"), name)[0] < 200
    assert figures(shell(balancer, "clear fwd stats all\nshow fwd stats all"), "Forwarded") == [0]
    assert balancer.port()["tx_packets"] > 200, "clearing must not disturb the metrics"
    shown = shell(balancer, "show port info 0\nshow port summary all\nshow config fwd")
    assert f"MAC address: {site.machine.mac()}" in shown
    assert "Link status: up" in shown
    assert "RX P=0/Q=0 -> TX P=0/Q=0" in shown

    # Rates are of the time between two calls in one shell.
    with site.machine.start(binary("sidelane"), "shell", "--socket", balancer.socket) as session:

        def show(times):
            before = time.monotonic()
            session.popen.stdin.write(b"show port stats 0\n")
            session.popen.stdin.flush()
            session.wait_for_log("Tx-pps", times)
            return before, time.monotonic()

        first = show(1)
        for _ in range(300):
            flow.ask()
        second = show(2)
        packets, rates = figures(session.log, "TX-packets"), figures(session.log, "Tx-pps")
        sent = packets[1] - packets[0]
        assert rates[0] == 0
        assert 0.9 * sent / (second[1] - first[0]) < rates[1] < 1.1 * sent / (second[0] - first[1])

    shown = shell(balancer, "start\nstop\nstop")
    assert all(it in shown for it in ("already started", "Accumulated", "not started"))
    assert balancer.get("status")["stopped"]
    assert balancer.port()["link_up"]
    flow.socket.settimeout(0.5)
    with pytest.raises(TimeoutError):
        flow.ask()
    shell(balancer, "start")
    flow.socket.settimeout(PATIENCE)
    assert flow.ask() == server
    assert echo.wait_for_answer(site.client, site.vips[1])


def test_a_script_builds_a_balancer_from_nothing_and_saves_it(site, tmp_path):
    empty = site.config(networks=[], services=[])
    balancer = site.machine.start_balancer(empty)
    example = (ROOT / "docs/operating/shell.md").read_text().split("```text\n")[1].split("```")[0]
    shell(balancer, example)
    balancer.apply(empty)
    script = tmp_path / "script"
    script.write_bytes(
        b"\xef\xbb\xbf# As an editor on Windows leaves it.\r\n\r\n"
        b"add network lan addresses 10.1.0.2/24,fd00:1::2/64\r\n"
        b"add service 'my web' 10.1.0.100 tcp/80,80/udp,sctp/7-9 idle_timeout 5m\r\n"
        b"add backend 'my web' red 10.1.0.11 weight 2\r\n"
    )
    assert balancer.command("shell", script).returncode == 0
    connection = Tcp(site.client, site.vips[0])
    shell(
        balancer,
        """add backend "my web" green 10.1.0.12
        add backend "my web" 7 02:00:00:00:00:07
        set backend "my web" green weight 3
        drain backend "my web" red   # it keeps its connection
        remove backend "my web" 7
        set service "my web" idle_timeout default hash source""",
    )
    assert backends(balancer) == {"green": ("ready", 3), "red": ("draining", 2)}
    assert connection.echo(b"still here") == b"still here"
    assert Tcp(site.client, site.vips[0]).server == "green"

    (tmp_path / "printed").write_text(shell(balancer, "show running-config"))
    shell(balancer, f"save {tmp_path / 'saved'}")
    for name in ("printed", "saved"):
        subprocess.run([binary("sidelane"), "check", tmp_path / name], check=True)
        assert json.loads((tmp_path / name).read_text()) == balancer.get("config")
    assert "idle_timeout" not in balancer.get("config")["services"][0]
    shell(balancer, "set service 'my web' ports tcp/80,81/udp")
    ports = balancer.get("config")["services"][0]["ports"]
    assert [(it["protocol"], it["port"]) for it in ports] == [("tcp", 80), ("udp", 81)]

    before = balancer.get("config")
    (tmp_path / "loop").write_text(f"load {tmp_path / 'loop'}")
    for line, words in (
        ("shw ports", "there is no command `shw`"),
        ("show port stat all", "show port stats PORT"),
        ("set service 'my web' ports 80", "`80` is no port; write tcp/80"),
        ("show port stats 1", "a number up to 0"),
        ("show nonsense", "possible values"),
        ("show connections colour red", "'--colour' found; see `help show`"),
        ("set backend 'my web' red wieght 1", "weight"),
        ("set backend 'my web' red weight", "has no value"),
        ("set backend 'my web' red weight -1", "weight"),
        ("drain backend 'my web' blue", "has no backend `blue`"),
        ("add service 'my web' 10.1.0.101 tcp/81", "exists"),
        ("add service other 10.1.0.100 tcp/80", "my web"),
        ("add service other 10.1.0.101 80", "write tcp/80"),
        ("flush connections", "flush connections all"),
        ("flush connections service nope", "there is no service `nope`"),
        ("remove service 'my", "not closed"),
        (f"load {tmp_path / 'loop'}", "loads itself"),
    ):
        said = shell(balancer, f"\n{line}\nremove service 'my web'", status=2)
        assert "standard input:2: " in said
        assert words in said, line
    assert balancer.get("config") == before

    change = "undrain backend 'my web' red"
    assert "agent" not in shell(balancer, change)
    balancer.request("GET", "status", headers={"User-Agent": "sidelane-agent"})
    assert "the agent will undo" in shell(balancer, "remove service 'my web'\nquit\nnonsense")


def test_connections_are_filtered_and_flushed(state_dir):
    with Bench() as bench:
        balancer = bench.start(config(), state_dir)
        expected = bench.open_flows(balancer)
        rows = balancer.get("connections")
        some = rows[0]
        for words, wanted in (
            ("service direct", lambda row: row["service"] == "direct"),
            (
                "backend b1 protocol SCTP",
                lambda it: (it["backend"], it["protocol"]) == ("b1", "sctp"),
            ),
            ("client 2001:db8::/32", lambda row: row["client"].startswith("[")),
            ("vip 192.0.2.11", lambda row: row["vip"] == "192.0.2.11:80"),
            (f"client {some['client']}", lambda row: row["client"] == some["client"]),
        ):
            listed = json.loads(shell(balancer, f"show connections {words} --json"))
            assert 0 < len(listed) == sum(map(wanted, rows)) < len(rows)
            assert all(map(wanted, listed))

        assert balancer.command("flush").returncode == 2
        assert "flushed 16 connections" in shell(balancer, "flush connections protocol udp")
        assert {row["protocol"] for row in balancer.get("connections")} == {"tcp", "sctp"}
        assert bench.strays([pair for pair in expected if pair[0][23] == 6]) == 0
        assert "flushed 32 connections" in shell(balancer, "flush connections all")
        assert [row["entries"] for row in balancer.get("tables")] == [0] * 12
        assert len(shell(balancer, "show connections").splitlines()) == 1


def test_the_prompt_completes_remembers_and_helps(site):
    odd = "evil\u202ename"
    services = [site.service(), site.service(name=odd, vips=site.addresses(101))]
    balancer = site.machine.start_balancer(site.config(services=services))
    with Terminal(lines=60) as terminal:
        terminal.run([binary("sidelane"), "shell", "--socket", balancer.socket])
        terminal.wait_for("sidelane>")
        terminal.type("dr\tb\te\tg\t", "Enter")
        terminal.wait_for("drain backend echo1 green", "applied as generation")
        assert backends(balancer)["green"] == ("ready", 1), "the other service's comes last"
        terminal.type("show port \t\t")
        terminal.wait_for("summary", "xstats")
        terminal.type("", "C-c")
        terminal.type("show services", "Enter")
        assert odd not in terminal.wait_for(r"evil\u{202e}name")
        terminal.type(f"explain udp 10.1.0.10:5 {site.addresses(101)[0]}:80", "Enter")
        assert odd not in terminal.wait_for("verdict")
        terminal.type("bogus", "Enter")
        terminal.wait_for("there is no command `bogus`")
        terminal.type("", "C-d")
        terminal.wait_for("status=0")

        terminal.run([binary("sidelane"), "shell", "--socket", balancer.socket])
        wait_for(lambda: terminal.screen().strip() == "sidelane>", "a new prompt")
        terminal.type("", "Up", "Up", "Up")
        terminal.wait_for("sidelane> show services")
        terminal.type("", "C-u")
        terminal.type("help", "Enter")
        assert "\nshow port stats PORT " in terminal.wait_for("SETTING  KEY VALUE")


def test_run_takes_dpdks_flags_and_gives_a_prompt(site, socket_path):
    flags = ["-l", f"{CPUS[0]},{CPUS[1]}", "-n", "4", "--no-huge", "--no-pci"]
    flags += ["--vdev", "net_af_packet0,iface=eth0", "--socket", socket_path, "--no-state"]
    with site.machine.entered(), Terminal(lines=60) as terminal:
        for ending in ("quit", "a signal"):
            terminal.run([binary("sidelane"), "run", *flags, "--", "-i"])
            wait_for(lambda: "status=" not in terminal.screen(), "the screen to clear")
            terminal.wait_for("sidelane>")
            terminal.type("nonsense\nadd network lan addresses 10.1.0.2/24\n")
            terminal.type("add service web 10.1.0.100 udp/80\nadd backend web red 10.1.0.11\n")
            terminal.type("show config fwd\n")
            terminal.wait_for(f"Logical Core {CPUS[1]} forwards packets on 1 streams")
            assert echo.wait_for_answer(site.client, site.vips[0]) == "red"
            if ending == "quit":
                terminal.type("quit", "Enter")
            else:
                shell_pid = terminal.tmux("display", "-p", "#{pane_pid}").strip()
                with open(f"/proc/{shell_pid}/task/{shell_pid}/children") as children:
                    os.kill(int(children.read()), 15)
            terminal.wait_for("status=0")
            assert not socket_path.exists()
        terminal.run(["stty", "-a"])
        assert " icanon " in terminal.wait_for("icanon"), "the terminal was left raw"


def test_dpdks_flags_override_the_file_also_when_it_is_read_again(site):
    flags = ["-c", f"{1 << CPUS[-1]:x}", "--vdev", "net_af_packet0,iface=eth0"]
    configuration = site.config(device="0000:00:1f.7")
    balancer = site.machine.start_balancer(configuration, arguments=flags)
    balancer.reload(configuration | {"services": [site.service("blue")]})
    assert balancer.port()["name"] == "uplink"
    assert Tcp(site.client, site.vips[0]).server == "blue"

    for flags, words in ((["-l", "1023"], "may not use core 1023"), (["--", "--rxq=2"], "--rxq")):
        refused = site.machine.start_balancer(configuration, wait=False, arguments=flags)
        assert refused.wait() == 2
        assert words in refused.log
