"""All-gather and reduce-scatter along the first axis, with no gradient."""

import torch.distributed as dist
from torch import Tensor


def gather_rows(rows: Tensor, group: dist.ProcessGroup) -> Tensor:
    everyone = rows.new_empty(group.size() * len(rows), *rows.shape[1:])
    dist.all_gather_into_tensor(everyone, rows.contiguous(), group=group)
    return everyone


def scatter_sums(rows: Tensor, group: dist.ProcessGroup) -> Tensor:
    own = rows.new_empty(len(rows) // group.size(), *rows.shape[1:])
    dist.reduce_scatter_tensor(own, rows.contiguous(), group=group)
    return own
