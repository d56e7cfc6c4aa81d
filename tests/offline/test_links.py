"""The manual's links and source paths lead somewhere, and every page is linked to."""

import re

import pytest

from rig import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {path for path, _ in links(readme)} == {readme}


def test_the_contents_list_every_page_of_the_manual():
    contents = ROOT / "docs/README.md"
    assert set(ROOT.glob("docs/*/*.md")) - {path for path, _ in links(contents)} == set()


def named_paths(page):
    """Each path in code type. A short one is in the `src/` directory that was named last."""
    base = ROOT
    for name in re.findall(r"`([a-z][\w./-]*)(?: --\w+)?`", prose(page)):
        if re.search(r"/|\.(rs|py)$", name) and not name.startswith("sidelane.io/"):
            path = ROOT / name if (ROOT / name).exists() else base / name
            base = path if name.endswith("/src/") else base
            yield path


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/internals/architecture.md"])
def test_the_source_paths_that_a_page_names_exist(page):
    paths = list(named_paths(ROOT / page))
    assert len(paths) > 20
    assert [path for path in paths if not path.exists()] == []


@pytest.mark.parametrize("crate", ["dataplane/engine", "dataplane", "control"])
def test_the_map_of_the_code_has_every_module(crate):
    modules = {*ROOT.glob(f"{crate}/src/*.rs"), *ROOT.glob(f"{crate}/src/*/")}
    unmapped = modules - set(named_paths(ROOT / "docs/internals/architecture.md"))
    assert {path.stem for path in unmapped} <= {"lib", "main", "testing"}
