"""Describes a packed row's runs and what each attends to, and the positions of a decoding batch."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch

ROOT = -1
IDLE = -1  # the slot of a row that only fills the batch


@dataclass(frozen=True)
class Segments:
    """A row cut into non-empty runs of tokens. Each token sees its run's past and all of its parent.

    A run is a root (a shared prompt, a plainly packed sample, or padding) or a branch (a completion).
    The branches of a root follow it directly, and have no branches of their own.
    """

    lengths: tuple[int, ...]
    parents: tuple[int, ...]  # per run, the index of its root, or ROOT

    @classmethod
    def of_roots(cls, lengths: Sequence[int]) -> "Segments":
        return cls(tuple(lengths), (ROOT,) * len(lengths))

    @cached_property
    def starts(self) -> tuple[int, ...]:
        return (0, *accumulate(self.lengths[:-1]))

    @property
    def total(self) -> int:
        return sum(self.lengths)

    @cached_property
    def branches(self) -> dict[int, list[int]]:
        """The runs that continue each root."""
        branches: dict[int, list[int]] = {}
        for run, parent in enumerate(self.parents):
            if parent == ROOT:
                branches[run] = []
            else:
                branches[parent].append(run)
        return branches

    def plan[T](self, build: Callable[..., T], *options: Hashable) -> T:
        """`build(self, *options)`, computed once per row and shared by all layers."""
        key = (build, *options)
        if key not in self._plans:
            self._plans[key] = build(self, *options)
        return self._plans[key]

    @cached_property
    def _plans(self) -> dict[Hashable, Any]:
        return {}


class Cursors(NamedTuple):
    """For each row of a decoding batch. The rows of one group stand together."""

    slots: torch.Tensor
    prompt_lengths: torch.Tensor
    own_lengths: torch.Tensor  # the completion's tokens that are already in the cache
    places: torch.Tensor  # how many rows of the same group come before it
    page_tables: torch.Tensor  # [rows, pages]: its prompt's pages, and then its own


def index_tensor(
    values: Sequence[Any] | torch.Tensor, device: torch.device, dtype: torch.dtype = torch.int64
) -> torch.Tensor:
    return to_device(torch.as_tensor(values, dtype=dtype, device="cpu"), device)


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Sends a host tensor without waiting for the work that is queued on the device."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
