"""A SIP phone registers through full-nat, and can be called after more than a minute of silence.

The registration goes before all other tests, which so fill the silence.
"""

import time

import pytest

from rig import sip
from rig.lab import Lab
from rig.site import Site

SILENCE = 65
PHONE, REGISTRAR = "10.1.0.10", "10.1.0.13"


@pytest.fixture(scope="session")
def registered():
    with Lab() as lab:
        site = Site(lab)
        ports = [{"protocol": "udp", "port": sip.PORT}]
        service = site.service("blue", mode="full-nat", ports=ports)
        balancer = site.machine.start_balancer(site.config(services=[service]))
        sip.start_registrar(site.servers["blue"], REGISTRAR)
        sip.register(site.client, PHONE, site.vips[0])
        yield site, balancer, time.monotonic()


@pytest.mark.first
def test_a_phone_registers(registered):
    _, balancer, _ = registered
    [flow] = balancer.get("connections")
    assert flow["client"] == f"{PHONE}:{sip.PORT}"
    assert flow["nat_source"].startswith("10.1.0.2:")


def test_the_registrar_calls_the_phone_after_a_silence(registered):
    site, balancer, since = registered
    # Nothing of it is left to run beside the later tests.
    with site.lab:
        time.sleep(max(0, since + SILENCE - time.monotonic()))
        [before] = balancer.get("connections")
        phone = sip.await_call(site.client, PHONE)
        caller = sip.call(site.servers["blue"], REGISTRAR)
        assert caller.wait() == 0, caller.log
        assert phone.wait() == 0, phone.log
        assert [flow["nat_source"] for flow in balancer.get("connections")] == [
            before["nat_source"]
        ]
