"""Searches for the cheapest change of execution keys that makes a recipe fit. Or else it tries LoRA."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import product
from operator import attrgetter

from omnigrpo.core.families.family import Family
from omnigrpo.core.hardware import Gpu
from omnigrpo.core.planning.capabilities import engine_may_cross_nodes, link_problems, tp_crosses_nodes
from omnigrpo.core.planning.engines import engine_problems, evaluation_problems
from omnigrpo.core.planning.memory import TRAINER_PHASES, gpu_phases, total
from omnigrpo.core.planning.problems import fit_problems, layout_problems
from omnigrpo.core.planning.workload import usual_workload
from omnigrpo.core.recipes.changes import Changes, as_overrides, changed, differing
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.train import LoraSettings

MORE_NODES = (1, 2, 4, 8, 16)  # multiples of cluster.nodes to try
_DEGREES = {"tp": (1, 2, 3, 4, 8), "pp": (1, 2, 4, 8), "ep": (1, 2, 4, 8, 16, 32, 64, 128)}
_ENGINE_TPS = (*_DEGREES["tp"], 16, 32)
_MOST_STAGES = 16
_LORA_RATE_FACTOR = 10  # adapters need a higher learning rate than full training
_FRACTIONS = (0.8, 0.7, 0.6, 0.5, 0.4, 0.3)
# Roughly how much changing each key slows a run. Other keys cost 1.
_COSTS = {"train.recompute": 2, "train.offload_optimizer": 3, "train.parallel.pp": 4, "train.row_tokens": 1.5}


def suggest(
    recipe: Recipe,
    model: Family,
    gpu_gib: float | None,
    is_possible: Callable[[Recipe], bool],
    gpu: Gpu | None = None,
) -> list[str]:
    """Return `--set` overrides that fit on the fewest nodes, with the trainer's TP inside each node.

    `is_possible` says whether a recipe's `cluster` section can be met.
    """
    for times in MORE_NODES if gpu_gib else (1,):
        nodes = {"cluster.nodes": recipe.cluster.nodes * times}
        larger = changed(recipe, nodes)
        if is_possible(larger) and (changes := _cheapest(larger, model, gpu_gib, gpu)) is not None:
            return as_overrides(differing(recipe, nodes) | changes)
    return []


def suggest_lora(recipe: Recipe, model: Family, gpu_gib: float | None, gpu: Gpu | None = None) -> list[str]:
    """Return `--set` overrides under which LoRA fits on the recipe's own GPUs, where full training cannot."""
    lora = LoraSettings()
    if recipe.train.lora or not gpu_gib or lora.parts & {*recipe.train.freeze}:
        return []
    if _cheapest(recipe, model, gpu_gib, gpu) is not None:
        return []
    # The megatron engine needs no copy of the weights.
    for engine in (
        {},
        {"generation.engine": "megatron"},
        {"generation.engine": "megatron", "evaluate.engine": None},
    ):
        changes = _cheapest(changed(recipe, engine | {"train.lora": lora}), model, gpu_gib, gpu)
        if changes is not None:
            rate = float(f"{_LORA_RATE_FACTOR * recipe.train.optimizer.lr:.3g}")
            learning: Changes = {"train.lora.rank": lora.rank, "train.optimizer.lr": rate}
            return as_overrides(learning | differing(recipe, engine) | changes)
    return []


def _cheapest(recipe: Recipe, model: Family, gpu_gib: float | None, gpu: Gpu | None) -> Changes | None:
    engines = _by_cost(recipe, _engines(recipe, model, gpu_gib))
    # Replicas that are not colocated take their GPUs from the trainer, so each size is a search of its own.
    for devices in dict.fromkeys(changed(recipe, engine).generation.own_devices for engine in engines):
        alike = [engine for engine in engines if changed(recipe, engine).generation.own_devices == devices]
        for trainer in _by_cost(recipe, _trainers(changed(recipe, alike[0]), model, gpu_gib)):
            for engine in alike:
                candidate = changed(recipe, trainer | engine)
                if not (any(link_problems(candidate, gpu)) or fit_problems(candidate, model, gpu_gib)):
                    return trainer | engine
    return None


def _engines(recipe: Recipe, model: Family, gpu_gib: float | None) -> Iterator[Changes]:
    generation = recipe.generation
    fractions = (generation.gpu_memory_fraction, *(_FRACTIONS if gpu_gib else ()))
    eps = (generation.ep, *(_DEGREES["ep"] if generation.engine == "megatron" else ()))
    tps = _ENGINE_TPS if recipe.evaluate.across_nodes else _DEGREES["tp"]
    for tp, ep, fraction in product((generation.tp, *tps), eps, fractions):
        if (tp % ep and ep % tp) or (tp_crosses_nodes(recipe, tp) and not engine_may_cross_nodes(recipe)):
            continue
        engine = {"generation.tp": tp, "generation.ep": ep, "generation.gpu_memory_fraction": fraction}
        candidate = changed(recipe, engine)
        if not (engine_problems(candidate, model, gpu_gib) or evaluation_problems(candidate, model, gpu_gib)):
            yield engine


def _trainers(recipe: Recipe, model: Family, gpu_gib: float | None) -> Iterator[Changes]:
    """Yield each parallel layout that can fit, with the cheapest memory savings that make it fit."""
    train = recipe.train
    savers = [
        {"train.recompute": recompute, "train.offload_optimizer": offload, "train.row_tokens": row_tokens}
        for recompute in {train.recompute, True}
        for offload in {train.offload_optimizer, True}
        for row_tokens in {max(train.row_tokens >> halvings, 1) for halvings in range(4)}
    ]
    savers = _by_cost(recipe, savers)
    for layout in _layouts(recipe, model):
        candidate = changed(recipe, layout)
        if _trainer_fits(changed(candidate, savers[-1]), model, gpu_gib):
            yield layout | next(
                own for own in savers if _trainer_fits(changed(candidate, own), model, gpu_gib)
            )


def _layouts(recipe: Recipe, model: Family) -> Iterator[Changes]:
    degrees = _DEGREES | {"cp": (1,)} | ({"tp": (1,)} if recipe.train.liger.cross_entropy else {})
    if recipe.train.parallel.pp > 1:  # stages may be uneven, so a rack of 72 GPUs can have nine
        degrees["pp"] = tuple(it for it in range(1, _MOST_STAGES + 1) if recipe.trainer_ranks % it == 0)
    options = {
        f"train.parallel.{name}": sorted({getattr(recipe.train.parallel, name), *values})
        for name, values in degrees.items()
    }
    for values in product(*options.values()):
        candidate = changed(recipe, layout := dict(zip(options, values, strict=True)))
        is_spread = tp_crosses_nodes(recipe, candidate.train.parallel.tp)
        if candidate.trainer_ranks > 0 and not (is_spread or layout_problems(candidate, model)):
            yield layout


def _trainer_fits(recipe: Recipe, model: Family, gpu_gib: float | None) -> bool:
    if not gpu_gib:
        return True
    phases = gpu_phases(recipe, model, usual_workload(recipe, model), gpu_gib)
    return all(total(phases[name]) <= gpu_gib for name in TRAINER_PHASES)


def _by_cost(recipe: Recipe, options: Iterable[Changes]) -> list[Changes]:
    def cost(changes: Changes) -> float:
        return sum(_COSTS.get(key, 1) * _steps(attrgetter(key)(recipe), new) for key, new in changes.items())

    return sorted((differing(recipe, changes) for changes in options), key=cost)


def _steps(old: float, new: float) -> float:
    return 1 if isinstance(new, bool) else 0.5 + 0.5 * abs(math.log2(new / old))
