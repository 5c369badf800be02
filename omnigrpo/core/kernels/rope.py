"""RoPE's rotation, computed in fp32 and returned in the input's precision."""

import torch
from torch import Tensor

from omnigrpo.core.kernels.dispatch import is_fast


def rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate two runs of each head's channels against each other. Any channels after those stay as they are.

    `heads` are [tokens, heads, width], and the others [tokens, 1, a run's width].
    """
    if is_fast(heads):
        from omnigrpo.core.kernels.cuda.rope import fast_rotated

        return fast_rotated(heads, cos, sin)
    return plain_rotated(heads, cos, sin)


def plain_rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    first, second, rest = heads.split([half, half, heads.shape[-1] - 2 * half], dim=-1)
    parts = [first * cos - second * sin, second * cos + first * sin, *[rest] * bool(rest.shape[-1])]
    return torch.cat(parts, dim=-1).to(heads.dtype)
