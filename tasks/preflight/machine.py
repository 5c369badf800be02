"""Checks that this machine, its storage and its network can run the stages."""

import os
import re
import shutil
import subprocess
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import psutil

from omnigrpo.core.errors import UserError
from omnigrpo.core.hardware import GIB, GPUS, Gpu, find_gpu
from omnigrpo.core.planning.capabilities import uses_flex
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rewards.custom import custom_names
from omnigrpo.infra.host.home import home
from omnigrpo.infra.jobs.runtime import Resources
from omnigrpo.infra.jobs.specs import TRAINING_STAGES
from omnigrpo.infra.runtimes import choice, local
from omnigrpo.infra.runtimes.mounts import names_devices
from omnigrpo.tasks.preflight.findings import Findings, Probe
from omnigrpo.tasks.preflight.sources import data_sources
from omnigrpo.tasks.stages.inputs import Inputs, is_local
from omnigrpo.tasks.stages.keys import convert_job, evaluation_resources, sft_job, train_job

OVER_TCP = "NCCL may cross nodes over TCP, which is many times slower than InfiniBand or RoCE"
_OWN_DISKS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "tmpfs", "overlay", "apfs"}


def trains(stages: Collection[str]) -> bool:
    return any(stage in stages for stage in TRAINING_STAGES)


def cluster_for(recipe: Recipe, stages: Collection[str]) -> ClusterSettings:
    """Return the part of the cluster that these stages use."""
    cluster = recipe.cluster
    if trains(stages):
        return cluster
    part = asdict(evaluation_resources(recipe) if "evaluate" in stages else Resources())
    if cluster.runtime == "container":
        from omnigrpo.infra.runtimes.container.runtime import image_name

        # The default image depends on the number of GPUs, so name it before that changes.
        return cluster.model_copy(update=part | {"image": image_name(cluster)})
    return cluster.model_copy(update=part)


def cluster_problems(cluster: ClusterSettings) -> list[str]:
    if is_local(cluster) and cluster.nodes > 1:
        return choice.runtime_problems(cluster)  # this would fail on any machine
    return choice.settings_problems(cluster)


def runtime_probe(recipe: Recipe, stages: Collection[str]) -> Probe:
    def ask() -> Findings:
        if wrong := cluster_problems(recipe.cluster):
            return Findings(wrong)
        if is_local(recipe.cluster) and not (trains(stages) or "evaluate" in stages):
            return Findings()  # the local runtime checks only for GPUs and vLLM
        missing = choice.runtime_problems(cluster := cluster_for(recipe, stages))
        if is_local(cluster) and not missing:
            missing = _missing_engines(changed(recipe, {"cluster": cluster}), stages)
        return Findings(missing_here=missing)

    timed_out = f"The {recipe.cluster.runtime} runtime did not answer in time."
    return Probe("runtime", ask, Findings(missing_here=[timed_out]))


def _missing_engines(recipe: Recipe, stages: Collection[str]) -> list[str]:
    missing = local.engine_problems(recipe) if "train" in stages else []
    if "evaluate" in stages:
        missing += local.engine_problems(recipe.for_evaluation(), recipe.evaluation_engine_key)
    return list(dict.fromkeys(missing))


def runs_here(cluster: ClusterSettings) -> bool:
    if cluster.runtime == "container":
        return not (cluster.container.hosts or os.environ.get("DOCKER_HOST", "").startswith(("ssh", "tcp")))
    return is_local(cluster)


def judged_gpu(cluster: ClusterSettings) -> tuple[Gpu | None, float | None]:
    """Return the GPU to plan for and its memory in GiB: the recipe's, or else this machine's."""
    if not cluster.gpus_per_node:
        return None, None
    gpu, gib = (GPUS[cluster.gpu], GPUS[cluster.gpu].memory_gib) if cluster.gpu else _smallest_gpu(cluster)
    return gpu, cluster.gpu_memory_gib or gib


