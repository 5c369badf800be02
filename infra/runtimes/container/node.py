"""Builds the options of each Ray node's container: its command, variables, mounts and devices."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from docker.types import LogConfig, Ulimit
from docker.types import Mount as DockerMount

from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.infra.host.environment import job_settings, no_proxy_for_loopback
from omnigrpo.infra.host.gpus import visible_gpus
from omnigrpo.infra.host.home import home
from omnigrpo.infra.host.secrets import job_secrets, new_token
from omnigrpo.infra.jobs.runtime import JobRequest
from omnigrpo.infra.runtimes.container.engine import ContainerEngine
from omnigrpo.infra.runtimes.mounts import Mount, hub_cache, job_mounts, names_devices, wants_rdma

INHERITED = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy", "OMP_NUM_THREADS")


@dataclass(frozen=True)
class NodeContainer:
    engine: ContainerEngine
    options: dict[str, Any]  # of `ContainerEngine.create`
    rdma: bool = False  # add its host's RDMA devices, if it has any


def address_file(request: JobRequest) -> Path:
    return request.folder / "ray-address"


def job_nodes(
    cluster: ClusterSettings, engines: list[ContainerEngine], request: JobRequest
) -> list[NodeContainer]:
    """Return the nodes, head first. `engines` has one for each; nodes on one engine divide its GPUs."""
    cache = _hub_cache(cluster)
    mounts = job_mounts(request, Mount(cache), *map(Mount.parse, cluster.container.mounts))
    shared = {
        "environment": _variables(cluster) | {"HF_HUB_CACHE": str(cache)},
        "mounts": [DockerMount(str(m.path), str(m.path), "bind", read_only=not m.writable) for m in mounts],
        "network_mode": "host",  # for InfiniBand, and for an S3 server or a proxy on loopback
        "pids_limit": -1,  # Podman's default is too few threads for eight ranks
        "security_opt": ["no-new-privileges", "label=disable"],  # SELinux would hide the mounts
        "log_config": LogConfig(type=LogConfig.types.JSON),  # a log driver that can be read back
    }
    rdma = wants_rdma(cluster, request.resources) and not names_devices(cluster)
    nodes = []
    for index, engine in enumerate(engines):
        host = "127.0.0.1" if len(set(engines)) == 1 else engine.node_address
        own = {
            "command": _command(cluster, request, index, host),
            "shm_size": engine.memory_bytes // 2,  # as on a host: a limit, not a reservation
            **engine.user_options(),
            **_devices(cluster, engine, request.resources.gpus_per_node, engines[:index].count(engine)),
        }
        nodes.append(NodeContainer(engine, shared | own, rdma))
    return nodes


def _command(cluster: ClusterSettings, request: JobRequest, index: int, host: str | None) -> list[str]:
    resources = request.resources
    node = ["python", "-m", "omnigrpo.infra.ray_node", *([f"--host={host}"] if host else [])]
    node += [f"--gpus={resources.gpus_per_node}", f"--wait-seconds={cluster.wait_seconds}"]
    if index:
        return [*node, f"--join={address_file(request)}"]
    node += [f"--address-file={address_file(request)}", f"--nodes={resources.nodes}"]
    return [*node, "--", "python", "-m", request.module, str(request.folder)]


def _variables(cluster: ClusterSettings) -> dict[str, str]:
    return {
        **{name: os.environ[name] for name in INHERITED if name in os.environ},
        **no_proxy_for_loopback(),
        **job_settings(),
        **cluster.container.environment,
        **job_secrets(),
        "RAY_AUTH_TOKEN": new_token(),
    }


def _hub_cache(cluster: ClusterSettings) -> Path:
    """Return the flow's hub cache, or one in OMNIGRPO_HOME if other machines may not see the flow's."""
    shared = [Mount(home()), *map(Mount.parse, cluster.container.mounts)]
    is_seen = not cluster.container.hosts or any(mount.covers(Mount(hub_cache())) for mount in shared)
    cache = hub_cache() if is_seen else home() / "hub"
    cache.mkdir(parents=True, exist_ok=True)
    return cache


def _devices(
    cluster: ClusterSettings, engine: ContainerEngine, count: int, nodes_before: int
) -> dict[str, Any]:
    if not count:
        return {}
    first = count * nodes_before
    here = not cluster.container.hosts and engine.address.startswith("unix://")
    gpus = visible_gpus()[first : first + count] if here else [str(first + gpu) for gpu in range(count)]
    options = {"device_requests": [engine.gpu_request(gpus)], "devices": cluster.container.devices}
    if not engine.is_rootless:  # RDMA pins memory, and only root may lift that limit
        options["ulimits"] = [Ulimit(name="memlock", soft=-1, hard=-1)]
    return options
