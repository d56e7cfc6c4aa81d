"""The steps of `scripts/demo kubernetes`."""

import signal
import sys
from collections import Counter

from rig import ROOT
from rig.kubernetes.cluster import Cluster
from rig.kubernetes.edge import PEER, Edge
from rig.kubernetes.site import Site


def step(text: str) -> None:
    print(f"\n==> {text}", flush=True)


def show(cluster: Cluster, command: str) -> None:
    print(f"$ kubectl {command}\n{cluster.kubectl(*command.split())}", flush=True)


def demonstrate(cluster: Cluster) -> bool:
    cluster.rig("controllers")
    cluster.start_node()
    cluster.kubectl("apply", "-f", ROOT / "deploy/controller.yaml")

    step("Starting a balancer, and applying network.yaml and web.yaml of deploy/examples")
    site = Site(cluster)
    show(cluster, "get pods --all-namespaces")
    show(cluster, "get servicenetworks,services,endpointslices")
    show(cluster, "exec client -- wget -qO- http://web/")

    step("Replacing every server pod while the client keeps asking for http://web/")
    requests = site.start_requests()
    old, new = site.replace_web_pods(requests)
    answers = Counter(site.stop_requests(requests))
    for age, pods in (("old", old), ("new", new)):
        for pod in sorted(pods):
            print(f"{age} pod {pod} answered {answers[pod]}")
    failed = answers["FAILED"]
    total = failed + sum(answers[pod] for pod in old | new)
    forwarded = site.dataplane.totals()["forwarded"]
    print(f"\n{total} requests, {failed} failed; the dataplane forwarded {forwarded} packets")

    step("Two arms: applying two-arms.yaml, whose pods have no way to the routers' network")
    with Edge(cluster) as edge:
        return demonstrate_two_arms(edge) and failed == 0


def demonstrate_two_arms(edge: Edge) -> bool:
    print("peer ── router ── outside ── sidelane ── inside ── pods\n")
    show(edge.cluster, "get -n core servicenetworks,services")
    for pod, count in sorted(Counter(edge.fetch() for _ in range(20)).items()):
        print(f"pod {pod} answered {count} of the peer's requests for http://{edge.vip}/")

    step("Egress: each pod dials the peer, which says whom it sees")
    seen = set()
    for pod in edge.pods:
        dial = ["exec", "-n", "core", pod, "--", "sh", "-c", f"nc {PEER[0]} 80 </dev/null"]
        _, address, port = edge.cluster.kubectl(*dial).split()
        print(f"pod {pod} is seen as {address}:{port}")
        seen.add(address)
    return seen == {edge.vip}


def main() -> int:
    # SIGINT too, since a shell's background jobs start with it ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    step("Starting Kubernetes, with sidelane's controller and node role")
    try:
        with Cluster() as cluster:
            return 0 if demonstrate(cluster) else 1
    except KeyboardInterrupt:
        step("Interrupted")
        return 130


if __name__ == "__main__":
    sys.exit(main())
