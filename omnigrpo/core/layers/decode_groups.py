"""The process groups of the ranks that sample together.

A DP replica is one copy of the dense layers: tp x pp ranks that work on the same sequences. What training
uses for context parallelism gives further replicas here, each with prompts of its own.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from omnigrpo.core.devices import compute_device
from omnigrpo.core.kernels.collectives import gather_rows


class DecodeGroups:
    def __init__(self) -> None:
        self.tp = parallel_state.get_tensor_model_parallel_group()
        self.pp = parallel_state.get_pipeline_model_parallel_group()
        self.ep = parallel_state.get_expert_model_parallel_group()
        self.replica = parallel_state.get_model_parallel_group()
        self.dp = parallel_state.get_data_parallel_group(with_context_parallel=True)

    def all_reduce(self, partial: Tensor) -> Tensor:
        """Sum over the tensor-parallel ranks, in place."""
        if self.tp.size() > 1:
            dist.all_reduce(partial, group=self.tp)
        return partial

    def gather_columns(self, columns: Tensor) -> Tensor:
        """Return every tensor-parallel rank's columns, side by side."""
        if self.tp.size() == 1:
            return columns
        return gather_rows(columns, self.tp).unflatten(0, (self.tp.size(), -1)).transpose(0, 1).flatten(1)

    def broadcast_from_last(self, *tensors: Tensor) -> None:
        """Give the replica its last rank's values. Ranks that drew different tokens would hang."""
        for tensor in tensors if self.replica.size() > 1 else ():
            dist.broadcast(tensor, group=self.replica, group_src=self.replica.size() - 1)

    def replica_max(self, values: Tensor) -> Tensor:
        """Take each value's maximum over the replica's ranks, in place."""
        if self.replica.size() > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX, self.replica)
        return values

    def replica_min(self, *numbers: int) -> list[int]:
        return _reduced(list(numbers), dist.ReduceOp.MIN, self.replica)

    def lockstep_max(self, *numbers: int) -> list[int]:
        """Take the maximum over replicas that use each other's experts: they must take the same passes."""
        share_experts = self.tp.size() % self.ep.size()
        return _reduced(list(numbers), dist.ReduceOp.MAX, self.dp) if share_experts else list(numbers)


def _reduced(numbers: list[int], operation: Any, group: Any) -> list[int]:
    if group.size() == 1:
        return numbers
    dist.all_reduce(values := torch.tensor(numbers, device=compute_device()), operation, group)
    return values.tolist()
