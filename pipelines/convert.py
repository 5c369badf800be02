"""Converts `recipe.model` from Hugging Face's format to our Megatron checkpoint, in pieces on Ray."""

import os
import shutil
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from omnigrpo.core.checkpoints.convert import convert
from omnigrpo.core.checkpoints.source import ModelSource, resolve_model
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.registry import load_family
from omnigrpo.core.hardware import GIB
from omnigrpo.core.planning.conversion import granted_memory, worker_memory
from omnigrpo.core.verification.parity import check_parity
from omnigrpo.infra.jobs.journal import Journal
from omnigrpo.infra.jobs.specs import Spec, Summary
from omnigrpo.pipelines.harness import run_job

_MOST_WORKERS = 32  # more would only wait for the storage


def main(spec: Spec, journal: Journal) -> Summary:
    source = resolve_model(spec.recipe.model)
    journal.progress(0, note="fetching the weights")
    source.weights_folder()
    journal.progress(0, note="converting")
    # The work folder outlives a failed attempt, so the next one resumes there.
    built, receipts = spec.work / "checkpoint", spec.work / "receipts"
    progress = partial(journal.progress, note="pieces converted")
    granted = granted_memory(spec.recipe.cluster)
    try:
        tensors = convert(source, built, partial(_on_ray, source, granted), progress, receipts)
    except UserError:
        shutil.rmtree(spec.work, ignore_errors=True)  # a refused model would only take up the disk
        raise
    summary: Summary = {"tensors": tensors}
    if spec.recipe.model.check_parity:  # its refusals have remedies, so the pieces stay for the next attempt
        journal.progress(0, note="comparing logprobs with transformers")
        summary["logprob_gap"] = check_parity(source, built, granted)
    built.replace(spec.out)
    shutil.rmtree(receipts)
    return summary


def _on_ray(
    source: ModelSource, granted_gib: float, function: Callable[[Any], Any], pieces: Iterable[Any]
) -> Iterable[Any]:
    """Map over as many workers as this node has cores and memory for. Others may lack its hub cache."""
    import ray  # slow, and a model of one piece never comes here
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from omnigrpo.pipelines.ray_map import ray_map

    if not ray.is_initialized():
        ray.init()
    here = ray.get_runtime_context().get_node_id()
    memory = next(node["Resources"]["memory"] for node in ray.nodes() if node["NodeID"] == here)
    fitting = int(min(memory / GIB, granted_gib) / worker_memory(load_family(source.metadata_folder())))
    workers = max(min(fitting, len(os.sched_getaffinity(0)), _MOST_WORKERS), 1)
    on_this_node = NodeAffinitySchedulingStrategy(here, soft=False)
    return ray_map(workers, scheduling_strategy=on_this_node)(function, pieces)


if __name__ == "__main__":
    run_job(main, Spec)