def _smallest_gpu(cluster: ClusterSettings) -> tuple[Gpu | None, float | None]:
    if not (runs_here(cluster) and shutil.which("nvidia-smi")):
        return None, None
    query = ["nvidia-smi", "--query-gpu=memory.total,name", "--format=csv,noheader,nounits"]
    listing = subprocess.run(query, capture_output=True, text=True, check=False).stdout
    if not (gpus := re.findall(r"^(\d+), (.+)$", listing, re.MULTILINE)):
        return None, None
    mib, name = min(gpus, key=lambda gpu: int(gpu[0]))
    return find_gpu(name), int(mib) / 1024


def dispatcher_findings(recipe: Recipe) -> Findings:
    """Check for DeepEP where that is possible. Only the trainer can check an image or another machine."""
    cluster, needs = recipe.cluster, f"train.dispatcher is {recipe.train.dispatcher}, which needs DeepEP"
    if not (uses_flex(recipe) and cluster.gpus_per_node):
        return Findings()
    if is_local(cluster) and not find_spec("deep_ep"):
        return Findings(
            missing_here=[f"{needs}, and deep_ep is not installed. See docs/clusters.md#dispatchers."]
        )
    if cluster.runtime == "container" and not cluster.image:
        remedy = "Build the target cuda-deepep (docs/clusters.md#dispatchers), and name it in cluster.image."
        return Findings(warnings=[f"{needs}, and the default image lacks it. {remedy}"])
    return Findings()


def local_paths(recipe: Recipe, stages: Collection[str]) -> dict[str, Path]:
    """Return the paths that the jobs read and write, by the names under which the user knows them."""
    named = [("model.source", recipe.model.source), ("model.hf_config", recipe.model.hf_config)]
    if "prepare" in stages:
        named += [(f"the data {Path(source).name}", source) for source in data_sources(recipe.data)]
    if "publish" in stages:
        named.append(("publish.uri", recipe.publish.uri))
    if {"train", "evaluate"} & set(stages):
        named += [(f"the reward {name}", name.rpartition(":")[0]) for name in custom_names(recipe.rewards)]
    return {"OMNIGRPO_HOME": home()} | {name: Path(path) for name, path in named if path and path[0] == "/"}


def storage_findings(recipe: Recipe, stages: Collection[str]) -> Findings:
    found, cluster = Findings(), cluster_for(recipe, stages)
    mounted = choice.mounted_paths(cluster)
    for name, path in local_paths(recipe, stages).items():
        if mounted is not None and not any(path.is_relative_to(mount) for mount in mounted):
            found.problems.append(
                f"The jobs cannot see {name} ({path}). Mount it at that path, in cluster.{cluster.runtime}."
            )
        elif cluster.nodes > 1 and (kind := _file_system(path)) in _OWN_DISKS:
            found.warnings.append(
                f"{name} ({path}) is on this machine's own disk ({kind}), and every node must see it at that "
                "path. `omnigrpo doctor` tests that."
            )
    return found


def host_memory_shortage(recipe: Recipe, needs: Mapping[str, float]) -> Iterator[str]:
    present = psutil.virtual_memory().total / GIB
    in_training = ", or turn train.checkpoints.background off" * recipe.train.checkpoints.background
    savings = dict.fromkeys(TRAINING_STAGES, in_training)
    savings["convert"] = ", or turn model.check_parity off" * recipe.model.check_parity
    for stage, needed in needs.items():
        if needed > present and runs_here(recipe.cluster):
            yield (
                f"The {stage} stage needs about {needed:.0f} GiB of host memory, and this machine has "
                f"{present:.0f}. Use a larger machine{savings[stage]}."
            )


