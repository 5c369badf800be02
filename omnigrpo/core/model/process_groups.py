"""Joining the other ranks, in a plain process, under torchrun or in a Ray actor."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from omnigrpo.core.devices import compute_device
from omnigrpo.core.model.patches import patch_megatron
from omnigrpo.core.recipes.train import ParallelSettings

_ARRIVALS = "omnigrpo/arrivals"  # a key in each group's store


def join_world(rendezvous: tuple[dist.Store, int, int] | None = None) -> int:
    """Start torch.distributed from a (store, rank, ranks), from torchrun's variables, or alone.

    Returns the number of ranks.
    """
    if dist.is_initialized():
        return dist.get_world_size()
    gpu = torch.cuda.is_available()
    if gpu:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if rendezvous is None and "RANK" not in os.environ:
        # A lone rank has nobody to listen for.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        rendezvous = (dist.HashStore(), 0, 1)
    store, rank, ranks = rendezvous or (None, -1, -1)
    # A group that is bound to its device connects at once, and never guesses a device in a barrier.
    backend, device = ("nccl", compute_device()) if gpu else ("gloo", None)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, device_id=device)
    return dist.get_world_size()


def wait_for_ranks(group: dist.ProcessGroup | None = None) -> None:
    """Wait on the host, with no time limit, until every rank of the group or the world has called this.

    Call it between a rank's own reading or writing and the next collective. NCCL ends a process
    whose collective has waited for ten minutes, and storage can be slower than that.
    """
    group = group or dist.distributed_c10d._get_default_group()
    store, size, start = group.get_group_store(), group.size(), time.monotonic()
    # No rank adds again before all have added, so the count is a multiple of the size between calls.
    everyone = math.ceil(store.add(_ARRIVALS, 1) / size) * size
    while store.add(_ARRIVALS, 0) < everyone:
        time.sleep(min((time.monotonic() - start) / 10, 0.1))


def arrange_ranks(parallel: ParallelSettings) -> None:
    """Give Megatron this layout, in place of any that it had."""
    patch_megatron()
    parallel_state.destroy_model_parallel()
    with _connecting_on_first_use():
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=parallel.tp,
            pipeline_model_parallel_size=parallel.pp,
            context_parallel_size=parallel.cp,
            expert_model_parallel_size=parallel.ep,
            expert_tensor_parallel_size=1,
            create_gloo_process_groups=False,
        )
    tensor_parallel.model_parallel_cuda_manual_seed(0)


@contextmanager
def _connecting_on_first_use() -> Iterator[None]:
    """Binds new groups only afterwards, or each of Megatron's many would take GPU memory, used or not."""
    world = dist.distributed_c10d._get_default_group()
    device, world.bound_device_id = world.bound_device_id, None
    try:
        yield
    finally:
        for group in dist.distributed_c10d._world.pg_map:
            group.bound_device_id = device
