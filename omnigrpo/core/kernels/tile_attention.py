"""Attention within whole image tiles, where a CPU spends most of a vision model's time."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_MOST_PATCHES = 2048  # beyond this a head's scores no longer fit a core's cache


def tile_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    """Unmasked, on [tiles, heads, patches, D].

    Without AMX, torch's fused CPU kernel does not use the bf16 dot-product instructions. Plain products,
    a head at a time, do, and take less than half as long. A backward pass would keep all their scores.
    """
    plain_is_faster = q.device.type == "cpu" and q.dtype == torch.bfloat16 and q.shape[2] <= _MOST_PATCHES
    if not plain_is_faster or q.requires_grad:
        return scaled_dot_product_attention(q, k, v, scale=scale)
    scaled = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    heads = zip(scaled.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), strict=True)
    return torch.stack([(query @ key.T).softmax(-1) @ value for query, key, value in heads]).view(q.shape)
