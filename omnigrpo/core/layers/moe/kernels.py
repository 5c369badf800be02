"""Routes tokens and runs a rank's experts, for training and for decoding."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from omnigrpo.core.kernels.dispatch import is_fast


def route(x: Tensor, weight: Tensor, bias: Tensor, top_k: int, scale: float) -> tuple[Tensor, Tensor]:
    """Each token's experts and their fp32 weights, both [T, top_k]. The bias sways only the choice."""
    scores = _RouterLogits.apply(x, weight) if is_fast(x) else x.float() @ weight.float().T
    scores = scores.sigmoid()
    chosen = (scores.detach() + bias).topk(top_k, dim=1, sorted=False).indices
    probs = scores.gather(1, chosen)
    return chosen, probs * (scale / (probs.sum(dim=1, keepdim=True) + 1e-20))


def routed_experts(x: Tensor, chosen: Tensor, probs: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """The weighted sum of each token's experts, which are all here: up [E, F, H], down [E, H, F]."""
    if is_fast(x) and len(x):
        from omnigrpo.core.layers.moe.cuda.experts import fast_experts

        return fast_experts(x, chosen, probs, up, down)
    return plain_experts(x, chosen, probs, up, down)


def plain_experts(x: Tensor, chosen: Tensor, probs: Tensor, up: Tensor, down: Tensor) -> Tensor:
    order = chosen.flatten().argsort(stable=True)
    counts = chosen.flatten().bincount(minlength=len(up)).tolist()
    copies, weights = embedding(order // chosen.shape[1], x), probs.flatten()[order, None]
    outputs = []
    for tokens, weight, w_up, w_down in zip(
        copies.split(counts), weights.split(counts), up, down, strict=True
    ):
        active = (tokens @ w_up.T).float().relu().square() * weight
        outputs.append(active.to(x.dtype) @ w_down.T)
    return _combine(torch.cat(outputs), order, chosen)


def _combine(outputs: Tensor, order: Tensor, chosen: Tensor) -> Tensor:
    return outputs.index_select(0, order.argsort()).unflatten(0, chosen.shape).sum(dim=1)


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


def choose_experts(
    x: Tensor, weight: Tensor, bias: Tensor, top_k: int, scale: float
) -> tuple[Tensor, Tensor]:
    """`route`, in fewer kernels than a gradient would need."""
    if is_fast(x):
        from omnigrpo.core.layers.moe.cuda.decode import fast_choose

        return fast_choose(torch.mm(x, weight.T, out_dtype=torch.float32), bias, top_k, scale)
    return route(x, weight, bias, top_k, scale)


def held_experts(x: Tensor, chosen: Tensor, probs: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """`chosen` counts from this rank's first expert. A choice that it does not hold adds nothing."""
    if is_fast(x):
        from omnigrpo.core.layers.moe.cuda.decode import fast_held_experts

        return fast_held_experts(x, chosen, probs, up, down)
    return plain_held_experts(x, chosen, probs, up, down)


def plain_held_experts(x: Tensor, chosen: Tensor, probs: Tensor, up: Tensor, down: Tensor) -> Tensor:
    outputs = x.new_zeros(*chosen.shape, x.shape[1])
    for expert, (w_up, w_down) in enumerate(zip(up, down, strict=True)):
        tokens, choices = torch.where(chosen == expert)
        active = (x[tokens] @ w_up.T).float().relu().square() * probs[tokens, choices, None]
        outputs[tokens, choices] = active.to(x.dtype) @ w_down.T
    return outputs.sum(dim=1)
