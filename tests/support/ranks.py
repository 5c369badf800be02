"""One pool of processes that serves every test that needs several ranks."""

import atexit
import functools
import gc
import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

_MOST_RANKS = 8
# Each with its number of ranks.
LAYOUTS = {
    "dp2": (2, {}),
    "tp2": (2, {"tp": 2}),
    "pp2": (2, {"pp": 2}),
    "cp2": (2, {"cp": 2}),
    "ep2": (2, {"ep": 2}),
    "tp2-cp2-ep4": (4, {"tp": 2, "cp": 2, "ep": 4}),
    "tp2-pp2": (4, {"tp": 2, "pp": 2}),
    "tp4-with-two-kv-heads": (4, {"tp": 4}),
    "tp8-ep8": (8, {"tp": 8, "ep": 8}),
}


def _serve(connection):
    import torch
    import torch.distributed as dist
    from megatron.core import parallel_state

    torch.set_num_threads(1)
    gc.freeze()
    while True:
        store, rank, ranks, function, args, kwargs = connection.recv()
        try:
            dist.init_process_group("gloo", store, timedelta(minutes=3), world_size=ranks, rank=rank)
            result = function(*args, **kwargs)
            dist.barrier()
            parallel_state.destroy_model_parallel()
            dist.destroy_process_group()
            gc.collect()  # a gloo group polls for as long as anything refers to it
            connection.send((True, result))
        except BaseException:
            connection.send((False, traceback.format_exc()))


@functools.cache
def _pool():
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    context = multiprocessing.get_context("forkserver")
    # Imported once and forked, rather than eight times.
    context.set_forkserver_preload(["tests.support.rank_programs"])
    workers = []
    for _ in range(_MOST_RANKS):
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,), daemon=True)
        process.start()
        theirs.close()
        workers.append((process, ours))
    return workers


@atexit.register
def _discard_pool():
    if _pool.cache_info().currsize:
        for process, _ in _pool():
            process.kill()
        _pool.cache_clear()


def on_ranks(ranks, function, *args, **kwargs):
    """Each rank's result of a function from `rank_programs`."""
    connections = [connection for _, connection in _pool()[:ranks]]
    with tempfile.TemporaryDirectory() as folder:
        for rank, connection in enumerate(connections):
            connection.send((f"file://{folder}/store", rank, ranks, function, args, kwargs))
        results = {}
        while waiting := [connection for connection in connections if connection not in results]:
            for connection in wait(waiting):
                succeeded, results[connection] = connection.recv()
                if not succeeded:
                    _discard_pool()  # the others may be waiting for this rank
                    raise AssertionError(
                        f"rank {connections.index(connection)} failed:\n{results[connection]}"
                    )
    return [results[connection] for connection in connections]
