"""All of a rank's experts in grouped matrix products. The host never learns who went where."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import grouped_mm
from triton.language import constexpr, tensor

from omnigrpo.core.kernels import Activation
from omnigrpo.core.kernels.cuda.activations import activate, activate_backward
from omnigrpo.core.kernels.gradients import gradient_sum

ROW_BLOCK = 1024
PRODUCT = {"BM": 128, "BN": 256, "BK": 64, "num_warps": 8, "num_stages": 3}


def fast_experts(
    x: Tensor, chosen: Tensor, probs: Tensor, up: Tensor, down: Tensor, activation: Activation
) -> Tensor:
    return _Experts.apply(x, chosen, probs.float(), up, down, activation)


class _Experts(torch.autograd.Function):
    """Keeps only x and the up projection; the sorted copies and the activation are made again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, chosen: Tensor, probs: Tensor, up: Tensor, down: Tensor, activation: Activation
    ) -> Tensor:
        experts, order = chosen.flatten().to(torch.int16).sort(stable=True)
        every_expert = torch.arange(len(up), dtype=torch.int16, device=x.device)
        ends = torch.searchsorted(experts, every_expert, right=True, out_int32=True)
        weights = probs.flatten()[order]
        slots = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        slots = slots.view(chosen.shape)
        hidden = grouped_mm(_spread(x, slots), up.mT, offs=ends)
        ctx.save_for_backward(x, hidden, weights, slots, ends)
        ctx.up, ctx.down, ctx.activation = up, down, activation
        return sum_slots(grouped_mm(activate(hidden, weights, activation), down.mT, offs=ends), slots)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, hidden, weights, slots, ends = ctx.saved_tensors
        grad_up = grad_down = None
        grad = _spread(grad, slots)
        grad_hidden = grouped_mm(grad, ctx.down, offs=ends)
        grad_hidden, active, grad_weights = activate_backward(grad_hidden, hidden, weights, ctx.activation)
        if ctx.needs_input_grad[4]:
            grad_down = _weight_gradient(ctx.down, grad, active, ends)
        del grad, active
        if ctx.needs_input_grad[3]:
            grad_up = _weight_gradient(ctx.up, grad_hidden, _spread(x, slots), ends)
        grad_x = sum_slots(grouped_mm(grad_hidden, ctx.up, offs=ends), slots)
        return grad_x, None, grad_weights[slots], grad_up, grad_down, None


def _spread(x: Tensor, slots: Tensor) -> Tensor:
    """A copy of each token in each of its slots."""
    rows = x.new_empty((slots.numel(), x.shape[1]))
    grid = (len(slots), triton.cdiv(x.shape[1], ROW_BLOCK))
    _copy_rows[grid](rows, slots, x.contiguous(), slots.shape[1], x.shape[1], ROW_BLOCK)
    return rows


def sum_slots(rows: Tensor, slots: Tensor) -> Tensor:
    out = rows.new_empty((len(slots), rows.shape[1]))
    grid = (len(slots), triton.cdiv(rows.shape[1], ROW_BLOCK))
    _sum_rows[grid](rows, slots, out, slots.shape[1], rows.shape[1], ROW_BLOCK)
    return out


def _weight_gradient(weight: Tensor, grad: Tensor, inputs: Tensor, ends: Tensor) -> Tensor | None:
    total, returned = gradient_sum(weight)
    experts, rows, columns = weight.shape
    grid = (triton.cdiv(columns, PRODUCT["BN"]), triton.cdiv(rows, PRODUCT["BM"]), experts)
    _add_products[grid](total, grad, inputs, ends, rows, columns, **PRODUCT)
    return returned


@triton.jit
def _copy_rows(
    rows: tensor, slots: tensor, x: tensor, TOP_K: constexpr, WIDTH: constexpr, BLOCK: constexpr
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + token * WIDTH + columns, columns < WIDTH)
    for choice in tl.static_range(TOP_K):
        tl.store(rows + tl.load(slots + token * TOP_K + choice) * WIDTH + columns, values, columns < WIDTH)


@triton.jit
def _sum_rows(
    rows: tensor, slots: tensor, out: tensor, TOP_K: constexpr, WIDTH: constexpr, BLOCK: constexpr
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        total += tl.load(rows + tl.load(slots + token * TOP_K + choice) * WIDTH + columns, columns < WIDTH)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


@triton.jit
def _add_products(
    total: tensor, left: tensor, right: tensor, ends: tensor,
    M: constexpr, N: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    """total[e] += left[e's rows].T @ right[e's rows], in fp32. PyTorch's grouped product cannot add."""
    expert = tl.program_id(2)
    start = tl.load(ends + expert - 1, expert > 0, 0)
    count = tl.load(ends + expert) - start
    m, n = tl.program_id(1) * BM + tl.arange(0, BM), tl.program_id(0) * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)[:, None]
    left += start.to(tl.int64) * M
    right += start.to(tl.int64) * N
    product = tl.zeros((BM, BN), tl.float32)
    for done in range(0, count, BK):
        a = tl.load(left + (k * M + m[None, :]), (k < count - done) & (m < M)[None, :], 0.0)
        b = tl.load(right + (k * N + n[None, :]), (k < count - done) & (n < N)[None, :], 0.0)
        product = tl.dot(tl.trans(a), b, product)
        left += BK * M
        right += BK * N
    total += expert.to(tl.int64) * M * N + (m[:, None] * N + n[None, :])
    # Nobody else writes this tile. The atomic only spares reading it into registers.
    tl.atomic_add(total, product, (m < M)[:, None] & (n < N)[None, :], sem="relaxed")
