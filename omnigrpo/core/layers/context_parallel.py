"""Context parallelism: each rank holds one stretch of a row.

Attention and the scan trade stretches for heads, so that each rank sees the whole row for a few heads.
Their work is then equal on every rank whatever the row holds, and no zig-zag order is needed.
"""

from typing import Any

import torch
import torch.distributed as dist
from einops import rearrange
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor
from torch.nn import functional

from omnigrpo.core.kernels.segments import Segments
from omnigrpo.core.layers.attention.kernels import shared_prompt_attention


def stretch(length: int, rank: int, ranks: int) -> slice:
    """One rank's part of a row, whose length the packer made a multiple of the ranks."""
    assert length % ranks == 0, f"a row of {length} tokens cannot be cut in {ranks}"
    return slice(rank * length // ranks, (rank + 1) * length // ranks)


def places_within(places: Tensor, part: slice) -> tuple[slice, Tensor]:
    """Which of these ascending places lie in a part of the row, and where in that part."""
    first, last = torch.searchsorted(places, torch.tensor([part.start, part.stop])).tolist()
    return slice(first, last), places[first:last] - part.start


def attend_across_ranks(q: Tensor, k: Tensor, v: Tensor, segments: Segments, group: Any) -> Tensor:
    ranks, heads = group.size(), q.shape[1]
    if k.shape[1] % ranks:
        copies = ranks if heads % (k.shape[1] * ranks) == 0 else heads // k.shape[1]
        k, v = (tensor.repeat_interleave(copies, dim=1) for tensor in (k, v))
        q, k, v = (functional.pad(tensor, (0, 0, 0, -heads % ranks)) for tensor in (q, k, v))
    q, k, v = (all_to_all(group, rearrange(x, "t (r h) d -> (r t) h d", r=ranks)) for x in (q, k, v))
    attended = all_to_all(group, shared_prompt_attention(q, k, v, segments))
    return rearrange(attended, "(r t) h d -> t (r h) d", r=ranks)[:, :heads]


def gather_cp_slices(own: Tensor, place: slice, total: int, group: Any) -> Tensor:
    """A whole row's values on every rank. Each rank's gradient reaches only its own stretch."""
    if group.size() == 1:
        return own
    whole = own.new_zeros(total)
    whole[place] = own.detach()
    dist.all_reduce(whole, group=group)
    return torch.cat([whole[: place.start], own, whole[place.stop :]])
