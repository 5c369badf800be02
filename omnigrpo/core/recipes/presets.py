"""Adapts a shipped recipe to another kind of GPU. Only execution keys change, so it learns the same."""

import math
from collections.abc import Collection

from omnigrpo.core.hardware import GPUS, Gpu
from omnigrpo.core.recipes.changes import Changes, changed, differing
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.recipes.demand import Demand
from omnigrpo.core.recipes.recipe import Recipe

ROOM_FOR_ACTIVATIONS = 1.5  # times the memory that a layout needed with recomputation


def preset(recipe: Recipe, written: ClusterSettings, kept: Collection[str] = ()) -> Changes:
    """Return the changes that move a layout from `written` to `cluster.gpu`, except to the `kept` keys."""
    if not (recipe.cluster.gpu and recipe.cluster.gpus_per_node and written.gpu):
        return {}
    changes: Changes = {}
    for rule in (_fit_the_nodes, _stay_on_nvlink, _use_the_memory):
        wanted = rule(changed(recipe, changes), GPUS[recipe.cluster.gpu], written)
        changes |= {key: value for key, value in wanted.items() if key not in kept}
    return differing(recipe, changes)


def _fit_the_nodes(recipe: Recipe, gpu: Gpu, written: ClusterSettings) -> Changes:
    """Use more nodes if each has fewer GPUs, and keep tensor parallelism inside one node."""
    if written.gpus_per_node <= (most := gpu.gpus_per_node):
        return {}
    return {
        "cluster.nodes": math.ceil(written.nodes * written.gpus_per_node / most),
        "cluster.gpus_per_node": most,
        "train.parallel.tp": min(recipe.train.parallel.tp, most),
        "generation.tp": min(recipe.generation.tp, most),
    }


def _stay_on_nvlink(recipe: Recipe, gpu: Gpu, _: ClusterSettings) -> Changes:
    """Keep ranks that exchange activations in every layer inside one NVLink rack."""
    demand, per_node = Demand(recipe), recipe.cluster.gpus_per_node
    nodes = math.ceil(demand.trainer_span / per_node)
    fits = gpu.is_in_rack and per_node < demand.trainer_span <= gpu.nvlink_domain
    return {"cluster.segment_size": nodes} if fits and demand.trainer_nodes % nodes == 0 else {}


def _use_the_memory(recipe: Recipe, gpu: Gpu, written: ClusterSettings) -> Changes:
    gib = recipe.cluster.gpu_memory_gib or gpu.memory_gib
    is_roomy = written.gpu and gib >= ROOM_FOR_ACTIVATIONS * GPUS[written.gpu].memory_gib
    return {"train.recompute": False} if is_roomy else {}
