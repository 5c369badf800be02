"""Wraps our few calls to Kubernetes. docs/clusters.md#kubernetes has the role that allows them."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import urllib3
import yaml
from kubernetes import client, config

from omnigrpo.core.errors import UserError
from omnigrpo.infra.runtimes.kuberay.manifest import KubeObject

OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
NOT_FOUND, CONFLICT, TOO_MANY = 404, 409, 429


class RefusedError(Exception):
    """Kubernetes refused a request. Where a retry may help, the error is an OSError instead."""

    def __init__(self, status: int, message: str):
        super().__init__(message)
        self.status = status


class Api:
    def __init__(self, namespace: str | None, seconds: float = 30):
        settings = client.Configuration()
        self.namespace = _configure(settings, namespace)
        settings.retries = 0
        self.host, self._seconds = settings.host, seconds
        self._client = client.ApiClient(settings)
        self._ray_jobs = ("ray.io", "v1", self.namespace, "rayjobs")

    def close(self) -> None:
        self._client.close()

    def create(self, job: KubeObject, dry_run: bool = False) -> KubeObject:
        """Create a RayJob with strict validation, as a misspelt field would otherwise be dropped."""
        create = client.CustomObjectsApi(self._client).create_namespaced_custom_object
        dry = "All" if dry_run else None
        return self._call(create, *self._ray_jobs, job, field_validation="Strict", dry_run=dry)

    def get(self, name: str) -> KubeObject | None:
        get = client.CustomObjectsApi(self._client).get_namespaced_custom_object
        try:
            return self._call(get, *self._ray_jobs, name)
        except RefusedError as error:
            if error.status != NOT_FOUND:
                raise
            return None

    def delete(self, job: KubeObject) -> None:
        """Delete this job, but not a later one of its name. It stays listed until its pods are gone."""
        delete = client.CustomObjectsApi(self._client).delete_namespaced_custom_object
        options = {"propagationPolicy": "Foreground", "preconditions": {"uid": job["metadata"]["uid"]}}
        try:
            self._call(delete, *self._ray_jobs, job["metadata"]["name"], body=options)
        except RefusedError as error:
            if error.status not in (NOT_FOUND, CONFLICT):
                raise

    def create_secret(self, name: str, values: dict[str, str], owner: KubeObject) -> None:
        """Create a Secret that Kubernetes deletes together with `owner`."""
        reference = {key: owner[key] for key in ("apiVersion", "kind")}
        reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
        secret = {"metadata": {"name": name, "ownerReferences": [reference]}, "stringData": values}
        self._call(client.CoreV1Api(self._client).create_namespaced_secret, self.namespace, secret)

    def pods(self, job: KubeObject) -> list[KubeObject]:
        if not (cluster := job.get("status", {}).get("rayClusterName")):
            return []
        list_pods = client.CoreV1Api(self._client).list_namespaced_pod
        return self._call(list_pods, self.namespace, label_selector=f"ray.io/cluster={cluster}")["items"]

    def nodes(self, labels: dict[str, str]) -> list[KubeObject]:
        selector = ",".join(f"{name}={value}" for name, value in labels.items())
        return self._call(client.CoreV1Api(self._client).list_node, label_selector=selector)["items"]

    def _call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> KubeObject:
        try:
            answer = method(*arguments, **options, _preload_content=False, _request_timeout=self._seconds)
            status, body = answer.status, answer.data
        except client.ApiException as error:
            status, body = error.status, error.body or error.reason
        except urllib3.exceptions.HTTPError as error:
            raise OSError(str(getattr(error, "reason", error))) from None
        if 200 <= status < 300:
            return json.loads(body)
        if 400 <= status < 500 and status != TOO_MANY:
            raise RefusedError(status, _message(body))
        raise OSError(_message(body))


def _configure(settings: client.Configuration, namespace: str | None) -> str:
    """Load a kubeconfig, or else this pod's credentials, as kubectl does. Return the namespace."""
    files = os.environ.get("KUBECONFIG") or "~/.kube/config"
    try:
        if any(Path(file).expanduser().is_file() for file in files.split(os.pathsep)):
            config.load_kube_config(files, client_configuration=settings)
            own = config.list_kube_config_contexts(files)[1]["context"].get("namespace")
        else:
            config.load_incluster_config(settings)
            own = OWN_NAMESPACE.read_text().strip()
    except (config.ConfigException, OSError, yaml.YAMLError, TypeError) as error:
        cause = "it is not YAML" if isinstance(error, yaml.YAMLError) else error  # which may quote a token
        raise UserError(
            f"cluster.runtime is kuberay, but {files} names no cluster and this is not a pod ({cause}). "
            "Set KUBECONFIG."
        ) from None
    return namespace or own or "default"


def _message(body: bytes | str) -> str:
    try:
        return json.loads(body)["message"]
    except (ValueError, KeyError, TypeError):
        return (body.decode(errors="replace") if isinstance(body, bytes) else body).strip()
