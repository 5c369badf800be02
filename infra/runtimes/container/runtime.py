"""Starts a Ray cluster for each job, in containers, through the Docker API."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from docker.errors import APIError
from docker.models.containers import Container

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.infra.host.gpus import visible_gpus
from omnigrpo.infra.host.home import home
from omnigrpo.infra.jobs.runtime import JobRequest
from omnigrpo.infra.runtimes.container.engine import ContainerEngine, image_digest, local_engine
from omnigrpo.infra.runtimes.container.job import ContainerJob, remove
from omnigrpo.infra.runtimes.container.node import NodeContainer, address_file, job_nodes
from omnigrpo.infra.runtimes.mounts import RDMA_DEVICES, Mount

JOB, NODE, FOLDER, OWNER = (f"omnigrpo.{name}" for name in ("job", "node", "folder", "owner"))
CHECK_SECONDS = 30  # Podman takes seconds to answer on a busy machine


class Containers:
    def __init__(self, cluster: ClusterSettings, engines: list[ContainerEngine]):
        """Pull and pin the image, so that a tag that moves during a run changes nothing."""
        self._cluster, self._engines = cluster, engines
        self._images = {engine: engine.image(image_name(cluster)) for engine in dict.fromkeys(engines)}
        if len({tuple(image.attrs["RootFS"]["Layers"]) for image in self._images.values()}) > 1:
            found = ", ".join(f"{image.short_id} at {e.address}" for e, image in self._images.items())
            raise UserError(f"{image_name(cluster)} differs between nodes: {found}. Pull or load one on all.")

    def provenance(self) -> dict[str, str]:
        digest = image_digest(self._images[self._engines[0]])
        return {"image": image_name(self._cluster), "image_digest": digest}

    def attach(self, key: str) -> ContainerJob | None:
        nodes = sorted(self._labelled(JOB, key), key=lambda node: int(node.labels[NODE]))
        is_running = nodes and nodes[0].labels[NODE] == "0" and nodes[0].status in ("running", "paused")
        return ContainerJob(key, nodes) if is_running else None

    def submit(self, request: JobRequest) -> ContainerJob:
        if job := self.attach(request.key):
            return job
        remove(self._labelled(JOB, request.key))
        address_file(request).unlink(missing_ok=True)
        nodes = job_nodes(self._cluster, self._engines[: request.resources.nodes], request)
        try:
            # Start the head last, so that a running head means that every node was started.
            started = [self._start(request, index, nodes[index]) for index in reversed(range(len(nodes)))]
        except BaseException:
            remove(self._labelled(JOB, request.key))
            raise
        return ContainerJob(request.key, started[::-1])

    def clear_abandoned(self) -> None:
        """Remove the containers that killed flows left, once their job's folder is gone."""
        remove(node for node in self._labelled(OWNER, _owner()) if not Path(node.labels[FOLDER]).exists())

    def _start(self, request: JobRequest, index: int, node: NodeContainer) -> Container:
        labels = {JOB: request.key, NODE: str(index), FOLDER: str(request.folder), OWNER: _owner()}
        options = node.options | {"name": f"{request.key}-{index}", "labels": labels}
        try:
            container = self._start_with_rdma(node.engine, options) if node.rdma else None
            return container or node.engine.start(self._images[node.engine], options)
        except APIError as error:
            raise UserError(
                f"The engine at {node.engine.address} cannot start the job: {error.explanation}. Every node "
                "needs the job's folders at the same paths and, for GPUs, NVIDIA's container toolkit."
            ) from None

    def _start_with_rdma(self, engine: ContainerEngine, options: dict[str, Any]) -> Container | None:
        """Start a container with RDMA devices. Return None if the engine refuses them as missing."""
        try:
            return engine.start(
                self._images[engine], options | {"devices": [*options["devices"], RDMA_DEVICES]}
            )
        except APIError as error:
            if RDMA_DEVICES not in str(error.explanation):
                raise
        print(f"{engine.address} has no {RDMA_DEVICES}, so NCCL will use TCP between nodes.", file=sys.stderr)
        return None

    def _labelled(self, label: str, value: str) -> list[Container]:
        found = {node.id: node for engine in self._images for node in engine.labelled(label, value)}
        return list(found.values())  # by id, as two addresses may lead to one engine


@contextmanager
def open_container(cluster: ClusterSettings) -> Iterator[Containers]:
    addresses = _addresses(cluster)
    with ExitStack() as stack:
        engines = {
            address: stack.enter_context(closing(ContainerEngine(address))) for address in set(addresses)
        }
        runtime = Containers(cluster, [engines[address] for address in addresses])
        runtime.clear_abandoned()
        yield runtime


def image_name(cluster: ClusterSettings) -> str:
    return cluster.image or ("omnigrpo:cuda" if cluster.gpus_per_node else "omnigrpo:cpu")


def problems(cluster: ClusterSettings) -> list[str]:
    """Return what the container runtime lacks here, without starting or pulling anything."""
    found = [
        f"{path}, of cluster.container.mounts, does not exist. Correct it."
        for path in (Mount.parse(mount).path for mount in cluster.container.mounts)
        if not cluster.container.hosts and not path.exists()
    ]
    needed = cluster.nodes * cluster.gpus_per_node
    is_here = not cluster.container.hosts and os.environ.get("DOCKER_HOST", "unix:").startswith("unix:")
    if is_here and needed > (visible := len(visible_gpus())):
        found.append(
            f"The recipe needs {needed} GPUs, and this machine shows {visible}. List an engine for each "
            "node in cluster.container.hosts, or set cluster.runtime to slurm, kuberay or ray."
        )
    try:
        addresses = dict.fromkeys(_addresses(cluster))
    except UserError as error:
        return [*found, str(error)]
    with ThreadPoolExecutor(len(addresses)) as pool:
        return found + list(filter(None, pool.map(lambda at: _engine_problem(at, cluster), addresses)))


def _engine_problem(address: str, cluster: ClusterSettings) -> str | None:
    try:
        with closing(ContainerEngine(address, CHECK_SECONDS)) as engine:
            try:
                if cluster.gpus_per_node:
                    engine.gpu_request(["0"])
                engine.find_image(image_name(cluster))
            except OSError as error:
                raise engine.unreachable(error) from None
    except UserError as error:
        return str(error)
    return None


def _addresses(cluster: ClusterSettings) -> list[str]:
    return cluster.container.hosts or [local_engine()] * cluster.nodes


def _owner() -> str:
    return f"{os.getuid()}:{home()}"
