"""One test's namespace and ServiceNetwork."""

import json
import subprocess
from typing import Any

from .. import PATIENCE, binary, wait_for
from . import objects
from .api import Object, annotations
from .cluster import SYSTEM, Cluster


class Tenant:
    def __init__(self, cluster: Cluster, name: str) -> None:
        self.cluster, self.name = cluster, name
        self.api = cluster.api.within(name)
        if not cluster.api.find(f"namespaces/{name}"):
            cluster.api.create("namespaces", {"metadata": {"name": name}})
        wait_for(lambda: self.api.find("serviceaccounts/default"), "the service account")

    def network(self, name: str | None = None, **spec: Any) -> None:
        """A ServiceNetwork, by default named as the namespace and for its attachment `lan`."""
        body = {
            "apiVersion": "sidelane.io/v1alpha1",
            "kind": "ServiceNetwork",
            "metadata": {"name": name or self.name},
            "spec": {"attachments": [f"{self.name}/lan"], "vipPools": ["192.0.2.16/28"], **spec},
        }
        self.cluster.api.create("servicenetworks", body)

    def network_status(self) -> Any:
        return self.cluster.api.get(f"servicenetworks/{self.name}").get("status", {})

    def expect_network(self, kind: str, status: str) -> Object:
        def found() -> Object | None:
            conditions = self.network_status().get("conditions", ())
            return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), None)

        return wait_for(found, f"the network's {kind} to be {status}")

    def add_viewer(self) -> str:
        """An account that may read this namespace, and nothing else."""
        self.cluster.api.within(SYSTEM).create("serviceaccounts", {"metadata": {"name": self.name}})
        role = ["--clusterrole=view", f"--serviceaccount={SYSTEM}:{self.name}"]
        self.cluster.kubectl("-n", self.name, "create", "rolebinding", "viewer", *role)
        return self.name

    def service(self, name: str, spec: Object | None = None, **ours: str | None) -> Any:
        return self.api.create("services", objects.service(name, spec, **ours))

    def ghost(
        self,
        name: str,
        *addresses: str,
        ready: bool = True,
        notes: Object | None = None,
        ours: Object | None = None,
        **spec: Any,
    ) -> Any:
        """A running pod that no kubelet knows of. Its app is its name up to the last dash."""
        notes = objects.network_status(f"{self.name}/lan", *addresses) if notes is None else notes
        notes = {**notes, **annotations({"backend-setup": "self"} if ours is None else ours)}
        app = name.rpartition("-")[0]
        self.api.create("pods", objects.pod(name, app, notes, **{"nodeName": objects.GHOST} | spec))
        return self.set_status(name, ready)

    def set_status(self, pod: str, ready: bool, phase: str = "Running") -> Any:
        return self.api.patch(f"pods/{pod}/status", objects.pod_status(ready, phase))

    def slices(self, service: str, label: str = "sidelane.io/owner") -> Any:
        return self.api.items(f"endpointslices?labelSelector={label}={service}")

    def endpoints(self, service: str) -> Object:
        """By address."""
        endpoints = (each for one in self.slices(service) for each in one["endpoints"] or ())
        return {endpoint["addresses"][0]: endpoint for endpoint in endpoints}

    def expect_addresses(self, service: str, *addresses: str) -> Object:
        wait_for(lambda: set(self.endpoints(service)) == set(addresses), f"endpoints {addresses}")
        return self.endpoints(service)

    def vips(self, service: str) -> list[str]:
        status = self.api.get(f"services/{service}")["status"]
        return [ingress["ip"] for ingress in status["loadBalancer"].get("ingress", ())]

    def wait_for_vips(self, service: str) -> list[str]:
        return wait_for(lambda: self.vips(service), f"the VIPs of {service}")

    def condition(self, service: str, kind: str = "Valid") -> Object:
        conditions = self.api.get(f"services/{service}")["status"].get("conditions", ())
        return next((each for each in conditions if each["type"] == f"sidelane.io/{kind}"), {})

    def expect_condition(self, service: str, kind: str = "Valid") -> None:
        wait_for(lambda: self.condition(service, kind).get("status") == "True", f"{service} {kind}")

    def events(self, name: str, reason: str) -> list[str]:
        selector = f"fieldSelector=involvedObject.name={name},reason={reason}"
        return [event["message"] for event in self.api.items(f"events?{selector}")]

    def expect_warning(self, service: str, reason: str, *words: str) -> None:
        """Waits for an Event with these words, and for the same in the Service's condition."""

        def said() -> str | None:
            messages = self.events(service, reason)
            return next((text for text in messages if all(word in text for word in words)), None)

        message = wait_for(said, f"a {reason} Event about {words}")
        wait_for(lambda: message in self.condition(service).get("message", ""), "its condition")

    def run_render(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return self.run_control("render", *arguments)

    def run_control(
        self, *arguments: str, account: str = "sidelane-agent"
    ) -> subprocess.CompletedProcess[str]:
        """Runs a command of sidelane-control, by default with an agent's rights."""
        environment = {"KUBECONFIG": str(self.cluster.kubeconfig(account))}
        with self.cluster.switch.entered():
            return subprocess.run(
                [binary("sidelane-control"), *arguments],
                env=environment,
                capture_output=True,
                text=True,
                timeout=PATIENCE,
            )

    def render(self, own: str = "10.1.0.2/24") -> Object:
        """The dataplane's services by their Service's name, each with its backends by name."""
        done = self.run_render("--json", "--network", self.name, "--address", own)
        done.check_returncode()
        services = json.loads(done.stdout)["services"]
        for each in services:
            each["backends"] = {backend["name"]: backend for backend in each["backends"]}
        return {each["name"].split("/")[1]: each for each in services}
