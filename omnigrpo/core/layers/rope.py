"""Rotary position embeddings, from positions that the caller gives."""

import torch
from torch import Tensor


class Rope:
    """Rotates one batch's heads. Its layers share the cosines and sines."""

    def __init__(self, positions: Tensor) -> None:
        self._positions = positions
        self._tables: dict[tuple[float, int], tuple[Tensor, Tensor]] = {}

    def __call__(self, heads: Tensor, theta: float | None) -> Tensor:
        if theta is None:
            return heads
        if (key := (theta, width := heads.shape[-1])) not in self._tables:
            exponents = torch.arange(0, width, 2, device=heads.device) / width
            angles = self._positions[:, None, None] * (1.0 / theta**exponents)
            self._tables[key] = angles.cos(), angles.sin()
        (cos, sin), (first, second) = self._tables[key], heads.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)
