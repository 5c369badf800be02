"""Runs the engine on Ray: as replicas with actors of their own, or on the trainer's actors."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any

import ray

from omnigrpo.core.groups import Media
from omnigrpo.core.recipes.generation import EngineName
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rollouts.engine import Request
from omnigrpo.core.rollouts.engines.start import start_replica
from omnigrpo.core.rollouts.stream import ReplicatedEngine
from omnigrpo.core.rollouts.weight_sync import BucketMetadata, Rendezvous, Transport
from omnigrpo.infra.ray.placement import ActorPlacement
from omnigrpo.pipelines.workers.trainer import RemoteWeights, TrainerWorkers
from omnigrpo.pipelines.workers.worker_group import Calls, SamplingWorker, WorkerGroup, results


class EngineActor(SamplingWorker):
    def start(
        self, replica: int, rendezvous: Rendezvous, recipe: Recipe, folder: Path, load_weights: bool
    ) -> None:
        """Start this rank. A colocated engine starts asleep."""
        self._engine = start_replica(folder, recipe, replica, rendezvous, self._listener, load_weights)
        self._engine.sleep()

    def connect(self, transport: Transport, rendezvous: Rendezvous | None) -> None:
        self._receive = self._engine.receiver(transport, rendezvous)

    def receive(self, metadata: BucketMetadata) -> None:
        bucket = self._receive(metadata)
        metadata.check(bucket)
        self._engine.load_bucket(bucket)

    def finish_refit(self, version: int) -> None:
        self._engine.finish_refit(version)

    def sleep(self) -> None:
        self._engine.sleep()

    def wake(self) -> None:
        self._engine.wake()


class RemoteEngine(ReplicatedEngine):
    """An engine whose DP replicas are on actors. The Megatron engine can have several in one world."""

    _actors: WorkerGroup
    _recipe: Recipe

    def call_replicas(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        if method == "run_round":
            engine = self._recipe.generation.chosen_engine
            arguments = [
                ({key: _for_shipping(it, engine) for key, it in own.items()},) for (own,) in arguments
            ]
        calls: dict[int, Any] = {}
        for members, own in zip(self._members, arguments, strict=True):
            shipped = ray.put(own) if len(members) > 1 and own and own[0] else own  # once for all its ranks
            calls |= dict.fromkeys(members, (method, shipped))
        answers = dict(zip(calls, results(self._actors.start_calls("call_engine", calls)), strict=True))
        return [answers[members[0]] for members in self._members]

    def _find_replicas(self, worlds: Sequence[range]) -> None:
        found, members = self._actors.call_all("replica"), dict[tuple[int, int], list[int]]()
        for number, world in enumerate(worlds):
            for actor in world:
                members.setdefault((number, found[actor]), []).append(actor)
        self._members, self.replica_count = list(members.values()), len(members)


class EngineWorkers(WorkerGroup, RemoteEngine):
    """An Engine[RemoteWeights] of replicas, each of which is a torch.distributed world of its own."""

    shares_weights = False

    def __init__(self, replicas: Sequence[Sequence[ActorPlacement]], recipe: Recipe) -> None:
        roles = [
            f"engine's replica {replica}, rank {rank},"
            for replica, placements in enumerate(replicas)
            for rank in range(len(placements))
        ]
        super().__init__(EngineActor, list(chain(*replicas)), roles)
        self._replicas = [range(*ends) for ends in pairwise(accumulate(map(len, replicas), initial=0))]
        self.hosts_by_replica = [[self.hosts[index] for index in own] for own in self._replicas]
        self._actors, self._recipe, self.context = self, recipe, recipe.model.context

    def begin_start(self, folder: Path, load_weights: bool = False) -> Calls:
        """Start the ranks without waiting. Once these calls have returned, call `finish_start`."""
        addresses = results(self.start_calls("listen", {members[0]: () for members in self._replicas}))
        arguments = {
            index: (
                replica,
                Rendezvous(addresses[replica], rank, len(members)),
                self._recipe,
                folder,
                load_weights,
            )
            for replica, members in enumerate(self._replicas)
            for rank, index in enumerate(members)
        }
        return self.start_calls("start", arguments)

    def finish_start(self) -> None:
        self._find_replicas(self._replicas)

    def connect(self, trainer: TrainerWorkers) -> None:
        """Open the transport by which refits come from the trainer."""
        transport = _transport(self._recipe)
        # Each of the engine's actors receives from this rank of the trainer.
        self._senders = [trainer.places.index(place) if transport == "ipc" else 0 for place in self.places]
        size = 1 + len(self.actors)
        address = None if transport == "ipc" else results(trainer.start_call(0, "listen"))[0]
        first, *others = [Rendezvous(address, rank, size) if address else None for rank in range(size)]
        results(
            trainer.start_calls("connect", dict.fromkeys(self._senders, (transport, first)))
            | self.start_calls("connect", {i: (transport, own) for i, own in enumerate(others)})
        )

    def refit(self, tensors: RemoteWeights, version: int) -> None:
        """Have the trainer pack each bucket while the engine loads the last. Only metadata passes here."""
        trainer = tensors.trainer
        trainer.call_all("begin_weights", tensors.trained_only, tensors.bucket_bytes)
        metadata = trainer.call_all("pack_next")
        while metadata[0]:
            moving = trainer.start_calls("send", dict.fromkeys(self._senders, ()))
            moving |= self.start_calls("receive", {i: (metadata[r],) for i, r in enumerate(self._senders)})
            metadata = results(trainer.start_on_all("pack_next") | moving)[: len(trainer.actors)]
        trainer.call_all("finish_weights")
        self.call_all("finish_refit", version)
        self.version = version

    def sleep(self) -> None:
        if self._recipe.generation.colocated:
            self.call_all("sleep")

    def wake(self) -> None:
        if self._recipe.generation.colocated:
            self.call_all("wake")


class SharedWeightsEngine(RemoteEngine):
    """An Engine[RemoteWeights] that samples on the trainer's own actors, from the weights that they hold."""

    shares_weights = True

    def __init__(self, trainer: TrainerWorkers, recipe: Recipe) -> None:
        self._actors, self._recipe, self.context = trainer, recipe, recipe.model.context
        self._find_replicas([range(len(trainer.actors))])
        self.hosts_by_replica = [trainer.hosts]

    def refit(self, tensors: RemoteWeights, version: int) -> None:
        self.version = version

    def sleep(self) -> None:
        """Do nothing: this engine gave its memory back when its stream paused."""

    def wake(self) -> None:
        """Do nothing: a stream takes the memory that it needs."""


def _transport(recipe: Recipe) -> Transport:
    if not recipe.cluster.gpus_per_node or recipe.generation.chosen_engine == "megatron":
        return "torch"
    return "ipc" if recipe.generation.colocated else "nccl"  # NCCL cannot join two processes on one GPU


def _for_shipping(request: Request, engine: EngineName) -> Request:
    """Drop what the engine does not read: vLLM processes images itself, and ours needs only their pixels."""

    def light(image: Media) -> Media:
        return replace(image, pixels={}) if engine == "vllm" else replace(image, image=None)

    return replace(request, prompt=replace(request.prompt, media=tuple(map(light, request.prompt.media))))
