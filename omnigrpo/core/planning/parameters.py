"""Counts the parameters that a rank holds, and the bytes that training keeps for each."""

from collections import Counter
from dataclasses import dataclass

from omnigrpo.core.families.family import Family
from omnigrpo.core.layers.spec import FP32
from omnigrpo.core.recipes.train import LoraSettings, ParallelSettings, Part, TrainSettings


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


def adapter_blocks(
    model: Family, lora: LoraSettings | None, parallel: ParallelSettings, stage: int = 0
) -> list[Block]:
    if not lora:
        return []
    blocks = [
        Block(it.part, count * it.adapter_size(lora.rank, parallel), bool(it.experts))
        for layer, count in Counter(model.language.stage_layers(stage, parallel.pp)).items()
        for it in layer.weights
        if it.lora_target in lora.targets
    ]
    of_vision = model.tower.adapter_parameters(lora.rank) if model.tower and stage == 0 else {}
    return blocks + [Block(part, count) for part, count in of_vision.items() if part in lora.targets]


def trained_blocks(
    model: Family, settings: TrainSettings, parallel: ParallelSettings, stage: int = 0
) -> list[Block]:
    weights = [block for block in rank_blocks(model, parallel, stage) if settings.trains_weights(block.part)]
    return weights + adapter_blocks(model, settings.lora, parallel, stage)


def whole_model(model: Family) -> float:
    """Count the weights that the forward pass reads."""
    return sum(block.count for block in rank_blocks(model, ParallelSettings()))


def trained_parameters(model: Family, settings: TrainSettings) -> float:
    return sum(block.count for block in trained_blocks(model, settings, ParallelSettings()))


def held_bytes(model: Family, settings: TrainSettings, ranks: int, stage: int = 0) -> Held:
    parallel, size = settings.parallel, value_bytes(settings)
    blocks = rank_blocks(model, parallel, stage) + adapter_blocks(model, settings.lora, parallel, stage)
    trained = trained_blocks(model, settings, parallel, stage)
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


def largest_saved(model: Family, settings: TrainSettings) -> float:
    """Return the size of one rank's largest tensor: an embedding table, stacked experts, or an adapter."""
    language, parallel = model.language, settings.parallel
    weights = [weight for layer in language.kinds for weight in layer.weights]
    if lora := settings.lora:
        adapted = (it for it in weights if it.lora_target in lora.targets)
        return max((it.adapter_size(lora.rank, parallel) for it in adapted), default=0)
    return max(language.vocab * language.hidden / parallel.tp, *(it.rank_size(parallel) for it in weights))
