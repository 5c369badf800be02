"""The low-precision formats, and what each asks of shapes and of the GPU. Loads no torch."""

import math
from dataclasses import dataclass

from omnigrpo.core.recipes.train import TrainSettings


@dataclass(frozen=True)
class Format:
    name: str
    alignment: int  # of both sides of a weight's shard
    token_alignment: int  # of the tokens in a product
    value_bytes: float  # with a value's share of its block's scale
    first_generation: str  # of the GPUs that multiply it
    first_capability: int  # that generation's major compute capability
    rounding_tmpe: float  # a TMPE that its rounding alone stays below, in a few random layers
    whole_model_tmpe: float  # the same, as far as it has been measured, in a whole model


FORMATS = {
    format.name: format
    for format in (
        Format("fp8", 16, 16, 1, "Hopper", 9, 1.4, 1.4),
        Format("mxfp8", 32, 32, 1 + 1 / 32, "Blackwell", 10, 1.4, 1.4),
        Format("nvfp4", 32, 128, 1 / 2 + 1 / 16, "Blackwell", 10, 2, 3),
    )
}


def row_multiple(settings: TrainSettings) -> int:
    """Of a row's length: the ranks that share it get equal parts, and their products aligned ones."""
    format, parallel = FORMATS.get(settings.precision), settings.parallel
    return math.lcm(parallel.tp, format.token_alignment if format else 1) * parallel.cp
