"""Estimates an engine's memory on each GPU, in GiB, and checks that it can do as the recipe asks."""

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass

from omnigrpo.core.families.family import Family
from omnigrpo.core.hardware import GIB
from omnigrpo.core.layers.spec import FP32, CacheLayout
from omnigrpo.core.planning.activations import layer_activations
from omnigrpo.core.planning.parameters import adapter_blocks, rank_blocks, value_bytes, whole_model
from omnigrpo.core.planning.workload import usual_workload
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.train import ParallelSettings
from omnigrpo.core.rollouts.engines.megatron.sizes import WORKING_BYTES, CacheCosts, GroupSizes
from omnigrpo.core.rollouts.engines.vllm.sizes import (
    SHARED_GPU_LIMITS,
    BatchLimits,
    cache_blocks,
    default_limits,
)

CUDA_GIB = 2.8  # one process's context and NCCL, as a lone trainer took on an H100


@dataclass(frozen=True)
class EngineMemory:
    weights: float  # the trainer's own, where the engine shares them
    working: float
    least_cache: float  # without this much it cannot run
    allowed_cache: float  # what the recipe's share leaves for it
    cache: float  # what it takes
    sequences: int  # that it can run at once
    swapped: float = 0  # what its whole cache takes on the host

    @property
    def parts(self) -> dict[str, float]:
        return {"weights": self.weights, "working": self.working, "cache": self.cache}


def engine_memory(recipe: Recipe, model: Family, gpu_gib: float | None) -> EngineMemory:
    """Estimate the engine's memory. On a GPU of unknown size, its share is taken to be enough."""
    return (_vllm if recipe.generation.chosen_engine == "vllm" else _megatron)(recipe, model, gpu_gib)


def as_evaluated(recipe: Recipe) -> Recipe:
    """Return the recipe as evaluation samples: on one replica, with a row's samples as its group."""
    recipe = recipe.for_evaluation()
    prompts = recipe.evaluate.prompts_per_batch(recipe.generation.max_new_tokens)
    batch = {"train.group_size": recipe.evaluate.samples, "train.prompts_per_step": prompts}
    return changed(recipe, batch | {"train.lora": None})


def vllm_limits(recipe: Recipe, gpu_gib: float | None) -> BatchLimits:
    cluster = recipe.cluster
    return SHARED_GPU_LIMITS if cluster.share_gpus else default_limits(cluster.gpu, gpu_gib)


def _vllm(recipe: Recipe, model: Family, gpu_gib: float | None) -> EngineMemory:
    """vLLM's share holds the weights too, and cache fills the rest. On a shared GPU it is all cache."""
    shape, tp, size = model.language, recipe.generation.tp, value_bytes(recipe.train)
    weights, limits = size * whole_model(model) / tp / GIB, vllm_limits(recipe, gpu_gib)
    layer = max(layer_activations(kind, ParallelSettings()).kept for kind in shape.kinds)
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


