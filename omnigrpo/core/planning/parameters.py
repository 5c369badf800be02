"""Counts the parameters that a rank holds, and the bytes that training keeps for each."""

from collections import Counter
from dataclasses import dataclass

from omnigrpo.core.families.family import Family
from omnigrpo.core.layers.spec import FP32
from omnigrpo.core.recipes.train import ParallelSettings, Part, TrainSettings


@dataclass(frozen=True)
class Block:
    """Parameters of one rank that are frozen and shared out alike."""

    part: Part
    count: float
    are_experts: bool = False


@dataclass(frozen=True)
class Held:
    """Bytes on one rank, from the first update to the last."""

    weights: float
    trained_weights: float
    gradients: float
    optimizer: float
    masters: float  # the fp32 copies that Megatron makes at the start, and that we release


def value_bytes(settings: TrainSettings) -> int:
    return FP32 if settings.precision == "fp32" else 2


def rank_blocks(model: Family, parallel: ParallelSettings, stage: int = 0) -> list[Block]:
    language, first, last = model.language, stage == 0, stage == parallel.pp - 1
    layers = Counter(language.stage_layers(stage, parallel.pp))
    tables = (first or last) if language.tied_head else first + last
    blocks = [
        Block(
            "language_model",
            language.hidden * (tables * language.vocab / parallel.tp + layers.total() + last),
        )
    ]
    for layer, count in layers.items():
        blocks += [Block(it.part, count * it.rank_size(parallel), bool(it.experts)) for it in layer.weights]
    if model.tower and first:
        blocks += [
            Block("tower", model.tower.parameters),
            Block("projector", model.tower.projector_parameters),
        ]
    return blocks


def whole_model(model: Family, frozen: tuple[Part, ...] = ()) -> float:
    """Count the parameters that the forward pass reads, less the frozen ones."""
    return sum(block.count for block in rank_blocks(model, ParallelSettings()) if block.part not in frozen)


def held_bytes(model: Family, settings: TrainSettings, ranks: int, stage: int = 0) -> Held:
    parallel, size = settings.parallel, value_bytes(settings)
    blocks = rank_blocks(model, parallel, stage)
    trained = [block for block in blocks if block.part not in settings.freeze]
    count = sum(block.count for block in trained)
    # The ranks that hold the same parameter each keep a part of its optimizer state.
    owned = sum(
        block.count * parallel.pp * (parallel.ep if block.are_experts else parallel.tp) / ranks
        for block in trained
    )
    has_master = size < FP32
    state = (2 + has_master) * (2 if settings.optimizer.state == "compact" else FP32)
    return Held(
        weights=size * sum(block.count for block in blocks),
        trained_weights=size * count,
        gradients=FP32 * count,
        optimizer=state * owned,
        masters=has_master * FP32 * owned,
    )


def largest_tensor(model: Family, parallel: ParallelSettings) -> float:
    """Return the parameters in one rank's largest tensor: an embedding table, or stacked experts."""
    language = model.language
    weights = (weight.rank_size(parallel) for layer in language.kinds for weight in layer.weights)
    return max(language.vocab * language.hidden / parallel.tp, *weights)
