"""Submits one Slurm job for each stage, which starts Ray on its nodes."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.results.files import checksums
from omnigrpo.core.results.manifest import digest
from omnigrpo.infra.host import secrets
from omnigrpo.infra.host.environment import job_settings
from omnigrpo.infra.host.home import home, lock_file
from omnigrpo.infra.jobs.runtime import (
    UNFINISHED,
    Job,
    JobError,
    JobRequest,
    Resources,
    Runtime,
    with_retries,
)
from omnigrpo.infra.runtimes.mounts import Mount, hub_cache, job_mounts
from omnigrpo.infra.runtimes.slurm import allocation as files
from omnigrpo.infra.runtimes.slurm.allocation import AllocationFolder, AllocationSpec
from omnigrpo.infra.runtimes.slurm.job import SlurmError, SlurmJob, call, squeue
from omnigrpo.infra.runtimes.slurm.script import batch_script, image_file, job_flags, resource_flags
from omnigrpo.infra.runtimes.slurm.upload import HostUploadJob
from omnigrpo.infra.storage import offline

CHECK_SECONDS = 4
BUSY = re.compile(r"did not answer|timed out|Unable to contact|temporarily unavailable")
IN_SERVICE = re.compile(r"(idle|mixed|allocated|completing|planned)[~#+-]?")
# Variables that concern only the flow, including those of an allocation that it may itself run in.
NOT_FOR_JOBS = re.compile(
    r"(MLFLOW|PREFECT|SRUN)_.*|RAY_(AUTH_.*|.*ADDRESS)|SLURM_(?!CONF).*|CUDA_VISIBLE_DEVICES|VLLM_HOST_IP"
)


@contextmanager
def open_slurm(cluster: ClusterSettings) -> Iterator[Runtime]:
    if found := _local_problems(cluster):
        raise UserError("\n".join(found))
    yield Slurm(cluster)


def problems(cluster: ClusterSettings) -> list[str]:
    """Return what Slurm objects to in the largest and the smallest request, without queueing either."""
    found = _local_problems(cluster)
    if not shutil.which("sbatch"):
        return found
    for needs in dict.fromkeys([Resources(cluster.nodes, cluster.gpus_per_node), Resources()]):
        flags = resource_flags(cluster, needs)
        try:
            call("sbatch", "--test-only", *flags, "--wrap=true", seconds=CHECK_SECONDS)
        except TimeoutError:
            break  # a busy controller is no reason to refuse
        except SlurmError as error:
            if not _too_many_nodes_down(flags, needs):
                found.append(_refusal(flags, error))
    return found


class Slurm:
    def __init__(self, cluster: ClusterSettings):
        self._cluster = cluster
        self._uploads: dict[str, HostUploadJob] = {}

    def provenance(self) -> dict[str, str]:
        if self._cluster.slurm.container == "none":
            return {}
        image, file = str(self._cluster.image), image_file(self._cluster)
        known = _file_digest(file) if file else image.partition("@")[2]
        return {"image": image} | ({"image_digest": known} if known.startswith("sha256:") else {})

    def submit(self, request: JobRequest) -> Job:
        with FileLock(lock_file(request.key)):
            if job := self.attach(request.key):
                return job
            if self._cluster.slurm.offline:
                stage = request.module.rpartition(".")[2]
                if offline.uploads(stage, request.folder):
                    self._uploads[request.key] = HostUploadJob(request)
                    return self._uploads[request.key]
                offline.fetch_inputs(stage, request.folder)
            return self._queue(request)

    def attach(self, key: str) -> Job | None:
        if (upload := self._uploads.get(key)) and upload.status() in UNFINISHED:
            return upload
        try:
            jobs = [job for job in with_retries(squeue)(key) if job.status in UNFINISHED]
        except OSError as error:
            raise JobError(f"Cannot ask Slurm for its jobs: {error}") from None
        return SlurmJob(key, jobs[0].id, Path(jobs[0].folder)) if jobs else None

    def _queue(self, request: JobRequest) -> Job:
        folder = self._write_files(request)
        flags = resource_flags(self._cluster, request.resources, self._in_blocks)
        command = ["sbatch", "--parsable", *job_flags(self._cluster, request.key, folder), *flags]
        try:
            answer = call(
                *command, str(folder / files.SCRIPT), environment=self._environment(request.resources)
            )
        except OSError as error:
            if job := self.attach(request.key):  # a busy controller may take the job and fail to say so
                return job
            if BUSY.search(str(error)):
                raise JobError(f"Slurm's controller did not take the job: {error}") from None
            raise UserError(_refusal(flags, error)) from None
        return SlurmJob(request.key, answer.split()[-1].partition(";")[0], folder)

    def _write_files(self, request: JobRequest) -> Path:
        cluster, needs = self._cluster, request.resources
        folder = AllocationFolder(request.folder / files.FOLDER)
        shutil.rmtree(folder.path, ignore_errors=True)
        folder.path.mkdir()
        variables = {**job_settings(), "HF_HUB_CACHE": str(hub_cache())}
        variables |= offline.OFFLINE if cluster.slurm.offline else {}
        spec = AllocationSpec(
            module=request.module,
            nodes=needs.nodes,
            gpus_per_node=needs.gpus_per_node,
            wait_seconds=cluster.wait_seconds,
            save_seconds=cluster.slurm.save_seconds,
            environment=variables | cluster.slurm.environment,
        )
        folder.write(files.SPEC, spec.model_dump_json(indent=2))
        hub_cache().mkdir(parents=True, exist_ok=True)
        mounts = job_mounts(request, Mount(hub_cache()))
        folder.write(files.SCRIPT, batch_script(cluster, needs, folder.path, mounts))
        return folder.path

    def _environment(self, needs: Resources) -> dict[str, str]:
        """Return `sbatch`'s environment, with the job's secrets. An offline job gets no hub or AWS keys."""
        withheld = {*secrets.FOR_FLOWS, *(secrets.FOR_JOBS if self._cluster.slurm.offline else ())}
        variables = {**secrets.job_secrets(), **os.environ}
        variables["NVIDIA_VISIBLE_DEVICES"] = "all" if needs.gpus else "void"  # Pyxis adds the driver by this
        return {k: v for k, v in variables.items() if k not in withheld and not NOT_FOR_JOBS.fullmatch(k)}

    @cached_property
    def _in_blocks(self) -> bool:
        """Whether the cluster uses block topology, without which Slurm refuses `--segment`."""
        return bool(self._cluster.segment_size) and "topology/block" in call("scontrol", "show", "config")


def _local_problems(cluster: ClusterSettings) -> list[str]:
    found = []
    if not shutil.which("sbatch"):
        found.append("cluster.runtime is slurm, but there is no `sbatch` here. Run the flow on a login node.")
    if cluster.slurm.container == "none":
        return found
    if not cluster.image:
        found.append(
            f"cluster.slurm.container is {cluster.slurm.container}, but no image is named. "
            "Set cluster.image, or cluster.slurm.container=none to run this Python on the nodes."
        )
    elif (file := image_file(cluster)) and not file.exists():
        found.append(
            f"There is no image at {file}. Correct cluster.image, or make it as docs/clusters.md#slurm says."
        )
    return found


def _too_many_nodes_down(flags: list[str], needs: Resources) -> bool:
    """Return whether too many nodes are down: `--test-only` then refuses a job that the queue takes."""
    partition = [flag for flag in flags if flag.startswith("--partition=")][-1:]
    try:
        listing = call("sinfo", "--noheader", "--Node", "--format=%P %T", *partition, seconds=CHECK_SECONDS)
    except OSError:
        return False
    nodes = [line.split() for line in listing.splitlines()]
    states = [state for name, state in nodes if partition or name.endswith("*")]
    return sum(bool(IN_SERVICE.fullmatch(state)) for state in states) < needs.nodes <= len(states)


def _refusal(flags: list[str], error: Exception) -> str:
    return f"Slurm refuses `sbatch {' '.join(flags)}`: {error}. Change the recipe's cluster section."


def _file_digest(file: Path) -> str:
    """Return an image file's digest, cached as it has many gigabytes. An unpacked folder has none."""
    if not file.is_file():
        return ""
    status = file.stat()
    note = home() / "images" / digest([str(file), status.st_size, status.st_mtime_ns])
    if not note.exists() or not note.stat().st_size:
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(f"sha256:{checksums(file.parent, [file.name])[file.name]}")
    return note.read_text()
