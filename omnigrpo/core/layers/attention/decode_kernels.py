"""Attention for each sequence's next token, over its group's prompt and its own past."""

import torch
from torch import Tensor

from omnigrpo.core.kernels.dispatch import is_fast
from omnigrpo.core.kernels.segments import IDLE, Cursors
from omnigrpo.core.layers.state import KeyValues


def attend_to_cache(q: Tensor, k: Tensor, v: Tensor, cache: KeyValues, cursors: Cursors) -> Tensor:
    """Takes q [rows, Hq, D] and k, v [rows, Hkv, D], which join the cache. An idle row gets zeros."""
    if is_fast(q):
        from omnigrpo.core.layers.attention.cuda.decode import fast_attend_to_cache

        return fast_attend_to_cache(q, k, v, cache, cursors)
    return plain_attend_to_cache(q, k, v, cache, cursors)


def plain_attend_to_cache(q: Tensor, k: Tensor, v: Tensor, cache: KeyValues, cursors: Cursors) -> Tensor:
    out, rows = torch.zeros_like(q), (cursors.slots != IDLE).nonzero()[:, 0]
    if len(rows):
        live = Cursors(*(tensor[rows] for tensor in cursors))
        cache.of_slots[live.slots, live.own_lengths] = torch.stack([k, v], dim=1)[rows]
        queries = q[rows].float().unflatten(1, (k.shape[1], -1)) * q.shape[-1] ** -0.5
        out[rows] = _attend(queries, cache, live).flatten(1, 2).to(q.dtype)
    return out


def _attend(queries: Tensor, cache: KeyValues, at: Cursors) -> Tensor:
    """Axes: prompt p, its samples s, row r, KV head h, its queries q, token t, width d."""
    shared = cache.of_prompts[:, : int(at.prompt_lengths.max())].float()
    own = cache.of_slots[at.slots, : int(at.own_lengths.max()) + 1].float()

    def with_prompts(formula: str, by_row: Tensor, of_prompts: Tensor) -> Tensor:
        """Rows are laid out by slot, so that a prompt is read once and never copied for each of them."""
        by_slot = by_row.new_zeros(len(cache.of_slots), *by_row.shape[1:]).index_copy_(0, at.slots, by_row)
        return torch.einsum(formula, by_slot.unflatten(0, (len(shared), -1)), of_prompts).flatten(0, 1)[
            at.slots
        ]

    scores = (
        _within(with_prompts("pshqd,pthd->pshqt", queries, shared[:, :, 0]), at.prompt_lengths),
        _within(torch.einsum("rhqd,rthd->rhqt", queries, own[:, :, 0]), at.own_lengths + 1),
    )
    to_prompt, to_own = torch.cat(scores, dim=-1).softmax(-1).split([shared.shape[1], own.shape[1]], dim=-1)
    from_own = torch.einsum("rhqt,rthd->rhqd", to_own, own[:, :, 1])
    return with_prompts("pshqt,pthd->pshqd", to_prompt, shared[:, :, 1]) + from_own


def _within(scores: Tensor, lengths: Tensor) -> Tensor:
    beyond = torch.arange(scores.shape[-1], device=scores.device) >= lengths[:, None, None, None]
    return scores.masked_fill(beyond, -torch.inf)
