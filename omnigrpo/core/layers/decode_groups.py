"""The ranks that sample together.

A lane is one copy of the dense layers: tp x pp ranks that work on the same sequences. What training uses
as data and context parallelism are further lanes, each with groups of its own.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from omnigrpo.core.devices import compute_device


class DecodeGroups:
    def __init__(self) -> None:
        self.tp = parallel_state.get_tensor_model_parallel_group()
        self.pp = parallel_state.get_pipeline_model_parallel_group()
        self.ep = parallel_state.get_expert_model_parallel_group()
        self.lane = parallel_state.get_model_parallel_group()
        self.lanes = parallel_state.get_data_parallel_group(with_context_parallel=True)

    def summed(self, partial: Tensor) -> Tensor:
        """Over the tensor-parallel ranks, in place."""
        if self.tp.size() > 1:
            dist.all_reduce(partial, group=self.tp)
        return partial

    def joined(self, columns: Tensor) -> Tensor:
        """Every tensor-parallel rank's columns, side by side."""
        if self.tp.size() == 1:
            return columns
        return gathered(columns, self.tp).unflatten(0, (self.tp.size(), -1)).transpose(0, 1).flatten(1)

    def from_last_rank(self, *tensors: Tensor) -> None:
        """In place. Ranks that drew different tokens would stop at different times, and hang."""
        for tensor in tensors if self.lane.size() > 1 else ():
            dist.broadcast(tensor, group=self.lane, group_src=self.lane.size() - 1)

    def least_in_lane(self, number: int) -> int:
        return _reduced([number], dist.ReduceOp.MIN, self.lane)[0]

    def most_in_step(self, *numbers: int) -> list[int]:
        """Lanes that use each other's experts must take the same passes, at the same width."""
        share_experts = self.tp.size() % self.ep.size()
        return _reduced(list(numbers), dist.ReduceOp.MAX, self.lanes) if share_experts else list(numbers)


def gathered(rows: Tensor, group: Any) -> Tensor:
    everyone = rows.new_empty(group.size() * len(rows), *rows.shape[1:])
    dist.all_gather_into_tensor(everyone, rows.contiguous(), group=group)
    return everyone


def _reduced(numbers: list[int], operation: Any, group: Any) -> list[int]:
    if group.size() == 1:
        return numbers
    dist.all_reduce(values := torch.tensor(numbers, device=compute_device()), operation, group)
    return values.tolist()
