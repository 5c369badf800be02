"""Rotary position embeddings, from positions that the caller gives."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from omnigrpo.core.kernels.rope import rotated
from omnigrpo.core.layers.spec import RopeSpec


class Rope:
    """Rotates one batch's heads. Its layers share the cosines and sines."""

    def __init__(self, positions: Tensor) -> None:
        """`positions` are [tokens], or for M-RoPE with images [tokens, 3]: time, row and column."""
        self._positions = positions
        self._tables: dict[tuple[RopeSpec, int], tuple[Tensor, Tensor]] = {}

    def __call__(self, heads: Tensor, spec: RopeSpec | None) -> Tensor:
        return rotated(heads, *self.cos_sin(spec, heads.shape[-1])) if spec else heads

    def cos_sin(self, spec: RopeSpec, head_dim: int) -> tuple[Tensor, Tensor]:
        if (key := (spec, width := int(head_dim * spec.share))) not in self._tables:
            positions = (
                self._positions[:, None] if self._positions.ndim == 1 else self._positions[:, spec.axes]
            )
            angles = positions[:, None] * _frequencies(spec, width, positions.device)
            cos, sin = angles.cos(), angles.sin()
            gain = spec.yarn and spec.yarn.attention_factor
            self._tables[key] = (cos * gain, sin * gain) if gain else (cos, sin)
        return self._tables[key]


def _frequencies(spec: RopeSpec, width: int, device: torch.device) -> Tensor:
    channels = torch.arange(0, width, 2, device=device)
    frequencies = 1.0 / spec.theta ** (channels / width)
    if not (yarn := spec.yarn):
        return frequencies
    turns = yarn.beta_fast, yarn.beta_slow
    first, last = (width / 2 * math.log(yarn.context / (it * math.tau), spec.theta) for it in turns)
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    slowed = ((channels / 2 - first) / (last - first or 1e-3)).clamp(0, 1)
    return torch.lerp(frequencies, frequencies / yarn.factor, slowed)


def joined_positions(pieces: Sequence[ArrayLike]) -> Tensor:
    """Lay positions end to end. If some are triples, each of the others becomes three equal ones."""
    arrays = [np.asarray(piece, np.int64) for piece in pieces]
    if any(it.ndim > 1 for it in arrays):
        arrays = [it if it.ndim > 1 else it[:, None].repeat(3, axis=1) for it in arrays]
    return torch.from_numpy(np.concatenate(arrays))
