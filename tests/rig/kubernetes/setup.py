"""Looks at, and makes, a backend's set-up."""

from pathlib import Path

from .. import binary
from ..lab import Host


def snapshot(host: Host) -> str:
    """All that a set-up could change."""
    commands = (
        "ip -brief address; ip rule; ip -6 rule; ip route show table all;"
        "cd /proc/sys/net/ipv4/conf; grep . */arp_ignore */arp_announce */rp_filter"
    )
    return host.run("sh", "-c", commands)


def set_up(host: Host, state: Path, *flags: str) -> None:
    host.run(binary("sidelane-control"), "host", "--state-dir", state, *flags)