def pod_memory_problems(cluster: ClusterSettings, needs: Mapping[str, float]) -> Iterator[str]:
    for stage, needed in needs.items() if cluster.runtime == "kuberay" else ():
        gpus = cluster.gpus_per_node * (stage in TRAINING_STAGES)
        given = gpus * cluster.kuberay.memory_gib_per_gpu or cluster.kuberay.memory_gib
        if needed > given:
            yield (
                f"The {stage} stage needs about {needed:.0f} GiB of host memory, and its pods get {given}. "
                f"Raise cluster.kuberay.{'memory_gib_per_gpu' if gpus else 'memory_gib'}."
            )


def _file_system(path: Path) -> str:
    mounts = [part for part in psutil.disk_partitions(all=True) if path.is_relative_to(part.mountpoint)]
    return max(reversed(mounts), key=lambda part: len(part.mountpoint)).fstype if mounts else ""


def disk_shortage(recipe: Recipe, needs: Mapping[str, float], exact: bool) -> Iterator[str]:
    """Report too little disk. `exact` subtracts what earlier runs stored, but must hash the data to do so."""
    free = shutil.disk_usage(next(path for path in (home(), *home().parents) if path.exists())).free / GIB
    needed = sum(needs.values())
    stored = _stored(recipe, needs) if exact and needed > free else 0
    if needed - stored > free:
        earlier = f", of which earlier runs have stored {stored:.1f}" if stored else ""
        fewer = ", or lower train.checkpoints.keep_best" * bool(recipe.train.checkpoints.keep_best)
        yield (
            f"The run needs {needed:.1f} GiB under OMNIGRPO_HOME ({home()}){earlier}, and {free:.1f} are "
            f"free. Free some space or set OMNIGRPO_HOME to a larger disk{fewer}."
        )


def _stored(recipe: Recipe, needs: Mapping[str, float]) -> float:
    if not ("convert" in needs or trains(needs)):
        return 0
    inputs = Inputs.resolve(recipe)
    training = train_job(inputs)
    if training.slot.folder.exists():
        return sum(needs.values())  # and most likely all that follows it
    stored = 0.0
    for job in (convert_job(inputs.recipe, inputs.model), sft_job(inputs), training):
        if job.stage in needs and job.slot.folder.exists():
            stored += needs[job.stage]
        elif job.stage in needs:  # a training's saves, or a conversion's finished pieces
            kept = (job.history or job.slot.staging).rglob("*.distcp")
            stored += sum(file.stat().st_size for file in kept) / GIB
    return stored


def rdma_probe(cluster: ClusterSettings, stages: Collection[str]) -> Probe:
    def ask() -> Findings:
        crosses_nodes = trains(stages) and cluster.nodes > 1 and cluster.gpus_per_node
        remedy = crosses_nodes and _rdma_remedy(cluster)
        return Findings(
            warnings=[f"Training asks for no RDMA devices, so {OVER_TCP}. {remedy}"] * bool(remedy)
        )

    return Probe("runtime", ask, Findings())


def _rdma_remedy(cluster: ClusterSettings) -> str | None:
    """Say how to get RDMA devices, or None if jobs have them, as on the bare host and in Apptainer."""
    if cluster.runtime == "kuberay" and not (cluster.kuberay.rdma or (cluster.rdma and _is_offered(cluster))):
        return "Name your device plugin's resource in cluster.kuberay.rdma; see docs/clusters.md#rdma."
    in_pyxis = cluster.runtime == "slurm" and cluster.slurm.container == "pyxis"
    if not cluster.rdma and (in_pyxis or (cluster.runtime == "container" and not names_devices(cluster))):
        return "Set cluster.rdma=true."
    return None


def _is_offered(cluster: ClusterSettings) -> bool:
    from omnigrpo.infra.runtimes.kuberay.api import Api
    from omnigrpo.infra.runtimes.kuberay.runtime import (  # its client is slow to import
        CHECK_SECONDS,
        offered_rdma,
    )

    # The runtime's own probe reports a cluster that does not answer.
    with suppress(UserError, OSError), closing(Api(cluster.kuberay.namespace, CHECK_SECONDS)) as api:
        return bool(offered_rdma(cluster, api))
    return False
