"""The manual's references agree with the programs, and its configuration examples are valid."""

import json
import os
import re
import subprocess
import sys
import textwrap

import pytest
import yaml

from offline.scene import sidelane
from rig import ROOT, binary

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_generated_tables_are_current():
    command = [sys.executable, "-B", ROOT / "scripts/reference.py", "--check"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def listed(page, marker):
    """The first name in each row of a generated part, which is empty if there is no such part."""
    text = (ROOT / "docs/reference" / page).read_text()
    part = text.partition(f"<!-- begin {marker} -->")[2].partition("<!-- end")[0]
    return re.findall(r"^\| \[?`([^`]+)`(?!.*\n\|---)", part, re.MULTILINE)


def offered(*command):
    """The subcommands, options and subjects in the short help, which the generator doesn't read."""
    usage = subprocess.check_output([binary(command[0]), *command[1:], "-h"], text=True)
    names = re.findall(r"^ {2,6}(?:-\w, )?([a-z-][\w-]*)", usage, re.MULTILINE)
    if command[1:] == ("show",):
        names += re.search(r"possible values: (.*?)]", usage)[1].split(", ")
    return set(names) - {"help", "--help", "--version"}


@pytest.mark.parametrize("program", ["sidelane", "sidelane-control"])
def test_every_command_option_and_subject_is_listed(program):
    def names(marker):
        rows = (re.match(r"(?:-\w, )?([a-z-][\w-]*)", it) for it in listed("commands.md", marker))
        return {row[1] for row in rows if row}

    common = offered(program)
    assert names(program) == common
    for command in (name for name in common if not name.startswith("-")):
        options = offered(program, command) - {it for it in common if it.startswith("-")}
        assert names(f"{program} {command}") == options


def keys_at(path):
    """What `check` offers in place of an unknown key there. Nothing, if it wants no mapping."""
    document = {"q" * 30: 1}
    for key in reversed(path):
        document = {key: document}
    command = [binary("sidelane"), "check", "--json", "-"]
    done = subprocess.run(command, input=json.dumps(document), capture_output=True, text=True)
    offer = re.search(r"indentation, or use one of ([\w, ]+)", done.stdout)
    return offer[1].split(", ") if offer else []


def test_every_key_is_listed():
    paths = [()]
    for path in paths:
        keys = keys_at(path)
        assert listed("configuration.md", " ".join(["keys", *path])) == keys, path
        paths += [(*path, key) for key in keys]
    assert ("networks", "bgp", "peers", "asn") in paths


def examples(page):
    for block in re.findall(r"^( *)```yaml\n(.*?)^\1```", page.read_text(), re.M | re.DOTALL):
        yield textwrap.dedent(block[1])


def test_every_configuration_example_is_valid():
    top, checked = set(keys_at(())), 0
    for page in PAGES:
        for example in examples(page):
            # The others are Kubernetes objects and the chart's values.
            keys = {key for document in yaml.safe_load_all(example) for key in document}
            if len(keys & top) > len(keys - top):
                sidelane("check", "-", stdin=f"# {page.name}\n{example}")
                checked += 1
    assert checked >= 5
