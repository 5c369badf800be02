"""Replicas of the engine. Each is a torch.distributed world of its own, with a Ray actor for each rank."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import ray

from omnigrpo.core.groups import Group, Media
from omnigrpo.core.hub.tensors import NamedTensors
from omnigrpo.core.recipes.generation import EngineName
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rollouts.engine import Completions, Request, Sampling, as_groups
from omnigrpo.core.rollouts.engines.start import start_replica
from omnigrpo.core.rollouts.weight_sync import BucketMetadata, Rendezvous, Transport
from omnigrpo.infra.ray.placement import ActorPlacement
from omnigrpo.pipelines.workers.trainer import FleetWeights, TrainerWorkers
from omnigrpo.pipelines.workers.weight_sync import Link, transport_for
from omnigrpo.pipelines.workers.worker_group import Calls, Worker, WorkerGroup, results


class EngineActor(Worker):
    def start(
        self, replica: int, rendezvous: Rendezvous, recipe: Recipe, folder: Path, load_weights: bool
    ) -> None:
        """If colocated, start asleep."""
        self._engine = start_replica(folder, recipe, replica, rendezvous, self._listener, load_weights)
        self._engine.sleep()

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._engine, method)(*args)

    def complete(self, requests: Sequence[Request], sampling: Sampling) -> Completions:
        return self._engine.own_completions(requests, sampling)

    def connect(self, transport: Transport, rendezvous: Rendezvous | None) -> None:
        self._receive = self._engine.receiver(transport, rendezvous)

    def receive(self, metadata: BucketMetadata) -> None:
        bucket = self._receive(metadata)
        metadata.check(bucket)
        self._engine.load_bucket(bucket)


class EngineWorkers(WorkerGroup):
    shares_weights = False

    def __init__(self, replicas: Sequence[Sequence[ActorPlacement]], recipe: Recipe) -> None:
        roles = [
            f"engine's replica {replica}, rank {rank},"
            for replica, seats in enumerate(replicas)
            for rank in range(len(seats))
        ]
        super().__init__(EngineActor, [seat for seats in replicas for seat in seats], roles)
        self._replicas = [range(*ends) for ends in pairwise(accumulate(map(len, replicas), initial=0))]
        self.hosts_by_replica = [[self.hosts[index] for index in own] for own in self._replicas]
        self._recipe = recipe
        self._version = 0

    def begin_start(self, folder: Path, load_weights: bool = False) -> Calls:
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

    def connect(self, trainer: TrainerWorkers) -> None:
        self._link = Link(trainer, self, transport_for(self._recipe))

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Group]:
        """Groups are dealt out in turn. Each has its own seed, so it matters not which replica draws it."""
        working = self._replicas[: len(requests)]
        count = len(working)
        light = lightened(requests, self._recipe.generation.chosen_engine)
        shares = [ray.put(light[replica::count]) for replica in range(count)]
        arguments = {i: (share, sampling) for share, own in zip(shares, working, strict=True) for i in own}
        answers = results(self.start_calls("complete", arguments))
        by_rank = (
            {replica + index * count: completions for index, completions in answers[rank].items()}
            for replica, own in enumerate(working)
            for rank in own
        )
        return as_groups(requests, by_rank, self._version)

    def refit(self, tensors: NamedTensors, version: int) -> None:
        if not isinstance(tensors, FleetWeights):
            raise TypeError("A fleet of engines takes its weights from the trainer's fleet")
        self._link.carry(tensors)
        self._on_every_rank("finish_refit", version)
        self._version = version

    def sleep(self) -> None:
        if self._recipe.generation.colocated:
            self._on_every_rank("sleep")

    def wake(self) -> None:
        if self._recipe.generation.colocated:
            self._on_every_rank("wake")

    def _on_every_rank(self, method: str, *args: Any) -> None:
        results(self.start_on_all("call", method, *args))


def lightened(requests: Sequence[Request], engine: EngineName) -> list[Request]:
    """vLLM processes the images itself, and our own engine needs only their pixels."""

    def light(image: Media) -> Media:
        return replace(image, pixels={}) if engine == "vllm" else replace(image, image=None)

    return [replace(r, prompt=replace(r.prompt, media=tuple(map(light, r.prompt.media)))) for r in requests]
