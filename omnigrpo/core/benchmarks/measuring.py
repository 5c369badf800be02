"""Measures time and memory, in the same way for us and for a peer."""

import gc
import json
import multiprocessing
import os
import re
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from omnigrpo.core.hardware import GIB

_NAME_LENGTH = 120  # a C++ kernel's name can run to thousands of characters


class Enough(Exception):
    """Raised by a sink to leave the training loop before its last step, which would save."""


def device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"


def seconds_of(work: Callable[[], object]) -> float:
    """Return the wall-clock time of `work`, synchronising the device before and after."""
    _wait_for_device()
    start = time.perf_counter()
    work()
    _wait_for_device()
    return time.perf_counter() - start


def write_trace(work: Callable[[], object], path: Path) -> dict[str, float]:
    """Save a trace for Perfetto, and return the seconds of each GPU kernel, the slowest first."""
    with torch.profiler.profile() as profiler:
        seconds_of(work)
    path.parent.mkdir(parents=True, exist_ok=True)
    profiler.export_chrome_trace(str(path))
    seconds: Counter[str] = Counter()
    for event in json.loads(path.read_bytes())["traceEvents"]:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            seconds[event["name"][:_NAME_LENGTH]] += event["dur"] / 1e6
    return dict(seconds.most_common())


def summarise(seconds: Sequence[float], warmup: int) -> dict[str, float]:
    timed = seconds[warmup:]
    return {
        "median_s": statistics.median(timed),
        "min_s": min(timed),
        "max_s": max(timed),
        "warmup_s": sum(seconds[:warmup]),
    }


class GpuMemory:
    """Tracks allocated GPU memory, in GiB, from when it is created. Every value is 0 on a CPU."""

    def __init__(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        self.at_start = self.now

    @property
    def now(self) -> float:
        return torch.cuda.memory_allocated() / GIB

    @property
    def peak(self) -> float:
        return torch.cuda.max_memory_allocated() / GIB

    @property
    def outside_torch(self) -> float:
        """The memory that torch does not manage: the CUDA context, NCCL's buffers and other processes."""
        free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
        return (total - free - torch.cuda.memory_reserved()) / GIB

    @property
    def growth(self) -> float:
        return self.peak - self.at_start


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _wait_for_device() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def run_isolated[T](function: Callable[..., T], *args: Any) -> tuple[T, float]:
    """Call a function in a new process. Return its result and the peak resident memory in GiB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, function, *args).result()


def _measured[T](function: Callable[..., T], *args: Any) -> tuple[T, float]:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for the benchmark's result
    result = function(*args)
    # Not getrusage, whose peak a new process inherits from its parent.
    peak_kib = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    return result, int(peak_kib) / 2**20
