"""Parts of the control plane die, and forwarding goes on."""

import random
import socket
import threading
from contextlib import contextmanager, suppress

from rig import ROOT, wait_for
from rig.background import repeating
from rig.echo import Tcp, are_alive
from rig.kubernetes import objects


@contextmanager
def traffic(site, servers, name):
    """Fails if, meanwhile, a new connection fails or one that was opened before breaks."""
    vip = site.tenant.service(name, selector="app=echo")["spec"]["clusterIP"]
    wait_for(lambda: site.backends(name) == set(servers), "the backends")
    site.wait_for_route(vip)
    lasting = [Tcp(site.client, vip) for _ in range(10)]

    def ask():
        fresh = Tcp(site.client, vip)
        assert are_alive([fresh, *lasting])
        fresh.close()

    with repeating(ask, pause_seconds=0.05):
        yield


class Relay:
    """A way to the API server that can be cut."""

    def __init__(self, host):
        self.host, self.open, self.ends = host, True, []
        self.listener = host.socket(socket.AF_INET, socket.SOCK_STREAM)
        self.listener.bind(("127.0.0.1", 0))
        self.listener.listen()
        self.listener.settimeout(None)
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                near, _ = self.listener.accept()
                far = self.host.socket(socket.AF_INET, socket.SOCK_STREAM)
                far.settimeout(None)
                if not self.open or far.connect_ex(("127.0.0.1", 443)):
                    near.close()
                    continue
                self.ends += [near, far]
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=self.copy, args=pair, daemon=True).start()

    @staticmethod
    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def cut(self):
        self.open = False
        for end in self.ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def test_killing_the_controller_and_the_agent_amid_changes(site, servers, controller):
    chance, alive = random.Random(1), {}
    site.tenant.service("churn", objects.LOAD_BALANCER)
    with traffic(site, servers, "kills"):
        for step in range(40):
            name, address = f"churn-{step}", f"10.1.0.{100 + step}"
            site.tenant.ghost(name, address)
            alive[name] = address
            if chance.random() < 0.3:
                gone = chance.choice(sorted(alive))
                site.api.delete(f"pods/{gone}")
                del alive[gone]
            if step % 7 == 3:
                site.agent.kill()
                site.agent = site.start_agent()
                if chance.random() < 0.7:
                    site.agent.wait_for_log("pushed")
            if step % 16 == 5:
                controller.process.wait_for_log("caches are whole")
                controller.restart()
        site.tenant.expect_addresses("churn", *alive.values())
        wait_for(lambda: site.backends("churn") == set(alive), "the dataplane to converge")


def test_an_api_outage_longer_than_the_lease_and_a_deletion_that_no_watch_saw(
    site, servers, controller
):
    cluster, relay = site.cluster, Relay(site.cluster.switch)
    site.tenant.service("missed")
    site.tenant.ghost("missed-0", "10.1.0.150")
    site.tenant.ghost("missed-1", "10.1.0.151")
    site.agent.kill()
    site.agent = site.start_agent(relay.port)
    controller.restart(relay.port)
    site.agent.wait_for_log("pushed")
    site.tenant.expect_addresses("missed", "10.1.0.150", "10.1.0.151")
    controller.process.wait_for_log("caches are whole")

    with traffic(site, servers, "outage"):
        relay.cut()
        site.api.delete("pods/missed-0")
        # A new API server has no history, so the watches cannot resume.
        cluster.rig("kill-api")
        controller.process.wait_for_log("lost the lease")
        cluster.rig("start-api")
        assert site.backends("missed") == {"missed-0", "missed-1"}
        relay.open = True
        wait_for(lambda: site.backends("missed") == {"missed-1"}, "the deleted pod to go")
        site.tenant.expect_addresses("missed", "10.1.0.151")
    assert "listing them again" in site.agent.log


def test_an_agent_pushes_nothing_until_its_caches_are_whole(site):
    site.tenant.service("parts", selector=None)
    addresses = {f"10.1.0.{host}" for host in range(160, 163)}
    for number, address in enumerate(addresses):
        metadata = {"name": f"parts-{number}", "labels": {"kubernetes.io/service-name": "parts"}}
        body = {"ports": [{"name": "http", "port": 80}], "endpoints": [{"addresses": [address]}]}
        site.api.create("endpointslices", {"metadata": metadata, "addressType": "IPv4", **body})
    wait_for(lambda: site.backends("parts") == addresses, "the backends")

    site.agent.kill()
    rules = site.cluster.api.get("clusterroles/sidelane-agent")["rules"]
    fewer = [rule for rule in rules if rule["resources"] != ["endpointslices"]]
    site.cluster.api.patch("clusterroles/sidelane-agent", {"rules": fewer})
    try:
        wait_for(lambda: site.tenant.run_render("--network", "lan").returncode == 1, "the refusal")
        generation = site.dataplane.generation()
        site.agent = site.start_agent()
        site.agent.wait_for_log("cannot watch endpointslices", times=3)
        assert site.dataplane.generation() == generation
    finally:
        site.cluster.kubectl("apply", "-f", ROOT / "deploy/rbac.yaml")
    site.agent.wait_for_log("pushed")
    assert site.backends("parts") == addresses


def test_a_restarted_dataplane_is_configured_again(site):
    site.restart_dataplane()
    site.wait_for_web()
    assert (
        site.cluster.kubectl("exec", "client", "--", "wget", "-qO-", "http://web/").strip()
        in site.web_pods()
    )
