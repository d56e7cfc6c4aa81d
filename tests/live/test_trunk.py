"""Two Kamailio backends send requests to a trunk across two arms, while a replica is killed."""

from live.telco_cases import cases
from rig import sip
from rig.carrier import WAYS, Carrier, Ends
from rig.sip import PROTOCOLS

WAY = WAYS[0]
PORTS = [{"protocol": protocol, "port": sip.PORT} for protocol in PROTOCOLS]


@cases(usual=("dsr", "bgp", 4))
def test_a_trunks_answers_reach_the_proxy_that_asked(lab, mode, announce, version):
    site = Carrier(lab, [WAY])
    ends = Ends(lab, [WAY])
    vip, trunk = WAY.vips[version], WAY.far(version)
    ends.prepare(mode, PORTS)
    sip.start_trunk(ends.peer, trunk)
    proxies = [
        sip.Proxy(host, WAY.bound(mode, version, name), vip) for name, host in ends.backends.items()
    ]

    def ask_all():
        return {it: [proxy.ask(trunk, it) for proxy in proxies] for it in PROTOCOLS}

    with site.serving(mode, announce, PORTS):
        seen = ask_all()
        for first, second in seen.values():
            assert first == (vip, sip.PORT)
            assert second[0] == vip and second[1] != sip.PORT
        site.kill_carrier(version)
        assert ask_all() == seen
