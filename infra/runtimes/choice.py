"""Chooses, checks and opens the runtime that a recipe's `cluster` section and the environment ask for."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.infra.host.secrets import note_hub_login
from omnigrpo.infra.jobs.runtime import Runtime
from omnigrpo.infra.runtimes import local

# These start a Ray cluster for each job. Each has a `runtime` module with `open_NAME` and `problems`.
LAUNCHERS = ("container", "slurm", "kuberay")


def ray_address(cluster: ClusterSettings) -> str | None:
    """Return an existing cluster's address. The environment wins, as it does for Ray's own commands."""
    if cluster.runtime in LAUNCHERS:
        return None
    return os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS") or cluster.address


@contextmanager
def open_runtime(cluster: ClusterSettings) -> Iterator[Runtime]:
    _refuse(settings_problems(cluster))
    note_hub_login()  # redact the token even if a job reads it itself, or has it from an earlier flow
    if cluster.runtime in LAUNCHERS:
        with getattr(_launcher(cluster), f"open_{cluster.runtime}")(cluster) as runtime:
            yield runtime
    elif address := ray_address(cluster):
        from omnigrpo.infra.runtimes.ray_jobs import RayJobs

        yield RayJobs(address, wait_seconds=cluster.wait_seconds)
    else:
        _refuse(_missing_address(cluster))
        with local.open_local(cluster) as runtime:
            yield runtime


def settings_problems(cluster: ClusterSettings) -> list[str]:
    """Return the problems of the `cluster` section that do not depend on the machine."""
    hosts = cluster.container.hosts
    if cluster.share_gpus and (cluster.runtime != "local" or ray_address(cluster)):
        return ["cluster.share_gpus is only for the local runtime, with no Ray address. Turn it off."]
    if cluster.runtime == "container" and hosts and len(hosts) != cluster.nodes:
        return [
            f"cluster.nodes is {cluster.nodes}, but cluster.container.hosts lists {len(hosts)}. "
            "List one engine for each node."
        ]
    return []


def runtime_problems(cluster: ClusterSettings) -> list[str]:
    """Return what the runtime lacks on this machine. An existing Ray cluster is not checked."""
    if cluster.runtime in LAUNCHERS:
        return _launcher(cluster).problems(cluster)
    if ray_address(cluster):
        return []
    return _missing_address(cluster) or local.problems(cluster)


def mounted_paths(cluster: ClusterSettings) -> list[Path] | None:
    """Return the only folders that jobs see, or None if unknown or if they see all that they need."""
    return [Path(path) for path in cluster.kuberay.volumes] if cluster.runtime == "kuberay" else None


def _launcher(cluster: ClusterSettings) -> ModuleType:
    """Import a runtime's module on demand, as each has a client library that is slow to import."""
    return importlib.import_module(f"omnigrpo.infra.runtimes.{cluster.runtime}.runtime")


def _missing_address(cluster: ClusterSettings) -> list[str]:
    if cluster.runtime == "ray":
        return ["cluster.runtime is ray, but no cluster is named. Set cluster.address or RAY_ADDRESS."]
    return []


def _refuse(problems: list[str]) -> None:
    if problems:
        raise UserError("\n".join(problems))
