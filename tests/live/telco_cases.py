"""The set-ups in which the real programs run. Each has one usual case, and the rest are `full`."""

import pytest

SETTINGS = [
    ("dsr", "arp"),
    ("dsr", "bgp"),
    ("full-nat", "arp"),
    ("full-nat", "bgp"),
    ("dnat", "arp"),
]


def cases(usual=None, settings=SETTINGS):
    rows = [(mode, announce, version) for mode, announce in settings for version in (4, 6)]
    marked = [pytest.param(*row, marks=[] if row == usual else pytest.mark.full) for row in rows]
    return pytest.mark.parametrize(("mode", "announce", "version"), marked)
