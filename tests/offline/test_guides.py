"""Each guide's example does what the page says. Its first line is a comment with its file name."""

import os
import re
import subprocess

import pytest
import yaml

from offline.packets import Flow
from offline.scene import backend_mac
from rig import PATIENCE, ROOT, binary
from rig.guides import GUIDES, blocks

# A configuration, and a console session that uses it.
SESSIONS = ("access", "bgp", "egress", "failover", "health-checks", "high-availability")
SESSIONS += ("locality", "modes", "sctp", "two-arms")
# Objects from deploy/examples, which tests/kubernetes and tests/clusters put to work.
MANIFESTS = ("backends", "kubernetes", "locality", "multi-cluster", "networks")
# live/test_packages.py, kubernetes/test_traffic.py and live/test_guide.py, in that order.
ELSEWHERE = ("install", "migrating", "standalone")


def example(guide, name):
    """The file name and the text of the first example whose name fits this pattern."""
    matches = (re.match(rf"# ({name})\n", block) for block in blocks(guide, "yaml"))
    return next((match[1], match.string) for match in matches if match)


def test_no_guide_is_left_out():
    assert {page.stem for page in GUIDES.glob("*.md")} == {*SESSIONS, *MANIFESTS, *ELSEWHERE}


@pytest.mark.parametrize("guide", SESSIONS)
def test_the_commands_print_what_the_page_shows(guide, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(binary("sidelane").parent), prepend=os.pathsep)
    name, configuration = example(guide, r"[\w-]+\.yaml")
    (tmp_path / name).write_text(configuration)
    session = next(block for block in blocks(guide, "console") if name in block)
    for step in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]:
        command, shown = step.split("\n", 1)
        printed = subprocess.check_output(
            ["sh", "-c", command], cwd=tmp_path, text=True, timeout=PATIENCE
        )
        # A line of dots stands for lines that the page leaves out.
        pattern = r"(?:.*\n)+".join(map(re.escape, shown.split("...\n")))
        assert re.fullmatch(pattern, printed), f"$ {command}\n{printed}"


@pytest.mark.parametrize("guide", MANIFESTS)
def test_the_objects_are_those_that_the_cluster_tests_apply(guide):
    name, objects = example(guide, r"deploy/examples/\S+")
    applied = list(yaml.safe_load_all((ROOT / name).read_text()))
    for each in yaml.safe_load_all(objects):
        assert each in applied


def test_both_paths_of_the_sctp_example_reach_one_backend(scene):
    configuration = yaml.safe_load(example("sctp", "sctp.yaml")[1])
    for service in configuration["services"]:
        # In a replay, nobody answers ARP.
        for backend in service["backends"]:
            backend["mac"] = backend_mac(int(backend["name"].removeprefix("amf-")))
    first = Flow("sctp", "10.1.0.70", 38412, "10.1.0.100", 38412)
    second = first.but(source="10.2.0.70", destination="10.2.0.100")
    play = scene(configuration)
    steps = play.send_all([first.init([second.source]), first.cookie_echo()], vlan=101)
    steps.append(play.send(second.heartbeat(), vlan=102))
    assert play.play().backends(steps) == [1, 1, 1]
