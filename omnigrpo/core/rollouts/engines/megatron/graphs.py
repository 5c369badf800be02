"""Runs decoding steps as CUDA graphs: a step is hundreds of kernels, each too short to hide its launch."""

from collections.abc import Callable
from typing import ClassVar

import torch

type Step = Callable[[int], None]  # takes the batch's width

_NARROWEST, _WIDTH_STEP = 8, 64


class EagerSteps:
    """Runs steps one by one, for CPUs and fp32, whose kernels wait for the device anyway."""

    at_once: ClassVar[int] = 1  # steps before the host looks for sequences that have finished

    def padded(self, rows: int) -> int:
        return rows

    def run(self, step: Step, width: int, times: int) -> None:
        for _ in range(times):
            step(width)


class GraphedSteps(EagerSteps):
    """Captures a graph of one step function for each width that its batch passes through, and keeps it."""

    at_once = 16

    def __init__(self, pool: "GraphPool") -> None:
        self._pool = pool
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def padded(self, rows: int) -> int:
        return graph_width(rows)

    def run(self, step: Step, width: int, times: int) -> None:
        if width not in self._graphs:
            step(width)  # compiles kernels and connects ranks, which a capture may not do
            self._graphs[width], times = self._pool.capture(step, width), times - 1
        for _ in range(times):
            self._graphs[width].replay()


class GraphPool:
    """The memory that all of an engine's graphs share, as only one runs at a time."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._newest: torch.cuda.CUDAGraph | None = None  # keeps that memory alive
        self.captures = 0

    def capture(self, step: Step, width: int) -> torch.cuda.CUDAGraph:
        """Capture a step. `torch.cuda.graph` would first free all that the trainer will need again."""
        graph, pool = torch.cuda.CUDAGraph(), self._newest.pool() if self._newest else None
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL and saves have threads
            try:
                step(width)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._newest, self.captures = graph, self.captures + 1
        return graph


def graph_width(rows: int) -> int:
    if rows > _WIDTH_STEP:
        return -(-rows // _WIDTH_STEP) * _WIDTH_STEP
    return max(_NARROWEST, 1 << (rows - 1).bit_length())
