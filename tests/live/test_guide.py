"""The steps of docs/guides/standalone.md, as they are written."""

import os
import subprocess

from rig import PATIENCE, binary, wait_for
from rig.echo import Tcp
from rig.guides import blocks


def test_the_guide_replaces_a_server_under_an_open_connection(
    site, tmp_path, socket_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(binary("sidelane").parent), prepend=os.pathsep)
    monkeypatch.setenv("SIDELANE_SOCKET", str(socket_path))
    (tmp_path / "sidelane.yaml").write_text(blocks("standalone", "yaml")[0].replace("eth1", "eth0"))
    check, start, look, replace, apply = blocks("standalone", "sh")

    def follow(steps):
        return subprocess.check_output(["sh", "-ec", steps], text=True, timeout=PATIENCE)

    def connect(server):
        connection = Tcp(site.client, site.vips[0])
        return connection.server == server and connection

    assert "is valid" in follow(check)
    start = start.removesuffix(" &\n")
    with site.machine.start(*start.split()) as balancer:
        balancer.wait_for_log("forwarding")
        on_red = wait_for(lambda: connect("red"), "a connection to red")
        assert "10.1.0.100:80" in follow(look)
        assert (tmp_path / "web.pcapng").stat().st_size > 0
        follow(replace)
        assert "state: draining" in (tmp_path / "sidelane.yaml").read_text()
        assert "0 differences" in follow(apply)
        assert "0 services changed" in follow(apply)
        assert on_red.echo(b"still here") == b"still here"
        assert {Tcp(site.client, site.vips[0]).server for _ in range(50)} == {"green", "blue"}