def _megatron(recipe: Recipe, model: Family, gpu_gib: float | None) -> EngineMemory:
    """The Megatron engine's share bounds only its slots and pages, and not its FP8 experts."""
    train, generation, size = recipe.train, recipe.generation, value_bytes(recipe.train)
    (parallel, ranks), working = engine_ranks(recipe), WORKING_BYTES / GIB
    blocks = (
        rank_blocks(model, parallel, it) + adapter_blocks(model, train.lora, parallel, it)
        for it in range(parallel.pp)
    )
    weights = size * max(sum(block.count for block in own) for own in blocks) / GIB
    lengths, costs = usual_workload(recipe, model), rank_cache_costs(recipe, model)
    group = GroupSizes(train.group_size, lengths.prompt_tokens, lengths.completion_tokens)
    least, copies = costs.size(costs.for_groups(group)) / GIB, costs.fixed / GIB
    if not recipe.cluster.gpus_per_node:
        allowed = free = copies + generation.cpu_cache_gib
    elif gpu_gib:
        allowed = copies + generation.gpu_memory_fraction * gpu_gib
        free = gpu_gib - weights - working - CUDA_GIB
    else:
        allowed = free = math.inf
    in_flight = train.prompts_per_step * (generation.carry_over_steps + 1) + bool(generation.carry_over_steps)
    own = -(-in_flight // max(ranks // (parallel.tp * parallel.pp), 1))
    capacity = costs.divide(max(min(allowed, free), least) * GIB, group, own)
    cache, swapped = costs.size(capacity) / GIB, costs.swapped_size(capacity) / GIB
    return EngineMemory(weights, working, least, allowed, cache, capacity.slots, swapped)


def engine_ranks(recipe: Recipe) -> tuple[ParallelSettings, int]:
    """Return the layout that samples rollouts, and all its ranks."""
    generation = recipe.generation
    if generation.shares_weights:
        return recipe.train.parallel, recipe.trainer_ranks
    fills_the_gpus = generation.colocated and recipe.cluster.gpus_per_node
    return (
        generation.parallel,
        recipe.trainer_ranks if fills_the_gpus else generation.replicas * generation.replica_size,
    )


def rank_cache_costs(recipe: Recipe, model: Family) -> CacheCosts:
    """Return the costs of the Megatron engine's cache, each on the pipeline stage where it is highest."""
    parallel, size = engine_ranks(recipe)[0], value_bytes(recipe.train)
    layout = CacheLayout(parallel.tp, parallel.ep, recipe.generation.precision == "fp8")
    stages = (model.language.stage_layers(stage, parallel.pp) for stage in range(parallel.pp))
    return CacheCosts(
        *map(max, zip(*(astuple(CacheCosts.of(it, layout, size)) for it in stages), strict=True))
    )


VLLM_TEMPERATURES = 0.01, 2.0  # it raises a lower one to the first, and fails on a higher one


def engine_problems(recipe: Recipe, model: Family, gpu_gib: float | None) -> list[str]:
    if recipe.generation.chosen_engine == "vllm":
        return [*_vllm_layout(recipe, model), *(_vllm_memory(recipe, model, gpu_gib) if gpu_gib else ())]
    return _megatron_layout(recipe, model) or list(_megatron_memory(recipe, model, gpu_gib))


def evaluation_problems(recipe: Recipe, model: Family, gpu_gib: float | None) -> list[str]:
    evaluated, generation = as_evaluated(recipe), recipe.generation
    tp, ep = evaluated.generation.tp, evaluated.generation.ep
    if (engine := evaluated.generation.chosen_engine) != generation.chosen_engine:
        why = f"Evaluation uses {engine} (evaluate.engine), with a tp of {tp}. "
    elif evaluated.generation.replica_size < generation.replica_size:
        degrees = f"a tp of {tp}{f' and an ep of {ep}' * (ep > 1)}"
        why = f"Evaluation has one node unless you set evaluate.across_nodes, and so {degrees}. "
    else:
        why = "Evaluation loads a model of its own. " * generation.shares_weights
    return [why + text for text in engine_problems(evaluated, model, gpu_gib)]


def temperature_problems(recipe: Recipe) -> list[str]:
    lowest, highest = VLLM_TEMPERATURES
    rollouts, evaluation = recipe.generation, recipe.for_evaluation().generation
    uses = [
        ("generation", rollouts.temperature, rollouts, "generation.engine"),
        ("evaluate", recipe.evaluate.temperature, evaluation, recipe.evaluation_engine_key),
    ]
    if recipe.train.validation.every and recipe.evaluate.engine:  # validation samples as rollouts do
        uses.append(("evaluate", recipe.evaluate.temperature, rollouts, "generation.engine"))
    return [
        f"vLLM samples at temperatures from {lowest:g} to {highest:g}, and {section}.temperature is "
        f"{temperature:g}. Change it, or set {key} to megatron."
        for section, temperature, sampler, key in uses
        if sampler.chosen_engine == "vllm" and temperature and not lowest <= temperature <= highest
    ]


def replay_problems(recipe: Recipe, model: Family) -> Iterator[str]:
    """Refuse router replay where vLLM cannot say which experts it chose."""
    if not (
        recipe.replays_routes and model.language.has_experts and recipe.generation.chosen_engine == "vllm"
    ):
        return
    needs = "train.router_replay needs each token's experts"
    remedy = "Set generation.engine to megatron, or train.router_replay to auto."
    if not model.vllm_caches_prefixes:
        yield (
            f"{needs}. vLLM returns them only with its prefix cache, "
            f"which must be off for {model.name}. {remedy}"
        )
    elif not recipe.cluster.gpus_per_node:
        yield f"{needs}, which vLLM returns only on GPUs. {remedy}"
    elif recipe.generation.tp > 1:  # each rank's scheduler asks for them, and only the first has them
        yield f"{needs}, which vLLM returns only with a tp of 1. {remedy}"


def sampling_precision_problems(recipe: Recipe, model: Family) -> Iterator[str]:
    if recipe.generation.precision == "fp8" and not model.language.has_experts:
        yield f"generation.precision rounds only routed experts, and {model.name} has none. Set it to auto."


def _vllm_layout(recipe: Recipe, model: Family) -> Iterator[str]:
    tp = recipe.generation.tp
    counts = {
        name: count for layer in model.language.kinds for name, count in layer.vllm_divisions(tp).items()
    }
    if uneven := [f"{name} ({count})" for name, count in counts.items() if count % tp]:
        yield f"generation.tp ({tp}) must divide {', '.join(uneven)}. Change it."
    in_fp32 = recipe.train.precision == "fp32" and recipe.cluster.gpus_per_node
    if in_fp32 and not all(layer.vllm_takes_fp32 for layer in model.language.kinds):
        yield f"On GPUs, vLLM cannot run {model.name} in fp32. Use bf16, or the megatron engine."


def _vllm_memory(recipe: Recipe, model: Family, gpu_gib: float) -> Iterator[str]:
    memory = engine_memory(recipe, model, gpu_gib)
    if memory.least_cache > memory.allowed_cache:
        fixed, sequences = memory.weights + memory.working, vllm_limits(recipe, gpu_gib).sequences
        held = "one sequence" if model.vllm_caches_prefixes else f"a state for each of {sequences} sequences"
        yield (
            f"vLLM needs {fixed + memory.least_cache:.1f} GiB on each GPU for the weights and a cache of "
            f"{memory.least_cache:.3g} GiB ({held}), and its share is {fixed + memory.allowed_cache:.1f}. "
            "Raise generation.gpu_memory_fraction or generation.tp."
        )


def _megatron_layout(recipe: Recipe, model: Family) -> list[str]:
    generation = recipe.generation
    if generation.shares_weights:
        return []
    return [
        f"{model.name} cannot sample in this layout: {problem}. Change generation.tp or generation.ep."
        for problem in model.language.layout_problems(generation.parallel, generation.replica_size)
    ]


def _megatron_memory(recipe: Recipe, model: Family, gpu_gib: float | None) -> Iterator[str]:
    memory = engine_memory(recipe, model, gpu_gib)
    needed = memory.weights + memory.working + memory.least_cache + CUDA_GIB
    if memory.least_cache > memory.allowed_cache:
        share = "generation.gpu_memory_fraction" if gpu_gib else "generation.cpu_cache_gib"
        yield (
            f"One group needs {memory.least_cache:.3g} GiB of cache, and {share} allows "
            f"{memory.allowed_cache:.3g}. Raise it, or lower generation.max_new_tokens."
        )
    elif gpu_gib and needed > gpu_gib and not recipe.generation.shares_weights:
        yield (
            f"The megatron engine needs {needed:.1f} GiB on each GPU for the weights and one group, and a "
            f"GPU has {gpu_gib:.0f}. Raise generation.ep, which alone divides experts, or generation.tp."
        )
