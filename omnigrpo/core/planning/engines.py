"""What a generation engine holds on each of its GPUs, in GiB."""

import math
from dataclasses import dataclass

from omnigrpo.core.generation.megatron.sizes import MOST_SEQUENCES, WORKING_BYTES, CacheSizes
from omnigrpo.core.hardware import GIB
from omnigrpo.core.models.language import ATTENTION, MAMBA
from omnigrpo.core.planning.activations import layer_values
from omnigrpo.core.planning.dimensions import Dimensions
from omnigrpo.core.planning.parameters import FP32, rank_blocks, stage_layers, value_bytes, whole_model
from omnigrpo.core.planning.workload import usual_workload
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.train import ParallelSettings

CUDA_GIB = 2.8  # one process's context and NCCL, as a lone trainer took on an H100
VLLM_BATCH_TOKENS, VLLM_SEQUENCES = 16384, 1024  # its defaults on an 80 GB card


@dataclass(frozen=True)
class EngineMemory:
    weights: float  # the trainer's own, where the engine shares them
    working: float
    least_cache: float  # without this much it cannot run
    allowed_cache: float  # what the recipe's share leaves for it
    cache: float  # what it takes
    sequences: int  # that many, at their longest, fill it

    @property
    def parts(self) -> dict[str, float]:
        return {"weights": self.weights, "working": self.working, "cache": self.cache}


def engine_memory(recipe: Recipe, model: Dimensions, gpu_gib: float | None) -> EngineMemory:
    """On a GPU of unknown size, its share is taken to be enough."""
    return (_vllm if recipe.generation.chosen_engine == "vllm" else _megatron)(recipe, model, gpu_gib)


def as_evaluated(recipe: Recipe) -> Recipe:
    """Evaluation's engine has one node and weights of its own, and a row's samples are its group."""
    recipe = recipe.for_evaluation()
    prompts = recipe.evaluate.prompts_per_batch(recipe.generation.max_new_tokens)
    return changed(recipe, {"train.group_size": recipe.evaluate.samples, "train.prompts_per_step": prompts})


def _vllm(recipe: Recipe, model: Dimensions, gpu_gib: float | None) -> EngineMemory:
    """Its share holds the weights too, and cache fills the rest."""
    shape, tp, size = model.language, recipe.generation.tp, value_bytes(recipe.train)
    weights = size * whole_model(model) / tp / GIB
    layer = max(layer_values(shape, kind, ParallelSettings()).kept for kind in set(shape.pattern))
    # One layer of a full batch, and the sampler's fp32 logits and logprobs.
    working = (size * VLLM_BATCH_TOKENS * layer + 2 * FP32 * VLLM_SEQUENCES * shape.vocab) / GIB
    keys_and_values = 2 * size * max(shape.kv_heads // tp, 1) * shape.head_dim * recipe.model.context
    state = FP32 * shape.mamba.sections["x"] * shape.mamba.state_dim / tp if shape.mamba else 0
    sequence = shape.pattern.count(ATTENTION) * keys_and_values + shape.pattern.count(MAMBA) * state
    sequence = max(sequence, 1) / GIB
    cache = recipe.generation.gpu_memory_fraction * gpu_gib - weights - working if gpu_gib else sequence
    return EngineMemory(weights, working, sequence, cache, cache, max(int(cache / sequence), 0))


def _megatron(recipe: Recipe, model: Dimensions, gpu_gib: float | None) -> EngineMemory:
    """Its share bounds only the cache, which holds whole groups: as many as there are, and as fit."""
    train, generation, size = recipe.train, recipe.generation, value_bytes(recipe.train)
    parallel = train.parallel if generation.shares_weights else generation.parallel
    stages, working = range(parallel.pp), WORKING_BYTES / GIB
    weights = size * max(sum(b.count for b in rank_blocks(model, parallel, stage)) for stage in stages) / GIB
    lengths = usual_workload(recipe, model)
    sizes = CacheSizes(
        model.language, parallel.tp, train.group_size, lengths.prompt_tokens, lengths.completion_tokens
    )
    patterns = (stage_layers(model.language, stage, parallel.pp) for stage in stages)
    group = max(1, *(sizes.group_bytes(pattern, size) for pattern in patterns)) / GIB
    if not recipe.cluster.gpus_per_node:
        allowed = free = generation.cpu_cache_gib
    elif gpu_gib:
        allowed, free = generation.gpu_memory_fraction * gpu_gib, gpu_gib - weights - working - CUDA_GIB
    else:
        allowed = free = math.inf
    groups = max(int(min(_groups_at_once(recipe, parallel), allowed / group, free / group)), 1)
    return EngineMemory(weights, working, group, allowed, groups * group, groups * train.group_size)


def _groups_at_once(recipe: Recipe, parallel: ParallelSettings) -> int:
    """A step's groups are dealt out among the copies of the dense layers."""
    train, generation = recipe.train, recipe.generation
    ranks = recipe.trainer_ranks if generation.shares_weights else generation.own_devices
    copies = max(ranks // (parallel.tp * parallel.pp), 1)
    return min(-(-train.prompts_per_step // copies), MOST_SEQUENCES // train.group_size)
