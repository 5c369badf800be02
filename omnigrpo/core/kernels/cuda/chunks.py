"""A row as tables that the recurrent kernels read: its runs, and their chunks of at most CHUNK tokens."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.segments import ROOT, Segments, index_tensor

CHUNK = tl.constexpr(64)


@dataclass(frozen=True)
class Chunks:
    runs: Tensor  # per run: first token, tokens, first chunk, parent, branches
    spans: Tensor  # per chunk: first token, tokens, run
    roots: Tensor
    branches: Tensor

    @staticmethod
    def of(segments: Segments, device: torch.device) -> "Chunks":
        runs: list[tuple[int, ...]] = []
        spans: list[tuple[int, ...]] = []
        for run, (start, length) in enumerate(zip(segments.starts, segments.lengths, strict=True)):
            runs.append(
                (start, length, len(spans), segments.parents[run], len(segments.branches.get(run, ())))
            )
            spans += [
                (start + at, min(CHUNK.value, length - at), run) for at in range(0, length, CHUNK.value)
            ]
        branches = [run for run, parent in enumerate(segments.parents) if parent != ROOT]
        tables = (runs, spans, list(segments.branches), branches)
        return Chunks(*(index_tensor(table, device, torch.int32) for table in tables))


@triton.jit
def read_span(spans: tensor, chunk: tensor) -> tuple[tensor, ...]:
    entry = spans + 3 * chunk
    return tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def read_run(runs: tensor, run: tensor) -> tuple[tensor, ...]:
    entry = runs + 5 * run
    first_chunk = tl.load(entry + 2).to(tl.int64)
    return (
        tl.load(entry).to(tl.int64),
        tl.load(entry + 1),
        first_chunk,
        tl.load(entry + 3),
        tl.load(entry + 4),
    )


@triton.jit
def decay_between(s: tensor, LATER_FIRST: constexpr) -> tensor:
    """exp(s[i] - s[j]) where j <= i, else 0; indexed [i, j], or [j, i]."""
    rows = tl.arange(0, CHUNK)
    if LATER_FIRST:
        gap = tl.where(rows[:, None] >= rows[None, :], s[:, None] - s[None, :], float("-inf"))
    else:
        gap = tl.where(rows[:, None] <= rows[None, :], s[None, :] - s[:, None], float("-inf"))
    return tl.exp(gap)
