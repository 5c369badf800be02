"""Computes a step's metrics: the loss's, summed over rows and ranks, and the devices' throughput."""

import resource
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from omnigrpo.core.hardware import GIB, find_gpu
from omnigrpo.core.model.shards import gather_objects
from omnigrpo.core.recipes.train import TrainSettings
from omnigrpo.core.training.packing import Update


def sum_over_ranks(rows: Sequence[Mapping[str, Tensor]]) -> defaultdict[str, float]:
    """Add up the rows' sums over all DP replicas. Collective; only the last pipeline stage has any rows."""
    own: list[dict[str, float]] = []
    if rows and parallel_state.get_tensor_and_context_parallel_rank() == 0:  # the others hold the same
        table = torch.stack([torch.stack([value.double() for value in row.values()]) for row in rows])
        own = [dict(zip(rows[0], values, strict=True)) for values in table.tolist()]
    return _combine(gather_objects(_combine(own)))


def _combine(parts: Iterable[Mapping[str, float]]) -> defaultdict[str, float]:
    """Add up the parts' values by name. A name that starts with `worst_` takes the maximum."""
    total: defaultdict[str, float] = defaultdict(float)
    for part in parts:
        for name, value in part.items():
            total[name] = max(total[name], value) if name.startswith("worst_") else total[name] + value
    return total


def utilisation(flops: float, seconds: float, settings: TrainSettings) -> float | None:
    """Return one GPU's MFU, against its dense rate in the products' precision. None for an unknown GPU."""
    precision = "bf16" if settings.emulate_precision else settings.precision
    gpu = find_gpu(torch.cuda.get_device_name()) if torch.cuda.is_available() else None
    return flops / seconds / gpu.peak_flops(precision) if gpu else None


def _allocator_retries() -> int:
    return torch.cuda.memory_stats().get("num_alloc_retries", 0)


class Throughput:
    """Measures tokens, FLOPs and peak memory from its creation on."""

    def __init__(self, settings: TrainSettings) -> None:
        self._settings = settings
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        self._start, self._retries = time.perf_counter(), _allocator_retries()

    def metrics(self, updates: Sequence[Update]) -> dict[str, float]:
        """Report over all ranks (collective). A CPU run has no rates, since its ranks share their cores."""
        tokens = sum(update.needed_tokens for update in updates)
        flops = sum(update.needed_flops for update in updates)
        if on_gpus := torch.cuda.is_available():
            torch.cuda.synchronize()
            own_peak = torch.cuda.max_memory_allocated()
        else:
            own_peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        own = time.perf_counter() - self._start, own_peak, _allocator_retries() - self._retries
        seconds, peak, retries = map(max, zip(*gather_objects(own), strict=True))
        work = {"needed_tokens": tokens, "needed_tflop": flops / 1e12, "seconds/updates": seconds}
        if not on_gpus:
            return work | {"peak_host_memory_gib": peak / GIB}
        gpu_seconds = seconds * dist.get_world_size()
        metrics = work | {
            "tokens_per_s_per_gpu": tokens / gpu_seconds,
            "tflops_per_gpu": flops / gpu_seconds / 1e12,
            "peak_memory_gib": peak / GIB,
            "allocator_retries": retries,
        }
        mfu = utilisation(flops, gpu_seconds, self._settings)
        return metrics if mfu is None else metrics | {"mfu": mfu}
