"""Replicas of a balancer, each with its agent, which know each other only from their pods.

The pods are ghosts whose addresses are those of hosts in a lab of their own.
"""

from collections.abc import Iterable
from typing import Any

from .. import echo, wait_for
from ..balancer import Balancer
from ..lab import Host, Lab
from . import objects
from .tenant import Tenant

NAT_ADDRESSES = {"10.1.0.240", "10.1.0.241"}
CHECK = "{protocol: tcp, interval: 200ms}"


class Replica:
    """Number N runs on the node `nN`, and is 10.1.0.N on its eth0 and 10.9.0.N on its eth1."""

    dataplane: Balancer

    def __init__(self, tenant: Tenant, machine: Host, number: int) -> None:
        self.tenant, self.machine = tenant, machine
        self.pod, self.node, self.address = f"balancer-{number}", f"n{number}", f"10.9.0.{number}"
        # The agent's path stays the same when a new dataplane has a new directory.
        self.socket = tenant.cluster.directory / f"{tenant.name}-{number}.sock"
        # Never ready, as a new replica isn't until it has its peers' flows.
        tenant.api.create("pods", objects.pod(self.pod, "balancer", {}, nodeName=self.node))
        status = {"phase": "Running", "podIP": self.address, "podIPs": [{"ip": self.address}]}
        tenant.api.patch(f"pods/{self.pod}/status", {"status": status})
        self.start_dataplane()
        self.agent = tenant.cluster.start_role(
            "agent",
            f"--network={tenant.name}",
            f"--address=10.1.0.{number}/24",
            f"--node-name={self.node}",
            "--peer-selector=app=balancer",
            f"--pod-namespace={tenant.name}",
            f"--socket={self.socket}",
        )
        machine.cleanup.callback(self.agent.kill)

    def start_dataplane(self) -> None:
        secret = self.tenant.cluster.directory / "sync.key"
        if not secret.exists():
            secret.write_text("a secret that all replicas have")
        config = {
            "huge_pages": False,
            "connections": 10_000,
            "ports": [{"name": "net1", "device": "eth0"}],
            "sync": {"listen": "0.0.0.0:7946", "secret_file": str(secret)},
        }
        self.dataplane = self.machine.start_balancer(config)
        self.socket.unlink(missing_ok=True)
        self.socket.symlink_to(self.dataplane.socket)

    def peers(self) -> dict[str, str]:
        """The state of each other replica, by address."""
        rows = (row for row in self.dataplane.get("peers") if row["state"] != "self")
        return {row["address"].split(":")[0]: row["state"] for row in rows}

    def held(self) -> set[str]:
        return self.dataplane.held()

    def backends(self, service: str) -> dict[str, Any]:
        rows = self.dataplane.get("backends")
        return {row["name"]: row for row in rows if row["service"].endswith(f"/{service}")}


def wait_until_synced(replicas: list[Replica]) -> None:
    def is_synced(own: Replica) -> bool:
        return own.peers() == {other.address: "synced" for other in replicas if other is not own}

    wait_for(lambda: all(map(is_synced, replicas)), "the replicas to find each other")


class Pair:
    """Two replicas on a flat network, and three servers, of which the last has no pod yet.

    They serve `full` in full-nat with a health check, `direct` in dsr, and `edge` in dsr with
    `externalTrafficPolicy: Local`. Server `echo-N` is on node `nN`, so only replica 2 has one.
    """

    def __init__(self, tenant: Tenant, lab: Lab) -> None:
        self.tenant, self.lab = tenant, lab
        tenant.network(vipPools=["10.1.0.128/28"], natPools=["10.1.0.240/31"])
        tenant.service(
            "full", objects.LOAD_BALANCER, selector="app=echo", mode="full-nat", health_check=CHECK
        )
        tenant.service("direct", objects.LOAD_BALANCER, selector="app=echo")
        local = {**objects.LOAD_BALANCER, "externalTrafficPolicy": "Local"}
        tenant.service("edge", local, selector="app=echo")
        self.vips = {name: tenant.wait_for_vips(name)[0] for name in ("full", "direct", "edge")}
        self.client = lab.host("client", "10.1.0.10/24")
        self.servers = {}
        for number in (1, 2, 3):
            server = lab.host(f"echo-{number}", f"10.1.0.{10 + number}/24")
            server.accept_vips([self.vips["direct"], self.vips["edge"]])
            echo.serve(server, ["0.0.0.0"])
            self.servers[server.name] = server
        self.add_pod(1)
        self.add_pod(2)
        self.replicas = []
        for number in (2, 3):
            machine = lab.host(f"replica{number}")
            lab.connect(machine, f"10.9.0.{number}/24", segment="primary")
            self.replicas.append(Replica(tenant, machine, number))
        self.settle()

    def add_pod(self, number: int) -> None:
        self.tenant.ghost(f"echo-{number}", f"10.1.0.{10 + number}", nodeName=f"n{number}")

    def wait_for_backends(self, names: Iterable[str]) -> None:
        def has_them(replica: Replica) -> bool:
            return all(replica.backends(name).keys() == set(names) for name in self.vips)

        wait_for(lambda: all(map(has_them, self.replicas)), f"the backends {names}")

    def settle(self) -> list[set[str]]:
        """Waits until both replicas share the addresses, and gives those that each holds."""

        def shared() -> list[set[str]] | None:
            rows = [row for each in self.replicas for row in each.dataplane.get("owners")]
            one, other = (each.held() for each in self.replicas)
            is_shared = all(len(row["owners"]) == len(row["standby"]) == 1 for row in rows)
            is_shared &= all(row["state"] != "listening" for row in rows)
            is_whole = one ^ other >= {*self.vips.values(), *NAT_ADDRESSES}
            return [one, other] if is_shared and is_whole else None

        wait_until_synced(self.replicas)
        return wait_for(shared, "each address to have one owner")

    def by_ownership(self, service: str) -> list[Replica]:
        """The owner of the Service's VIP, and the other replica."""
        return sorted(self.replicas, key=lambda each: self.vips[service] not in each.held())
