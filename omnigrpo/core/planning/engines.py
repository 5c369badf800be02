"""What a generation engine holds on each of its GPUs, in GiB."""

import math
from dataclasses import dataclass

from omnigrpo.core.generation.megatron.sizes import MOST_SEQUENCES, WORKING_BYTES, CacheSizes
from omnigrpo.core.generation.vllm.sizes import SHARED_GPU_LIMITS, BatchLimits, cache_blocks, default_limits
from omnigrpo.core.hardware import GIB
from omnigrpo.core.planning.activations import layer_values
from omnigrpo.core.planning.dimensions import Dimensions
from omnigrpo.core.planning.parameters import FP32, rank_blocks, stage_layers, value_bytes, whole_model
from omnigrpo.core.planning.workload import usual_workload
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.train import ParallelSettings

CUDA_GIB = 2.8  # one process's context and NCCL, as a lone trainer took on an H100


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


def vllm_limits(recipe: Recipe, gpu_gib: float | None) -> BatchLimits:
    cluster = recipe.cluster
    return SHARED_GPU_LIMITS if cluster.share_gpus else default_limits(cluster.gpu, gpu_gib)


def _vllm(recipe: Recipe, model: Dimensions, gpu_gib: float | None) -> EngineMemory:
    """Its share holds the weights too, and cache fills the rest. On a shared GPU it is all cache."""
    shape, tp, size = model.language, recipe.generation.tp, value_bytes(recipe.train)
    weights, limits = size * whole_model(model) / tp / GIB, vllm_limits(recipe, gpu_gib)
    layer = max(layer_values(shape, kind, ParallelSettings()).kept for kind in set(shape.pattern))
    # One layer of a full batch, and the sampler's fp32 logits and logprobs.
    working = (size * limits.tokens * layer + 2 * FP32 * limits.sequences * shape.vocab) / GIB
    blocks = cache_blocks(shape, tp, size, recipe.model.context, limits.sequences)
    block = blocks.block_bytes / GIB
    cache = least = blocks.least * block
    if gpu_gib:
        share, cluster = recipe.generation.gpu_memory_fraction * gpu_gib, recipe.cluster
        cache = share / cluster.gpus_per_node if cluster.share_gpus else share - weights - working
    return EngineMemory(
        weights, working, least, cache, cache, max(int(cache / block / blocks.per_sequence), 0)
    )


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
