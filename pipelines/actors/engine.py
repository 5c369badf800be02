"""Replicas of the engine. Each is a torch.distributed world of its own, with a Ray actor for each rank."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import ray

from omnigrpo.core.generation.engine import NamedTensors, Request, Sampling
from omnigrpo.core.generation.engines import start_replica
from omnigrpo.core.generation.parcels import Parcel
from omnigrpo.core.generation.transports import Meeting, Transport
from omnigrpo.core.groups import Completion, Group
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.placement import Seat
from omnigrpo.pipelines.actors.fleet import Calls, Fleet, Member, results
from omnigrpo.pipelines.actors.refit import Link, transport_for
from omnigrpo.pipelines.actors.trainer import FleetWeights, TrainerFleet


class EngineActor(Member):
    def start(self, replica: int, meeting: Meeting, recipe: Recipe, metadata_folder: Path) -> None:
        """Start with no weights and, if colocated, asleep."""
        self._leads = meeting.rank == 0
        self._engine = start_replica(metadata_folder, recipe, replica, meeting, self._listener)
        self._engine.sleep()

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._engine, method)(*args)

    def complete(self, requests: Sequence[Request], sampling: Sampling) -> list[tuple[Completion, ...]]:
        """A replica's ranks all sample the same tokens, and the first one tells them."""
        return [group.completions for group in self._engine.generate(requests, sampling) if self._leads]

    def connect(self, transport: Transport, meeting: Meeting | None) -> None:
        self._receive = self._engine.receiver(transport, meeting)

    def receive(self, parcel: Parcel) -> None:
        bucket = self._receive(parcel)
        parcel.check(bucket)
        self._engine.load_bucket(bucket)


class EngineFleet(Fleet):
    def __init__(self, replicas: Sequence[Sequence[Seat]], recipe: Recipe) -> None:
        roles = [
            f"engine's replica {replica}, rank {rank},"
            for replica, seats in enumerate(replicas)
            for rank in range(len(seats))
        ]
        super().__init__(EngineActor, [seat for seats in replicas for seat in seats], roles)
        self._replicas = [range(*ends) for ends in pairwise(accumulate(map(len, replicas), initial=0))]
        self._recipe = recipe
        self._version = 0

    def begin_start(self, metadata_folder: Path) -> Calls:
        addresses = results(self.start_calls("listen", {members[0]: () for members in self._replicas}))
        arguments = {
            index: (replica, Meeting(addresses[replica], rank, len(members)), self._recipe, metadata_folder)
            for replica, members in enumerate(self._replicas)
            for rank, index in enumerate(members)
        }
        return self.start_calls("start", arguments)

    def connect(self, trainer: TrainerFleet) -> None:
        self._link = Link(trainer, self, transport_for(self._recipe))

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Group]:
        """Groups are dealt out in turn. Each has its own seed, so it matters not which replica draws it."""
        working = self._replicas[: len(requests)]
        count = len(working)
        light = [_without_pixels(request) for request in requests]
        shares = [ray.put(light[replica::count]) for replica in range(count)]
        arguments = {i: (share, sampling) for share, own in zip(shares, working, strict=True) for i in own}
        answers = results(self.start_calls("complete", arguments))
        return [
            Group(request.prompt, answers[working[index % count][0]][index // count], self._version)
            for index, request in enumerate(requests)
        ]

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


def _without_pixels(request: Request) -> Request:
    """vLLM processes the images itself."""
    media = tuple(replace(image, pixels={}) for image in request.prompt.media)
    return replace(request, prompt=replace(request.prompt, media=media))
