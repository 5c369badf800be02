"""Estimates what the fullest GPU holds in each phase of a step, in GiB, also where ranks share it."""

import math
from collections import Counter
from collections.abc import Iterator

from omnigrpo.core.families.family import Family
from omnigrpo.core.hardware import GIB
from omnigrpo.core.hub.tensors import BUCKET_BYTES
from omnigrpo.core.layers.coverage import quantised_weight_bytes
from omnigrpo.core.layers.spec import FP32
from omnigrpo.core.planning.activations import activation_bytes
from omnigrpo.core.planning.engines import CUDA_GIB, engine_memory
from omnigrpo.core.planning.parameters import held_bytes, largest_saved, value_bytes
from omnigrpo.core.planning.workload import Workload, fullest_row
from omnigrpo.core.recipes.recipe import Recipe

type Phase = dict[str, float]  # by what takes the memory
type Phases = dict[str, Phase]

ALLOCATOR_SLACK = 0.05  # an allowance for what torch reserves but cannot use
REFIT_BUCKETS = 4  # gathered, packed, received and loaded
TRAINER_PHASES = ("load", "train", "save")


def total(phase: Phase) -> float:
    return sum(phase.values())


def in_tensors(phase: Phase) -> float:
    """Return a phase's total without the allowances, as torch's own counter would show it."""
    return total(phase) - phase.get("slack", 0) - phase["cuda"]


def gpu_phases(recipe: Recipe, model: Family, workload: Workload, gpu_gib: float | None) -> Phases:
    """Estimate each phase. Unless it is colocated, `generate` is on other GPUs than the rest."""
    stages = [trainer_phases(recipe, model, workload, stage) for stage in range(recipe.train.parallel.pp)]
    phases = {name: max((stage[name] for stage in stages), key=total) for name in stages[0]}
    generation, engine = recipe.generation, engine_memory(recipe, model, gpu_gib)
    # vLLM takes its share as one block.
    generate = {"engine": total(engine.parts)} if generation.chosen_engine == "vllm" else engine.parts
    processes = 1
    if generation.shares_weights:
        del phases["refit"]
        # The trainer's state leaves for the host only if the cache needs its room.
        state = {name: phases["train"][name] for name in ("gradients", "optimizer")}
        if gpu_gib and total(generate) + total(state) + CUDA_GIB <= gpu_gib:
            generate = generate | state
    elif generation.colocated:
        phases["refit"]["engine"] = engine.weights  # its cache comes back later
        processes = 2  # a sleeping engine keeps its CUDA context
    elif generation.chosen_engine == "vllm":  # the other's working memory is free during a refit
        generate["buckets"] = phases["refit"]["buckets"]
    phases["generate"] = generate
    return {name: phase | {"cuda": processes * CUDA_GIB} for name, phase in phases.items()}


def trainer_phases(recipe: Recipe, model: Family, workload: Workload, stage: int = 0) -> Phases:
    train, size = recipe.train, value_bytes(recipe.train)
    held = held_bytes(model, train, recipe.trainer_ranks, stage)
    loaded = {"weights": held.weights, "gradients": held.gradients}
    ready = loaded | {"optimizer": 0 if train.offload_optimizer else held.optimizer}
    largest = size * model.largest_tensor_size
    passes = {"activations": activation_bytes(model, train, fullest_row(recipe, workload), stage)}
    layers = model.language.stage_range(stage, train.parallel.pp)
    if quantised := quantised_weight_bytes(model.language, train, layers):
        passes["quantised"] = quantised
    phases = {
        # Weights move into Megatron's buffer, and it then makes masters.
        "load": loaded | {"scratch": max(held.trained_weights, held.masters)},
        "train": ready | passes,
        # One tensor's state at a time is made whole, in fp32, from two more of its size.
        "save": ready | {"scratch": 3 * FP32 * largest_saved(model, train)},
        "refit": ({"weights": held.weights} if recipe.generation.colocated else ready)
        | {"buckets": REFIT_BUCKETS * max(BUCKET_BYTES, largest)},
    }
    return {
        name: {part: size / GIB for part, size in (phase | {"slack": ALLOCATOR_SLACK * total(phase)}).items()}
        for name, phase in phases.items()
    }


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
    """Refuse ranks whose tensors do not fit. The allowances are for full-size ranks, so they are left out."""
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
