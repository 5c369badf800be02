"""The loss's figures, added up over rows and ranks with one wait for the device."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from megatron.core import parallel_state
from torch import Tensor

from omnigrpo.core.models.megatron.shards import gather_objects

type Figures = defaultdict[str, float]


def combine(parts: Iterable[Mapping[str, float]]) -> Figures:
    total: Figures = defaultdict(float)
    for part in parts:
        for name, value in part.items():
            total[name] = max(total[name], value) if name.startswith("worst_") else total[name] + value
    return total


def over_all_ranks(rows: Sequence[Mapping[str, Tensor]]) -> Figures:
    """`rows` is empty on all but the last pipeline stage. The ranks that share a row all hold the same."""
    own: list[dict[str, float]] = []
    if rows and parallel_state.get_tensor_and_context_parallel_rank() == 0:
        table = torch.stack([torch.stack([value.double() for value in row.values()]) for row in rows])
        own = [dict(zip(rows[0], values, strict=True)) for values in table.tolist()]
    return combine(gather_objects(combine(own)))
