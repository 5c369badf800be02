"""Runs a rank's experts in any low precision: all are quantised at once, and multiplied one by one."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from omnigrpo.core.kernels import Activation
from omnigrpo.core.kernels.activations import plain_activate
from omnigrpo.core.kernels.dispatch import is_fast
from omnigrpo.core.kernels.gradients import gradient_sum
from omnigrpo.core.layers.adapter import ExpertAdapters, Factors
from omnigrpo.core.layers.moe.copies import place_copies
from omnigrpo.core.precision.arithmetic import Arithmetic
from omnigrpo.core.precision.quantisers import Quantised
from omnigrpo.core.precision.weight_cache import cast_weight


def quantised_experts(
    x: Tensor,
    chosen: Tensor,
    probs: Tensor,
    up: Tensor,
    down: Tensor,
    activation: Activation,
    arithmetic: Arithmetic,
    adapters: ExpertAdapters = None,
    up_bias: Tensor | None = None,
) -> Tensor:
    """Run experts as `plain_experts` does. Padding keeps two experts' tokens out of one block."""
    copies = place_copies(chosen, len(up), arithmetic.format.token_alignment)
    spans = [slice(*ends) for ends in pairwise([0, *copies.ends.tolist()])]  # a wait for the device
    with_padding = torch.cat([x.new_zeros((1, x.shape[1])), x])

    def multiply(rows: Tensor, weight: Tensor, adapter: Factors | None) -> Tensor:
        product = _GroupedLinear.apply(rows, weight, spans, arithmetic)
        return _with_adapters(product, rows, adapter, copies.ends, spans) if adapter else product

    of_up, of_down = adapters or (None, None)
    hidden = multiply(embedding(copies.sources + 1, with_padding), up, of_up)
    if up_bias is not None:
        hidden = hidden + embedding(copies.in_rows(chosen), up_bias)
    outputs = multiply(plain_activate(hidden, copies.in_rows(probs)[:, None], activation), down, of_down)
    return outputs.index_select(0, copies.slots.flatten()).unflatten(0, chosen.shape).sum(dim=1)


def _with_adapters(
    product: Tensor, rows: Tensor, adapter: Factors, ends: Tensor, spans: list[slice]
) -> Tensor:
    """Add the experts' adapters, which stay in the weights' own precision."""
    if is_fast(rows):
        from omnigrpo.core.layers.moe.cuda.adapters import fast_adapters

        return fast_adapters(product, rows, adapter, ends)
    added = [adapter.of_expert(expert, rows[span]) for expert, span in enumerate(spans)]
    return product + torch.cat([*added, torch.zeros_like(product[spans[-1].stop :])])


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, spans: list[slice], arithmetic: Arithmetic) -> Tensor:
        ctx.weight, ctx.spans, ctx.arithmetic = weight, spans, arithmetic
        rows, columns = arithmetic.cast_both(x, "input")
        ctx.save_for_backward(columns.values, columns.scale, columns.block_scales)
        out = x.new_zeros((len(x), weight.shape[1]))
        return _multiply_into(out, rows, cast_weight(weight, arithmetic)[0], spans, arithmetic)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, spans, arithmetic = ctx.weight, ctx.spans, ctx.arithmetic
        rows, columns = arithmetic.cast_both(grad, "gradient")
        grad_weight = None
        if ctx.needs_input_grad[1]:
            totals, grad_weight = gradient_sum(weight)
            x = Quantised(*ctx.saved_tensors)
            for total, span in zip(totals, spans, strict=True):
                if span.stop > span.start:
                    arithmetic.add_product(total, columns.select_columns(span), x.select_columns(span))
        grad_x = grad.new_zeros((len(grad), weight.shape[2]))
        _multiply_into(grad_x, rows, cast_weight(weight, arithmetic)[1], spans, arithmetic)
        return grad_x, grad_weight, None, None


def _multiply_into(
    out: Tensor, rows: Quantised, weights: Quantised, spans: list[slice], arithmetic: Arithmetic
) -> Tensor:
    for expert, span in enumerate(spans):
        if span.stop > span.start:
            product = arithmetic.multiply(rows.select_rows(span), weights.select_rows(expert))
            out[span] = product[:, : out.shape[1]]
    return out
