"""Checks what a recipe asks of its GPUs besides memory: number formats, dispatchers and NVLink."""

import math
from collections.abc import Iterator

from omnigrpo.core.families.family import Family
from omnigrpo.core.hardware import DEEPEP_NODE, Gpu
from omnigrpo.core.layers.coverage import precision_notes, quantised_layers
from omnigrpo.core.planning.placement import lay_out
from omnigrpo.core.precision.formats import FORMATS
from omnigrpo.core.recipes.changes import as_flags, as_overrides, changed
from omnigrpo.core.recipes.demand import placement_problems
from omnigrpo.core.recipes.presets import preset
from omnigrpo.core.recipes.recipe import Recipe


def hardware_problems(recipe: Recipe, gpu: Gpu | None) -> list[str]:
    """Return what training asks that the GPUs lack. With no `gpu`, only what CPUs lack is judged."""
    return [*_node_problems(recipe, gpu), *_format_problems(recipe, gpu), *_flex_problems(recipe, gpu)]


def hardware_warnings(recipe: Recipe, gpu: Gpu | None) -> Iterator[str]:
    train = recipe.train
    asked: list[str] = [train.precision] * _needs_format(recipe) + [train.dispatcher] * uses_flex(recipe)
    asked += ["nvls"] * (recipe.generation.dispatcher == "nvls")
    if asked and recipe.cluster.gpus_per_node and not gpu:
        yield (
            f"Whether the GPUs can run {' and '.join(asked)} was not judged. Name them in cluster.gpu if it "
            "knows them, or try them with `omnigrpo doctor`."
        )
    degrees = {"train.parallel.tp": train.parallel.tp}
    if not engine_may_cross_nodes(recipe):
        degrees["generation.tp"] = recipe.generation.tp
    spread = [f"{key} ({tp})" for key, tp in degrees.items() if tp_crosses_nodes(recipe, tp)]
    if spread and not (gpu and gpu.is_in_rack):
        yield (
            f"With {' and '.join(spread)}, every layer's sums cross the network, which is slow. "
            f"Choose a divisor of cluster.gpus_per_node ({recipe.cluster.gpus_per_node})."
        )
    if gpu and train.dispatcher == "hybridep" and train.parallel.ep > _nvlink_reach(recipe, gpu):
        yield (
            f"ep ({train.parallel.ep}) leaves an NVLink domain, and HybridEP as our image builds it cannot. "
            "Lower train.parallel.ep, choose another train.dispatcher, or bring a build that has RDMA."
        )


def rounding_warnings(recipe: Recipe) -> Iterator[str]:
    """Warn that a low precision's rounding may stop the training, as the sampler does not share it."""
    if not (format := FORMATS.get(recipe.train.precision)):
        return
    tmpe = format.whole_model_tmpe
    watchdog, mismatch = recipe.train.watchdog.tmpe, recipe.train.mismatch.limit
    cause = f"{format.name}'s rounding can take TMPE to {tmpe:g}"
    if watchdog < tmpe:
        yield (
            f"{cause}, and the watchdog stops at {watchdog:g}. "
            f"If you accept that gap, set train.watchdog.tmpe to {tmpe:g}."
        )
    if mismatch <= tmpe:
        yield (
            f"{cause}, and a run stops if most completions are above {mismatch:g}. "
            f"If you accept that gap, set train.mismatch.limit to {2 * tmpe:g}."
        )


def tp_crosses_nodes(recipe: Recipe, tp: int) -> bool:
    """Whether a tensor-parallel group of this size has GPUs on two nodes."""
    return recipe.cluster.nodes > 1 and recipe.cluster.gpus_per_node % tp > 0


def engine_may_cross_nodes(recipe: Recipe) -> bool:
    """Whether `generation.tp` may span nodes: the user has asked for that, or training does not use it."""
    return recipe.evaluate.across_nodes or recipe.generation.shares_weights


def nvls_problems(recipe: Recipe, gpu: Gpu | None) -> Iterator[str]:
    """Refuse the nvls dispatcher where it cannot run, in training or in evaluation."""
    if recipe.generation.dispatcher == "nvls" and not _may_have_nvls(recipe, gpu):
        yield f"nvls does not run on {_named(gpu)}. Set generation.dispatcher to nccl."


def link_problems(recipe: Recipe, gpu: Gpu | None) -> Iterator[str]:
    """Yield where training's layout takes a dispatcher beyond its reach, which another layout can cure."""
    ep, per_node = recipe.train.parallel.ep, recipe.cluster.gpus_per_node
    has_deepep = recipe.train.dispatcher == "deepep" and not any(_flex_problems(recipe, gpu))
    if has_deepep and ep > max(per_node, 1) and per_node != DEEPEP_NODE:
        yield (
            f"deepep crosses only nodes of {DEEPEP_NODE} GPUs, and ep ({ep}) crosses nodes of {per_node}. "
            "Lower train.parallel.ep, or set train.dispatcher to alltoall."
        )
    has_nvls = recipe.generation.dispatcher == "nvls" and _may_have_nvls(recipe, gpu)
    if has_nvls and not placement_problems(recipe):
        yield from _domain_problems(recipe, gpu)


def uses_flex(recipe: Recipe) -> bool:
    return recipe.train.dispatcher != "alltoall" and recipe.train.parallel.ep > 1


