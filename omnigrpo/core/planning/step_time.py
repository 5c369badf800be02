"""Estimates a training step's seconds: sampling by its bytes and FLOPs, and the update by its FLOPs."""

from dataclasses import dataclass

from omnigrpo.core.families.family import Family
from omnigrpo.core.groups import Media, Prompt
from omnigrpo.core.hardware import GIB, GPUS, Gpu
from omnigrpo.core.layers.flops import group_flops, language_flops
from omnigrpo.core.planning.engines import engine_memory, engine_ranks, rank_cache_costs
from omnigrpo.core.planning.workload import usual_workload
from omnigrpo.core.recipes.recipe import Recipe

# What the benchmarks in docs/performance.md reach, roughly, of a GPU's limits.
BANDWIDTH_SHARE = 0.85
FLOPS_SHARE = 0.42
SWAP_BYTES_PER_S = 20e9  # between a GPU and pinned host memory
ASSUMED_GPU = GPUS["H100"]


@dataclass(frozen=True)
class Lengths:
    prompt: float  # the mean, in tokens
    completion: float
    longest: float  # of a step's completions


def assumed_lengths(recipe: Recipe, model: Family) -> Lengths:
    usual = usual_workload(recipe, model)
    return Lengths(usual.prompt_tokens, usual.completion_tokens / 2, usual.completion_tokens)


def step_seconds(recipe: Recipe, model: Family, lengths: Lengths, gpu: Gpu = ASSUMED_GPU) -> float:
    """Estimate one step. Communication between ranks, rewards, saves and validation are left out."""
    phases = sampling_seconds(recipe, model, lengths, gpu), update_seconds(recipe, model, lengths, gpu)
    return max(phases) if recipe.generation.overlap else sum(phases)


def sampling_seconds(recipe: Recipe, model: Family, lengths: Lengths, gpu: Gpu) -> float:
    """Every decoding step reads a rank's weights, and every token its sequence's keys, values and states."""
    train, generation = recipe.train, recipe.generation
    parallel, ranks = engine_ranks(recipe)
    memory, costs = engine_memory(recipe, model, gpu.memory_gib), rank_cache_costs(recipe, model)
    groups = train.prompts_per_step / max(ranks // (parallel.tp * parallel.pp), 1)  # of one replica
    tokens = groups * train.group_size * lengths.completion
    steps = tokens / max(memory.sequences, 1)
    if carried := generation.carry_over_steps:
        steps = max(steps, lengths.longest / (carried + 1))
    else:
        steps = max(steps, lengths.completion) + lengths.longest - lengths.completion
    # FP8 experts are read in place of weights that are twice their size.
    weights = memory.weights * GIB - costs.fixed
    context = lengths.prompt / train.group_size + lengths.completion
    cached = costs.slot_traffic + context * costs.page / costs.page_tokens
    reading = (
        parallel.pp * (steps * weights + tokens * cached) / (BANDWIDTH_SHARE * gpu.memory_gb_per_s * 1e9)
    )
    rate = FLOPS_SHARE * gpu.peak_flops() * parallel.tp
    flops = language_flops(model.language, round(lengths.prompt), _completions(recipe, lengths))
    computing = groups * flops / rate
    if not carried:
        return reading + computing
    if generation.chosen_engine == "vllm":  # it prefills the carried-over batches again, each half sampled
        return reading + computing * (1 + carried / 2)
    swapped = memory.swapped * GIB if generation.colocated else 0
    return reading + computing + 2 * swapped / SWAP_BYTES_PER_S


def update_seconds(recipe: Recipe, model: Family, lengths: Lengths, gpu: Gpu) -> float:
    """Count every group as one whose rewards differ."""
    train, completions = recipe.train, _completions(recipe, lengths)
    image_tokens = min(usual_workload(recipe, model).image_tokens, round(lengths.prompt))
    media = (Media("", None, {}, image_tokens),) if image_tokens else ()
    prompt = Prompt("", (0,) * round(lengths.prompt), media)
    flops = group_flops(model.language, model.tower, prompt, completions, train.frozen, bool(train.lora))
    forwards = train.recompute + bool(train.loss.kl) + 1 - 1 / train.updates_per_step  # beyond the needed one
    total = flops + forwards * language_flops(model.language, len(prompt.token_ids), completions)
    return train.prompts_per_step * total / (FLOPS_SHARE * gpu.peak_flops() * max(recipe.trainer_ranks, 1))


def _completions(recipe: Recipe, lengths: Lengths) -> list[int]:
    return [max(round(lengths.completion), 1)] * recipe.train.group_size
