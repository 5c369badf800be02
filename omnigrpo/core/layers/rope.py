"""Rotary position embeddings, from positions that the caller gives."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from omnigrpo.core.layers.spec import RopeSpec


class Rope:
    """Rotates one batch's heads. Its layers share the cosines and sines."""

    def __init__(self, positions: Tensor) -> None:
        """`positions` are [tokens], or for M-RoPE with images [tokens, 3]: time, row and column."""
        self._positions = positions
        self._tables: dict[tuple[RopeSpec, int], tuple[Tensor, Tensor]] = {}

    def __call__(self, heads: Tensor, spec: RopeSpec | None) -> Tensor:
        if spec is None:
            return heads
        if (key := (spec, width := int(heads.shape[-1] * spec.share))) not in self._tables:
            exponents = torch.arange(0, width, 2, device=heads.device) / width
            positions = (
                self._positions[:, None] if self._positions.ndim == 1 else self._positions[:, spec.axes]
            )
            angles = positions[:, None] * (1.0 / spec.theta**exponents)
            self._tables[key] = angles.cos(), angles.sin()
        return rotated(heads, *self._tables[key])


def rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate two runs of a head's channels against each other. Any channels after those stay as they are."""
    half = cos.shape[-1]
    first, second, rest = heads.split([half, half, heads.shape[-1] - 2 * half], dim=-1)
    parts = [first * cos - second * sin, second * cos + first * sin, *[rest] * bool(rest.shape[-1])]
    return torch.cat(parts, dim=-1).to(heads.dtype)


def joined_positions(pieces: Sequence[ArrayLike]) -> Tensor:
    """Lay positions end to end. If some are triples, each of the others becomes three equal ones."""
    arrays = [np.asarray(piece, np.int64) for piece in pieces]
    if any(it.ndim > 1 for it in arrays):
        arrays = [it if it.ndim > 1 else it[:, None].repeat(3, axis=1) for it in arrays]
    return torch.from_numpy(np.concatenate(arrays))
