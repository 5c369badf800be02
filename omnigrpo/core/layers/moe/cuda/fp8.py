"""Runs a rank's experts in FP8, on Hopper and later."""

from typing import Any

import torch
from torch import Tensor

from omnigrpo.core.kernels import Activation
from omnigrpo.core.kernels.gradients import gradient_sum
from omnigrpo.core.layers.moe.copies import Copies, place_copies
from omnigrpo.core.layers.moe.cuda.experts import sum_slots
from omnigrpo.core.layers.moe.cuda.fp8_products import TILE_ROWS, add_products, grouped_product
from omnigrpo.core.precision.arithmetic import Arithmetic
from omnigrpo.core.precision.cuda.casts import Source, cast, find_gradient_peak, find_peak
from omnigrpo.core.precision.cuda.fp8 import BOTH, STRAIGHT, TRANSPOSED
from omnigrpo.core.precision.linear import unpadded
from omnigrpo.core.precision.quantisers import E4M3, E5M2, Quantised
from omnigrpo.core.precision.weight_cache import cast_weight


def fp8_experts(
    x: Tensor,
    chosen: Tensor,
    probs: Tensor,
    up: Tensor,
    down: Tensor,
    activation: Activation,
    arithmetic: Arithmetic,
) -> Tensor:
    return _Experts.apply(x.contiguous(), chosen, probs.float(), up, down, activation == "swiglu", arithmetic)


class _Experts(torch.autograd.Function):
    """As in bf16, it keeps only x and the up projection. Copies and activations exist only in FP8."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        chosen: Tensor,
        probs: Tensor,
        up: Tensor,
        down: Tensor,
        gated: bool,
        arithmetic: Arithmetic,
    ) -> Tensor:
        copies = place_copies(chosen, len(up), TILE_ROWS)
        weights, x_peak = copies.in_rows(probs), find_peak(Source(x))
        (rows,) = cast(Source(x, copies.sources), x_peak, E4M3, STRAIGHT)
        hidden = grouped_product(rows, cast_weight(up, arithmetic)[0], copies)
        active = Source(hidden, copies.sources, weights, gated=gated)
        active_peak = find_peak(active)
        (rows,) = cast(active, active_peak, E4M3, STRAIGHT)
        ctx.save_for_backward(x, x_peak, hidden, active_peak, weights, *copies)
        ctx.up, ctx.down, ctx.gated, ctx.arithmetic = up, down, gated, arithmetic
        outputs = grouped_product(rows, cast_weight(down, arithmetic)[0], copies)
        return unpadded(sum_slots(outputs, copies.slots), *x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, x_peak, hidden, active_peak, weights, *placed = ctx.saved_tensors
        copies = Copies(*placed)
        slots, sources, ends, _ = copies
        grad, grad_up, grad_down = grad.contiguous(), None, None
        rows, columns = cast(Source(grad, sources), find_peak(Source(grad)), E5M2, BOTH)
        if ctx.needs_input_grad[4]:
            active = Source(hidden, sources, weights, gated=ctx.gated)
            grad_down = _weight_gradient(ctx.down, columns, active, active_peak, ends)
        del columns
        upstream = grouped_product(rows, cast_weight(ctx.down, ctx.arithmetic)[1], copies)
        grad_hidden = Source(hidden, sources, weights, upstream, ctx.gated)
        peak, grad_weights = find_gradient_peak(grad_hidden)
        rows, columns = cast(grad_hidden, peak, E5M2, BOTH)
        del upstream, grad_hidden
        if ctx.needs_input_grad[3]:
            grad_up = _weight_gradient(ctx.up, columns, Source(x, sources), x_peak, ends)
        del columns
        grad_x = sum_slots(grouped_product(rows, cast_weight(ctx.up, ctx.arithmetic)[1], copies), slots)
        return unpadded(grad_x, *x.shape), None, grad_weights[slots], grad_up, grad_down, None, None


def _weight_gradient(
    weight: Tensor, grad: Quantised, inputs: Source, peak: Tensor, ends: Tensor
) -> Tensor | None:
    totals, returned = gradient_sum(weight)
    add_products(totals, grad, cast(inputs, peak, E4M3, TRANSPOSED)[0], ends)
    return returned
