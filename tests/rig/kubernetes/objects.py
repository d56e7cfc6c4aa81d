"""The objects that the tests and the benchmark make."""

import json
from typing import Any

from .api import Object, annotations

PROXY_NAME = "service.kubernetes.io/service-proxy-name"
NETWORK_STATUS = "k8s.v1.cni.cncf.io/network-status"
# A node without a kubelet. Whoever puts a pod on it writes that pod's status.
GHOST = "ghost"
LOAD_BALANCER = {"type": "LoadBalancer", "loadBalancerClass": "sidelane.io/lb"}
IDLE_DATAPLANE = {
    "connections": 1000,
    "huge_pages": False,
    "ports": [{"name": "uplink", "device": "net_null0,no-rx=1"}],
}


def service(name: str, spec: Object | None = None, **ours: str | None) -> Object:
    """A Service on `lan` for the pods with app=NAME. Keywords are its sidelane.io annotations."""
    settings = {"network": "lan", "selector": f"app={name}", **ours}
    given = annotations({key: value for key, value in settings.items() if value is not None})
    return {
        "metadata": {"name": name, "labels": {PROXY_NAME: "sidelane"}, "annotations": given},
        "spec": {"ports": [{"name": "http", "port": 80}], **(spec or {})},
    }


def pod(name: str, app: str, notes: Object, **spec: Any) -> Object:
    return {
        "metadata": {"name": name, "labels": {"app": app}, "annotations": notes},
        "spec": {
            "containers": [{"name": "main", "image": "busybox:1"}],
            "automountServiceAccountToken": False,
            **spec,
        },
    }


def network_status(network: str, *addresses: str, **more: Any) -> Object:
    """The annotation of a pod with one secondary interface."""
    primary = {"name": "pods", "interface": "eth0", "ips": ["10.244.9.9"], "default": True}
    secondary = {"name": network, "interface": "net1", "ips": addresses, **more}
    return {NETWORK_STATUS: json.dumps([primary, secondary])}


def pod_status(ready: bool = True, phase: str = "Running") -> Object:
    conditions = [{"type": "Ready", "status": str(ready)}]
    primary = {"podIP": "10.244.9.9", "podIPs": [{"ip": "10.244.9.9"}]}
    return {"status": {"phase": phase, "conditions": conditions, **primary}}
