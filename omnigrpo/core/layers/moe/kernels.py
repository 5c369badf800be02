"""Routes tokens and runs a rank's experts, for training and for decoding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from omnigrpo.core.kernels import Activation
from omnigrpo.core.kernels.activations import plain_activate
from omnigrpo.core.kernels.dispatch import is_fast
from omnigrpo.core.layers.adapter import ExpertAdapters
from omnigrpo.core.layers.moe.spec import MoeSpec
from omnigrpo.core.layers.state import Fp8Experts
from omnigrpo.core.precision.quantisers import Quantised, to_fp8_rows

type Choose = Callable[[Tensor], Tensor]  # from the router's choices to those that are taken


def route(
    x: Tensor, weight: Tensor, bias: Tensor | None, spec: MoeSpec, choose: Choose | None = None
) -> tuple[Tensor, Tensor]:
    """Return each token's experts and their fp32 weights, both [T, top_k].

    A sigmoid router's bias affects only its choice. A softmax router's is added to its logits.
    """
    logits = _RouterLogits.apply(x, weight) if is_fast(x) else x.float() @ weight.float().T
    if spec.scores == "sigmoid":
        scores = logits.sigmoid()
        biased = scores.detach() if bias is None else scores.detach() + bias
    else:
        scores = (logits if bias is None else logits + bias).softmax(dim=1)
        biased = scores.detach()
    if spec.top_groups < spec.groups:
        by_group = biased.unflatten(1, (spec.groups, -1))
        worst = by_group.topk(2).values.sum(2).topk(spec.groups - spec.top_groups, largest=False).indices
        biased = by_group.scatter(1, worst[..., None].expand(-1, -1, by_group.shape[2]), -torch.inf).flatten(
            1
        )
    chosen = biased.topk(spec.top_k, dim=1, sorted=False).indices
    chosen = choose(chosen) if choose else chosen
    probs = scores.gather(1, chosen)
    return chosen, probs * (spec.scale / (probs.sum(dim=1, keepdim=True) + 1e-20 if spec.normalise else 1))


def decode_route(x: Tensor, weight: Tensor, bias: Tensor | None, spec: MoeSpec) -> tuple[Tensor, Tensor]:
    """Route in fewer kernels than a gradient would need."""
    if is_fast(x):
        from omnigrpo.core.layers.moe.cuda.decode import fast_route

        return fast_route(torch.mm(x, weight.T, out_dtype=torch.float32), bias, spec)
    return route(x, weight, bias, spec)


def routed_experts(
    x: Tensor,
    chosen: Tensor,
    probs: Tensor,
    up: Tensor,
    down: Tensor,
    activation: Activation,
    adapters: ExpertAdapters = None,
    up_bias: Tensor | None = None,
) -> Tensor:
    """Return the weighted sum of each token's experts, all here: up [E, F or 2F, H], down [E, H, F]."""
    if is_fast(x) and len(x):
        from omnigrpo.core.layers.moe.cuda.experts import fast_experts

        return fast_experts(x, chosen, probs, up, down, activation, adapters, up_bias)
    return plain_experts(x, chosen, probs, up, down, activation, adapters, up_bias)


def plain_experts(
    x: Tensor,
    chosen: Tensor,
    probs: Tensor,
    up: Tensor,
    down: Tensor,
    activation: Activation,
    adapters: ExpertAdapters = None,
    up_bias: Tensor | None = None,
) -> Tensor:
    order = chosen.flatten().argsort(stable=True)
    counts = chosen.flatten().bincount(minlength=len(up)).tolist()
    copies, weights = embedding(order // chosen.shape[1], x), probs.flatten()[order, None]
    experts = enumerate(zip(copies.split(counts), weights.split(counts), up, down, strict=True))
    outputs = [_one_expert(expert, *own, activation, adapters, up_bias) for expert, own in experts]
    return torch.cat(outputs).index_select(0, order.argsort()).unflatten(0, chosen.shape).sum(dim=1)


def decode_experts(
    x: Tensor,
    chosen: Tensor,
    probs: Tensor,
    up: Tensor,
    down: Tensor,
    activation: Activation,
    adapters: ExpertAdapters = None,
    fp8: Fp8Experts | None = None,
    up_bias: Tensor | None = None,
) -> Tensor:
    """Return this rank's experts' share. `chosen` counts from its first; one that it lacks adds nothing.

    With `fp8`, both products take those weights, and each input row is rounded to FP8. Adapters are not.
    """
    if is_fast(x):
        from omnigrpo.core.layers.moe.cuda.decode import fast_decode_experts

        return fast_decode_experts(x, chosen, probs, up, down, activation, adapters, fp8, up_bias)
    return plain_decode_experts(x, chosen, probs, up, down, activation, adapters, fp8, up_bias)


def plain_decode_experts(
    x: Tensor,
    chosen: Tensor,
    probs: Tensor,
    up: Tensor,
    down: Tensor,
    activation: Activation,
    adapters: ExpertAdapters = None,
    fp8: Fp8Experts | None = None,
    up_bias: Tensor | None = None,
) -> Tensor:
    outputs, rounded = x.new_zeros(*chosen.shape, x.shape[1]), _rounded_to_fp8 if fp8 else _unrounded
    if fp8:
        up = Quantised(fp8.up, fp8.up_scales[..., None]).dequantised().to(x.dtype)
        down = Quantised(fp8.down, fp8.down_scales[..., None]).dequantised().to(x.dtype)
    for expert, (w_up, w_down) in enumerate(zip(up, down, strict=True)):
        tokens, choices = torch.where(chosen == expert)
        own = x[tokens], probs[tokens, choices, None], w_up, w_down
        outputs[tokens, choices] = _one_expert(expert, *own, activation, adapters, up_bias, rounded)
    return outputs.sum(dim=1)


def _rounded_to_fp8(rows: Tensor) -> Tensor:
    return to_fp8_rows(rows).dequantised().to(rows.dtype)


def _unrounded(rows: Tensor) -> Tensor:
    return rows


def _one_expert(
    expert: int,
    x: Tensor,
    probs: Tensor,
    up: Tensor,
    down: Tensor,
    activation: Activation,
    adapters: ExpertAdapters,
    up_bias: Tensor | None,
    rounded: Callable[[Tensor], Tensor] = _unrounded,
) -> Tensor:
    hidden = rounded(x) @ up.T + adapters[0].of_expert(expert, x) if adapters else rounded(x) @ up.T
    active = plain_activate(hidden if up_bias is None else hidden + up_bias[expert], probs, activation)
    out = rounded(active) @ down.T
    return out + adapters[1].of_expert(expert, active) if adapters else out


def weighted_biases(chosen: Tensor, probs: Tensor, biases: Tensor) -> Tensor:
    """Return the weighted sum of the chosen experts' output biases. Another rank's expert adds nothing."""
    is_chosen = chosen[..., None] == torch.arange(len(biases), device=chosen.device)
    return (is_chosen * probs[..., None]).sum(dim=1).to(biases.dtype) @ biases


class _RouterLogits(torch.autograd.Function):
    """Products of bf16 numbers are exact in fp32, so fp32 logits need no fp32 copy of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad = grad.to(x.dtype)
        return grad @ weight, grad.T @ x if ctx.needs_input_grad[1] else None
