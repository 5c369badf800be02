"""Which of a model's products a low precision covers, and which it pads. Loads no torch."""

from collections.abc import Iterator
from dataclasses import dataclass

from omnigrpo.core.layers.spec import ATTENTION, MAMBA, MLP, LanguageShape
from omnigrpo.core.precision.formats import FORMATS
from omnigrpo.core.recipes.train import ParallelSettings, TrainSettings


@dataclass(frozen=True)
class Matrix:
    """One rank's shard of a weight."""

    name: str
    rows: int
    columns: int
    count: int = 1

    def padded(self, alignment: int) -> tuple[int, int]:
        return self.rows + -self.rows % alignment, self.columns + -self.columns % alignment


def quantised_layers(shape: LanguageShape) -> range:
    """Places in the pattern: all but the first layer and the last. A Llama's layer takes two."""
    edge = 2 if shape.pattern == (ATTENTION + MLP) * (len(shape.pattern) // 2) else 1
    return range(edge, len(shape.pattern) - edge)


def quantised_weight_bytes(shape: LanguageShape, settings: TrainSettings, layers: range) -> float:
    """What a rank with these layers holds through an update's passes: each weight, and its transpose."""
    if not (format := FORMATS.get(settings.precision)):
        return 0
    matrices = _quantised_matrices(shape, settings.parallel, layers)
    return 2 * format.value_bytes * sum(matrix.count * matrix.rows * matrix.columns for matrix in matrices)


def precision_problems(shape: LanguageShape, settings: TrainSettings) -> list[str]:
    if settings.precision in FORMATS and not quantised_layers(shape):
        return [
            f"{settings.precision} would change nothing, as the first and last layers stay in bf16 "
            "and this model has no others"
        ]
    return []


def precision_notes(shape: LanguageShape, settings: TrainSettings) -> list[str]:
    """What the owner of a low-precision run should know."""
    if not (format := FORMATS.get(settings.precision)):
        return []
    notes = [f"{format.name} is emulated: its rounding, without its speed."] * settings.emulate_precision
    for matrix in dict.fromkeys(_quantised_matrices(shape, settings.parallel, range(len(shape.pattern)))):
        if (padded := matrix.padded(format.alignment)) != (matrix.rows, matrix.columns):
            notes.append(
                f"{matrix.name} is {matrix.rows} x {matrix.columns} on each rank, "
                f"so {format.name} pads it with zeros to {padded[0]} x {padded[1]}."
            )
    return notes


def _quantised_matrices(shape: LanguageShape, parallel: ParallelSettings, layers: range) -> Iterator[Matrix]:
    for layer in quantised_layers(shape):
        if layer in layers:
            yield from _matrices(shape.pattern[layer], shape, parallel)


def _matrices(kind: str, shape: LanguageShape, parallel: ParallelSettings) -> Iterator[Matrix]:
    def pair(owner: str, wide: int, narrow: int, shards: int = parallel.tp, count: int = 1) -> list[Matrix]:
        return [
            Matrix(f"{owner} input projection", wide // shards, shape.hidden, count),
            Matrix(f"{owner} output projection", shape.hidden, narrow // shards, count),
        ]

    if kind == MAMBA and shape.mamba:
        yield from pair("Mamba's", sum(shape.mamba.sections.values()), shape.mamba.sections["x"])
    elif kind == ATTENTION:
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        yield from pair("Attention's", queries + 2 * keys, queries)
    elif kind == MLP:
        yield from pair("The MLP's", shape.mlp_width * (2 if shape.gated_mlp else 1), shape.mlp_width)
    elif moe := shape.moe:
        yield from pair("The shared expert's", moe.shared_width, moe.shared_width)
        yield from pair("An expert's", moe.width, moe.width, shards=1, count=moe.experts // parallel.ep)
