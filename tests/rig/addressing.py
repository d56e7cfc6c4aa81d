"""The labs' addresses. Network N is 10.N.0.0/24 and fd00:N::/64, and its router is host 1."""

ROUTER = 1


def address(version: int, host: int, network: int = 1) -> str:
    return f"10.{network}.0.{host}" if version == 4 else f"fd00:{network}::{host}"


def addresses(host: int, network: int = 1) -> list[str]:
    return [address(version, host, network) for version in (4, 6)]


def prefixes(host: int, network: int = 1) -> list[str]:
    return [f"{address(4, host, network)}/24", f"{address(6, host, network)}/64"]


def default_routes(network: int = 1) -> list[dict[str, str]]:
    """For a balancer's configuration."""
    gateways = zip(("0.0.0.0/0", "::/0"), addresses(ROUTER, network), strict=True)
    return [{"to": to, "via": via} for to, via in gateways]
