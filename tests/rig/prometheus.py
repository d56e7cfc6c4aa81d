"""Scrapes, promtool, the manual's tables of metrics, and a real Prometheus."""

import json
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from . import ROOT, wait_for
from .lab import Host
from .process import Process

RULES = ROOT / "deploy/monitoring/alerts.yaml"
ANY_PORT = ["--metrics", "127.0.0.1:0"]
# By name: the type, and the names of the labels.
Families = dict[str, tuple[str, set[str]]]


def listening(process: Process) -> str:
    """The address that a process, asked for any port, has got."""
    process.wait_for_log("listening on http://")
    return str(re.findall(r"listening on http://([\d.]+:\d+)", process.log)[0])


def fetch(host: Host, address: str, path: str = "/metrics") -> str:
    return host.http_get(address, path)[1]


def lint(scrape: str) -> str:
    """What `promtool check metrics` objects to."""
    command = ["promtool", "check", "metrics"]
    done = subprocess.run(command, input=scrape, capture_output=True, text=True)
    return done.stdout + done.stderr + (f"status {done.returncode}" if done.returncode else "")


def samples(scrape: str, name: str) -> list[float]:
    return [float(it) for it in re.findall(rf"^{name}(?:{{.*}})? (\S+)$", scrape, re.MULTILINE)]


def families(scrape: str) -> Families:
    found = {}
    for name, kind in re.findall(r"^# TYPE (\w+) (\w+)$", scrape, re.MULTILINE):
        if sample := re.search(rf"^{name}(?:_count)?[{{ ].*", scrape, re.MULTILINE):
            found[name] = (kind, set(re.findall(r'(\w+)="(?:[^"\\]|\\.)*"', sample[0])))
    return found


def documented() -> Families:
    page = (ROOT / "docs/reference/metrics.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (counter|gauge|histogram) \|(.*?)\|", page, re.MULTILINE)
    return {name: (kind, set(re.findall(r"`(\w+)`", labels))) for name, kind, labels in rows}


class Prometheus:
    """Scrapes `targets` from within `host`, and evaluates the shipped rules."""

    def __init__(self, host: Host, targets: Sequence[str]) -> None:
        self.host, self.address = host, "127.0.0.1:9090"
        directory = Path(host.cleanup.enter_context(tempfile.TemporaryDirectory()))
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(RULES)],
            "scrape_configs": [{"job_name": "sidelane", "static_configs": [{"targets": targets}]}],
        }
        (directory / "config").write_text(json.dumps(config))
        self.process = host.start(
            "prometheus",
            f"--config.file={directory}/config",
            f"--storage.tsdb.path={directory}/data",
            f"--web.listen-address={self.address}",
        )
        self.process.wait_for_log("Server is ready")
        wait_for(lambda: len(self.query("up == 1")) == len(targets), "every target to be up")

    def query(self, expression: str) -> list[Any]:
        """The series that have a number."""
        path = "/api/v1/query?" + urlencode({"query": expression})
        answer = json.loads(fetch(self.host, self.address, path))
        if answer["status"] != "success":
            raise ValueError(f"{expression}: {answer}")
        return [series for series in answer["data"]["result"] if series["value"][1] != "NaN"]
