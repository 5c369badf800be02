"""Running one side of a benchmark in a process of its own, so that its peak memory is its alone."""

import multiprocessing
import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def run_isolated[T](function: Callable[..., T], *args: Any) -> tuple[T, float]:
    """The function's result, and the most resident memory that its process held, in GiB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, function, *args).result()


def _measured[T](function: Callable[..., T], *args: Any) -> tuple[T, float]:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for the benchmark's result
    result = function(*args)
    # Not getrusage, whose peak a new process inherits from its parent.
    peak_kib = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    return result, int(peak_kib) / 2**20
