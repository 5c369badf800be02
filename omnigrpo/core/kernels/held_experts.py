"""The share of a mixture's output that one rank's experts give, for sampling: no gradient, no exchange."""

import torch
from torch import Tensor

from omnigrpo.core.kernels.dispatch import is_fast
from omnigrpo.core.kernels.experts import route


def choose_experts(
    x: Tensor, weight: Tensor, bias: Tensor, top_k: int, scale: float
) -> tuple[Tensor, Tensor]:
    """`route`, in fewer kernels than a gradient would need."""
    if is_fast(x):
        from omnigrpo.core.kernels.cuda.routing import fast_choose

        return fast_choose(torch.mm(x, weight.T, out_dtype=torch.float32), bias, top_k, scale)
    return route(x, weight, bias, top_k, scale)


def held_experts(x: Tensor, chosen: Tensor, probs: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """`chosen` counts from this rank's first expert. A choice that it does not hold adds nothing."""
    if is_fast(x):
        from omnigrpo.core.kernels.cuda.held_experts import fast_held_experts

        return fast_held_experts(x, chosen, probs, up, down)
    return plain_held_experts(x, chosen, probs, up, down)


def plain_held_experts(x: Tensor, chosen: Tensor, probs: Tensor, up: Tensor, down: Tensor) -> Tensor:
    outputs = x.new_zeros(*chosen.shape, x.shape[1])
    for expert, (w_up, w_down) in enumerate(zip(up, down, strict=True)):
        tokens, choices = torch.where(chosen == expert)
        active = (x[tokens] @ w_up.T).float().relu().square() * probs[tokens, choices, None]
        outputs[tokens, choices] = active.to(x.dtype) @ w_down.T
    return outputs.sum(dim=1)
