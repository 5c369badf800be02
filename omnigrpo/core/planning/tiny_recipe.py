"""Shrinks a recipe for a rehearsal: its family and its layout, with a model that loads in a moment."""

import math
from dataclasses import replace
from itertools import batched

from omnigrpo.core.families.family import TINY_VOCAB, Config, Family
from omnigrpo.core.layers.spec import Shrinking
from omnigrpo.core.precision.formats import FORMATS
from omnigrpo.core.recipes.changes import Changes, changed
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.train import LigerSettings

_ALIGNMENT = 32  # of each rank's part of a width, which GPU kernels want
_VOCAB_ALIGNMENT = 128  # the most that Megatron or vLLM pads each rank's part of the vocabulary to
_LEAST_VOCAB = 4096
_MOST_FOR_TWO_REPLICAS = 4  # ranks in a replica, on one machine
_MOST_CPU_RANKS = 8


def shrunken_config(recipe: Recipe, model: Family) -> Config:
    """Return the config of a model with few layers and experts, and the real one's heads and groups.

    For GPUs it has the real widths too, as their kernels and compilers pad and align by those.
    """
    real, parallel, engine = model.language, recipe.train.parallel, recipe.generation
    shards, on_gpus = math.lcm(parallel.tp, engine.tp), bool(recipe.cluster.gpus_per_node)
    to = Shrinking(on_gpus, _ALIGNMENT * shards, math.lcm(parallel.ep, engine.ep))
    kinds = list(dict.fromkeys(batched(real.layers, len(real.names.block))))
    blocks = kinds * -(-max(parallel.pp, 2) // len(kinds))
    if recipe.train.precision in FORMATS:  # which leaves out the first block and the last
        blocks += (2 * kinds)[:2]
    # The vocabulary is cut by a multiple of its padding, so that it is padded as the real one is.
    surplus, step = max(real.vocab - _LEAST_VOCAB, 0), _VOCAB_ALIGNMENT * shards
    vocab = to.width(real.vocab - surplus // step * step, TINY_VOCAB)
    # transformers wants a Llama's heads to divide its width.
    heads = math.lcm(
        _ALIGNMENT, *(layer.megatron_config().get("num_attention_heads", 1) for layer in real.kinds)
    )
    hidden = real.hidden if on_gpus else 128 + -128 % heads
    layers = tuple(layer.shrunken(to) for block in blocks for layer in block)
    small = replace(
        real, layers=layers, hidden=hidden, vocab=vocab, deepstack_blocks=min(real.deepstack_blocks, 1)
    )
    return model.shrunken_config(small, on_gpus, engine.tp)


def shrunken_recipe(recipe: Recipe, hidden: int = 128) -> Recipe:
    """Shrink lengths and batches, but keep what chooses a code path. One update must move the model far."""
    train, generation = recipe.train, recipe.generation
    return changed(
        recipe,
        {
            "model.context": 512,
            "model.split_images": False,
            **dict.fromkeys(("model.min_pixels", "model.max_pixels")),
            **dict.fromkeys(("model.thinking", "model.reasoning_effort")),
            "generation.max_new_tokens": 16,
            "generation.cpu_cache_gib": 0.2,
            # A share of the real size would be millions of this model's cache blocks.
            "generation.gpu_memory_fraction": min(generation.gpu_memory_fraction, 0.1),
            "train.group_size": 4,
            "train.updates_per_step": 1,
            "train.row_tokens": 128,
            "train.freeze": tuple(part for part in train.freeze if part != "language_model"),
            "train.loss.mask_truncated": False,
            # A step moves a wider layer's sums further, and an adapter's by its rank and scale.
            "train.optimizer.lr": 0.5 / (train.lora.rank * train.lora.scale) if train.lora else 1.28 / hidden,
            "train.optimizer.warmup_steps": 0,
            "train.optimizer.schedule": "constant",
            "train.mismatch.limit": 1e30,
        },
    )


def on_this_machines_cpus(recipe: Recipe) -> Recipe:
    """Move a recipe to CPUs. Training keeps each kind of parallelism; dp and the engine's fall to two."""
    while _fewest_ranks(recipe) > _MOST_CPU_RANKS and (fewer := _with_a_degree_halved(recipe)):
        recipe = fewer
    generation = recipe.generation
    changes: Changes = {
        "cluster": ClusterSettings(cpu_ranks=_fewest_ranks(recipe), wait_seconds=recipe.cluster.wait_seconds),
        "generation.tp": generation.tp if generation.tp % 2 else 2,
        "generation.ep": generation.ep if generation.ep % 2 else 2,
        "generation.precision": "fp8" if generation.precision == "fp8" else "auto",
        "train.liger": LigerSettings(),
        "train.router_replay": recipe.train.router_replay and "auto",  # vLLM returns no routes on a CPU
    }
    changes |= {"train.precision": "fp32"} if recipe.cluster.gpus_per_node else {}
    return changed(_without_nvlink(recipe), changes)


def on_one_gpu(recipe: Recipe) -> Recipe:
    """Move a recipe to one GPU, in the same layouts and precision, with a dp of two at most."""
    recipe, ranks = _without_nvlink(recipe), _fewest_ranks(recipe)
    generation = recipe.generation
    if generation.colocated and not generation.shares_weights:
        ranks = math.lcm(ranks, generation.replica_size)
    gpus, wait = ranks + generation.own_devices, recipe.cluster.wait_seconds
    return changed(
        recipe, {"cluster": ClusterSettings(gpus_per_node=gpus, share_gpus=True, wait_seconds=wait)}
    )


def _with_a_degree_halved(recipe: Recipe) -> Recipe | None:
    degrees = {name: it for name, it in recipe.train.parallel if it > 2 and it % 2 == 0}
    largest = max(degrees, key=degrees.__getitem__, default=None)
    return changed(recipe, {f"train.parallel.{largest}": degrees[largest] // 2}) if largest else None


def _fewest_ranks(recipe: Recipe) -> int:
    parallel = recipe.train.parallel
    ranks = math.lcm(parallel.ranks_per_replica, parallel.ep * parallel.pp)
    return 2 * ranks if ranks <= _MOST_FOR_TWO_REPLICAS and recipe.trainer_ranks >= 2 * ranks else ranks


def _without_nvlink(recipe: Recipe) -> Recipe:
    """Keep two replicas of the engine at most, and choose the dispatchers that need no NVLink."""
    replicas = min(recipe.generation.replicas, 2)
    return changed(
        recipe,
        {"generation.replicas": replicas, "generation.dispatcher": "nccl", "train.dispatcher": "alltoall"},
    )
