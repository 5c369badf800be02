"""The gated delta rule, over a packed row whose completions continue their prompt, and a token at a time.

For each token, a value head's state S [key width, value width] first decays, S *= exp(g). It is then moved a
share beta of the way to holding the value under the key, S += k (beta (v - k S)), and the output is q S.
"""

from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from omnigrpo.core.kernels.dispatch import is_fast
from omnigrpo.core.kernels.recurrence import causal_conv, chunk_table, to_chunks
from omnigrpo.core.kernels.segments import IDLE, ROOT, Cursors, Segments, index_tensor
from omnigrpo.core.layers.delta_net.spec import CHUNK, NORM_EPS, DeltaNetSpec
from omnigrpo.core.layers.state import DeltaState, DeltaWeights, read_states, write_states


def split_projection(fused: Tensor, spec: DeltaNetSpec) -> tuple[Tensor, ...]:
    """Split [tokens, some key heads' channels] into the convolution's input, z, b and a."""
    *qkv, z, b, a = spec.widths
    parts = fused.unflatten(1, (-1, sum(spec.widths))).split([sum(qkv), z, b, a], dim=2)
    return tuple(part.flatten(1) for part in parts)


def delta_scan(
    qkv: Tensor, b: Tensor, a: Tensor, weights: DeltaWeights, spec: DeltaNetSpec, segments: Segments
) -> tuple[Tensor, Tensor]:
    """Return the output [tokens, value heads, width], and the state that each run of the row leaves."""
    inputs = qkv, *_gates(b, a, weights), weights.conv_weight, spec, segments
    if is_fast(qkv):
        from omnigrpo.core.layers.delta_net.cuda.scan import fast_delta_scan

        return fast_delta_scan(*inputs)
    return plain_delta_scan(*inputs)


def plain_delta_scan(
    qkv: Tensor, beta: Tensor, log_decay: Tensor, conv_weight: Tensor, spec: DeltaNetSpec, segments: Segments
) -> tuple[Tensor, Tensor]:
    convolved = silu(causal_conv(qkv.float(), conv_weight.float(), segments))
    plan, inputs = segments.plan(_plan, qkv.device), (*_heads(convolved, spec), beta, log_decay)
    q, k, v, beta, log_decay = (to_chunks(it, plan.slots, CHUNK).transpose(1, 2) for it in inputs)
    decayed = log_decay.cumsum(-1)  # [chunks, heads, positions], from the chunk's start
    causal = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=q.device).tril()
    between = (decayed[..., None] - decayed[..., None, :]).masked_fill(~causal, -torch.inf).exp()
    # What a token writes depends on what those before it in its chunk wrote: a triangular system, solved
    # once for the values and once for the part that is linear in the state that enters the chunk.
    system = beta[..., None] * (k @ k.mT) * between
    sides = beta[..., None] * torch.cat([v, k * decayed.exp()[..., None]], dim=-1)
    solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
    fresh, recall = solved.split([v.shape[-1], k.shape[-1]], dim=-1)
    to_end = (k * (decayed[..., -1:] - decayed).exp()[..., None]).mT
    entering, written, leaving = _across_chunks(fresh, recall, to_end, decayed[..., -1].exp(), plan)
    out = (q * decayed.exp()[..., None]) @ entering + (q @ k.mT * between) @ written
    tokens = out.transpose(1, 2).flatten(0, 1).index_select(0, plan.tokens)
    return tokens.to(qkv.dtype), leaving.index_select(0, plan.last_chunks)


class _Plan(NamedTuple):
    """A row's chunks in levels: each follows from one in the level before, or in the first from zeros."""

    slots: Tensor  # the token in each place of each chunk
    tokens: Tensor  # the place of each token
    sizes: list[int]  # of the levels
    predecessors: list[Tensor]  # for each later level, within the one before
    last_chunks: Tensor  # of each run


