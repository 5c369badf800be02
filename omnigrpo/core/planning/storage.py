"""Estimates host memory on the fullest node and peak disk, in GiB."""

from collections import defaultdict
from collections.abc import Collection

from omnigrpo.core.families.family import Family
from omnigrpo.core.hardware import GIB, GPUS
from omnigrpo.core.layers.spec import FP32
from omnigrpo.core.planning.engines import engine_memory
from omnigrpo.core.planning.memory import trainer_phases
from omnigrpo.core.planning.parameters import (
    Block,
    held_bytes,
    trained_blocks,
    trained_parameters,
    value_bytes,
    whole_model,
)
from omnigrpo.core.planning.placement import Layout
from omnigrpo.core.planning.workload import Workload
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.train import NEWEST_SAVES, TrainSettings
from omnigrpo.core.rollouts.engines.vllm.sizes import pinning_waste

PROCESS_GIB = {"gpu": 3.0, "cpu": 0.5}  # an allowance for Python and the libraries
STORED_BYTES = 2  # a parameter of a released model


def host_memory(recipe: Recipe, model: Family, workload: Workload, layout: Layout) -> float:
    """Return the fullest node's host memory during training."""
    on_gpus = bool(recipe.cluster.gpus_per_node)
    process = PROCESS_GIB["gpu" if on_gpus else "cpu"]
    stages = recipe.train.parallel.pp
    by_stage = [process + _rank_on_host(recipe, model, workload, stage) for stage in range(stages)]
    engine = _engine_on_host(recipe, model)
    nodes: dict[str, float] = defaultdict(float)
    for rank, place in enumerate(layout.trainer.places):
        nodes[place.node.id] += by_stage[rank * stages // recipe.trainer_ranks]
        nodes[place.node.id] += _save_in_waiting(recipe, model, rank)
    for place in (place for replica in layout.replicas for place in replica.places):
        nodes[place.node.id] += process + engine
    return max(nodes.values())


def _engine_on_host(recipe: Recipe, model: Family) -> float:
    generation, weights = recipe.generation, engine_memory(recipe, model, None).weights
    if not recipe.cluster.gpus_per_node:
        return weights + generation.cpu_cache_gib
    # Only a colocated vLLM sleeps: the other engine has no rank of its own there.
    return generation.colocated * (
        weights + pinning_waste(model.language, generation.tp, value_bytes(recipe.train)) / GIB
    )


def _rank_on_host(recipe: Recipe, model: Family, workload: Workload, stage: int) -> float:
    train, generation = recipe.train, recipe.generation
    held = held_bytes(model, train, recipe.trainer_ranks, stage)
    reference = bool(train.loss.kl) * held.trained_weights
    if not recipe.cluster.gpus_per_node:
        parts = trainer_phases(recipe, model, workload, stage)["train"]
        passes = parts["activations"] + parts.get("quantised", 0)
        cache = generation.shares_weights * generation.cpu_cache_gib
        return max(passes, cache) + (reference + held.weights + held.gradients + held.optimizer) / GIB
    offloaded = (generation.colocated or train.offload_optimizer) * held.optimizer
    offloaded += (generation.colocated and not generation.shares_weights) * held.weights
    return (reference + offloaded) / GIB + _swapped_cache(recipe, model)


def _swapped_cache(recipe: Recipe, model: Family) -> float:
    """Return what carried-over rollouts take on the host while their GPU trains."""
    generation, cluster = recipe.generation, recipe.cluster
    if not (generation.shares_weights and generation.carry_over_steps):
        return 0
    gpu_gib = cluster.gpu_memory_gib or (GPUS[cluster.gpu].memory_gib if cluster.gpu else None)
    # Torch rounds each tensor's last piece up to a power of two, and keeps freed ones.
    return 1.5 * engine_memory(recipe, model, gpu_gib).swapped


def _save_in_waiting(recipe: Recipe, model: Family, rank: int) -> float:
    """Return a background save's copies: a tensor's first holder keeps it and its state on the host."""
    train, parallel = recipe.train, recipe.train.parallel
    stage, place = divmod(rank, recipe.trainer_ranks // parallel.pp)

    def is_first(block: Block) -> bool:
        is_sharded = block.part == "language_model"
        return place < (parallel.ep if block.are_experts else parallel.tp if is_sharded else 1)

    copied = sum(block.count for block in trained_blocks(model, train, parallel, stage) if is_first(block))
    return train.checkpoints.background * copied * (value_bytes(train) + _saved_state(train)) / GIB


def _saved_state(train: TrainSettings) -> int:
    """Return the bytes saved for each parameter: Adam's moments and the master weight, always in fp32."""
    return FP32 * (2 + (value_bytes(train) < FP32))


def save_size(recipe: Recipe, model: Family) -> float:
    train, trained = recipe.train, trained_parameters(model, recipe.train)
    weights = value_bytes(train) * trained / GIB if train.lora else _trained_model(recipe, model)
    return weights + _saved_state(train) * trained / GIB


def disk(recipe: Recipe, model: Family, stages: Collection[str]) -> dict[str, float]:
    """Return the most that these stages keep under OMNIGRPO_HOME, without the data, whose size is unknown."""
    copy = STORED_BYTES * (whole_model(model) + model.unused_parameters) / GIB
    sizes = {
        "convert": copy,
        "train": most_saves(recipe.train) * save_size(recipe, model) + _trained_model(recipe, model),
        "export": (1 + ("evaluate" in stages)) * copy,  # the baseline may need one too
        "publish": (not recipe.publish.uri) * copy,
    }
    return {stage: size for stage, size in sizes.items() if stage in stages}


def most_saves(train: TrainSettings) -> int:
    every, best = train.checkpoints.every, train.checkpoints.keep_best
    between = min(every, train.validation.every) if best else every
    due = -(-train.steps // every) + (train.steps // train.validation.every if best else 0)
    # Frequent saves keep two more for the watchdog. The next is written before any is removed.
    return min(due, NEWEST_SAVES + 2 * (between < train.watchdog.patience) + best + 1)


def _trained_model(recipe: Recipe, model: Family) -> float:
    train = recipe.train
    added = (value_bytes(train) - (0 if train.lora else STORED_BYTES)) * trained_parameters(model, train)
    return (STORED_BYTES * (whole_model(model) + model.unused_parameters) + added) / GIB
