"""Finds what is wrong with a recipe for its model, on any machine. Each problem is a cause and its remedy."""

from collections.abc import Iterator

from omnigrpo.core.data import synthetic
from omnigrpo.core.families.family import Family
from omnigrpo.core.layers.coverage import precision_problems
from omnigrpo.core.planning.engines import engine_problems, replay_problems, sampling_precision_problems
from omnigrpo.core.planning.memory import gpu_phases, total
from omnigrpo.core.planning.parameters import trained_parameters
from omnigrpo.core.planning.workload import limited_tower, usual_workload
from omnigrpo.core.recipes.demand import placement_problems
from omnigrpo.core.recipes.recipe import Recipe

_HIGHEST_RATE = 0.01  # AdamW's first step moves each weight by the rate, and most weights are about this size


def rate_warnings(recipe: Recipe) -> Iterator[str]:
    """Warn of a learning rate that is more likely a typing error than a choice."""
    for key, rate in (("train.optimizer.lr", recipe.train.optimizer.lr), ("sft.lr", recipe.sft.lr)):
        if rate and rate > _HIGHEST_RATE:
            yield f"{key} ({rate:g}) is high enough to ruin a model at once. Usual rates are 1e-6 to 1e-4."


def context_problems(recipe: Recipe, model: Family) -> Iterator[str]:
    context, data, longest = recipe.model.context, recipe.data, model.language.longest_context
    if context > longest:
        yield f"model.context ({context}) is more than the model's {longest} tokens. Lower it."
    yield from model.settings_problems(recipe.model)
    if not (tower := limited_tower(recipe, model)):
        if data.source == synthetic.SOURCE:
            yield f"{model.name} takes no images, and {data.source} has nothing else. Change data.source."
        return
    least = tower.least_tokens
    for key, limit in (("model.context", context), ("data.max_prompt_tokens", data.max_prompt_tokens)):
        if limit and limit <= least and not data.text_only_rows:
            yield f"{key} ({limit}) leaves no room: the smallest image is {least} tokens. Raise it."


def layout_problems(recipe: Recipe, model: Family) -> list[str]:
    ranks = max(recipe.trainer_ranks, 0)
    return [
        f"{model.name} cannot train in this layout: {problem}. Change train.parallel."
        for problem in model.language.layout_problems(recipe.train.parallel, ranks)
    ]


def training_problems(recipe: Recipe, model: Family) -> Iterator[str]:
    """Yield the problems of training that no layout can cure."""
    for problem in precision_problems(model.language, recipe.train):
        yield f"{problem}. Set train.precision to bf16."
    yield from replay_problems(recipe, model)
    yield from sampling_precision_problems(recipe, model)
    if lora := recipe.train.lora:
        yield from model.lora_problems(lora)
    elif not trained_parameters(model, recipe.train):
        yield "train.freeze leaves nothing of this model to train. Take a part out of it."


def memory_problems(recipe: Recipe, model: Family, gpu_gib: float) -> Iterator[str]:
    remedies = _REMEDIES | (_VLLM_REMEDIES if recipe.generation.chosen_engine == "vllm" else {})
    for name, phase in gpu_phases(recipe, model, usual_workload(recipe, model), gpu_gib).items():
        if total(phase) > gpu_gib:
            parts = ", ".join(f"{part} {size:.1f}" for part, size in phase.items() if size >= 0.05)
            yield (
                f"The {name} phase does not fit in GPU memory: it needs {total(phase):.1f} GiB ({parts}), "
                f"and a GPU has {gpu_gib:.0f}. {remedies.get(name, _SPREAD)}"
            )


def fit_problems(recipe: Recipe, model: Family, gpu_gib: float | None) -> list[str]:
    """Return the problems of training that execution settings can cure."""
    trainer = placement_problems(recipe) + layout_problems(recipe, model)
    memory = memory_problems(recipe, model, gpu_gib) if gpu_gib and not trainer else ()
    return [*trainer, *engine_problems(recipe, model, gpu_gib), *memory]


_SPREAD = "Spread the model over more GPUs."
_STATE = "Spread the model over more GPUs, or see train.optimizer.state and train.offload_optimizer."
_REMEDIES = {
    "train": f"{_STATE} Activations shrink with train.recompute and a lower train.row_tokens.",
    "save": _STATE,
}
_VLLM_REMEDIES = {
    "refit": "Raise generation.tp, or spread the model over more GPUs.",
    "generate": "Lower generation.gpu_memory_fraction.",
}
