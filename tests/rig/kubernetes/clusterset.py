"""Member clusters and a broker, each a real API server, with the shipped RBAC."""

import json
import urllib.request
from base64 import b64encode
from pathlib import Path
from typing import Any

from .. import ROOT, binary, wait_for
from ..process import Process
from . import objects
from .api import Object
from .cluster import Cluster, write_kubeconfig
from .tenant import Tenant

MANIFESTS = ROOT / "deploy/multi-cluster"
NAMESPACE = "sidelane-broker"
EXPORTED_NAME = "multicluster.kubernetes.io/service-name"
SOURCE_CLUSTER = "multicluster.kubernetes.io/source-cluster"
MANAGED_BY = "endpointslice.kubernetes.io/managed-by"
LEASE_SECONDS = 4


class Broker(Cluster):
    """A bare API server: no controllers and no CRDs."""

    def __init__(self) -> None:
        super().__init__(install=False)
        self.kubectl("apply", "-f", MANIFESTS / "broker.yaml")
        self.shared = self.api.within(NAMESPACE)

    def admit(self, member: Cluster, number: int) -> Path:
        """Cables a member to the broker, and gives it a kubeconfig."""
        link = f"member{number}"
        self.switch.ip(
            f"link add {link} up type veth peer broker netns {member.switch.path}",
            f"address add 10.90.{number}.1/30 dev {link}",
        )
        member.switch.ip(f"address add 10.90.{number}.2/30 dev broker", "link set broker up")
        token = self.shared.create("serviceaccounts/member/token", {"spec": {}})
        cluster = {
            "server": f"https://10.90.{number}.1",
            "tls-server-name": "kubernetes.default.svc",
            "certificate-authority": str(self.directory / "state/ca.crt"),
        }
        return write_kubeconfig(member.directory / "broker.kubeconfig", cluster, token)

    def slices(self, service: str) -> Any:
        return self.shared.items(f"endpointslices?labelSelector={EXPORTED_NAME}={service}")

    def lose_data(self) -> None:
        """Restarts it as if from a backup that has the accounts, and no slice or lease."""
        self.rig("kill-api")
        etcd = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for kind in ("endpointslices", "leases"):
            ends = (b64encode(f"/registry/{kind}/{NAMESPACE}{end}".encode()) for end in "/0")
            body = json.dumps({"key": next(ends).decode(), "range_end": next(ends).decode()})
            with self.switch.entered():
                answer = etcd.open("http://127.0.0.1:2379/v3/kv/deleterange", body.encode())
            with answer:
                if "deleted" not in json.load(answer):
                    raise LookupError(f"etcd had no {kind} to lose")
        self.rig("start-api")

    def renewed(self, cluster: str) -> str | None:
        lease = self.shared.find(f"leases/sidelane-cluster-{cluster}")
        return lease["spec"]["renewTime"] if lease else None

    def wait_for_renewals(self, cluster: str, times: int) -> None:
        """Five make one term."""
        seen: set[str | None] = set()

        def enough() -> bool:
            seen.add(self.renewed(cluster))
            return len(seen) > times

        wait_for(enough, f"{times} renewals by {cluster}")


def as_first_released(crds: Object) -> Object:
    """Takes out of the CRDs what the API's first release, which Submariner installs, lacks."""
    export, imported = (
        each["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
        for each in crds["items"][1:]
    )
    del export["spec"], imported["status"]["properties"]["conditions"]
    del export["status"]["properties"]["conditions"]["items"]["properties"]["observedGeneration"]
    spec = imported["spec"]["properties"]
    del spec["ipFamilies"], spec["internalTrafficPolicy"], spec["trafficDistribution"]
    spec["ips"]["maxItems"] = 1
    return crds


class Member(Cluster):
    controller: Process
    broker_kubeconfig: Path

    def __init__(self, name: str, early_crds: bool = False) -> None:
        super().__init__()
        self.name = name
        crds = json.loads(self.switch.run(binary("sidelane-control"), "crds", "--json"))
        text = json.dumps(as_first_released(crds) if early_crds else crds)
        self.kubectl("apply", "-f", "-", "-f", MANIFESTS / "member.yaml", stdin=text)
        self.rig("controllers")
        self.api.create("nodes", {"metadata": {"name": objects.GHOST}})
        self.tenant = Tenant(self, "default")
        self.default = self.tenant.api

    def start_controller(self, cluster_id: str | None = None) -> None:
        self.controller = self.start_role(
            "controller",
            "--lease-seconds=4",
            f"--cluster-id={cluster_id or self.name}",
            f"--broker-kubeconfig={self.broker_kubeconfig}",
            f"--broker-namespace={NAMESPACE}",
            f"--cluster-lease-seconds={LEASE_SECONDS}",
        )

    def export(self, name: str, namespace: str = "default", **more: Any) -> None:
        kind = {"apiVersion": "multicluster.x-k8s.io/v1alpha1", "kind": "ServiceExport"}
        body = kind | {"metadata": {"name": name}} | more
        self.api.within(namespace).create("serviceexports", body)

    def expect_condition(self, path: str, kind: str, reason: str) -> Object:
        def found() -> Object | None:
            conditions = (self.default.find(path) or {}).get("status", {}).get("conditions", ())
            return next((c for c in conditions if (c["type"], c["reason"]) == (kind, reason)), None)

        return wait_for(found, f"{kind}: {reason} on {path} in {self.name}")

    def imported_slices(self, name: str) -> Any:
        return self.default.items(f"endpointslices?labelSelector={EXPORTED_NAME}={name}")

    def imported(self, name: str) -> Object:
        """Each imported endpoint's conditions, by address."""
        endpoints = (each for one in self.imported_slices(name) for each in one["endpoints"] or ())
        return {endpoint["addresses"][0]: endpoint["conditions"] for endpoint in endpoints}

    def expect_imported(self, name: str, *addresses: str) -> None:
        wait_for(lambda: set(self.imported(name)) == set(addresses), f"{addresses} in {self.name}")

    def expect_in_dns(self, name: str, *answers: str, kind: str = "A") -> None:
        query = ("dig", "+short", "@10.96.0.10", kind, f"{name}.default.svc.cluster.local")
        wait_for(lambda: set(self.switch.run(*query).splitlines()) == set(answers), f"{answers}")