def _plan(segments: Segments, device: torch.device) -> _Plan:
    slots, predecessors, last_chunks = chunk_table(segments, CHUNK)
    depths: list[int] = []
    for predecessor in predecessors:
        depths.append(0 if predecessor == ROOT else depths[predecessor] + 1)
    order = sorted(range(len(depths)), key=depths.__getitem__)
    place = dict(zip(order, range(len(order)), strict=True))
    levels = [list(level) for _, level in groupby(order, depths.__getitem__)]
    starts = accumulate(map(len, levels), initial=0)
    within = [
        index_tensor([place[predecessors[chunk]] - start for chunk in level], device)
        for level, start in zip(levels[1:], starts, strict=False)
    ]
    slots = slots.view(-1, CHUNK)[order].flatten()
    tokens = slots.argsort(stable=True)[: segments.total]
    ends = [place[chunk] for chunk in last_chunks]
    slots, tokens, lasts = (index_tensor(it, device) for it in (slots, tokens, ends))
    return _Plan(slots, tokens, [*map(len, levels)], within, lasts)


def _across_chunks(fresh: Tensor, recall: Tensor, to_end: Tensor, kept: Tensor, plan: _Plan) -> list[Tensor]:
    """Return each chunk's entering state, what its tokens write, and its leaving state."""
    levels = zip(*(tensor.split(plan.sizes) for tensor in (fresh, recall, to_end, kept)), strict=True)
    found: list[tuple[Tensor, Tensor, Tensor]] = []
    for depth, (own_fresh, own_recall, own_to_end, own_kept) in enumerate(levels):
        if depth:
            state = found[-1][2].index_select(0, plan.predecessors[depth - 1])
        else:
            state = fresh.new_zeros(*own_to_end.shape[:-1], fresh.shape[-1])
        written = own_fresh - own_recall @ state
        found.append((state, written, state * own_kept[..., None, None] + own_to_end @ written))
    return [torch.cat(part) for part in zip(*found, strict=True)]


def delta_step(
    qkv: Tensor,
    b: Tensor,
    a: Tensor,
    weights: DeltaWeights,
    spec: DeltaNetSpec,
    state: DeltaState,
    at: Cursors,
) -> Tensor:
    """Move each row's slot on by a token. Return [rows, value heads, width], with zeros for an idle row."""
    if is_fast(qkv):
        from omnigrpo.core.layers.delta_net.cuda.decode import fast_delta_step

        return fast_delta_step(qkv, b, a, weights, spec, state, at)
    return plain_delta_step(qkv, b, a, weights, spec, state, at)


def plain_delta_step(
    qkv: Tensor,
    b: Tensor,
    a: Tensor,
    weights: DeltaWeights,
    spec: DeltaNetSpec,
    state: DeltaState,
    at: Cursors,
) -> Tensor:
    out, rows = qkv.new_zeros(*b.shape, spec.value_dim), (at.slots != IDLE).nonzero()[:, 0]
    slots = at.slots[rows]
    inputs = torch.cat([state.windows[slots], qkv[rows, None]], dim=1)
    q, k, v = _heads(silu((inputs.mT * weights.conv_weight.float()).sum(-1)), spec)
    beta, log_decay = _gates(b[rows], a[rows], weights)
    states = read_states(state.states, slots) * log_decay.exp()[..., None, None]
    states += k[..., None] * (beta[..., None] * (v - (k[..., None] * states).sum(-2)))[..., None, :]
    write_states(state.states, slots, states)
    state.windows[slots] = inputs[:, 1:]
    return out.index_copy_(0, rows, (q[..., None] * states).sum(-2).to(out.dtype))


def _heads(convolved: Tensor, spec: DeltaNetSpec) -> tuple[Tensor, Tensor, Tensor]:
    """Return q, k and v for each value head. Keys have length 1, and queries 1 / sqrt(their width)."""
    widths, repeats = spec.widths[:3], spec.value_heads // spec.key_heads
    q, k, v = convolved.unflatten(1, (-1, sum(widths))).split(widths, dim=2)
    q, k = (it * (it.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt() for it in (q, k))
    q, k = (it.repeat_interleave(repeats, dim=1) for it in (q * spec.key_dim**-0.5, k))
    return q, k, v.unflatten(2, (repeats, -1)).flatten(1, 2)


def _gates(b: Tensor, a: Tensor, weights: DeltaWeights) -> tuple[Tensor, Tensor]:
    return b.float().sigmoid(), -weights.a_log.float().exp() * softplus(a.float() + weights.dt_bias)
