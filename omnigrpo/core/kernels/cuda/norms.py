"""RMS norm over groups of channels, in one pass each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.tiles import block_for, load_tile, silu_slope, store_tile

TILE = 4096
BACKWARD_TILES = 16  # per program, which writes one partial sum of the weight's gradient


def fast_rms_norm(
    x: Tensor, weight: Tensor, group_size: int, eps: float, gate: Tensor | None = None
) -> Tensor:
    rows, gate = x.reshape(-1, len(weight)).contiguous(), None if gate is None else gate.contiguous()
    return _RmsNorm.apply(rows, weight, gate, group_size, eps).view(x.shape)


def fast_add_and_norm(
    residual: Tensor, added: Tensor, weight: Tensor, eps: float, is_zero_centred: bool
) -> Tensor:
    out, sizes = torch.empty_like(residual), (len(weight), block_for(len(weight)))
    _add_and_norm[(len(out),)](residual, added.contiguous(), weight, out, eps, is_zero_centred, *sizes)
    return out


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, gate: Tensor | None, group_size: int, eps: float
    ) -> Tensor:
        block = block_for(group_size)
        rows = max(1, TILE // block)
        ctx.layout = (len(x), eps, len(weight), group_size, rows, block)
        ctx.grid = (triton.cdiv(len(x), rows), len(weight) // group_size)
        ctx.save_for_backward(x, weight, gate)
        out = torch.empty_like(x)
        _forward[ctx.grid](x, weight, gate, out, *ctx.layout)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, gate = ctx.saved_tensors
        grid = (triton.cdiv(ctx.grid[0], BACKWARD_TILES), ctx.grid[1])
        grad_x, partials = torch.empty_like(x), x.new_empty((grid[0], len(weight)), dtype=torch.float32)
        grad_gate = None if gate is None else torch.empty_like(gate)
        _backward[grid](
            grad.contiguous(), x, weight, gate, grad_x, grad_gate, partials, *ctx.layout, BACKWARD_TILES
        )
        return grad_x, partials.sum(dim=0), grad_gate, None, None


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    x: tensor, weight: tensor, gate: tensor, out: tensor, tokens: tensor, eps: tensor,
    WIDTH: constexpr, GROUP: constexpr, ROWS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    token, first = tl.program_id(0) * ROWS, tl.program_id(1) * GROUP
    corner = token.to(tl.int64) * WIDTH + first
    values = load_tile(x + corner, tokens - token, WIDTH, GROUP, ROWS, BLOCK).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / GROUP + eps)
    values *= load_tile(weight + first, 1, 0, GROUP, 1, BLOCK)
    if gate is not None:
        raw = load_tile(gate + corner, tokens - token, WIDTH, GROUP, ROWS, BLOCK).to(tl.float32)
        values *= raw * tl.sigmoid(raw)
    store_tile(out + corner, values, tokens - token, WIDTH, GROUP)


@triton.jit
def _add_and_norm(
    residual: tensor, added: tensor, weight: tensor, out: tensor, eps: tensor, ZERO_CENTRED: constexpr,
    WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    gain = tl.load(weight + columns, inside).to(tl.float32) + (1.0 if ZERO_CENTRED else 0.0)
    total = tl.load(residual + at, inside, 0.0).to(tl.float32) + tl.load(added + at, inside, 0.0)
    total = total.to(residual.dtype.element_ty)  # the trainer norms the rounded sum
    tl.store(residual + at, total, inside)
    values = total.to(tl.float32)
    tl.store(out + at, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gain, inside)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    grad: tensor, x: tensor, weight: tensor, gate: tensor, grad_x: tensor, grad_gate: tensor,
    partials: tensor, tokens: tensor, eps: tensor,
    WIDTH: constexpr, GROUP: constexpr, ROWS: constexpr, BLOCK: constexpr, TILES: constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(1) * GROUP
    gain = load_tile(weight + first, 1, 0, GROUP, 1, BLOCK).to(tl.float32)
    grad_gain = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in tl.range(TILES, num_stages=3):
        token = (tl.program_id(0) * TILES + tile) * ROWS
        corner = token.to(tl.int64) * WIDTH + first
        values = load_tile(x + corner, tokens - token, WIDTH, GROUP, ROWS, BLOCK).to(tl.float32)
        upstream = load_tile(grad + corner, tokens - token, WIDTH, GROUP, ROWS, BLOCK).to(tl.float32)
        scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / GROUP + eps)
        values *= scale
        if gate is not None:
            raw = load_tile(gate + corner, tokens - token, WIDTH, GROUP, ROWS, BLOCK).to(tl.float32)
            to_gate = upstream * values * gain * silu_slope(raw)
            store_tile(grad_gate + corner, to_gate, tokens - token, WIDTH, GROUP)
            upstream *= raw * tl.sigmoid(raw)
        grad_gain += upstream * values
        upstream *= gain
        along = tl.sum(upstream * values, 1, keep_dims=True) / GROUP
        store_tile(grad_x + corner, (upstream - values * along) * scale, tokens - token, WIDTH, GROUP)
    store_tile(partials + tl.program_id(0) * WIDTH + first, tl.sum(grad_gain, 0, keep_dims=True), 1, 0, GROUP)
