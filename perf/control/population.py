"""Fills a cluster with Services and their pods."""

import base64
import http.client
import ipaddress
import itertools
import json
import uuid
from collections.abc import Iterator

from rig import wait_for
from rig.kubernetes import objects
from rig.kubernetes.api import Api
from rig.kubernetes.cluster import Cluster

NAMESPACE = "default"
SMALL_SIZE = 20
# The most operations that etcd takes in one transaction.
BATCH = 128


def populate(cluster: Cluster, services: int, large_size: int) -> Api:
    """Makes `services` Services s0, s1... of 20 pods each, and the Service `large`."""
    api = cluster.api.within(NAMESPACE)
    network = {
        "attachments": [f"{NAMESPACE}/lan"],
        "vipPools": ["172.16.0.0/16"],
        "podSubnets": ["10.1.0.0/16"],
    }
    kind = {"apiVersion": "sidelane.io/v1alpha1", "kind": "ServiceNetwork"}
    cluster.api.create("servicenetworks", {**kind, "metadata": {"name": "lan"}, "spec": network})
    sizes = {f"s{number}": SMALL_SIZE for number in range(services)} | {"large": large_size}
    for name in sizes:
        spec = {**objects.LOAD_BALANCER, "allocateLoadBalancerNodePorts": False}
        api.create("services", objects.service(name, spec))
    _store(cluster, _pods(api, sizes))
    last = f"pods?fieldSelector=metadata.name=large-{large_size - 1}&resourceVersion=0"
    wait_for(lambda: api.items(last), "the API server to cache the pods", 300)
    return api


def _pods(api: Api, sizes: dict[str, int]) -> Iterator[tuple[str, str]]:
    """Copies of one pod as the API server keeps it, with its defaults and managed fields."""
    status = objects.network_status(f"{NAMESPACE}/lan", "@address", mac="@mac")
    notes = {**status, "sidelane.io/backend-setup": "self"}
    api.create("serviceaccounts", {"metadata": {"name": "default"}})
    api.create("pods", objects.pod("the-name", "the-app", notes, nodeName=objects.GHOST))
    pod = api.patch("pods/the-name/status", objects.pod_status())
    api.delete("pods/the-name")
    del pod["metadata"]["resourceVersion"]
    pod["metadata"]["uid"] = "@uid"
    template, numbers = json.dumps(pod), itertools.count(1)
    for app, size in sizes.items():
        for index in range(size):
            name, address = f"{app}-{index}", ipaddress.IPv4Address("10.1.0.0") + next(numbers)
            text = template.replace("the-name", name).replace("the-app", app)
            text = text.replace("@address", str(address)).replace("@uid", str(uuid.uuid4()))
            yield name, text.replace("@mac", f"02:00:{address.packed.hex(':')}")


def _store(cluster: Cluster, pods: Iterator[tuple[str, str]]) -> None:
    """Straight into etcd: through the API server, this many pods would take many minutes."""

    def encoded(text: str) -> str:
        return base64.b64encode(text.encode()).decode()

    etcd = http.client.HTTPConnection("127.0.0.1", 2379)
    with cluster.switch.entered():
        etcd.connect()
    while batch := list(itertools.islice(pods, BATCH)):
        puts = [
            {"key": encoded(f"/registry/pods/{NAMESPACE}/{name}"), "value": encoded(pod)}
            for name, pod in batch
        ]
        etcd.request(
            "POST", "/v3/kv/txn", json.dumps({"success": [{"requestPut": it} for it in puts]})
        )
        response = etcd.getresponse()
        answer = response.read()
        if response.status != 200:
            raise RuntimeError(f"etcd refused the pods: {answer!r}")
