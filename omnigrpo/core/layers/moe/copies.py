"""Lays out a copy of each token for each of its experts, with every expert's rows padded to whole tiles."""

from typing import NamedTuple

import torch
from torch import Tensor


class Copies(NamedTuple):
    slots: Tensor  # [tokens, top_k]: the row of each copy
    sources: Tensor  # each row's token, or -1 for padding
    ends: Tensor  # of each expert's rows; after the last there is only padding
    owners: Tensor  # each tile's expert

    def in_rows(self, values: Tensor) -> Tensor:
        """From a number for each copy to one for each row."""
        return values.new_zeros(len(self.sources)).scatter(0, self.slots.flatten(), values.flatten())


def place_copies(chosen: Tensor, experts: int, tile: int) -> Copies:
    """Give each (token, expert) pair a row, by expert. Any routing fits, so the host need not wait."""
    wanted, order = chosen.flatten().to(torch.int16).sort(stable=True)
    edges = torch.searchsorted(wanted, torch.arange(experts + 1, dtype=torch.int16, device=chosen.device))
    padding = -edges.diff() % tile
    padding_so_far = padding.cumsum(0)
    rows = torch.arange(len(order), device=chosen.device) + (padding_so_far - padding)[wanted.int()]
    sources = torch.full(((len(order) // tile + experts) * tile,), -1, device=chosen.device)
    ends, tiles = edges[1:] + padding_so_far, torch.arange(0, len(sources), tile, device=chosen.device)
    return Copies(
        slots=torch.empty_like(order).scatter_(0, order, rows).view(chosen.shape),
        sources=sources.scatter_(0, rows, order // chosen.shape[1]),
        ends=ends.int(),
        owners=torch.searchsorted(ends, tiles, right=True, out_int32=True),
    )
