"""How many parameters a rank holds, and the bytes that training keeps for each."""

from collections.abc import Iterator
from dataclasses import dataclass

from omnigrpo.core.layers.spec import MAMBA, MLP, MOE, LanguageShape
from omnigrpo.core.planning.dimensions import Dimensions, Vision
from omnigrpo.core.recipes.train import ParallelSettings, Part, TrainSettings

FP32 = 4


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


def stage_range(shape: LanguageShape, stage: int, stages: int) -> range:
    return range(len(shape.pattern) * stage // stages, len(shape.pattern) * (stage + 1) // stages)


def stage_layers(shape: LanguageShape, stage: int, stages: int) -> str:
    places = stage_range(shape, stage, stages)
    return shape.pattern[places.start : places.stop]


def rank_blocks(model: Dimensions, parallel: ParallelSettings, stage: int = 0) -> list[Block]:
    shape, first, last = model.language, stage == 0, stage == parallel.pp - 1
    layers = stage_layers(shape, stage, parallel.pp)
    tables = (first or last) if shape.tied_head else first + last
    sharded = tables * shape.vocab * shape.hidden
    sharded += sum(layers.count(kind) * _sharded_by_tp(shape, kind) for kind in set(layers))
    blocks = [Block("language_model", sharded / parallel.tp + (len(layers) + last) * shape.hidden)]
    if shape.moe:
        experts = layers.count(MOE) * shape.moe.experts
        routed = 2 * experts * shape.moe.width * shape.hidden / parallel.ep
        blocks += [Block("router", experts * shape.hidden), Block("language_model", routed, are_experts=True)]
    return blocks + (list(_vision_blocks(model.vision)) if model.vision and first else [])


def whole_model(model: Dimensions, frozen: tuple[Part, ...] = ()) -> float:
    """The parameters that the forward pass reads, less the frozen ones."""
    return sum(block.count for block in rank_blocks(model, ParallelSettings()) if block.part not in frozen)


def held_bytes(model: Dimensions, settings: TrainSettings, ranks: int, stage: int = 0) -> Held:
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


def largest_tensor(model: Dimensions, parallel: ParallelSettings) -> float:
    """Of one rank, in parameters: an embedding table, or a layer's stacked experts."""
    shape = model.language
    stacked = shape.moe.experts * shape.moe.width / parallel.ep if shape.moe else 0
    return max(shape.vocab / parallel.tp, stacked) * shape.hidden


def _sharded_by_tp(shape: LanguageShape, kind: str) -> int:
    hidden, mamba = shape.hidden, shape.mamba
    if kind == MAMBA and mamba:
        rows = mamba.sections
        convolution = (rows["x"] + rows["B"] + rows["C"]) * (mamba.conv_width + 1)
        return hidden * (sum(rows.values()) + rows["x"]) + convolution + 3 * mamba.heads + rows["x"]
    if kind == MOE and shape.moe:
        return 2 * hidden * shape.moe.shared_width
    if kind == MLP:
        return (2 + shape.gated_mlp) * hidden * shape.mlp_width
    return 2 * hidden * (shape.heads + shape.kv_heads) * shape.head_dim


def _vision_blocks(vision: Vision) -> Iterator[Block]:
    tower, width = vision.tower, vision.tower.width
    layer = width * (4 * width + 2 * tower.mlp_width) + 9 * width + tower.mlp_width  # biases and norms last
    embeddings = width * (tower.patch_inputs + vision.positions + tower.prefix_tokens)
    yield Block("tower", tower.layers * layer + embeddings)
    inputs = (width * tower.patches_per_token, *tower.projector[:-1])
    yield Block("projector", sum(a * b for a, b in zip(inputs, tower.projector, strict=True)))
