"""What an operator has changed, against SIGHUP, `apply`, restarts and `save`."""

import json

import pytest
import yaml

from live.test_shell import backends, shell
from rig.balancer import Balancer
from rig.echo import Tcp

EMPTY = {"huge_pages": False, "connections": 100, "ports": [{"name": "p", "device": "net_null0"}]}
WRITTEN = """\
# Ask Zoë before you touch this.
huge_pages: no
connections: 1_00   # plenty
ports: {name: p, device: net_null0}
x-usual: &usual {weight: 2}  # for the old machines

networks:
- name: lan  # the only one
  addresses: [10.1.0.2/24]

services:
  # The shop.
  - name: web
    vips: 192.0.2.10
    ports:
      - {protocol: TCP, port: 80}  # plain
    idle_timeout: 900s  # long polls
    hash:
    backends: &pool
      - name: red  # in rack 1
        addresses: [10.1.0.11]
        <<: *usual
      # Due for replacement.
      - weight: 3  # the big one
        name: green
        addresses:
          - 10.1.0.12  # eth0
      - {name: blue, addresses: 10.1.0.13, weight: 4}
  - name: dns  # shares the machines
    vips: [192.0.2.11,  # old
           192.0.2.12]  # new
    ports: {protocol: udp, port: 53}
    backends: *pool
# The end."""
EDITS = [
    "drain backend web red",
    "set backend web red weight default",
    "set backend web green weight default",
    "set backend web blue weight default",
    "remove backend web green",
    "add backend web 'no: way' 10.1.0.14,fd00::14\ndrain backend web blue",
    "set service web hash source idle_timeout default health_check '{protocol: tcp}'",
    "set service dns vips 192.0.2.12,192.0.2.13 ports '[{protocol: udp, port: 54}]'",
    "remove service dns",
    "add service new 192.0.2.20 tcp/1,udp/2\nadd backend new a 10.1.0.20",
    "add network wan vlan 5",
]


@pytest.fixture(scope="module")
def idle():
    with Balancer(EMPTY) as balancer:
        balancer.wait_until_ready()
        yield balancer


def comments(text):
    return [line.rpartition("# ")[2] for line in text.splitlines() if "# " in line]


def save_over(balancer, file, content, edit):
    """Returns the text of a file with the content, after the edit has been saved to it."""
    file.write_bytes(content)
    balancer.apply({"services": []})
    assert balancer.command("apply", file).returncode == 0
    shell(balancer, f"{edit}\nsave {file}")
    preview = json.loads(balancer.command("apply", "--dry-run", "--json", file).stdout)
    assert preview == {"differences": [], "drains_kept": 0}
    return file.read_bytes().decode()


@pytest.mark.parametrize("edit", EDITS)
def test_save_changes_what_differs_and_keeps_the_rest(idle, tmp_path, edit):
    text = save_over(idle, tmp_path / "lb.yaml", WRITTEN.encode(), edit)
    assert set(comments(WRITTEN)) <= set(comments(text)), text
    assert text.startswith(WRITTEN[: WRITTEN.index("\nservices")])
    assert yaml.safe_load(text) != yaml.safe_load(WRITTEN)


def test_save_keeps_the_form_of_a_file(idle, tmp_path):
    file, edit = tmp_path / "lb", "\n".join(EDITS)
    assert save_over(idle, file, WRITTEN.encode(), "") == WRITTEN
    text = save_over(idle, file, WRITTEN.replace("\n", "\r\n").encode("utf-8-sig"), edit)
    assert text.startswith("\ufeff") and "\n" not in text.replace("\r\n", "")
    text = save_over(idle, file, json.dumps(yaml.safe_load(WRITTEN), indent=3).encode(), edit)
    assert json.loads(text)["x-usual"] == {"weight": 2}


@pytest.mark.parametrize(
    "content", [b"my notes\n", WRITTEN.encode("utf-16")], ids=["notes", "utf-16"]
)
def test_save_leaves_a_file_that_it_cannot_edit(idle, tmp_path, content):
    idle.apply({"services": []})
    (tmp_path / "lb").write_bytes(content)
    assert "left as it is" in shell(idle, f"save {tmp_path / 'lb'}", status=2)
    assert (tmp_path / "lb").read_bytes() == content


def test_save_leaves_the_settings_that_are_fixed_at_start(idle, tmp_path):
    file = tmp_path / "lb.yaml"
    save_over(idle, file, WRITTEN.encode(), "")
    # As if for the next start, or for a balancer that has its devices and cores from flags.
    head = "hash_seed: 7\nconnections: 5_000\nports: {name: p, device: eth9}\n"
    file.write_text(head + WRITTEN[WRITTEN.index("x-usual") :])
    shell(idle, f"set backend web blue weight 9\nsave {file}")
    assert file.read_text().startswith(head)
    assert "weight: 9" in file.read_text()
    assert "huge_pages" not in file.read_text()

    saved = tmp_path / "new.json"
    shell(idle, f"save {saved}")
    saved.write_text(saved.read_text().replace('"connections": 100', '"connections": 5000'))
    shell(idle, f"remove service dns\nsave {saved}")
    assert json.loads(saved.read_text()) == idle.get("config") | {"connections": 5000}


