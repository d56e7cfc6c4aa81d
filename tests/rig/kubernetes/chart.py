"""Helm, the chart's examples, and the attachments that they name."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import yaml

from .. import ROOT, binary
from .api import Object
from .cluster import SYSTEM, Cluster

CHART = ROOT / "deploy/chart"
# Multus brings this. Only its names matter here.
ATTACHMENT_CRD = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: network-attachment-definitions.k8s.cni.cncf.io}
spec:
  group: k8s.cni.cncf.io
  scope: Namespaced
  names: {kind: NetworkAttachmentDefinition, plural: network-attachment-definitions}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


def run_helm(*arguments: str | Path, values: Object) -> subprocess.CompletedProcess[str]:
    program = shutil.which("helm") or ROOT / ".cache/helm/bin/helm"
    more = ["--values=-"] if values else []
    command = [program, *arguments, f"--namespace={SYSTEM}", *more]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def helm(cluster: Cluster, *arguments: str | Path, **values: Any) -> str:
    with cluster.switch.entered():
        done = run_helm(*arguments, f"--kubeconfig={cluster.directory}/kubeconfig", values=values)
    if done.returncode != 0:
        raise ChildProcessError(f"helm {arguments}\n{done.stdout}{done.stderr}")
    return done.stdout


def documents(text: str) -> list[Object]:
    return [each for each in yaml.safe_load_all(text) if each]


def accept_attachments(cluster: Cluster) -> None:
    cluster.kubectl("apply", "-f", "-", stdin=ATTACHMENT_CRD)
    cluster.kubectl("wait", "--for=condition=Established", "-f", "-", stdin=ATTACHMENT_CRD)


def add_attachment(cluster: Cluster, text: str) -> None:
    """Applies a NetworkAttachmentDefinition, and has the node honour it."""
    cluster.kubectl("apply", "-f", "-", stdin=text)
    [definition] = documents(text)
    config = cluster.directory / f"networks/{definition['metadata']['name']}.json"
    config.write_text(definition["spec"]["config"])


def import_image(cluster: Cluster, *names: str) -> None:
    """The Containerfile's last stage, from this build."""
    root = cluster.directory / "assembled"
    assemble = ROOT / "deploy/image/assemble"
    subprocess.run([assemble, binary("sidelane").parent, root], check=True)
    for name in names:
        cluster.rig("image", name, root)
