"""A recipe in small: its family and its layout, with a model that loads in a moment."""

import math
from typing import Any

from omnigrpo.core.models.random_configs import random_config
from omnigrpo.core.planning.dimensions import Dimensions
from omnigrpo.core.precision.formats import FORMATS
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.train import LigerSettings

_TINY = {"Nemotron Omni": "tiny-omni", "Nemotron-H": "tiny-nemotron-h", "SmolVLM": "tiny-smolvlm"}
_WIDTHS = {"vocab_size", "intermediate_size", "moe_intermediate_size", "moe_shared_expert_intermediate_size"}
_ALIGNMENT = 32  # of each rank's part of a width, which GPU kernels want
_MOST_FOR_TWO_REPLICAS = 4  # ranks in a replica, on CPUs


def shrunken_config(recipe: Recipe, model: Dimensions) -> dict[str, Any]:
    """It has the real model's heads and groups, so that ranks share them out in the same way."""
    config, shape, parallel = random_config(_TINY[model.family]), model.language, recipe.train.parallel
    text, shards = config.get("text_config", config), math.lcm(parallel.tp, recipe.generation.tp)
    text |= {"num_attention_heads": shape.heads, "num_key_value_heads": shape.kv_heads}
    for key in text.keys() & _WIDTHS:
        text[key] += -text[key] % (_ALIGNMENT * shards)
    least_copies = 3 if recipe.train.precision in FORMATS else 1  # of each layer: the outer two stay in bf16
    if "hybrid_override_pattern" in text:
        kinds = "".join(dict.fromkeys(shape.pattern))
        copies = max(-(-parallel.pp // len(kinds)), least_copies)
        text["hybrid_override_pattern"] = kinds * copies
        text["n_routed_experts"] = math.lcm(text["n_routed_experts"], parallel.ep, recipe.generation.ep)
        if shape.mamba:
            text |= {"mamba_num_heads": shape.mamba.heads, "n_groups": shape.mamba.groups}
    else:
        text["num_hidden_layers"] = max(text["num_hidden_layers"], parallel.pp, least_copies)
        config["tie_word_embeddings"] = shape.tied_head
        width = _ALIGNMENT * 2 * recipe.generation.tp
        config["vision_config"] |= {"hidden_size": width, "intermediate_size": 2 * width}
        config["vision_config"]["num_attention_heads"] = width // _ALIGNMENT
    return config


def shrunken_recipe(recipe: Recipe) -> Recipe:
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
            "train.optimizer.lr": 1e-2,
            "train.optimizer.warmup_steps": 0,
            "train.mismatch.limit": 1e30,
        },
    )


def on_this_machines_cpus(recipe: Recipe) -> Recipe:
    """Training keeps its tp, pp, cp and ep. Data parallelism and the engine's fall to two at most."""
    parallel, generation = recipe.train.parallel, recipe.generation
    ranks = math.lcm(parallel.ranks_per_replica, parallel.ep * parallel.pp)
    ranks *= 2 if ranks <= _MOST_FOR_TWO_REPLICAS and recipe.trainer_ranks >= 2 * ranks else 1
    changes: dict[str, Any] = {
        "cluster": ClusterSettings(cpu_ranks=ranks, wait_seconds=recipe.cluster.wait_seconds),
        "generation.tp": generation.tp if generation.tp % 2 else 2,
        "generation.ep": generation.ep if generation.ep % 2 else 2,
        "generation.dispatcher": "nccl",
        "generation.replicas": min(generation.replicas, 2),
        "train.liger": LigerSettings(),
        "train.dispatcher": "alltoall",
    }
    return changed(recipe, changes | ({"train.precision": "fp32"} if recipe.cluster.gpus_per_node else {}))
