"""Rotary position embeddings, from positions that the caller gives."""

import torch
from torch import Tensor

from omnigrpo.core.layers.spec import LanguageShape

type Rotation = tuple[Tensor, Tensor]  # cosines and sines


def rotation_at(positions: Tensor, shape: LanguageShape) -> Rotation | None:
    if shape.rope_theta is None:
        return None
    exponents = torch.arange(0, shape.head_dim, 2, device=positions.device) / shape.head_dim
    angles = positions[:, None, None] * (1.0 / shape.rope_theta**exponents)
    return angles.cos(), angles.sin()


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)
