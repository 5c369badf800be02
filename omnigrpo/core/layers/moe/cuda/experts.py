"""All of a rank's experts in grouped matrix products. The host never learns who went where."""

from itertools import chain
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import grouped_mm
from triton.language import constexpr, tensor

from omnigrpo.core.kernels import Activation
from omnigrpo.core.kernels.cuda.activations import activate, activate_backward
from omnigrpo.core.kernels.dispatch import is_hopper
from omnigrpo.core.layers.adapter import ExpertAdapters, Factors
from omnigrpo.core.layers.moe.cuda.adapters import add_adapters, factor_gradients
from omnigrpo.core.layers.moe.cuda.up_projection import up_and_activate
from omnigrpo.core.layers.moe.cuda.weight_gradient import weight_gradient

ROW_BLOCK = 1024


def fast_experts(
    x: Tensor,
    chosen: Tensor,
    probs: Tensor,
    up: Tensor,
    down: Tensor,
    activation: Activation,
    adapters: ExpertAdapters = None,
    up_bias: Tensor | None = None,
) -> Tensor:
    return _Experts.apply(x, chosen, probs.float(), up, down, activation, up_bias, *chain(*adapters or ()))


class _Experts(torch.autograd.Function):
    """Keeps only x and the up projection; the sorted copies and the activation are made again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        chosen: Tensor,
        probs: Tensor,
        up: Tensor,
        down: Tensor,
        activation: Activation,
        up_bias: Tensor | None,
        *factors: Any,
    ) -> Tensor:
        """`factors` are the fields of both adapters, as autograd does not look into tuples."""
        experts, order = chosen.flatten().to(torch.int16).sort(stable=True)
        every_expert = torch.arange(len(up), dtype=torch.int16, device=x.device)
        ends = torch.searchsorted(experts, every_expert, right=True, out_int32=True)
        weights = probs.flatten()[order]
        slots = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        slots = slots.view(chosen.shape)
        ctx.up, ctx.down, ctx.activation = up, down, activation
        ctx.adapters = (Factors(*factors[:3]), Factors(*factors[3:])) if factors else (None, None)
        if is_hopper(x) and not factors:
            tokens, shrunk_x = order // chosen.shape[1], None
            hidden, active = up_and_activate(x, tokens, up, up_bias, weights, ends, activation)
        else:
            hidden, shrunk_x = _multiply(_spread(x, slots), up, ctx.adapters[0], ends)
            if up_bias is not None:
                hidden += up_bias[experts.int()]
            active = activate(hidden, weights, activation)
        outputs, shrunk_active = _multiply(active, down, ctx.adapters[1], ends)
        del active
        ctx.save_for_backward(x, hidden, weights, slots, experts, ends, shrunk_x, shrunk_active)
        return sum_slots(outputs, slots)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, hidden, weights, slots, experts, ends, shrunk_x, shrunk_active = ctx.saved_tensors
        (of_up, of_down), grad_up, grad_down, grad_bias = ctx.adapters, None, None, None
        grad = _spread(grad, slots)
        grad_factors: list[Tensor | None] = []
        grad_hidden, grad_shrunk = _multiply(grad, ctx.down.mT, of_down and of_down.transposed, ends)
        grad_hidden, active, grad_weights = activate_backward(grad_hidden, hidden, weights, ctx.activation)
        if ctx.needs_input_grad[4]:
            grad_down = weight_gradient(ctx.down, grad, active, ends)
        if of_down:
            grad_factors = factor_gradients(of_down, grad, grad_shrunk, active, shrunk_active, ends)
        del grad, active
        if ctx.needs_input_grad[6]:
            is_own = experts == torch.arange(len(ends), device=x.device)[:, None]
            grad_bias = is_own.to(x.dtype) @ grad_hidden
        if ctx.needs_input_grad[3]:
            grad_up = weight_gradient(ctx.up, grad_hidden, _spread(x, slots), ends)
        grad_copies, grad_shrunk = _multiply(grad_hidden, ctx.up.mT, of_up and of_up.transposed, ends)
        grad_x = sum_slots(grad_copies, slots)
        del grad_copies
        if of_up:
            grad_factors[:0] = factor_gradients(
                of_up, grad_hidden, grad_shrunk, _spread(x, slots), shrunk_x, ends
            )
        return grad_x, None, grad_weights[slots], grad_up, grad_down, None, grad_bias, *grad_factors


def _multiply(rows: Tensor, weight: Tensor, adapter: Factors | None, ends: Tensor) -> tuple[Tensor, Any]:
    """Return each row's product with its expert's adapted weight, and with the adapter's A if it has one."""
    product = grouped_mm(rows, weight.mT, offs=ends)
    return product, adapter and add_adapters(product, rows, adapter, ends)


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
