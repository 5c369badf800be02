"""The trainer's ranks, one Ray actor each."""

import os
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist

from omnigrpo.core.generation.buckets import in_buckets
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.training.updates import Planner, RewardedGroup
from omnigrpo.infra.placement import Slot, device_environment
from omnigrpo.pipelines.actors.wire import WireBucket, from_wire, to_wire


class RankActor:
    def __init__(self, rank: int, local_rank: int) -> None:
        self._rank = rank
        self._listener: int | None = None
        os.environ["LOCAL_RANK"] = str(local_rank)

    def listen(self) -> tuple[str, int]:
        """Bind the ranks' meeting point to this node's address; torch would listen on every interface."""
        listener = socket.create_server((ray.util.get_node_ip_address(), 0))
        address = listener.getsockname()
        self._listener = listener.detach()
        return address

    def start(
        self, address: tuple[str, int], ranks: int, recipe: Recipe, checkpoint: Path, save: Path | None
    ) -> tuple[int, Planner]:
        # Here, so that the driver never loads Megatron.
        from omnigrpo.core.models.megatron.ranks import join_world
        from omnigrpo.core.training.checkpoint_trainer import start_trainer

        store = dist.TCPStore(*address, ranks, is_master=self._rank == 0, master_listen_fd=self._listener)
        join_world((store, self._rank, ranks))
        self._trainer = start_trainer(recipe, checkpoint)
        if save:
            self._trainer.resume(save)
        return self._trainer.replica, self._trainer.planner

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._trainer, method)(*args)

    def begin_weights(self, trained_only: bool) -> None:
        self._buckets = in_buckets(self._trainer.weights(trained_only))

    def next_weights(self) -> WireBucket | None:
        """Every rank helps to gather a bucket, and the first one sends it. None is the end."""
        bucket = next(self._buckets, None)
        return None if bucket is None else to_wire(bucket if self._rank == 0 else [])


class TrainerFleet:
    def __init__(self, slots: Sequence[Slot], recipe: Recipe, checkpoint: Path, save: Path | None) -> None:
        """Returns while the ranks are still starting; `wait` for them before anything else."""
        self.actors = [_rank_actor(rank, slots) for rank in range(len(slots))]
        address = self.actors[0].listen.remote()
        self._starting = [
            actor.start.remote(address, len(slots), recipe, checkpoint, save) for actor in self.actors
        ]

    def wait(self) -> None:
        started = ray.get(self._starting)
        self._replicas: list[int] = [replica for replica, _ in started]
        self._planner: Planner = started[0][1]

    def train(self, groups: Sequence[RewardedGroup], step: int) -> dict[str, float]:
        # Packed once, here. A replica's rows are shipped once, however many ranks share them.
        shares = [ray.put(updates) for updates in self._planner.plan(groups)]
        calls = [
            actor.call.remote("run_updates", shares[replica], step)
            for actor, replica in zip(self.actors, self._replicas, strict=True)
        ]
        return ray.get(calls)[0]

    def weights(self, trained_only: bool) -> Iterator[tuple[str, torch.Tensor]]:
        ray.get([actor.begin_weights.remote(trained_only) for actor in self.actors])
        coming = [actor.next_weights.remote() for actor in self.actors]
        while (bucket := ray.get(coming)[0]) is not None:
            coming = [actor.next_weights.remote() for actor in self.actors]  # gathered while this one loads
            yield from from_wire(bucket)

    def save(self, folder: Path) -> None:
        self._on_every_rank("save", folder)

    def finish_save(self) -> None:
        self._on_every_rank("finish_save")

    def offload(self, weights: bool) -> None:
        self._on_every_rank("offload", weights)

    def restore(self) -> None:
        self._on_every_rank("restore")

    def _on_every_rank(self, method: str, *args: Any) -> None:
        ray.get([actor.call.remote(method, *args) for actor in self.actors])


def _rank_actor(rank: int, slots: Sequence[Slot]) -> Any:
    slot = slots[rank]
    # NCCL uses NVLink only between GPUs that a process can see.
    neighbours = [other for other in slots if other.node == slot.node]
    environment = device_environment(neighbours, slot.cores // len(neighbours))
    local_rank = rank - slots.index(neighbours[0])
    return ray.remote(RankActor).options(**slot.options, runtime_env=environment).remote(rank, local_rank)
