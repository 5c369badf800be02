"""Host memory on the fullest node and peak disk, in GiB."""

from collections import defaultdict
from collections.abc import Collection

from omnigrpo.core.hardware import GIB
from omnigrpo.core.placement.layout import Layout
from omnigrpo.core.planning.dimensions import Dimensions
from omnigrpo.core.planning.memory import engine_needs, trainer_phases
from omnigrpo.core.planning.parameters import FP32, held_bytes, value_bytes, whole_model
from omnigrpo.core.planning.workload import Workload
from omnigrpo.core.recipes.recipe import Recipe

PROCESS_GIB = {"gpu": 3.0, "cpu": 0.5}  # an allowance for Python and the libraries
STORED_BYTES = 2  # a parameter of a released model
NEWEST_SAVES = 2


def host_memory(recipe: Recipe, model: Dimensions, workload: Workload, layout: Layout) -> float:
    """While training."""
    on_gpus = bool(recipe.cluster.gpus_per_node)
    process = PROCESS_GIB["gpu" if on_gpus else "cpu"]
    stages = recipe.train.parallel.pp
    by_stage = [process + _rank_on_host(recipe, model, workload, stage) for stage in range(stages)]
    engine = engine_needs(recipe, model).weights  # a sleeping engine's wait on the host
    engine = engine * recipe.generation.colocated if on_gpus else engine + recipe.generation.cpu_cache_gib
    nodes: dict[str, float] = defaultdict(float)
    for rank, place in enumerate(layout.trainer.places):
        nodes[place.node.id] += by_stage[rank * stages // recipe.trainer_ranks]
    for place in (place for replica in layout.replicas for place in replica.places):
        nodes[place.node.id] += process + engine
    return max(nodes.values())


def parity_memory(recipe: Recipe, model: Dimensions) -> float:
    """What conversion's comparison with transformers asks for, in bf16."""
    return recipe.model.check_parity * 1.1 * STORED_BYTES * (whole_model(model) + model.carried) / GIB


def _rank_on_host(recipe: Recipe, model: Dimensions, workload: Workload, stage: int) -> float:
    train, colocated = recipe.train, recipe.generation.colocated
    held = held_bytes(model, train, recipe.trainer_ranks, stage)
    reference = bool(train.loss.kl) * held.trained_weights
    if not recipe.cluster.gpus_per_node:
        activations = trainer_phases(recipe, model, workload, stage)["train"]["activations"]
        return activations + (reference + held.weights + held.gradients + held.optimizer) / GIB
    offloaded = colocated * held.weights + (colocated or train.offload_optimizer) * held.optimizer
    return (reference + offloaded) / GIB


def save_size(recipe: Recipe, model: Dimensions) -> float:
    """Adam's moments and the master weights are saved in fp32, whatever form they have in memory."""
    trained, size = whole_model(model, recipe.train.freeze), value_bytes(recipe.train)
    return _trained_model(recipe, model) + FP32 * (2 + (size < FP32)) * trained / GIB


def disk(recipe: Recipe, model: Dimensions, stages: Collection[str]) -> dict[str, float]:
    """What these stages leave under OMNIGRPO_HOME at the fullest moment. The data's size is not known."""
    copy = STORED_BYTES * (whole_model(model) + model.carried) / GIB
    train = recipe.train
    due = -(-train.steps // train.checkpoints.every)
    validated = train.steps // train.validation.every if train.checkpoints.keep_best else 0
    # The next save is written before the oldest is removed.
    saves = min(due + validated, NEWEST_SAVES + train.checkpoints.keep_best + 1)
    sizes = {
        "convert": copy,
        "train": saves * save_size(recipe, model) + _trained_model(recipe, model),
        "export": (1 + ("evaluate" in stages)) * copy,  # the baseline may need one too
        "publish": (not recipe.publish.uri) * copy,
    }
    return {stage: size for stage, size in sizes.items() if stage in stages}


def _trained_model(recipe: Recipe, model: Dimensions) -> float:
    wider = (value_bytes(recipe.train) - STORED_BYTES) * whole_model(model, recipe.train.freeze)
    return (STORED_BYTES * (whole_model(model) + model.carried) + wider) / GIB
