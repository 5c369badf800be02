"""A stand-in for the few routes of Kubernetes' API that the `kuberay` runtime uses.

Tests set the RayJob's status and its pods as KubeRay's operator does: see its rayjob_controller.go.
"""

import contextlib
import json
from urllib.parse import urlsplit

from tests.support.http import Handler, serving
from tests.support.kubernetes import kubeconfig


class _Api(Handler):
    def answer(self):
        state, kind = self.server, urlsplit(self.path).path.rpartition("/")[2]
        if kind in ("pods", "nodes"):
            items = getattr(state, kind)
            items = items() if callable(items) else items
            return (403, {"message": f"{kind} is forbidden"}) if items is None else (200, {"items": items})
        if self.command == "POST":
            made = json.loads(self.body)
            made["metadata"]["uid"] = "made"
            if kind == "rayjobs" and "dryRun" not in self.path:
                state.job = made
            return 201, made
        found = state.job
        if self.command == "DELETE":
            state.job = None
        return (200, found) if found else (404, {"message": "not found"})


@contextlib.contextmanager
def kubernetes_api(folder, monkeypatch):
    """Its `job`, `pods` and `nodes` are the test's to set. A list that is None is forbidden."""
    with serving(_Api, job=None, pods=[], nodes=None) as server:
        monkeypatch.setenv("KUBECONFIG", kubeconfig(folder / "kubeconfig", "token", server.url))
        yield server
