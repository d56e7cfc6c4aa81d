"""What is sent, and the services and backends that it is sent to."""

from dataclasses import dataclass
from ipaddress import ip_address

from .bench import Json

MILLION = 1_000_000
MODES = ("dsr", "ipip", "gre", "gue", "dnat", "full-nat")
PROTOCOLS = ("udp", "tcp", "sctp")
# Where the clients' and the backends' networks are.
ARMS = ("one", "vlans", "ports")
EXIT_VLAN = 20
ROUTER = {4: "10.0.255.254", 6: "fd00::fffe"}
ROUTER_MAC = "02:00:00:02:00:00"
FIRST_VIP = {4: ip_address("192.0.2.1"), 6: ip_address("2001:db8:f::1")}
# More VIPs than 192.0.2.0/24 holds go in the range that RFC 2544 sets aside.
FIRST_OF_MANY_VIPS = {**FIRST_VIP, 4: ip_address("198.18.0.1")}
FIRST_BACKEND = {4: ip_address("10.0.0.1"), 6: ip_address("fd00::1")}
OWN_ADDRESS = {4: ip_address("10.1.0.1"), 6: ip_address("fd00::1:1")}


def backend_mac(number: int) -> str:
    return "02:00:00:01:" + number.to_bytes(2, "big").hex(":")


def backend_address(number: int, family: int = 4) -> str:
    return str(FIRST_BACKEND[family] + number)


def backend(number: int, mode: str) -> Json:
    addresses = [backend_address(number, family) for family in (4, 6)]
    return {"addresses": addresses} | ({"mac": backend_mac(number)} if mode == "dsr" else {})


def allow_list(prefixes: int) -> list[str]:
    """The first two have the generator's clients. No two can be merged."""
    others = (f"{ip_address('172.16.0.0') + 64 * number}/28" for number in range(prefixes))
    return ["100.64.0.0/10", "2001:db8:c::/96", *others][:prefixes]


@dataclass(frozen=True)
class Case:
    mode: str = "dsr"
    protocol: str = "udp"
    family: int = 4
    sizes: str = "small"
    flows: int = 65_536
    services: int = 1
    arms: str = "one"
    replies: bool = False
    allow: int = 0

    @property
    def backends_each(self) -> int:
        return 100 if self.services == 1 else 20

    @property
    def backends(self) -> range:
        return range(self.services * self.backends_each)

    @property
    def connections(self) -> int:
        """Near its capacity a table turns a few flows away, and NAT must then drop them."""
        return self.flows * (2 if self.mode in ("dnat", "full-nat") else 1)

    @property
    def port(self) -> int:
        """The mix has a port, and so flows, of its own."""
        return 80 if self.sizes == "small" else 81

    def vip(self, family: int, service: int = 0) -> str:
        return str((FIRST_VIP if self.services == 1 else FIRST_OF_MANY_VIPS)[family] + service)

    def step(self) -> Json:
        """The generator's settings."""
        traffic = {
            "protocol": self.protocol,
            "vip": self.vip(self.family),
            "vips": self.services,
            "sizes": self.sizes,
            "port": self.port,
            "replies": self.replies,
            "crosses": self.arms != "one",
            "exit_vlan": EXIT_VLAN if self.arms == "vlans" else None,
        }
        return {"traffic": traffic, "mode": self.mode, "flows": self.flows}

    def destinations(self, backends: range) -> set[str]:
        """The generator's names for these backends."""
        if self.replies:
            return {ROUTER_MAC}
        if self.mode == "dsr":
            return {backend_mac(number) for number in backends}
        return {f"{backend_mac(n)} {backend_address(n, self.family)}" for n in backends}

    def service(self, index: int) -> Json:
        numbers = range(index * self.backends_each, (index + 1) * self.backends_each)
        service: Json = {
            "name": f"service-{index}",
            "vips": [self.vip(self.family, index)],
            "ports": [{"protocol": self.protocol, "port": str(self.port)}],
            "mode": self.mode,
            "backends": [backend(number, self.mode) for number in numbers],
        }
        if self.arms != "one":
            service |= {"network": "outside", "backend_network": "bench"}
        if self.allow:
            service["allow"] = allow_list(self.allow)
        return service

    def network(self) -> Json:
        network: Json = {
            "name": "bench",
            "announce": "none",
            "addresses": [f"{OWN_ADDRESS[4]}/8", f"{OWN_ADDRESS[6]}/64"],
        }
        if self.mode != "dsr":
            network["neighbors"] = [
                {"address": backend_address(number, family), "mac": backend_mac(number)}
                for number in self.backends
                for family in (4, 6)
            ]
        if self.mode == "full-nat":
            network["nat_addresses"] = [
                str(own + offset) for own in OWN_ADDRESS.values() for offset in range(1, 65)
            ]
        return network

    def networks(self) -> list[Json]:
        """Frames come untagged from the first port, and leave by the other network."""
        inside = self.network()
        if self.arms == "one":
            return [inside]
        outside = {
            "name": "outside",
            "announce": "none",
            "addresses": inside["addresses"],
            "routes": [{"to": "0.0.0.0/0", "via": ROUTER[4]}, {"to": "::/0", "via": ROUTER[6]}],
            "neighbors": [{"address": router, "mac": ROUTER_MAC} for router in ROUTER.values()],
        }
        first, second = (inside, outside) if self.replies else (outside, inside)
        if self.arms == "vlans":
            return [first, second | {"vlan": EXIT_VLAN}]
        return [first | {"port": "memif"}, second | {"port": "return"}]

    def tables(self) -> Json:
        services = [self.service(index) for index in range(self.services)]
        return {"networks": self.networks(), "services": services}

    def tables_for_any_traffic(self) -> Json:
        """The same service, for every protocol, family and size."""
        ports = [{"protocol": protocol, "port": "80"} for protocol in PROTOCOLS]
        service = self.service(0) | {
            "vips": [self.vip(family) for family in (4, 6)],
            "ports": [*ports, {"protocol": "udp", "port": "81"}],
        }
        return {"networks": [self.network()], "services": [service]}
