"""Mamba2's convolution and scan over a packed row in which completions continue their prompt."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from omnigrpo.core.kernels.dispatch import is_fast
from omnigrpo.core.kernels.recurrence import causal_conv, chunk_table, to_chunks
from omnigrpo.core.kernels.segments import ROOT, Segments

PLAIN_CHUNK = 32


def mamba_scan(zxbcdt: Tensor, *weights: Tensor, segments: Segments, **sizes: int) -> tuple[Tensor, Tensor]:
    """From the input projection [T, z + x + B + C + dt] to the gated output [T, inner], before its norm.

    The state that each run of the row leaves comes with it.
    """
    if is_fast(zxbcdt):
        from omnigrpo.core.layers.mamba.cuda.mamba import fast_mamba_scan

        return fast_mamba_scan(zxbcdt, *weights, segments=segments, **sizes)
    return plain_mamba_scan(zxbcdt, *weights, segments=segments, **sizes)


def plain_mamba_scan(
    zxbcdt: Tensor, *weights: Tensor, groups: int, head_dim: int, state_dim: int, segments: Segments
) -> tuple[Tensor, Tensor]:
    """Scan in plain torch. `a` is -exp(A_log). The time step has no floor, as in vLLM and Megatron."""
    conv_weight, conv_bias, dt_bias, a, d = weights
    heads = len(a)
    inner, states = heads * head_dim, groups * state_dim
    z, xbc, dt = zxbcdt.float().split([inner, inner + 2 * states, heads], dim=-1)
    xbc = silu(causal_conv(xbc, conv_weight.float(), segments) + conv_bias)
    x, b, c = xbc.split([inner, states, states], dim=-1)
    x = x.unflatten(-1, (groups, -1, head_dim))
    b, c = b.unflatten(-1, (groups, state_dim)), c.unflatten(-1, (groups, state_dim))
    dt = softplus(dt + dt_bias).unflatten(-1, (groups, -1))
    y, ends = _scan(x * dt[..., None], dt * a.view(groups, -1), b, c, segments)
    return ((y + x * d.view(groups, -1, 1)).flatten(1) * silu(z)).to(zxbcdt.dtype), ends.flatten(1, 2)


def _scan(x: Tensor, log_decay: Tensor, b: Tensor, c: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
    """state = exp(log_decay) * state + x b, and y = state c: by products within chunks, in turn across them.

    Axes: chunk k, positions i and j, group g, head h, head width p, state n.
    """
    slots, predecessors, last_chunks, tokens = segments.plan(_chunks, x.device)
    x, log_decay, b, c = (to_chunks(tensor, slots, PLAIN_CHUNK) for tensor in (x, log_decay, b, c))
    decayed = log_decay.cumsum(dim=1)
    causal = torch.ones(PLAIN_CHUNK, PLAIN_CHUNK, dtype=torch.bool, device=x.device).tril()
    between = (decayed[:, :, None] - decayed[:, None]).masked_fill(~causal[..., None, None], -torch.inf)
    weights = torch.einsum("kign,kjgn->kijg", c, b)[..., None] * between.exp()
    y = torch.einsum("kijgh,kjghp->kighp", weights, x)

    added = torch.einsum("kjghp,kjgn->kghpn", x * (decayed[:, -1:] - decayed).exp()[..., None], b)
    kept = decayed[:, -1].exp()[..., None, None]
    entering: list[Tensor] = []
    leaving: list[Tensor] = []
    for predecessor, keep, add in zip(predecessors, kept.unbind(), added.unbind(), strict=True):
        entering.append(torch.zeros_like(add) if predecessor == ROOT else leaving[predecessor])
        leaving.append(entering[-1] * keep + add)
    y = y + torch.einsum("kign,kghpn->kighp", c, torch.stack(entering)) * decayed.exp()[..., None]
    return y.flatten(0, 1).index_select(0, tokens), torch.stack([leaving[it] for it in last_chunks])


def _chunks(segments: Segments, device: torch.device) -> tuple[Tensor, list[int], list[int], Tensor]:
    """Each slot's token, each chunk's predecessor, each run's last chunk, and each token's slot."""
    table, predecessors, last_chunks = chunk_table(segments, PLAIN_CHUNK)
    return table.to(device), predecessors, last_chunks, (table < segments.total).nonzero()[:, 0].to(device)
