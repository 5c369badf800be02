"""The routed experts of a mixture-of-experts layer: up, squared ReLU, down."""

import torch
from torch import Tensor


def grouped_experts(x: Tensor, up: Tensor, down: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> Tensor:
    """Takes x [N, H] sorted by expert, up [E, F, H], down [E, H, F] and probs [N]; returns [N, H]."""
    return plain_experts(x, up, down, tokens_per_expert, probs)


def plain_experts(x: Tensor, up: Tensor, down: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> Tensor:
    counts = tokens_per_expert.tolist()
    outputs = []
    for tokens, weights, w_up, w_down in zip(x.split(counts), probs.split(counts), up, down, strict=True):
        active = (tokens @ w_up.T).float().relu().square() * weights[:, None]
        outputs.append(active.to(x.dtype) @ w_down.T)
    return torch.cat(outputs)
