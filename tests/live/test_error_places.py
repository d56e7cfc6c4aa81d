"""What only the machine or the running balancer can object to has its file and line too."""

import pytest

from rig.balancer import Balancer

PORTS = [{"name": "uplink", "device": "net_null0,no-rx=1", "mtu": 1500}]
BASE = {"connections": 1000, "huge_pages": False, "ports": PORTS}
JUMBO = {"networks": [{"name": "lan", "mtu": 9000}]}


def place(file, text):
    lines = enumerate(file.read_text().splitlines(), 1)
    return next(f"{file}:{number}:" for number, line in lines if text in line)


def assert_located(output, file, text, key):
    assert any(place(file, text) in line and key in line for line in output.splitlines()), output


@pytest.mark.parametrize(
    ("setting", "text", "key"),
    [
        ({"cores": [999]}, "999", "cores[0]"),
        ({"ports": [{"name": "uplink", "device": "absent0"}]}, "absent0", "ports[0].device"),
        (JUMBO, "9000", "networks[0].mtu"),
    ],
    ids=["core", "device", "mtu"],
)
def test_a_refused_start_gives_the_line(setting, text, key):
    with Balancer({**BASE, **setting}) as balancer:
        assert balancer.wait() == 2
        assert_located(balancer.log, balancer.file, text, key)


def test_a_refused_change_gives_the_line():
    with Balancer(BASE) as balancer:
        balancer.wait_until_ready()
        for setting, text, key in [
            ({"hash_seed": 4242}, "4242", "hash_seed"),
            (JUMBO, "9000", "networks[0].mtu"),
        ]:
            balancer.reload({**BASE, **setting})
            balancer.wait_for_log(f" {key}: ")
            assert_located(balancer.log, balancer.file, text, key)
            applied = balancer.command("apply", balancer.file)
            assert applied.returncode == 2
            assert_located(applied.stderr, balancer.file, text, key)
