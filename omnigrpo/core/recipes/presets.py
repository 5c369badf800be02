"""Adapts a shipped recipe to another kind of GPU. Only execution keys change, so it learns the same."""

import math
from collections.abc import Collection

from omnigrpo.core.hardware import DEEPEP_NODE, GPUS, Gpu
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
    for rule in (
        _fit_the_nodes,
        *[_shorten_the_pipeline] * _may_shorten(recipe, written, kept),
        _stay_on_nvlink,
        _choose_the_dispatcher,
        *[_use_the_memory] * ("train.parallel.pp" not in kept),  # fewer stages may need that room
    ):
        wanted = rule(changed(recipe, changes), GPUS[recipe.cluster.gpu], written)
        changes |= {key: value for key, value in wanted.items() if key not in kept}
    return differing(recipe, changes)


def _may_shorten(recipe: Recipe, written: ClusterSettings, kept: Collection[str]) -> bool:
    """Whether the user has asked for fewer GPUs than were written, or has left the layout to us."""
    cluster = recipe.cluster
    if "cluster.nodes" not in kept:
        return not any(key.startswith("train.parallel.") for key in kept)
    assert cluster.gpu
    per_node = min(cluster.gpus_per_node, GPUS[cluster.gpu].gpus_per_node)
    return cluster.nodes * per_node < written.nodes * written.gpus_per_node


def _fit_the_nodes(recipe: Recipe, gpu: Gpu, written: ClusterSettings) -> Changes:
    """Use more nodes if each has fewer GPUs, and keep tensor parallelism inside one node."""
    if written.gpus_per_node <= (most := gpu.gpus_per_node):
        return {}
    engine_tp = recipe.generation.tp
    return {
        "cluster.nodes": math.ceil(written.nodes * written.gpus_per_node / most),
        "cluster.gpus_per_node": most,
        "train.parallel.tp": min(recipe.train.parallel.tp, most),
        "generation.tp": engine_tp if _spans_nodes(recipe, written) else min(engine_tp, most),
    }


def _shorten_the_pipeline(recipe: Recipe, gpu: Gpu, written: ClusterSettings) -> Changes:
    """Halve the stages and the nodes if each GPU has room for twice the layers."""
    pp, nodes = recipe.train.parallel.pp, recipe.cluster.nodes
    if written.nodes % 2 or _room(recipe, gpu, written) < 2:
        return {}
    engine = {"generation.tp": recipe.generation.tp // 2} if _spans_nodes(recipe, written) else {}
    return engine | ({} if pp % 2 else {"train.parallel.pp": pp // 2, "cluster.nodes": nodes // 2})


def _stay_on_nvlink(recipe: Recipe, gpu: Gpu, _: ClusterSettings) -> Changes:
    """Keep ranks that exchange activations in every layer inside one NVLink rack."""
    demand, per_node = Demand(recipe), recipe.cluster.gpus_per_node
    span = max(demand.trainer_span, demand.replica_span * recipe.generation.colocated)
    nodes, fits = math.ceil(span / per_node), gpu.is_in_rack and per_node < span <= gpu.nvlink_domain
    return {"cluster.segment_size": nodes} if fits and demand.trainer_nodes % nodes == 0 else {}


def _choose_the_dispatcher(recipe: Recipe, gpu: Gpu, _: ClusterSettings) -> Changes:
    """Give a recipe that has a flex dispatcher the one that reaches its experts on this GPU."""
    train, cluster = recipe.train, recipe.cluster
    if train.dispatcher == "alltoall":
        return {}
    if gpu.architecture == "Ampere":  # our image with DeepEP does not build for it
        return {"train.dispatcher": "alltoall"}
    nodes_in_reach = min(cluster.segment_size or 1, gpu.nodes_per_domain)
    reaches = {
        "hybridep": train.parallel.ep <= cluster.gpus_per_node * nodes_in_reach,
        "deepep": cluster.gpus_per_node == DEEPEP_NODE,
    }
    usable = (it for it in reaches if reaches[it] and it in gpu.dispatchers and train.precision != "fp32")
    return {"train.dispatcher": next(usable, "alltoall")}


def _use_the_memory(recipe: Recipe, gpu: Gpu, written: ClusterSettings) -> Changes:
    # A pipeline's first stage keeps the activations of a row for each stage.
    is_roomy = _room(recipe, gpu, written) >= ROOM_FOR_ACTIVATIONS and recipe.train.parallel.pp == 1
    return {"train.recompute": False} if is_roomy else {}


def _spans_nodes(recipe: Recipe, written: ClusterSettings) -> bool:
    """Whether the engine's replica is larger than a node, which only the weights' size can justify."""
    return recipe.generation.tp > written.gpus_per_node


def _room(recipe: Recipe, gpu: Gpu, written: ClusterSettings) -> float:
    """Return a GPU's memory, in GPUs of the kind that the recipe was written for."""
    assert written.gpu
    return (recipe.cluster.gpu_memory_gib or gpu.memory_gib) / GPUS[written.gpu].memory_gib
