"""A small client of the Kubernetes API, since kubectl takes too long to poll with."""

import http.client
import json
import ssl
from pathlib import Path
from typing import Any

from ..lab import Host

Object = dict[str, Any]
GROUPS = {
    "endpointslices": "/apis/discovery.k8s.io/v1",
    "servicenetworks": "/apis/sidelane.io/v1alpha1",
    "serviceexports": "/apis/multicluster.x-k8s.io/v1alpha1",
    "serviceimports": "/apis/multicluster.x-k8s.io/v1alpha1",
    "leases": "/apis/coordination.k8s.io/v1",
    "clusterroles": "/apis/rbac.authorization.k8s.io/v1",
    "deployments": "/apis/apps/v1",
    "statefulsets": "/apis/apps/v1",
}


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status


class Api:
    """The administrator's view of one namespace, or of the cluster. Paths are like `pods/a`."""

    def __init__(self, host: Host, keys: Path, namespace: str | None = None) -> None:
        self.host, self.keys, self.namespace = host, keys, namespace
        self._tls = ssl.create_default_context(cafile=keys / "ca.crt")
        self._tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        self._tls.load_cert_chain(keys / "admin.crt", keys / "admin.key")
        self._connection: http.client.HTTPSConnection | None = None

    def within(self, namespace: str) -> "Api":
        return Api(self.host, self.keys, namespace)

    def open(self, method: str, path: str, body: object = None) -> http.client.HTTPResponse:
        group = GROUPS.get(path.split("?")[0].split("/")[0], "/api/v1")
        scope = f"/namespaces/{self.namespace}" if self.namespace else ""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        content = None if body is None else json.dumps(body)
        try:
            return self._send(method, f"{group}{scope}/{path}", content, kind)
        except OSError:
            # The API server has restarted since the last request.
            self._connection = None
            return self._send(method, f"{group}{scope}/{path}", content, kind)

    def _send(self, method: str, url: str, body: str | None, kind: str) -> http.client.HTTPResponse:
        if self._connection is None:
            self._connection = http.client.HTTPSConnection(
                "127.0.0.1", context=self._tls, timeout=60
            )
        with self.host.entered():
            self._connection.request(method, url, body, {"Content-Type": kind})
        return self._connection.getresponse()

    def call(self, method: str, path: str, body: object = None) -> Any:
        response = self.open(method, path, body)
        answer = json.loads(response.read())
        if response.status >= 300:
            raise ApiError(response.status, answer["message"])
        return answer

    def get(self, path: str) -> Any:
        return self.call("GET", path)

    def find(self, path: str) -> Any:
        """The object, or None."""
        try:
            return self.get(path)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def items(self, path: str) -> Any:
        return self.get(path)["items"]

    def create(self, path: str, body: Object) -> Any:
        return self.call("POST", path, body)

    def patch(self, path: str, body: Object) -> Any:
        return self.call("PATCH", path, body)

    def annotate(self, path: str, **ours: str | None) -> Any:
        """Sets annotations under sidelane.io/, or removes those that are None."""
        return self.patch(path, {"metadata": {"annotations": annotations(ours)}})

    def delete(self, path: str, grace: int = 0) -> Any:
        return self.call("DELETE", path, {"gracePeriodSeconds": grace})


def annotations(ours: dict[str, Any]) -> Object:
    return {f"sidelane.io/{key.replace('_', '-')}": value for key, value in ours.items()}
