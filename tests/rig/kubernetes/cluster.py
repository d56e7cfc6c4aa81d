"""Starts the cluster of tests/kubernetes/kube.sh, and sidelane's roles with the shipped RBAC."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

from .. import ROOT, binary, wait_for
from ..balancer import Balancer
from ..lab import Host, Lab
from ..process import Process
from .api import Api, Object

SYSTEM = "sidelane-system"
IMAGE = "localhost/sidelane:0.1.0"
# Where scripts/install/kubernetes.sh puts what the machine lacks.
PROGRAMS = ROOT / ".cache/kubernetes/bin"


def write_kubeconfig(path: Path, cluster: Object, token_request: Object) -> Path:
    config = {
        "current-context": "rig",
        "contexts": [{"name": "rig", "context": {"cluster": "rig", "user": "rig"}}],
        "clusters": [{"name": "rig", "cluster": cluster}],
        "users": [{"name": "rig", "user": {"token": token_request["status"]["token"]}}],
    }
    # A role that has just been started may be reading it.
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(config))
    return draft.replace(path)


class Entered(Host):
    """A network namespace that somebody else made."""

    def __init__(self, name: str, path: Path, cleanup: ExitStack) -> None:
        self.name, self.cleanup, self.interfaces = name, cleanup, []
        self._descriptor = os.open(path, os.O_RDONLY)
        cleanup.callback(os.close, self._descriptor)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"


class Cluster(Lab):
    """etcd and the API server, with our CRD and RBAC. Its namespace is also the lab's switch."""

    def __init__(self, install: bool = True) -> None:
        super().__init__()
        if str(PROGRAMS) not in os.get_exec_path():
            os.environ["PATH"] += f":{PROGRAMS}"
        self.directory = Path(tempfile.mkdtemp(prefix="sidelane-"))
        self.callback(self._down)
        try:
            self.rig("up")
            self.switch = Entered("node", Path("/run/netns", self.directory.name), self)
            self.api = Api(self.switch, self.directory / "state")
            if install:
                self._install()
        except BaseException:
            self.close()
            raise

    def _install(self) -> None:
        crds = self.switch.run(binary("sidelane-control"), "crds", "--without-multi-cluster")
        self.kubectl("apply", "-f", "-", "-f", ROOT / "deploy/rbac.yaml", stdin=crds)
        self.kubectl("wait", "--for=condition=Established", "crd/servicenetworks.sidelane.io")

    def _down(self) -> None:
        self.rig("down")
        shutil.rmtree(self.directory)

    def rig(self, command: str, *arguments: str | Path) -> None:
        script = ROOT / "tests/kubernetes/kube.sh"
        if subprocess.run([script, command, self.directory, *arguments]).returncode != 0:
            logs = sorted(self.directory.glob("log/*.log"))
            tails = "".join(f"\n{log.name}: ...{log.read_text()[-1500:]}" for log in logs)
            raise ChildProcessError(f"kube.sh {command} failed{tails}")

    def kubectl(self, *arguments: str | Path, stdin: str = "") -> str:
        with self.switch.entered():
            done = subprocess.run(
                [*self.kubectl_command(), *arguments], input=stdin, capture_output=True, text=True
            )
        if done.returncode != 0:
            raise ChildProcessError(f"kubectl {arguments}\n{done.stdout}{done.stderr}")
        return done.stdout

    def kubectl_command(self) -> list[str]:
        cache = self.directory / "state/cache"
        return ["kubectl", f"--kubeconfig={self.directory}/kubeconfig", f"--cache-dir={cache}"]

    def kubeconfig(self, account: str, port: int = 443) -> Path:
        request = {"spec": {"expirationSeconds": 86400}}
        token = self.api.within(SYSTEM).create(f"serviceaccounts/{account}/token", request)
        authority = str(self.directory / "state/ca.crt")
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": authority}
        return write_kubeconfig(self.directory / f"{account}-{port}.kubeconfig", cluster, token)

    def start_role(self, role: str, *arguments: str | Path, port: int = 443) -> Process:
        setting = f"KUBECONFIG={self.kubeconfig(f'sidelane-{role}', port)}"
        return self.switch.start("env", setting, binary("sidelane-control"), role, *arguments)

    def start_node(self) -> None:
        """The real node and DNS, with the node role's DaemonSet."""
        self.rig("node")
        self.rig("dns")
        self.switch.bypass_bridge_filters()
        self.rig("image", IMAGE, self._image_root())
        self.kubectl("apply", "-f", ROOT / "deploy/node.yaml")

    def _image_root(self) -> Path:
        program, root = binary("sidelane-control"), self.directory / "image"
        (root / "bin").mkdir(parents=True)
        subprocess.run(["strip", "-o", root / "bin/sidelane-control", program], check=True)
        libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", program], text=True))
        subprocess.run(["cp", "-L", "--parents", *libraries, root], check=True)
        return root

    def add_link(self, name: str, number: int) -> None:
        """A segment that pods can ask for. They get 10.N.0.10 to 99 and fd00:N::10 to 99."""
        ranges = [
            [{"subnet": f"{start}0/{length}", "rangeStart": f"{start}10", "rangeEnd": f"{start}99"}]
            for start, length in ((f"10.{number}.0.", 24), (f"fd00:{number}::", 64))
        ]
        ipam = {"type": "host-local", "ranges": ranges}
        config = {
            "cniVersion": "1.0.0",
            "name": name,
            "type": "bridge",
            "bridge": name,
            "ipam": ipam,
        }
        (self.directory / f"networks/{name}.json").write_text(json.dumps(config))

    def start_dataplane(self, machine: Host) -> Balancer:
        ports = [{"name": name, "device": name} for name in machine.interfaces]
        return machine.start_balancer({"ports": ports, "connections": 10_000})

    @property
    def node_pid(self) -> str:
        return (self.directory / "state/pid/node").read_text().split()[0]

    def enter_pod(self, namespace: str, name: str, cleanup: ExitStack) -> Host:
        """The network namespace of a pod on the real node, once that runs."""
        api = self.api.within(namespace)
        wait_for(lambda: api.get(f"pods/{name}")["status"]["phase"] == "Running", f"pod {name}", 90)
        sandbox = (self.directory / f"sandboxes/{namespace}.{name}").read_text().strip()
        return Entered(name, Path(f"/proc/{self.node_pid}/root/run/netns", sandbox), cleanup)
