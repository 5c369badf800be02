"""Squared ReLU in one pass each way, with an optional weight per row."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

BLOCK = 2048


def fast_squared_relu(x: Tensor) -> Tensor:
    return _SquaredRelu.apply(x.reshape(-1, x.shape[-1]).contiguous()).view(x.shape)


def activate(x: Tensor, weights: Tensor | None) -> Tensor:
    out = torch.empty_like(x)
    _forward[(len(x),)](x, weights, out, x.shape[1], BLOCK)
    return out


def activate_backward(grad: Tensor, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Turns `grad` into x's gradient in place. Returns the output once more, and the weights' gradient."""
    out, grad_weights = torch.empty_like(x), torch.empty_like(weights)
    _backward[(len(x),)](grad, x, weights, grad, out, grad_weights, x.shape[1], BLOCK)
    return out, grad_weights


class _SquaredRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return activate(x, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        _backward[(len(x),)](grad.contiguous(), x, None, grad_x, None, None, x.shape[1], BLOCK)
        return grad_x


@triton.jit
def _forward(x: tensor, weights: tensor, out: tensor, WIDTH: constexpr, BLOCK: constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    weight = 1.0 if weights is None else tl.load(weights + row)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        positive = tl.maximum(
            tl.load(x + row * WIDTH + columns, columns < WIDTH).to(tl.float32), 0.0, tl.PropagateNan.ALL
        )
        tl.store(out + row * WIDTH + columns, positive * positive * weight, columns < WIDTH)


@triton.jit
def _backward(
    grad: tensor, x: tensor, weights: tensor, grad_x: tensor, out: tensor, grad_weights: tensor,
    WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    weight = 1.0 if weights is None else tl.load(weights + row)
    grad_weight = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, WIDTH, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        at, mask = row * WIDTH + columns, columns < WIDTH
        positive = tl.maximum(tl.load(x + at, mask, 0.0).to(tl.float32), 0.0)
        upstream = tl.load(grad + at, mask, 0.0).to(tl.float32)
        tl.store(grad_x + at, 2 * upstream * positive * weight, mask)
        if weights is not None:
            tl.store(out + at, positive * positive * weight, mask)
            grad_weight += upstream * positive * positive
    if weights is not None:
        tl.store(grad_weights + row, tl.sum(grad_weight))
