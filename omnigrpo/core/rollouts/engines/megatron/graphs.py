"""Runs decoding steps as CUDA graphs: a step is hundreds of kernels, each too short to hide its launch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from omnigrpo.core.kernels.segments import IDLE, index_tensor

type Step = Callable[[Tensor], None]  # takes each row's slot

_NARROWEST, _WIDTH_STEP = 8, 64


class EagerSteps:
    """Runs steps one by one, for CPUs and fp32, whose kernels wait for the device anyway."""

    at_once = 1  # steps before the host looks for sequences that have finished

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def run(self, step: Step, slots: Sequence[int], width: int, times: int) -> None:
        for _ in range(times):
            step(self._padded(slots, width))

    def forget(self) -> None:
        """Drop what refers to the cache, as the next step will use another."""

    def _padded(self, slots: Sequence[int], width: int) -> Tensor:
        return index_tensor([*slots, *[IDLE] * (width - len(slots))], self._device)


class GraphedSteps(EagerSteps):
    """Captures a graph for each width that the batch passes through as it shrinks."""

    at_once = 16

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._newest: torch.cuda.CUDAGraph | None = None  # keeps alive the memory that they all share

    def run(self, step: Step, slots: Sequence[int], width: int, times: int) -> None:
        width = graph_width(width)
        rows = self._padded(slots, width)
        if width not in self._graphs:
            step(rows)  # compiles kernels and connects ranks, which a capture may not do
            self._graphs[width], times = (self._capture(step, rows), rows), times - 1
        graph, captured_rows = self._graphs[width]
        captured_rows.copy_(rows)
        for _ in range(times):
            graph.replay()

    def forget(self) -> None:
        self._graphs.clear()

    def _capture(self, step: Step, rows: Tensor) -> torch.cuda.CUDAGraph:
        """Capture a step. `torch.cuda.graph` would first free all that the trainer will need again."""
        graph, pool = torch.cuda.CUDAGraph(), self._newest.pool() if self._newest else None
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")  # NCCL and saves have threads
            try:
                step(rows)
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._newest = graph
        return graph


def graph_width(rows: int) -> int:
    if rows > _WIDTH_STEP:
        return -(-rows // _WIDTH_STEP) * _WIDTH_STEP
    return max(_NARROWEST, 1 << (rows - 1).bit_length())
