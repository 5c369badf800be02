"""The memory of a GPU that several ranks share, under `cluster.share_gpus`."""

import math
from collections import Counter
from collections.abc import Iterator

from omnigrpo.core.planning.memory import Phase, Phases, in_tensors, total
from omnigrpo.core.recipes.recipe import Recipe

_REMEDY = "use a smaller model, fewer ranks or a lower generation.gpu_memory_fraction."


def summed_phases(recipe: Recipe, phases: Phases, gpus: int) -> Phases:
    """Add up one rank's `phases` for the fullest of the `gpus` that the ranks are dealt out to."""
    trainers = math.ceil(recipe.trainer_ranks / gpus)
    if recipe.generation.colocated or gpus >= recipe.cluster.gpus_per_node:
        return {name: _times(phase, trainers) for name, phase in phases.items()}
    # An engine with GPUs of its own never sleeps, so it stands beside each of the trainer's phases.
    engine = _times(phases["generate"], math.ceil(recipe.generation.own_devices / gpus))
    beside = Counter({"engine": in_tensors(engine), "cuda": engine["cuda"]})
    return {
        name: dict(Counter(_times(phase, trainers)) + beside)
        for name, phase in phases.items()
        if name != "generate"
    }


def sharing_problems(phases: Phases, gpu_gib: float) -> Iterator[str]:
    """Only tensors count: the allowances are for full-size ranks, and would refuse tiny ones."""
    name = max(phases, key=lambda name: in_tensors(phases[name]))
    if (needed := in_tensors(phases[name])) > gpu_gib:
        yield (
            f"The ranks that share a GPU (cluster.share_gpus) need {needed:.1f} GiB together in the {name} "
            f"phase, and it has {gpu_gib:.0f}. Turn that off, or {_REMEDY}"
        )


def sharing_warnings(phases: Phases, gpu_gib: float) -> Iterator[str]:
    if (needed := max(map(total, phases.values()))) > gpu_gib:
        yield (
            f"With each process's CUDA context, the ranks that share a GPU could need {needed:.0f} GiB, and "
            f"it has {gpu_gib:.0f}. If they run out of memory, {_REMEDY}"
        )


def _times(phase: Phase, ranks: int) -> Phase:
    return {part: ranks * size for part, size in phase.items()}
