"""Who sees whom in a packed row."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

ROOT = -1


@dataclass(frozen=True)
class Segments:
    """A row cut into non-empty runs of tokens. Each token sees its run's past and all of its parent.

    A run is a root (a shared prompt, a plainly packed sample, or padding) or a branch (a completion).
    The branches of a root follow it directly, and have no branches of their own.
    """

    lengths: tuple[int, ...]
    parents: tuple[int, ...]  # per run, the index of its root, or ROOT

    @cached_property
    def starts(self) -> tuple[int, ...]:
        return (0, *accumulate(self.lengths[:-1]))

    @property
    def total(self) -> int:
        return sum(self.lengths)
