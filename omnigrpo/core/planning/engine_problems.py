"""Whether a generation engine can do as the recipe asks, in training and in evaluation."""

from collections.abc import Iterator

from omnigrpo.core.models.language import MLP
from omnigrpo.core.models.layout import shape_problems
from omnigrpo.core.planning.dimensions import Dimensions
from omnigrpo.core.planning.engines import CUDA_GIB, as_evaluated, engine_memory, vllm_limits
from omnigrpo.core.recipes.recipe import Recipe

VLLM_TEMPERATURES = 0.01, 2.0  # it raises a lower one to the first, and fails on a higher one


def engine_problems(recipe: Recipe, model: Dimensions, gpu_gib: float | None) -> list[str]:
    if recipe.generation.chosen_engine == "vllm":
        return [*_vllm_layout(recipe, model), *(_vllm_memory(recipe, model, gpu_gib) if gpu_gib else ())]
    return _megatron_layout(recipe, model) or list(_megatron_memory(recipe, model, gpu_gib))


def evaluation_problems(recipe: Recipe, model: Dimensions, gpu_gib: float | None) -> list[str]:
    evaluated, generation = as_evaluated(recipe), recipe.generation
    tp, ep = evaluated.generation.tp, evaluated.generation.ep
    if (engine := evaluated.generation.chosen_engine) != generation.chosen_engine:
        why = f"Evaluation uses {engine} (evaluate.engine), with a tp of {tp}. "
    elif evaluated.generation.replica_size < generation.replica_size:
        why = f"Evaluation has one node, and so a tp of {tp}{f' and an ep of {ep}' * (ep > 1)}. "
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


def _vllm_layout(recipe: Recipe, model: Dimensions) -> Iterator[str]:
    shape, tp = model.language, recipe.generation.tp
    counts = {"the attention heads": shape.heads}
    if tp % shape.kv_heads:  # more ranks than KV heads each take a copy
        counts["the KV heads"] = shape.kv_heads
    if MLP in shape.pattern:
        counts["the MLP's width"] = shape.mlp_width
    if shape.mamba:
        counts["the Mamba heads"] = shape.mamba.heads
        if shape.mamba.groups > 1:
            counts["the Mamba groups"] = shape.mamba.groups
    if shape.moe:
        counts["an expert's width"] = shape.moe.width
    if uneven := [f"{name} ({count})" for name, count in counts.items() if count % tp]:
        yield f"generation.tp ({tp}) must divide {', '.join(uneven)}. Change it."


def _vllm_memory(recipe: Recipe, model: Dimensions, gpu_gib: float) -> Iterator[str]:
    memory = engine_memory(recipe, model, gpu_gib)
    if memory.least_cache > memory.allowed_cache:
        fixed, sequences = memory.weights + memory.working, vllm_limits(recipe, gpu_gib).sequences
        held = f"a Mamba block for each of {sequences} sequences" if model.language.mamba else "one sequence"
        yield (
            f"vLLM needs {fixed + memory.least_cache:.1f} GiB on each GPU for the weights and a cache of "
            f"{memory.least_cache:.3g} GiB ({held}), and its share is {fixed + memory.allowed_cache:.1f}. "
            "Raise generation.gpu_memory_fraction or generation.tp."
        )


def _megatron_layout(recipe: Recipe, model: Dimensions) -> list[str]:
    generation = recipe.generation
    if generation.shares_weights:
        return []
    return [
        f"{model.family} cannot sample in this layout: {problem}. Change generation.tp or generation.ep."
        for problem in shape_problems(model.language, generation.parallel, generation.replica_size, True)
    ]


def _megatron_memory(recipe: Recipe, model: Dimensions, gpu_gib: float | None) -> Iterator[str]:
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
