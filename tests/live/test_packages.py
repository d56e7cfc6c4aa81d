"""The Debian package installs, forwards without the checkout, and is removed cleanly."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from rig import ROOT, binary
from rig.echo import Tcp, Udp, wait_for_answer

PROGRAMS = ("sidelane", "sidelane-control")
UNIT = "lib/systemd/system/sidelane.service"


def run(*command, cwd="/", status=0, **variables):
    environment = os.environ | variables
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == status, done.stderr
    return done


def dpkg(root, *arguments):
    """The scratch root has none of the dependencies. The programs use this machine's."""
    scratch = [f"--root={root}", f"--log={root}/dpkg.log", "--force-script-chrootless"]
    return run("dpkg", *scratch, "--force-depends", "--force-unsafe-io", *arguments)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    folders = ["--binaries", binary("sidelane").parent, "--out", tmp_path_factory.mktemp("deb")]
    return run(ROOT / "scripts/package", *folders, DPKG_DEB_COMPRESSOR_TYPE="none").stdout.strip()


@pytest.fixture
def installed(package, tmp_path):
    root = tmp_path / "root"
    (root / "var/lib/dpkg").mkdir(parents=True)
    dpkg(root, "--install", package)
    yield root
    shutil.rmtree(root)


def dpdk_packages(depends):
    """Those that installing these would bring."""
    names = set()
    while new := set(re.findall(r"librte-[\w.-]+", depends)) - names:
        names |= new
        depends = run("dpkg-query", "--show", "--showformat=${Depends},", *new).stdout
    return names


def test_the_units_command_forwards_with_only_the_declared_drivers(package, installed, site):
    depends = run("dpkg-deb", "--field", package, "Depends").stdout
    assert "libpcap" in depends and "librte-eal" in depends
    names = dpdk_packages(depends)
    files = map(Path, run("dpkg-query", "--listfiles", *names).stdout.splitlines())
    drivers = [file for file in files if file.parent.name.startswith("pmds-")]
    (installed / "drivers").mkdir()
    for driver in drivers:
        shutil.copy(driver, installed / "drivers", follow_symlinks=False)

    (installed / "etc/sidelane/sidelane.yaml").write_text(json.dumps(site.config()))
    unit = dict(re.findall(r"^(\w+)=(.*)", (installed / UNIT).read_text(), re.MULTILINE))
    capabilities = unit["CapabilityBoundingSet"].lower().replace("cap_", ",+").replace(" ", "")
    # As a machine that has the package and no checkout.
    script = f"""
        cd /
        mount -t overlay -o lowerdir={installed}/usr:/usr none /usr
        mount -t overlay -o lowerdir={installed}/etc:/etc none /etc
        mount --bind {installed}/drivers {drivers[0].parent}
        mount -t tmpfs none {ROOT}
        mount -t tmpfs none /run
        mkdir /run/{unit["RuntimeDirectory"]}
        exec env -i setpriv --no-new-privs --bounding-set=-all{capabilities} {unit["ExecStart"]}
    """
    service = site.machine.start("unshare", "--mount", "sh", "-ec", script)
    service.wait_for_log("forwarding")
    for vip in site.vips:
        wait_for_answer(site.client, vip)
        assert Tcp(site.client, vip).echo(b"packaged") == b"packaged"
        assert Udp(site.client, vip).exchange(b"hello")[1] == b"hello"
    crds = run("nsenter", "--mount", f"--target={service.pid}", "/usr/bin/sidelane-control", "crds")
    assert "ServiceNetwork" in crds.stdout
    assert service.stop() == 0


def test_every_command_has_a_man_page_and_is_completed(installed):
    share = installed / "usr/share"
    for program in PROGRAMS:
        usage = run(installed / "usr/bin" / program, "--help").stdout
        commands = set(re.findall(r"^  ([a-z]\S+)  ", usage, re.MULTILINE)) - {"help"}
        pages = {page.name.removesuffix(".1.gz") for page in (share / "man/man1").iterdir()}
        assert pages >= {program, *(f"{program}-{command}" for command in commands)}

        script = f"""
            source {share}/bash-completion/completions/{program}
            COMP_WORDS=({program} '') COMP_CWORD=1
            $(complete -p {program} | grep -oP -- '-F \\K\\S+') {program} '' {program}
            echo "${{COMPREPLY[@]}}"
        """
        assert set(run("bash", "-c", script).stdout.split()) > commands > {"man"}
        assert (share / f"zsh/vendor-completions/_{program}").read_text().startswith("#compdef")
        assert f"-c {program} " in (share / f"fish/vendor_completions.d/{program}.fish").read_text()

    page = run("man", "--warnings", "sidelane", "run", MANPATH=str(share / "man"))
    assert "--config" in page.stdout and not page.stderr


def test_an_upgrade_and_a_purge_leave_only_the_configuration(package, installed):
    configuration = installed / "etc/sidelane/sidelane.yaml"
    configuration.write_text("services: []")
    dpkg(installed, "--install", package)
    assert not dpkg(installed, "--verify", "sidelane").stdout
    assert "Apache-2.0" in (installed / "usr/share/doc/sidelane/copyright").read_text()
    dpkg(installed, "--purge", "sidelane")
    left = [file for top in ("etc", "lib", "usr") for file in (installed / top).rglob("*")]
    assert left == [configuration.parent, configuration]


def test_the_script_says_which_program_is_missing(tmp_path):
    done = run(ROOT / "scripts/package", "--binaries", tmp_path, status=2)
    assert "has no sidelane" in done.stderr
