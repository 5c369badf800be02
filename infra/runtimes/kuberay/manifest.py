"""Builds the RayJob of one stage: a cluster of its own, whose head is also its first node."""

import os
import shlex
from importlib.metadata import version
from pathlib import Path
from typing import Any

from omnigrpo.core.recipes.cluster import ClusterSettings, KubeRaySettings
from omnigrpo.infra.host.environment import job_settings
from omnigrpo.infra.host.home import home
from omnigrpo.infra.jobs.runtime import JobRequest, Resources
from omnigrpo.infra.ray.start import FEWEST_CPUS, FULL_PRIORITY
from omnigrpo.infra.ray.topology import KUBERNETES_NODE
from omnigrpo.infra.runtimes.mounts import hub_cache

type KubeObject = dict[str, Any]

LOG = "log"  # in the job's folder, where it outlives the pods
FOLDER_ANNOTATION = "omnigrpo/job-folder"
GPU = "nvidia.com/gpu"
# RDMA locks memory. Without the file, a head asks cloud metadata addresses where it runs.
# KubeRay adds the limit of open files, and its `ray start`.
BEFORE_RAY = "ulimit -S -l hard && echo {} > ~/ray_bootstrap_config.yaml"


def ray_job(cluster: ClusterSettings, request: JobRequest, secrets: list[str]) -> KubeObject:
    """Return the manifest. `secrets` names Secrets; KubeRay adds one of its own for Ray's token."""
    settings, needs = cluster.kuberay, request.resources
    node = {
        "rayStartParams": {
            "num-cpus": str(max(FEWEST_CPUS, _cpus(settings, needs))),
            "num-gpus": str(needs.gpus_per_node),
        },
        "template": _merged(_pod(cluster, needs, secrets), settings.pod_template),
    }
    counts = dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), needs.nodes - 1)
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayJob",
        "metadata": {
            "name": request.key,
            "labels": {"app.kubernetes.io/managed-by": "omnigrpo", **settings.labels},
            "annotations": {FOLDER_ANNOTATION: str(request.folder)},
        },
        "spec": {
            "entrypoint": _entrypoint(request, _cpus(settings, needs)),
            "entrypointNumGpus": request.gpus,
            "submissionMode": "HTTPMode",  # no further pod, which a queue would have to admit too
            "shutdownAfterJobFinishes": True,  # the GPUs are freed even if the flow is gone
            "rayClusterSpec": {
                "rayVersion": version("ray"),
                "authOptions": {"mode": "token"},
                "headGroupSpec": node,
                "workerGroupSpecs": [{"groupName": "nodes", **counts, **node}] if needs.nodes > 1 else [],
            },
        },
    }


def is_mounted(path: Path, settings: KubeRaySettings) -> bool:
    return any(path.is_relative_to(mount) for mount in settings.volumes)


def _entrypoint(request: JobRequest, cpus: int) -> str:
    # Ray would limit the program to one thread, and torch would take the whole node's.
    program = ["env", f"OMP_NUM_THREADS={cpus}", "python", "-u", "-m", request.module, str(request.folder)]
    logged = f"{shlex.join(program)} 2>&1 | tee -a {shlex.quote(str(request.folder / LOG))}"
    return shlex.join(["bash", "-o", "pipefail", "-c", logged])


def _pod(cluster: ClusterSettings, needs: Resources, secrets: list[str]) -> KubeObject:
    settings = cluster.kuberay
    shared_memory = {"emptyDir": {"medium": "Memory", "sizeLimit": f"{settings.shared_memory_gib}Gi"}}
    sources = {"/dev/shm": shared_memory, **settings.volumes}
    names = {path: f"volume-{number}" for number, path in enumerate(sources)}
    rdma = settings.rdma if needs.nodes > 1 else {}
    memory = settings.memory_gib_per_gpu * needs.gpus_per_node or settings.memory_gib
    amounts = {"cpu": _cpus(settings, needs), "memory": f"{memory}Gi", GPU: needs.gpus_per_node, **rdma}
    resources = {name: str(amount) for name, amount in amounts.items() if amount}
    container = {
        "name": "ray",
        "image": cluster.image,
        "args": [BEFORE_RAY],
        "env": _variables(settings),
        "envFrom": [{"secretRef": {"name": name}} for name in secrets],
        "resources": {"requests": resources, "limits": resources},
        "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}} if rdma else {},
        "volumeMounts": [{"name": name, "mountPath": path} for path, name in names.items()],
    }
    spec = {
        "containers": [container],
        "nodeSelector": settings.node_selector if needs.gpus else settings.cpu_node_selector,
        "restartPolicy": "Never",
        # The flow and its jobs write in the same folders.
        "securityContext": {"runAsUser": os.getuid(), "runAsGroup": os.getgid()},
        "serviceAccountName": settings.service_account or "default",
        "terminationGracePeriodSeconds": 5,
        "tolerations": settings.tolerations,
        "volumes": [{"name": names[path], **source} for path, source in sources.items()],
    }
    return {"spec": spec}


def _variables(settings: KubeRaySettings) -> list[KubeObject]:
    cache = hub_cache() if is_mounted(hub_cache(), settings) else home() / "hub"
    values = {**job_settings(), **FULL_PRIORITY, "HF_HUB_CACHE": str(cache), **settings.environment}
    return [
        # Kubernetes would expand $(NAME).
        *({"name": name, "value": value.replace("$", "$$")} for name, value in values.items()),
        {"name": KUBERNETES_NODE, "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
    ]


def _cpus(settings: KubeRaySettings, needs: Resources) -> int:
    return settings.cpus_per_gpu * needs.gpus_per_node or settings.cpus


def _merged(ours: Any, theirs: Any) -> Any:
    """Merge as `kubectl patch` does: mappings by key, and list items by `name` or else appended."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {key: _merged(ours.get(key), value) for key, value in theirs.items()}
    if isinstance(ours, list) and isinstance(theirs, list):
        named = {_name(item): item for item in theirs if _name(item)}
        changed = [_merged(item, named.get(_name(item), {})) if _name(item) else item for item in ours]
        return changed + [item for item in theirs if not _name(item) or _name(item) not in map(_name, ours)]
    return theirs


def _name(item: Any) -> str | None:
    return str(item["name"]) if isinstance(item, dict) and "name" in item else None
