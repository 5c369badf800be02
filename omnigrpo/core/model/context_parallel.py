"""Cuts a row into one slice for each context-parallel rank, and joins their results."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def cp_slice(length: int, rank: int, ranks: int) -> slice:
    """Return one rank's part of a row, whose length the packer made a multiple of the ranks."""
    assert length % ranks == 0, f"a row of {length} tokens cannot be cut in {ranks}"
    return slice(rank * length // ranks, (rank + 1) * length // ranks)


def places_within(places: Tensor, part: slice) -> tuple[slice, Tensor]:
    """Return which of these ascending indices lie in a part of the row, and where in that part."""
    first, last = torch.searchsorted(places, torch.tensor([part.start, part.stop])).tolist()
    return slice(first, last), places[first:last] - part.start


def gather_cp_slices(own: Tensor, place: slice, total: int, group: Any) -> Tensor:
    """Give every rank the whole row's values. Each rank's gradient reaches only its own slice."""
    if group.size() == 1:
        return own
    whole = own.new_zeros(total)
    whole[place] = own.detach()
    dist.all_reduce(whole, group=group)
    return torch.cat([whole[: place.start], own, whole[place.stop :]])
