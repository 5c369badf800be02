"""What the fullest GPU holds in each phase of a step, in GiB."""

from dataclasses import dataclass

from omnigrpo.core.generation.buckets import BUCKET_BYTES
from omnigrpo.core.hardware import GIB
from omnigrpo.core.models.language import ATTENTION, MAMBA
from omnigrpo.core.planning.activations import activation_bytes, layer_values
from omnigrpo.core.planning.dimensions import Dimensions
from omnigrpo.core.planning.parameters import (
    FP32,
    held_bytes,
    largest_tensor,
    stage_range,
    value_bytes,
    whole_model,
)
from omnigrpo.core.planning.workload import Workload, fullest_row
from omnigrpo.core.precision.coverage import quantised_weight_bytes
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.train import ParallelSettings

type Phase = dict[str, float]  # by what takes the memory
type Phases = dict[str, Phase]

CUDA_GIB = 2.8  # one process's context and NCCL, as a lone trainer took on an H100
ALLOCATOR_SLACK = 0.05  # an allowance for what torch reserves but cannot use
REFIT_BUCKETS = 4  # gathered, packed, received and loaded
ENGINE_BATCH_TOKENS, ENGINE_SEQUENCES = 16384, 1024  # vLLM's defaults on an 80 GB card
TRAINER_PHASES = ("load", "train", "save")


def total(phase: Phase) -> float:
    return sum(phase.values())


def in_tensors(phase: Phase) -> float:
    """Without the allowances: what torch's own counter would show."""
    return total(phase) - phase.get("slack", 0) - phase["cuda"]


def gpu_phases(recipe: Recipe, model: Dimensions, workload: Workload, gpu_gib: float | None) -> Phases:
    """If generation is not colocated, `generate` is on its GPUs and the rest on the trainer's."""
    stages = [trainer_phases(recipe, model, workload, stage) for stage in range(recipe.train.parallel.pp)]
    phases = {name: max((stage[name] for stage in stages), key=total) for name in stages[0]}
    engine = {"engine": engine_share(recipe, model, gpu_gib)}
    if recipe.generation.colocated:
        phases["refit"]["engine"] = engine_needs(recipe, model).weights  # its cache comes back later
    else:
        engine["buckets"] = phases["refit"]["buckets"]
    outside = {"cuda": CUDA_GIB * (1 + recipe.generation.colocated)}  # a sleeper keeps its own
    return {name: phase | outside for name, phase in (phases | {"generate": engine}).items()}


def trainer_phases(recipe: Recipe, model: Dimensions, workload: Workload, stage: int = 0) -> Phases:
    train, size = recipe.train, value_bytes(recipe.train)
    held = held_bytes(model, train, recipe.trainer_ranks, stage)
    loaded = {"weights": held.weights, "gradients": held.gradients}
    ready = loaded | {"optimizer": 0 if train.offload_optimizer else held.optimizer}
    table = size * model.language.vocab * model.language.hidden
    passes = {"activations": activation_bytes(model, train, fullest_row(recipe, workload), stage)}
    layers = stage_range(model.language, stage, train.parallel.pp)
    if quantised := quantised_weight_bytes(model.language, train, layers):
        passes["quantised"] = quantised
    phases = {
        # Weights move into Megatron's buffer, and it then makes masters.
        "load": loaded | {"scratch": max(held.trained_weights, held.masters)},
        "train": ready | passes,
        # One tensor's state at a time is made whole, in fp32, from two more of its size.
        "save": ready | {"scratch": 3 * FP32 * largest_tensor(model, train.parallel)},
        "refit": ({"weights": held.weights} if recipe.generation.colocated else ready)
        | {"buckets": REFIT_BUCKETS * max(BUCKET_BYTES, table)},
    }
    return {
        name: {part: size / GIB for part, size in (phase | {"slack": ALLOCATOR_SLACK * total(phase)}).items()}
        for name, phase in phases.items()
    }


@dataclass(frozen=True)
class EngineNeeds:
    """GiB on each GPU of a replica."""

    weights: float
    working: float
    sequence: float  # the cache of one sequence that fills the context

    @property
    def least(self) -> float:
        return self.weights + self.working + self.sequence

    def sequences(self, share_gib: float) -> int:
        return max(int((share_gib - self.weights - self.working) / self.sequence), 0)


def engine_needs(recipe: Recipe, model: Dimensions) -> EngineNeeds:
    shape, tp, size = model.language, recipe.generation.tp, value_bytes(recipe.train)
    layer = max(layer_values(shape, kind, ParallelSettings()).kept for kind in set(shape.pattern))
    # One layer of a full batch, and the sampler's fp32 logits and logprobs.
    working = size * ENGINE_BATCH_TOKENS * layer + 2 * FP32 * ENGINE_SEQUENCES * shape.vocab
    keys_and_values = 2 * size * max(shape.kv_heads // tp, 1) * shape.head_dim * recipe.model.context
    state = FP32 * shape.mamba.sections["x"] * shape.mamba.state_dim / tp if shape.mamba else 0
    sequence = shape.pattern.count(ATTENTION) * keys_and_values + shape.pattern.count(MAMBA) * state
    return EngineNeeds(size * whole_model(model) / tp / GIB, working / GIB, max(sequence, 1) / GIB)


def engine_share(recipe: Recipe, model: Dimensions, gpu_gib: float | None) -> float:
    """vLLM fills its share with cache. On a GPU of unknown size, count the least that it can do with."""
    return recipe.generation.gpu_memory_fraction * gpu_gib if gpu_gib else engine_needs(recipe, model).least