def test_save_undoes_no_edit_that_is_yet_to_be_applied(idle, tmp_path):
    file = tmp_path / "lb.yaml"

    def expect_refusal(text):
        file.write_text(text)
        assert "has not applied" in shell(idle, f"save {file}", status=2)
        assert file.read_text() == text

    save_over(idle, file, WRITTEN.encode(), "")
    expect_refusal(WRITTEN.replace("10.1.0.2/24", "10.1.0.3/24"))
    expect_refusal(WRITTEN.replace("weight: 4", "weight: 7"))
    assert idle.command("apply", file).returncode == 0
    expect_refusal(WRITTEN)

    assert idle.command("apply", file).returncode == 0
    for name in ("b", "a"):
        shell(idle, f"add backend web {name} 10.1.0.20\nsave {file}\nsave {tmp_path / 'copy'}")
    assert "name: a" in file.read_text()
    expect_refusal(WRITTEN)


def test_save_edits_the_file_of_the_start_and_of_a_reload():
    config = yaml.safe_load(WRITTEN) | EMPTY
    with Balancer(config) as balancer:
        balancer.wait_until_ready()
        shell(balancer, f"set backend web blue weight 8\nsave {balancer.file}")
        config["services"].pop()
        balancer.reload(config)
        shell(balancer, f"set backend web blue weight 9\nsave {balancer.file}")
        assert json.loads(balancer.file.read_text())["services"][0]["backends"][2]["weight"] == 9


def test_the_shell_refuses_what_check_does_and_save_says_why(idle, tmp_path):
    file = tmp_path / "lb.yaml"
    save_over(idle, file, WRITTEN.encode(), "")
    before = idle.get("config")
    for line, words in (
        ("add backend web v 192.0.2.11", "is a VIP of service `dns`"),
        ("set backend web red addresses 10.1.0.2", "own address"),
        ("add service new 10.1.0.11 tcp/80", "is a VIP of service `new`"),
        ("add network wan vlan 5 routes '{to: 0.0.0.0/0, via: 127.0.0.1}'", "loopback"),
    ):
        assert words in shell(idle, line, status=2)
    assert idle.get("config") == before

    before["services"][0]["backends"] += [{"name": it, "addresses": ["192.0.2.10"]} for it in "uv"]
    idle.apply(before)
    name = before["services"][0]["name"]
    shell(idle, f"remove backend {name} u")
    for target in (file, tmp_path / "new"):
        assert "192.0.2.10 is a VIP" in shell(idle, f"save {target}", status=2)
    assert file.read_text() == WRITTEN
    assert not (tmp_path / "new").exists()
    shell(idle, f"remove backend {name} v\nsave {file}")


def test_a_list_is_never_taken_for_a_mapping(idle, tmp_path):
    save_over(idle, tmp_path / "lb.yaml", WRITTEN.encode(), "")
    before = idle.get("config")
    service = before["services"][0]
    inner = [{"backends": [[]]}, {"ports": [["tcp", 80]]}, {"health_check": ["tcp"]}]
    configs = [[], *(before | {"services": [service | each]} for each in inner)]
    for method, route, body in (
        *(("PUT", "config", each) for each in configs),
        ("POST", "preview", []),
        ("PATCH", "services", [[], ["web"]]),
        ("PUT", f"services/{service['name']}", service | inner[1]),
        ("PATCH", "clients", ["lan", [], []]),
        ("PUT", "forwarding", [False]),
        ("POST", "explain", []),
        ("POST", "capture", []),
        ("POST", "revisions", ["0", None]),
    ):
        status, answer = idle.request(method, route, body)
        assert status == 400, (route, body)
        assert "expected a mapping but found a list" in json.dumps(answer)
    for each in configs:
        (tmp_path / "list").write_text(json.dumps(each))
        assert "found a list" in idle.command("apply", tmp_path / "list").stderr
    assert idle.get("config") == before


def test_a_drain_stays_until_it_is_lifted_and_the_rest_is_undone_aloud(site):
    config = site.config(services=[site.service("red", "green")])
    balancer = site.machine.start_balancer(config)
    drained = {"red": ("draining", 1), "green": ("ready", 1)}
    shell(balancer, "drain backend echo1 red\nset backend echo1 green weight 5")
    shell(balancer, "add service extra 10.1.0.101 tcp/80")

    before = balancer.generation()
    preview = balancer.command("apply", "--dry-run", balancer.file).stdout.splitlines()
    assert preview[0] == "- services[echo1].backends[green].weight: 5"
    assert preview[1].startswith("- services[extra]: {")
    assert preview[2] == "2 differences; nothing was applied"
    assert preview[3].startswith("1 drain kept")
    assert balancer.generation() == before

    balancer.reload(config)
    assert backends(balancer) == drained
    assert "undoes what was in force: - services[echo1].backends[green].weight: 5" in balancer.log
    assert "undoes what was in force: - services[extra]" in balancer.log
    assert "1 drain kept" in balancer.command("apply", balancer.file).stdout
    config["services"][0]["idle_timeout"] = "1h"
    balancer.file.write_text(json.dumps(config))
    with site.machine.entered():
        balancer.restart()
    balancer.reload(config)
    assert backends(balancer) == drained
    assert {Tcp(site.client, site.vips[0]).server for _ in range(20)} == {"green"}

    shell(balancer, "undrain backend echo1 red")
    balancer.reload(config)
    assert backends(balancer)["red"] == ("ready", 1)

    # Once the file has a drain, the file lifts it. So does an agent, always.
    shell(balancer, "drain backend echo1 red")
    balancer.reload(site.config(services=[site.service("red", "green", draining="red")]))
    balancer.reload(config)
    assert backends(balancer)["red"] == ("ready", 1)
    shell(balancer, "drain backend echo1 red")
    balancer.request("PUT", "config", config, {"User-Agent": "sidelane-agent"})
    assert backends(balancer)["red"] == ("ready", 1)
