"""Runs each of the trainer's ranks in a Ray actor."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.groups import RewardedGroup
from omnigrpo.core.hub.tensors import BUCKET_BYTES, in_buckets
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rollouts.weight_sync import (
    BroadcastSender,
    BucketMetadata,
    Rendezvous,
    SharedMemorySender,
    Transport,
    torch_broadcast,
)
from omnigrpo.core.training.packing import BatchBuilder
from omnigrpo.infra.ray.placement import ActorPlacement
from omnigrpo.pipelines.workers.worker_group import Calls, SamplingWorker, WorkerGroup, results


class TrainerActor(SamplingWorker):
    _sender: SharedMemorySender | BroadcastSender | None = None  # a rank without one only helps to gather

    def start(
        self, rendezvous: Rendezvous, recipe: Recipe, checkpoint: Path, save: Path | None, supervised: bool
    ) -> tuple[int, BatchBuilder]:
        # Imported here, so that the driver never loads Megatron.
        from omnigrpo.core.model.process_groups import join_world
        from omnigrpo.core.training.checkpoint_trainer import engine_on, start_sft_trainer, start_trainer

        join_world((rendezvous.store(self._listener), rendezvous.rank, rendezvous.size))
        self.trainer = (start_sft_trainer if supervised else start_trainer)(recipe, checkpoint)
        takes_adapters = recipe.generation.chosen_engine == "megatron"
        self._weights = self.trainer.unmerged_weights if takes_adapters else self.trainer.weights
        if save:
            self.trainer.resume(save)
        if recipe.generation.shares_weights and not supervised:
            processor = Processor(Checkpoint(checkpoint).metadata_folder, recipe.model)
            self._engine = engine_on(self.trainer, processor, recipe.generation)
        return self.trainer.replica, self.trainer.batch_builder

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self.trainer, method)(*args)

    def connect(self, transport: Transport, rendezvous: Rendezvous | None) -> None:
        if rendezvous is None:
            self._sender = SharedMemorySender()
        elif transport == "torch":
            self._sender = BroadcastSender(torch_broadcast(rendezvous, self._listener))
        else:
            from omnigrpo.core.rollouts.engines.vllm.transfer import nccl_broadcast

            assert self._listener
            self._sender = BroadcastSender(nccl_broadcast(rendezvous, self._listener))

    def begin_weights(self, trained_only: bool, bucket_bytes: int) -> None:
        self._buckets = in_buckets(self._weights(trained_only), bucket_bytes)

    def pack_next(self) -> BucketMetadata | None:
        """Gather the next bucket with the other ranks, and pack it if this rank is a sender."""
        bucket = next(self._buckets, None)
        return self._sender.pack(bucket) if self._sender and bucket else None

    def send(self) -> None:
        assert self._sender
        self._sender.send()

    def finish_weights(self) -> None:
        if self._sender:
            self._sender.finish()


class TrainerWorkers(WorkerGroup):
    def __init__(self, placements: Sequence[ActorPlacement], recipe: Recipe) -> None:
        super().__init__(
            TrainerActor, placements, [f"trainer's rank {rank}" for rank in range(len(placements))]
        )
        self._recipe = recipe

    def begin_start(self, checkpoint: Path, save: Path | None, supervised: bool = False) -> Calls:
        """Start the ranks without waiting. Once these calls have returned, call `finish_start`."""
        (address,), size = results(self.start_call(0, "listen")), len(self.actors)
        shared = self._recipe, checkpoint, save, supervised
        arguments = {r: (Rendezvous(address, r, size), *shared) for r in range(size)}
        self._starting = self.start_calls("start", arguments)
        return self._starting

    def finish_start(self) -> None:
        started = results(self._starting)
        self._replicas: list[int] = [replica for replica, _ in started]
        self._batch_builder: BatchBuilder = started[0][1]

    def train(self, groups: Sequence[RewardedGroup], step: int) -> dict[str, float]:
        # A DP replica's share is shipped once, however many ranks it has, and they pack it.
        shares = [ray.put(updates) for updates in self._batch_builder.plan(groups)]
        arguments = {r: ("run_planned", shares[replica], step) for r, replica in enumerate(self._replicas)}
        return results(self.start_calls("call", arguments))[0]

    def weights(self, trained_only: bool) -> "RemoteWeights":
        return RemoteWeights(self, trained_only)

    def save(self, folder: Path) -> None:
        self.call_all("call", "save", folder)

    def finish_save(self) -> None:
        self.call_all("call", "finish_save")

    def offload(self, weights: bool) -> None:
        if self._recipe.generation.colocated:
            self.call_all("call", "offload", weights)

    def restore(self) -> None:
        if self._recipe.generation.colocated:
            self.call_all("call", "restore")


@dataclass(frozen=True)
class RemoteWeights:
    """A handle to the weights on the trainer's ranks. An engine's workers take them straight from there."""

    trainer: TrainerWorkers
    trained_only: bool
    bucket_bytes: int = BUCKET_BYTES
