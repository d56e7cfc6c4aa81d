"""The manual's references agree with the programs, and its configuration examples are valid."""

import json
import re
import subprocess
import textwrap

import pytest
import yaml

from offline.scene import sidelane
from rig import ROOT, binary

DOCS = ROOT / "docs/reference"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# The mappings that have a table of their own in configuration.md.
TABLES = {
    (): "Top level",
    ("ports",): "Ports",
    ("networks",): "Networks",
    ("services",): "Services",
    ("services", "backends"): "Backends",
}


def rows(page, heading):
    """The cells of each table row in a section that starts with code."""
    section = (DOCS / page).read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| `")]


def code(text):
    return re.findall(r"`([^`]+)`", text)


def usage(program, *command):
    return subprocess.check_output([binary(program), *command, "-h"], text=True)


def options(program, *command):
    """Each by its long name if it has one."""
    found = re.findall(r"^ {2,6}(?:-\w, )?(--?[\w-]+)", usage(program, *command), re.MULTILINE)
    return set(found) - {"--help", "--version"}


@pytest.mark.parametrize("program", ["sidelane", "sidelane-control"])
def test_every_command_and_option_is_listed(program):
    commands = set(re.findall(r"^  ([a-z]\S+)  ", usage(program), re.MULTILINE)) - {"help"}
    common = options(program)
    real = {command: options(program, command) - common for command in commands}
    listed = {
        code(row[0])[0].split()[0]: set(re.findall(r"(?<=[` ])--?[a-z][\w-]*", " ".join(row[:2])))
        for row in rows("commands.md", program)
    }
    assert listed == real
    assert all(f"`{option}" in (DOCS / "commands.md").read_text() for option in common)


def test_every_subject_of_show_is_listed():
    real = re.search(r"possible values: (.*?)]", usage("sidelane", "show"))[1].split(", ")
    assert sorted(code(row[0])[0] for row in rows("commands.md", "show")) == sorted(real)


def keys_at(path):
    """What `check` offers in place of an unknown key there. Nothing, if it wants no mapping."""
    document = {"q" * 30: 1}
    for key in reversed(path):
        document = {key: document}
    command = [binary("sidelane"), "check", "--json", "-"]
    done = subprocess.run(command, input=json.dumps(document), capture_output=True, text=True)
    offer = re.search(r"indentation, or use one of ([\w, ]+)", done.stdout)
    return offer[1].split(", ") if offer else []


@pytest.mark.parametrize(("path", "heading"), TABLES.items())
def test_every_key_is_listed(path, heading):
    meanings = {key: row[-1] for row in rows("configuration.md", heading) for key in code(row[0])}
    assert sorted(meanings) == sorted(keys_at(path))

    def unexplained(path, words):
        for key in keys_at(path):
            yield from [(*path, key)] if key not in words else unexplained((*path, key), words)

    # A smaller mapping is described in its row, or on a page that the row links to.
    for key, meaning in meanings.items():
        if (*path, key) not in TABLES:
            pages = [(DOCS / page).read_text() for page in re.findall(r"]\((\S+?\.md)", meaning)]
            spans = [span for text in [meaning, *pages] for span in re.findall(r"`(.+?)`", text)]
            assert list(unexplained((*path, key), re.findall(r"\w+", " ".join(spans)))) == []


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
