"""One cluster for all tests. Each test has a namespace, and most a ServiceNetwork, of its own."""

import itertools
from contextlib import ExitStack

import pytest

from rig.balancer import Balancer
from rig.echo import serve
from rig.kubernetes import objects
from rig.kubernetes.cluster import Cluster
from rig.kubernetes.objects import GHOST
from rig.kubernetes.site import Site
from rig.kubernetes.tenant import Tenant

NUMBERS = itertools.count(1)


class Controller:
    def __init__(self, cluster):
        self.cluster = cluster
        self.process = self.start_another()

    def start_another(self, *flags, port=443):
        return self.cluster.start_role("controller", "--lease-seconds", "4", *flags, port=port)

    def restart(self, port=443):
        self.process.kill()
        self.process = self.start_another(port=port)


@pytest.fixture(scope="session")
def cluster():
    with Cluster() as cluster:
        cluster.rig("controllers")
        zone = {"topology.kubernetes.io/zone": "east"}
        cluster.api.create("nodes", {"metadata": {"name": GHOST, "labels": zone}})
        cluster.start_node()
        yield cluster


@pytest.fixture(scope="session")
def controller(cluster):
    return Controller(cluster)


@pytest.fixture
def new_tenant(cluster, controller):
    yield lambda: Tenant(cluster, f"t{next(NUMBERS)}")
    print(controller.process.log[-3000:])
    controller.process.check_alive()


@pytest.fixture
def tenant(new_tenant):
    return new_tenant()


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_balancer(cluster, cleanup):
    """Starts a dataplane whose port goes nowhere, and its agent for a tenant's network."""

    def start(tenant, *flags):
        dataplane = cleanup.enter_context(Balancer(objects.IDLE_DATAPLANE))
        dataplane.wait_until_ready()
        ours = [f"--network={tenant.name}", f"--socket={dataplane.socket}"]
        agent = cluster.start_role("agent", *ours, *flags)
        cleanup.callback(agent.stop)
        return dataplane, agent

    return start


@pytest.fixture(scope="session")
def running_site(cluster, controller):
    return Site(cluster)


@pytest.fixture
def site(running_site):
    yield running_site
    print(running_site.agent.log[-2000:], running_site.dataplane.get("drops"))


@pytest.fixture(scope="session")
def servers(cluster, running_site):
    """Two pods with app=echo on the real node, which listen on all addresses."""
    names = ["echo-0", "echo-1"]
    for name in names:
        notes = {"k8s.v1.cni.cncf.io/networks": "lan"}
        running_site.api.create("pods", objects.pod(name, "echo", notes))
    hosts = {name: cluster.enter_pod("default", name, cluster) for name in names}
    for host in hosts.values():
        host.sysctl("ipv6/bindv6only", 1)
        # As many distributions have it.
        host.sysctl("ipv4/conf/all/rp_filter", 1)
        for port in (80, 8080, 8081):
            serve(host, ["0.0.0.0", "::"], port)
    return hosts
