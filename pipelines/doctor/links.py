"""Measures each process group's transports and all-reduce bandwidth.

Each group is created anew, so that NCCL connects it and logs its transports during the measurement.
"""

import os
import re
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import torch

from omnigrpo.core.devices import compute_device
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rollouts.weight_sync import Rendezvous
from omnigrpo.infra.jobs.specs import Check
from omnigrpo.pipelines.doctor import on_ranks
from omnigrpo.pipelines.workers.engine import EngineWorkers
from omnigrpo.pipelines.workers.launch import RolloutEngine
from omnigrpo.pipelines.workers.trainer import TrainerWorkers
from omnigrpo.pipelines.workers.worker_group import WorkerGroup, results

TCP = "NET/Socket"
_FAST_BYTES, _SLOW_BYTES = 2**28, 2**22  # of an all-reduce between GPUs of their own, and of any other
_TRANSPORT = re.compile(r"NCCL INFO Channel .* via (P2P|SHM|NET/[^/\n]+)")

type Members = Sequence[tuple[WorkerGroup, int]]  # a group's actors, by their rank in it


@dataclass(frozen=True)
class LinkMeasurement:
    """One rank's measurement of its process group."""

    transports: set[str]
    gb_per_s: float  # the bus bandwidth of an all-reduce, as nccl-tests counts it
    tcp_was_asked_for: bool = False


def nccl_logging(folder: Path) -> dict[str, str]:
    """Return the variables that give each process a log of its connections in `folder`."""
    return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT", "NCCL_DEBUG_FILE": f"{folder}/nccl-%h-%p.log"}


def check_links(recipe: Recipe, engine: RolloutEngine, trainer: TrainerWorkers) -> Iterator[Check]:
    cluster = recipe.cluster
    size = _FAST_BYTES if cluster.gpus_per_node and not cluster.share_gpus else _SLOW_BYTES
    for name, groups in _groups(recipe, engine, trainer).items():
        if len(groups[0]) > 1:
            hosts = [workers.hosts[index] for members in groups for workers, index in members]
            yield judge(f"{name}, {len(groups[0])} ranks", _measure_all(groups, size), hosts)


def judge(group: str, links: Sequence[LinkMeasurement], hosts: Sequence[str]) -> Check:
    """Report a kind of group by its slowest rank, and warn if NCCL fell back to TCP between nodes."""
    transports = sorted({name for link in links for name in link.transports})
    detail = f"{group}: {' and '.join(transports) or 'not logged'}, {min(k.gb_per_s for k in links):.3g} GB/s"
    slow = [
        host
        for host, link in zip(hosts, links, strict=True)
        if TCP in link.transports and not link.tcp_was_asked_for
    ]
    if not slow:
        return Check(step="link", detail=detail)
    remedy = "Give the jobs the RDMA devices (docs/clusters.md), or set NCCL_IB_DISABLE=1 if there are none."
    warning = f"{detail}. NCCL found no RDMA device and uses TCP, which is many times slower. {remedy}"
    return Check(step="link", status="warning", node=", ".join(dict.fromkeys(slow)), detail=warning)


def transports_in(log: str) -> set[str]:
    return set(_TRANSPORT.findall(log))


def _groups(recipe: Recipe, engine: RolloutEngine, trainer: TrainerWorkers) -> dict[str, list[Members]]:
    by_rank = trainer.on_ranks(on_ranks.group_ranks)
    groups = {name: _in(trainer, sorted({own[name] for own in by_rank})) for name in by_rank[0]}
    if isinstance(engine, EngineWorkers):
        actors = range(len(engine.actors))
        groups["the engine"] = _in(engine, batched(actors, recipe.generation.replica_size))
        if not recipe.generation.colocated:
            groups["the refit"] = [[(trainer, 0), *((engine, index) for index in actors)]]
    return groups


def _in(workers: WorkerGroup, groups: Iterable[Sequence[int]]) -> list[Members]:
    return [[(workers, index) for index in group] for group in groups]


def _measure_all(groups: Sequence[Members], size: int) -> list[LinkMeasurement]:
    """Measure all groups of a kind at once, as they share the network in training."""
    calls: dict[Any, str] = {}
    for members in groups:
        leader, first = members[0]
        (address,) = results(leader.start_call(first, "listen"))
        for rank, (workers, index) in enumerate(members):
            calls |= workers.start_call(
                index, "__ray_call__", _measure, Rendezvous(address, rank, len(members)), size
            )
    return results(calls)


def _measure(actor: Any, rendezvous: Rendezvous, size: int) -> LinkMeasurement:
    """Join a new group from inside an actor, and time an all-reduce of `size` bytes."""
    logged = len(_nccl_log())
    group, data = actor.join(rendezvous), torch.zeros(size // 4, device=compute_device())
    _all_reduce_seconds(group, data[:1])  # a large one may go through the switch, and connect no ring
    seconds = min(_all_reduce_seconds(group, data) for _ in range(3))
    transports = transports_in(_nccl_log()[logged:]) if data.is_cuda else {"gloo"}
    group.shutdown()
    asked = os.environ.get("NCCL_IB_DISABLE") == "1" or os.environ.get("NCCL_NET", "").lower() == "socket"
    return LinkMeasurement(
        transports, 2 * (rendezvous.size - 1) / rendezvous.size * size / seconds / 1e9, asked
    )


def _all_reduce_seconds(group: Any, data: torch.Tensor) -> float:
    began = time.perf_counter()
    group.allreduce([data]).wait()
    data[0].item()  # waits for the GPU
    return time.perf_counter() - began


def _nccl_log() -> str:
    host = socket.gethostname().partition(".")[0]
    file = Path(os.environ["NCCL_DEBUG_FILE"].replace("%h", host).replace("%p", str(os.getpid())))
    return file.read_text(errors="replace") if file.exists() else ""
