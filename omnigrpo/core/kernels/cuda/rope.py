"""Rotates heads by their positions, in one pass each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.tiles import load_tile, store_tile

HEADS = 16  # in one program


def fast_rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _Rotation.apply(heads, cos.contiguous(), sin.contiguous())


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _turned(grad, cos, sin, -1), None, None


def _turned(heads: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    heads = heads if heads.stride(2) == 1 else heads.contiguous()
    (tokens, count, width), half, out = heads.shape, cos.shape[-1], heads.new_empty(heads.shape)
    blocks = (triton.next_power_of_2(it) for it in (min(count, HEADS), half, max(width - 2 * half, 1)))
    _rotate[tokens, triton.cdiv(count, HEADS)](
        heads, cos, sin, out, *heads.stride()[:2], sign, count, width, half, *blocks
    )
    return out


@triton.jit
def _rotate(
    heads: tensor, cos: tensor, sin: tensor, out: tensor, token_stride: tensor, STRIDE: constexpr,
    SIGN: constexpr, H: constexpr, D: constexpr, HALF: constexpr, BH: constexpr, BD: constexpr, BR: constexpr,
) -> None:  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BH
    heads += token * token_stride + head * STRIDE
    out += (token * H + head) * D
    first = load_tile(heads, H - head, STRIDE, HALF, BH, BD).to(tl.float32)
    second = load_tile(heads + HALF, H - head, STRIDE, HALF, BH, BD).to(tl.float32)
    cosine = load_tile(cos + token * HALF, 1, 0, HALF, 1, BD)
    sine = load_tile(sin + token * HALF, 1, 0, HALF, 1, BD) * SIGN
    store_tile(out, first * cosine - second * sine, H - head, D, HALF)
    store_tile(out + HALF, second * cosine + first * sine, H - head, D, HALF)
    if D > 2 * HALF:
        rest = load_tile(heads + 2 * HALF, H - head, STRIDE, D - 2 * HALF, BH, BR)
        store_tile(out + 2 * HALF, rest, H - head, D, D - 2 * HALF)
