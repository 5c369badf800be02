"""The experts' two products that border on the activation, with the activation inside them.

Rows are sorted by expert. A program takes a tile of one expert's rows, and reads each from its token.
"""

from collections.abc import Mapping
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from omnigrpo.core.kernels import Activation
from omnigrpo.core.kernels.cuda.activations import GATING, activated, activation_slopes, as_trained
from omnigrpo.core.layers.moe.cuda.adapters import expert_tile

UP = {"BM": 128, "BN": 128, "BK": 64, "num_warps": 4, "num_stages": 3}
BACK = {"BM": 128, "BN": 128, "BK": 64, "num_warps": 8, "num_stages": 3}


def up_and_activate(
    x: Tensor,
    tokens: Tensor,
    up: Tensor,
    bias: Tensor | None,
    weights: Tensor,
    ends: Tensor,
    activation: Activation,
) -> tuple[Tensor, Tensor]:
    """Return the up projection of `x[tokens]`, and its activation times each row's weight."""
    parts = 2 if GATING[activation] else 1
    tile = UP | {"BN": UP["BN"] // parts}
    hidden, active = x.new_empty(len(tokens), up.shape[1]), x.new_empty(len(tokens), up.shape[1] // parts)
    grid, sizes = _launch(active, x, ends, activation, tile)
    by_tile = TensorDescriptor.from_tensor(up.flatten(0, 1), [tile["BN"], tile["BK"]])
    _up[grid](x.contiguous(), tokens, by_tile, bias, weights, hidden, active, *sizes, **tile)
    return hidden, active


def back_through_activation(
    grad: Tensor,
    tokens: Tensor,
    down: Tensor,
    hidden: Tensor,
    weights: Tensor,
    ends: Tensor,
    activation: Activation,
) -> tuple[Tensor, Tensor, Tensor]:
    """From `grad[tokens]`, return `hidden`'s gradient, the activation again, and the weights' gradient."""
    grad_hidden, active = torch.empty_like(hidden), hidden.new_empty(len(hidden), down.shape[2])
    grid, sizes = _launch(active, grad, ends, activation, BACK)
    partials = weights.new_empty(len(weights), triton.cdiv(active.shape[1], BACK["BN"]))
    by_tile = TensorDescriptor.from_tensor(down.flatten(0, 1), [BACK["BK"], BACK["BN"]])
    _back[grid](
        grad.contiguous(), tokens, by_tile, weights, hidden, grad_hidden, active, partials, *sizes, **BACK
    )
    return grad_hidden, active, partials.sum(dim=1)


def _launch(
    active: Tensor, inputs: Tensor, ends: Tensor, activation: Activation, tile: Mapping[str, int]
) -> tuple[tuple[int], tuple[Any, ...]]:
    (rows, width), experts = active.shape, len(ends)
    programs = (triton.cdiv(rows, tile["BM"]) + experts) * triton.cdiv(width, tile["BN"])
    sizes = experts, triton.next_power_of_2(experts), width, inputs.shape[1], GATING[activation]
    return (programs,), (ends, *sizes)


@triton.jit
def _up(
    x: tensor, tokens: tensor, up: tensor, bias: tensor, weights: tensor, hidden: tensor, active: tensor,
    ends: tensor, E: constexpr, BE: constexpr, N: constexpr, K: constexpr, GATED: constexpr,
    BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    WIDE: constexpr = 2 * N if GATED else N
    expert, m, is_row = expert_tile(ends, tl.program_id(0) // tl.cdiv(N, BN), E, BE, BM)
    if expert >= E:
        return
    column, k = tl.program_id(0) % tl.cdiv(N, BN) * BN, tl.arange(0, BK)[None, :]
    x += tl.load(tokens + m, is_row, 0)[:, None] * K + k
    first, second = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    for done in range(0, K, BK):
        left = tl.load(x + done, k < K - done, 0.0)
        first = tl.dot(left, up.load([expert * WIDE + column, done]).T, first)
        if GATED:
            second = tl.dot(left, up.load([expert * WIDE + N + column, done]).T, second)
    weight = tl.load(weights + m, is_row)[:, None]
    m, is_row, n = m[:, None], is_row[:, None], column + tl.arange(0, BN)[None, :]
    first, is_inside = as_trained(first, bias, expert * WIDE + n, n < N, hidden), is_row & (n < N)
    tl.store(hidden + m * WIDE + n, first, is_inside)
    if GATED:
        second = as_trained(second, bias, expert * WIDE + N + n, n < N, hidden)
        tl.store(hidden + m * WIDE + N + n, second, is_inside)
    tl.store(active + m * N + n, activated(first, second, GATED) * weight, is_inside)


@triton.jit
def _back(
    grad: tensor, tokens: tensor, down: tensor, weights: tensor, hidden: tensor,
    grad_hidden: tensor, active: tensor, partials: tensor,
    ends: tensor, E: constexpr, BE: constexpr, N: constexpr, K: constexpr, GATED: constexpr,
    BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    expert, m, is_row = expert_tile(ends, tl.program_id(0) // tl.cdiv(N, BN), E, BE, BM)
    if expert >= E:
        return
    across, k = tl.program_id(0) % tl.cdiv(N, BN), tl.arange(0, BK)[None, :]
    grad += tl.load(tokens + m, is_row, 0)[:, None] * K + k
    upstream = tl.zeros((BM, BN), tl.float32)
    for done in range(0, K, BK):
        left = tl.load(grad + done, k < K - done, 0.0)
        upstream = tl.dot(left, down.load([expert * K + done, across * BN]), upstream)
    rows = m[:, None], is_row[:, None], tl.load(weights + m, is_row)[:, None]
    rounded = upstream.to(active.dtype.element_ty)
    along = _through_activation(rounded, across * BN, rows, hidden, grad_hidden, active, N, GATED)
    tl.store(partials + m * tl.cdiv(N, BN) + across, along, is_row)


@triton.jit
def _through_activation(
    upstream: tensor, column: tensor, rows: tensor, hidden: tensor, grad_hidden: tensor, active: tensor,
    N: constexpr, GATED: constexpr,
) -> tensor:  # fmt: skip
    """Return each row's share of its weight's gradient. A wide tile goes in halves, to fit the registers."""
    BM: constexpr = upstream.shape[0]
    BN: constexpr = upstream.shape[1]
    if BN > 32:
        low, high = upstream.reshape(BM, 2, BN // 2).permute(0, 2, 1).split()
        along = _through_activation(low, column, rows, hidden, grad_hidden, active, N, GATED)
        along += _through_activation(high, column + BN // 2, rows, hidden, grad_hidden, active, N, GATED)
    else:
        m, is_row, weight = rows
        n = column + tl.arange(0, BN)[None, :]
        at, is_inside = m * (2 * N if GATED else N) + n, is_row & (n < N)
        first = tl.load(hidden + at, is_inside, 0.0).to(tl.float32)
        second = tl.load(hidden + at + N, is_inside, 0.0).to(tl.float32) if GATED else first
        own, first_slope, second_slope = activation_slopes(first, second, GATED)
        tl.store(grad_hidden + at, upstream * weight * first_slope, is_inside)
        if GATED:
            tl.store(grad_hidden + at + N, upstream * weight * second_slope, is_inside)
        tl.store(active + m * N + n, own * weight, is_inside)
        along = tl.sum(upstream * own, 1)
    return along
