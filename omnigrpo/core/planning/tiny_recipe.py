"""A recipe in small: its family and its layout, with a model that loads in a moment."""

import math
from typing import Any

from omnigrpo.core.families.random_configs import random_config
from omnigrpo.core.layers.spec import LanguageShape
from omnigrpo.core.planning.dimensions import Dimensions, Vision
from omnigrpo.core.precision.formats import FORMATS
from omnigrpo.core.recipes.changes import Changes, changed
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.train import LigerSettings

_TINY = {"Nemotron Omni": "tiny-omni", "Nemotron-H": "tiny-nemotron-h", "SmolVLM": "tiny-smolvlm"}
_WIDTHS = {"vocab_size", "intermediate_size", "moe_intermediate_size", "moe_shared_expert_intermediate_size"}
_ALIGNMENT = 32  # of each rank's part of a width, which GPU kernels want
_VOCAB_ALIGNMENT = 128  # the most that Megatron or vLLM pads each rank's part of the vocabulary to
_LEAST_VOCAB = 4096
_MOST_FOR_TWO_REPLICAS = 4  # ranks in a replica, on one machine

type Config = dict[str, Any]


def shrunken_config(recipe: Recipe, model: Dimensions) -> Config:
    """Return the config of a model with few layers and experts, and the real one's heads and groups.

    For GPUs it has the real widths too, as their kernels and compilers pad and align by those.
    """
    config, shape, parallel = random_config(_TINY[model.family]), model.language, recipe.train.parallel
    text, shards = config.get("text_config", config), math.lcm(parallel.tp, recipe.generation.tp)
    text |= {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads}
    is_quantised = recipe.train.precision in FORMATS  # but for the first layer and the last
    if "hybrid_override_pattern" in text:
        kinds = "".join(dict.fromkeys(shape.pattern))
        pattern = kinds * -(-parallel.pp // len(kinds))
        text["hybrid_override_pattern"] = kinds[-1] + pattern + kinds[0] if is_quantised else pattern
        text["n_routed_experts"] = math.lcm(text["n_routed_experts"], parallel.ep, recipe.generation.ep)
        if shape.mamba:
            text |= {"mamba_num_heads": shape.mamba.heads, "n_groups": shape.mamba.groups}
    else:
        text["num_hidden_layers"] = max(text["num_hidden_layers"] + is_quantised, parallel.pp)
        config["tie_word_embeddings"] = shape.tied_head
    if recipe.cluster.gpus_per_node:
        text |= _real_widths(shape, shards, text.get("n_routed_experts", 0))
        return config | (_real_tower(model.vision) if model.vision else {})
    for key in text.keys() & _WIDTHS:
        text[key] += -text[key] % (_ALIGNMENT * shards)
    if model.vision and model.vision.tower.tile_patches:
        width = _ALIGNMENT * 2 * recipe.generation.tp
        config["vision_config"] |= {"hidden_size": width, "intermediate_size": 2 * width}
        config["vision_config"]["num_attention_heads"] = width // _ALIGNMENT
    return config


def _real_widths(shape: LanguageShape, shards: int, experts: int) -> Config:
    """The vocabulary is cut by a multiple of its padding, so that it is padded as the real one is."""
    surplus, step = max(shape.vocab - _LEAST_VOCAB, 0), _VOCAB_ALIGNMENT * shards
    widths = {
        "hidden_size": shape.hidden,
        "head_dim": shape.head_dim,
        "intermediate_size": shape.mlp_width,
        "vocab_size": shape.vocab - surplus // step * step,
    }
    if mamba := shape.mamba:
        widths |= {"mamba_head_dim": mamba.head_dim, "ssm_state_size": mamba.state_dim, "chunk_size": 128}
    if moe := shape.moe:
        widths |= {
            "moe_intermediate_size": moe.width,
            "moe_shared_expert_intermediate_size": moe.shared_width,
            "num_experts_per_tok": moe.top_k,
            "n_routed_experts": experts * math.ceil(2 * moe.top_k / experts),  # the router must choose
        }
    return widths


def _real_tower(vision: Vision) -> Config:
    tower = vision.tower
    sizes = {"hidden_size": tower.width, "num_attention_heads": vision.heads, "num_hidden_layers": 2}
    if not tower.tile_patches:
        return {
            "vision_config": sizes | {"mlp_ratio": tower.mlp_width / tower.width},
            "vision_hidden_size": tower.width,
            "projector_hidden_size": tower.projector[0],
        }
    patch = math.isqrt(tower.patch_inputs // 3)
    tile = {"patch_size": patch, "image_size": patch * math.isqrt(tower.tile_patches)}
    return {
        "vision_config": sizes | tile | {"intermediate_size": tower.mlp_width},
        "scale_factor": math.isqrt(tower.patches_per_token),
    }


def shrunken_recipe(recipe: Recipe, hidden: int = 128) -> Recipe:
    """Whatever chooses a code path stays. One update must move the model far, and none may be refused."""
    train, generation = recipe.train, recipe.generation
    return changed(
        recipe,
        {
            "model.context": 512,
            "model.split_images": False,
            "generation.max_new_tokens": 16,
            "generation.cpu_cache_gib": 0.2,
            # A share of the real size would be millions of this model's cache blocks.
            "generation.gpu_memory_fraction": min(generation.gpu_memory_fraction, 0.1),
            "train.group_size": 4,
            "train.updates_per_step": 1,
            "train.row_tokens": 128,
            "train.freeze": tuple(part for part in train.freeze if part != "language_model"),
            "train.loss.mask_truncated": False,
            "train.optimizer.lr": 1.28 / hidden,  # a step moves a wider layer's sums further
            "train.optimizer.warmup_steps": 0,
            "train.mismatch.limit": 1e30,
        },
    )


def on_this_machines_cpus(recipe: Recipe) -> Recipe:
    """Training keeps its tp, pp, cp and ep. Data parallelism and the engine's fall to two at most."""
    generation = recipe.generation
    changes: Changes = {
        "cluster": ClusterSettings(cpu_ranks=_fewest_ranks(recipe), wait_seconds=recipe.cluster.wait_seconds),
        "generation.tp": generation.tp if generation.tp % 2 else 2,
        "generation.ep": generation.ep if generation.ep % 2 else 2,
        "train.liger": LigerSettings(),
    }
    changes |= {"train.precision": "fp32"} if recipe.cluster.gpus_per_node else {}
    return changed(_without_nvlink(recipe), changes)


def on_one_gpu(recipe: Recipe) -> Recipe:
    """Training and the engine keep their layouts and precision. Data parallelism falls to two at most."""
    recipe, ranks = _without_nvlink(recipe), _fewest_ranks(recipe)
    generation = recipe.generation
    if generation.colocated and not generation.shares_weights:
        ranks = math.lcm(ranks, generation.replica_size)
    gpus, wait = ranks + generation.own_devices, recipe.cluster.wait_seconds
    return changed(
        recipe, {"cluster": ClusterSettings(gpus_per_node=gpus, share_gpus=True, wait_seconds=wait)}
    )


def _fewest_ranks(recipe: Recipe) -> int:
    parallel = recipe.train.parallel
    ranks = math.lcm(parallel.ranks_per_replica, parallel.ep * parallel.pp)
    return 2 * ranks if ranks <= _MOST_FOR_TWO_REPLICAS and recipe.trainer_ranks >= 2 * ranks else ranks


def _without_nvlink(recipe: Recipe) -> Recipe:
    """With two replicas of the engine at most, and the dispatchers that need no NVLink."""
    replicas = min(recipe.generation.replicas, 2)
    return changed(
        recipe,
        {"generation.replicas": replicas, "generation.dispatcher": "nccl", "train.dispatcher": "alltoall"},
    )
