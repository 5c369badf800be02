"""vLLM replicas, one Ray actor each, on the devices of the trainer's ranks."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

import ray

from omnigrpo.core.errors import UserError
from omnigrpo.core.generation.buckets import in_buckets
from omnigrpo.core.generation.engine import NamedTensors, Request, Sampling
from omnigrpo.core.generation.engines import start_engine
from omnigrpo.core.groups import Completion, Group
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.placement import Slot, device_environment
from omnigrpo.pipelines.actors.wire import WireBucket, from_wire, to_wire


class EngineActor:
    def start(self, recipe: Recipe, metadata_folder: Path) -> None:
        """Start with no weights, and go to sleep."""
        self._engine = start_engine(metadata_folder, recipe, load_weights=False)
        self._engine.sleep()

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._engine, method)(*args)

    def complete(self, requests: Sequence[Request], sampling: Sampling) -> list[tuple[Completion, ...]]:
        return [group.completions for group in self._engine.generate(requests, sampling)]

    def load(self, bucket: WireBucket) -> None:
        self._engine.load_bucket(from_wire(bucket))


class EngineFleet:
    def __init__(self, slots: Sequence[Slot], recipe: Recipe, metadata_folder: Path) -> None:
        """Returns while the replicas are still starting; `wait` for them before anything else."""
        self.actors = [
            ray.remote(EngineActor)
            .options(**own[0].beside, runtime_env=device_environment(own, own[0].cores))
            .remote()
            for own in replica_slots(slots, recipe.generation.tp)
        ]
        self._starting = [actor.start.remote(recipe, metadata_folder) for actor in self.actors]
        self._version = 0

    def wait(self) -> None:
        ray.get(self._starting)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Group]:
        count = len(self.actors)
        light = [_without_pixels(request) for request in requests]
        shares = ray.get(
            [actor.complete.remote(light[i::count], sampling) for i, actor in enumerate(self.actors)]
        )
        return [
            Group(request.prompt, shares[index % count][index // count], self._version)
            for index, request in enumerate(requests)
        ]

    def refit(self, tensors: NamedTensors, version: int) -> None:
        for bucket in in_buckets(tensors):
            shared = ray.put(to_wire(bucket))
            ray.get([actor.load.remote(shared) for actor in self.actors])
        self._on_every_replica("finish_refit", version)
        self._version = version

    def sleep(self) -> None:
        self._on_every_replica("sleep")

    def wake(self) -> None:
        self._on_every_replica("wake")

    def _on_every_replica(self, method: str, *args: Any) -> None:
        ray.get([actor.call.remote(method, *args) for actor in self.actors])


def replica_slots(slots: Sequence[Slot], tp: int) -> list[tuple[Slot, ...]]:
    """Neighbouring GPUs, `tp` to a replica. On CPUs one replica has all the cores of its node."""
    if slots[0].gpu is None:
        return [(slots[0],)]
    replicas = list(batched(slots, tp))
    if any(len(own) < tp or own[0].node != own[-1].node for own in replicas):
        raise UserError(
            f"generation.tp ({tp}) must divide the GPUs that each node gives to training. Lower it."
        )
    return replicas


def _without_pixels(request: Request) -> Request:
    """vLLM processes the images itself."""
    media = tuple(replace(image, pixels={}) for image in request.prompt.media)
    return replace(request, prompt=replace(request.prompt, media=media))