def format_notes(recipe: Recipe, model: Family) -> list[str]:
    """Say what a low precision leaves in bf16, and what it pads."""
    shape, precision = model.language, recipe.train.precision
    if precision not in FORMATS or not quantised_layers(shape):
        return []
    kept = ["the first and last layers", "the embeddings", "the output layer"]
    kept += ["the router"] * shape.has_experts + ["the vision tower and its projector"] * bool(model.tower)
    return [
        f"The layers' projections are in {precision}. Kept in bf16: {', '.join(kept)}.",
        *precision_notes(shape, recipe.train),
        *["LoRA trains faster in bf16."] * bool(recipe.train.lora),
    ]


def routing_notes(recipe: Recipe, model: Family) -> Iterator[str]:
    """Say what the recipe's keys for experts come to, where its file would let one think otherwise."""
    if recipe.train.router_replay == "auto" and model.language.has_experts and not recipe.replays_routes:
        yield "Router replay is off, because `auto` replays only with the megatron engine."
    if uses_flex(recipe) and recipe.cluster.image:
        yield (
            f"{recipe.train.dispatcher} needs DeepEP in cluster.image (docs/clusters.md#dispatchers). "
            "`omnigrpo doctor` checks that."
        )


def _needs_format(recipe: Recipe) -> bool:
    return recipe.train.precision in FORMATS and not recipe.train.emulate_precision


def _may_have_nvls(recipe: Recipe, gpu: Gpu | None) -> bool:
    return gpu.nvls if gpu else bool(recipe.cluster.gpus_per_node)


def _node_problems(recipe: Recipe, gpu: Gpu | None) -> Iterator[str]:
    """Check a node's size, but only in a rack: other GPUs are sold in servers of many sizes."""
    cluster = recipe.cluster
    if gpu and gpu.is_in_rack and cluster.gpus_per_node > gpu.gpus_per_node:
        flags = as_flags(as_overrides(preset(recipe, cluster))) or "a lower cluster.gpus_per_node"
        yield f"A {gpu.name} node has {gpu.gpus_per_node} GPUs, not {cluster.gpus_per_node}. Try {flags}"


def _format_problems(recipe: Recipe, gpu: Gpu | None) -> Iterator[str]:
    precision = recipe.train.precision
    is_lacking = precision not in gpu.formats if gpu else not recipe.cluster.gpus_per_node
    if _needs_format(recipe) and is_lacking:
        native = " or ".join(("bf16", *(gpu.formats if gpu else ())))
        yield (
            f"{precision} needs a {FORMATS[precision].first_generation} GPU or later, not {_named(gpu)}. "
            f"Set train.precision to {native}, or set train.emulate_precision for its rounding alone."
        )
    if gpu and recipe.generation.precision == "fp8" and "fp8" not in gpu.formats:
        yield f"fp8 needs a Hopper GPU or later, not {_named(gpu)}. Set generation.precision to auto."


def _flex_problems(recipe: Recipe, gpu: Gpu | None) -> Iterator[str]:
    if not uses_flex(recipe):
        return
    train, per_node = recipe.train, recipe.cluster.gpus_per_node
    if not per_node or (gpu and train.dispatcher not in gpu.dispatchers):
        usable = " or ".join(gpu.dispatchers if gpu else ["alltoall"])
        yield f"{train.dispatcher} does not run on {_named(gpu)}. Set train.dispatcher to {usable}."
    elif train.precision == "fp32":
        yield f"{train.dispatcher} carries bf16 tokens, not fp32. Change train.dispatcher or train.precision."


def _domain_problems(recipe: Recipe, gpu: Gpu | None) -> Iterator[str]:
    """Check that the ranks that sample together share an NVLink domain."""
    cluster, shares = recipe.cluster, recipe.generation.shares_weights
    layout = lay_out(changed(recipe, {"cluster.segment_size": None, "cluster.strict_topology": False}))
    instances = [layout.trainer] if shares else layout.replicas
    if all(instance.nvls for instance in instances):  # with no domains, each span is inside a node
        return
    span, degrees = instances[0].span, "train.parallel" if shares else "generation.tp and generation.ep"
    cause = f"nvls needs each {span} ranks that sample together in one NVLink domain"
    nodes = math.lcm(span, cluster.gpus_per_node) // cluster.gpus_per_node
    if gpu and nodes * cluster.gpus_per_node > _nvlink_reach(recipe, gpu):
        yield (
            f"{cause}, and on {gpu.name} they leave it. "
            f"Fit {degrees} to {_nvlink_reach(recipe, gpu)} GPUs, or set generation.dispatcher to nccl."
        )
    # Any segment size makes replicas of their own insist on a domain.
    elif not cluster.segment_size or (shares and cluster.segment_size % nodes):
        yield (
            f"{cause}, and nothing holds their {nodes} nodes in one. "
            f"Set cluster.segment_size{f' to {nodes}' * shares}, or generation.dispatcher to nccl."
        )


def _nvlink_reach(recipe: Recipe, gpu: Gpu) -> int:
    """Return the most of this run's GPUs that one NVLink domain can hold."""
    return gpu.nodes_per_domain * recipe.cluster.gpus_per_node


def _named(gpu: Gpu | None) -> str:
    return gpu.name if gpu else "CPUs"
