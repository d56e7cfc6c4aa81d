"""What `cargo install --git` relies on. The command itself would compile everything again."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from rig import ROOT, binary

PROGRAMS = ("sidelane", "sidelane-control")


def run(*command, cwd=None):
    return subprocess.check_output(command, cwd=cwd, text=True, timeout=300)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The files that git knows, less the settings that `cargo install` doesn't read."""
    clone = tmp_path_factory.mktemp("clone")
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in run(*listing, ":!.cargo", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    return clone


def crates(clone, program):
    tree = ["cargo", "tree", "--locked", "--edges=no-dev", "--prefix=none", f"--package={program}"]
    return {line.split()[0] for line in run(*tree, cwd=clone).splitlines()}


def test_a_clone_has_every_source_and_the_licence(clone):
    for program in PROGRAMS:
        # Cargo's list of the files that went into the program.
        sources = binary(program).with_suffix(".d").read_text().split()[1:]
        sources = [Path(source).resolve() for source in sources]
        ours = [it.relative_to(ROOT) for it in sources if it.is_relative_to(ROOT)]
        assert len(ours) > 50
        assert [it for it in ours if it.parts[0] != "target" and not (clone / it).exists()] == []
    assert "Version 2.0, January 2004" in (clone / "LICENSE").read_text()


def test_only_the_dataplane_needs_dpdk_to_build_or_run(clone):
    native = {"dpdk-sys", "bindgen", "pcap"}
    assert native <= crates(clone, "sidelane")
    assert not native & crates(clone, "sidelane-control")
    assert not re.search("librte|libpcap", run("ldd", binary("sidelane-control")))


def test_no_code_depends_on_the_checkouts_target_cpu(clone):
    """Vector kernels are chosen at run time, so that `cargo install` builds them too."""
    chosen_when_built = re.compile(r"target_feature\s*=")
    assert [it for it in clone.rglob("*.rs") if chosen_when_built.search(it.read_text())] == []
