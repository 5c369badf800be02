"""Squared ReLU and SwiGLU in one pass each way, with an optional weight per row."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels import CLAMP, GATE_SLOPE, Activation
from omnigrpo.core.kernels.cuda.tiles import silu_slope

BLOCK = 2048
GATING = {"squared_relu": 0, "swiglu": 1, "clamped_swiglu": 2}  # as the kernels' GATED
_CLAMPED, _CLAMP, _SLOPE = (tl.constexpr(it) for it in (GATING["clamped_swiglu"], CLAMP, GATE_SLOPE))


def fast_activation(x: Tensor, activation: Activation) -> Tensor:
    return _Activation.apply(x.flatten(0, -2).contiguous(), activation).unflatten(0, x.shape[:-1])


def activate(x: Tensor, weights: Tensor | None, activation: Activation) -> Tensor:
    gated = GATING[activation]
    out = x.new_empty(len(x), x.shape[1] // (2 if gated else 1))
    _forward[(len(x),)](x, weights, out, out.shape[1], gated, _block(out))
    return out


def activate_backward(
    grad: Tensor, x: Tensor, weights: Tensor, activation: Activation
) -> tuple[Tensor, Tensor, Tensor]:
    """Return x's gradient, which may overwrite `grad`, the output once more, and the weights' gradient."""
    gated = GATING[activation]
    grad_x = torch.empty_like(x) if gated else grad
    out, grad_weights = torch.empty_like(grad), torch.empty_like(weights)
    _backward[(len(x),)](grad, x, weights, grad_x, out, grad_weights, out.shape[1], gated, _block(out))
    return grad_x, out, grad_weights


def _block(out: Tensor) -> int:
    return min(BLOCK, triton.next_power_of_2(out.shape[1]))


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(x)
        ctx.gated = GATING[activation]
        return activate(x, None, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        grad_x, sizes = torch.empty_like(x), (grad.shape[1], ctx.gated, _block(grad))
        _backward[(len(x),)](grad.contiguous(), x, None, grad_x, None, None, *sizes)
        return grad_x, None


@triton.jit
def as_trained(product: tensor, bias: tensor, columns: tensor, mask: tensor, like: tensor) -> tensor:
    """Round a product and add any bias, as a linear layer does before its activation."""
    rounded = product.to(like.dtype.element_ty)
    if bias is not None:
        rounded += tl.load(bias + columns, mask, 0.0)
    return rounded.to(tl.float32)


@triton.jit
def activated(first: tensor, up: tensor, GATED: constexpr) -> tensor:
    """`first` is SwiGLU's gate, or the only input of squared ReLU."""
    if GATED == _CLAMPED:
        gate = tl.minimum(first, _CLAMP, tl.PropagateNan.ALL)
        return gate * tl.sigmoid(gate * _SLOPE) * (tl.clamp(up, -_CLAMP, _CLAMP, tl.PropagateNan.ALL) + 1)
    elif GATED:  # noqa: RET505 (Triton compiles whatever follows a return)
        return first * tl.sigmoid(first) * up
    else:
        positive = tl.maximum(first, 0.0, tl.PropagateNan.ALL)
        return positive * positive


@triton.jit
def _with_slopes(first: tensor, up: tensor, GATED: constexpr) -> tuple[tensor, ...]:
    """The activation, and its slopes along both inputs."""
    if GATED == _CLAMPED:
        gate = tl.minimum(first, _CLAMP)
        opened, shifted = gate * tl.sigmoid(gate * _SLOPE), tl.clamp(up, -_CLAMP, _CLAMP) + 1
        slope = tl.where(first <= _CLAMP, silu_slope(gate * _SLOPE), 0.0)
        return opened * shifted, shifted * slope, tl.where(tl.abs(up) <= _CLAMP, opened, 0.0)
    elif GATED:  # noqa: RET505
        silu = first * tl.sigmoid(first)
        return silu * up, up * silu_slope(first), silu
    else:
        positive = tl.maximum(first, 0.0)
        return positive * positive, 2 * positive, up


@triton.jit
def _forward(
    x: tensor, weights: tensor, out: tensor, WIDTH: constexpr, GATED: constexpr, BLOCK: constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    weight = 1.0 if weights is None else tl.load(weights + row)
    x += row * (2 * WIDTH if GATED else WIDTH)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        first = tl.load(x + columns, columns < WIDTH).to(tl.float32)
        up = tl.load(x + WIDTH + columns, columns < WIDTH).to(tl.float32) if GATED else first
        tl.store(out + row * WIDTH + columns, activated(first, up, GATED) * weight, columns < WIDTH)


@triton.jit
def _backward(
    grad: tensor, x: tensor, weights: tensor, grad_x: tensor, out: tensor, grad_weights: tensor,
    WIDTH: constexpr, GATED: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    weight = 1.0 if weights is None else tl.load(weights + row)
    grad_weight = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        at, mask = row * (2 * WIDTH if GATED else WIDTH) + columns, columns < WIDTH
        first = tl.load(x + at, mask, 0.0).to(tl.float32)
        upstream = tl.load(grad + row * WIDTH + columns, mask, 0.0).to(tl.float32)
        up = tl.load(x + at + WIDTH, mask, 0.0).to(tl.float32) if GATED else first
        active, first_slope, up_slope = _with_slopes(first, up, GATED)
        tl.store(grad_x + at, upstream * weight * first_slope, mask)
        if GATED:
            tl.store(grad_x + at + WIDTH, upstream * weight * up_slope, mask)
        if weights is not None:
            tl.store(out + row * WIDTH + columns, active * weight, mask)
            grad_weight += upstream * active
    if weights is not None:
        tl.store(grad_weights + row, tl.sum(grad_weight))
