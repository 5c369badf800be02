"""Starts the engine that a recipe asks for. Each is imported only when chosen, as both are slow to load."""

import socket
from pathlib import Path
from typing import Protocol

from omnigrpo.core.families.processor import Processor
from omnigrpo.core.hub.tensors import Bucket, NamedTensors
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rollouts.engine import Engine
from omnigrpo.core.rollouts.stream import Replica
from omnigrpo.core.rollouts.weight_sync import Receiver, Rendezvous, Transport


class EngineRank(Engine[NamedTensors], Replica, Protocol):
    """One process of an engine that has its own copy of the model, with all that a worker calls on it."""

    processor: Processor
    replica: int  # which of the replicas in its torch.distributed world it belongs to

    def receiver(self, transport: Transport, rendezvous: Rendezvous | None) -> Receiver:
        """Open this rank's end of a refit from other processes. Only `ipc` needs no rendezvous."""

    def load_bucket(self, bucket: Bucket) -> None:
        """Load some of a refit's tensors. `finish_refit` follows the last bucket."""

    def finish_refit(self, version: int) -> None: ...

    def close(self) -> None: ...


def start_engine(folder: Path, recipe: Recipe, load_weights: bool = True) -> EngineRank:
    """Start an engine in this process. Without `load_weights`, it waits for its first refit."""
    if recipe.generation.chosen_engine == "megatron":
        from omnigrpo.core.rollouts.engines.megatron.engine import StandaloneEngine

        return StandaloneEngine(folder, recipe, load_weights)
    from omnigrpo.core.rollouts.engines.vllm.engine import VllmEngine

    sharing = recipe.cluster.gpus_per_node if recipe.cluster.share_gpus else 0
    routes = recipe.replays_routes and not load_weights  # only training's engine starts without weights
    settings = recipe.model, recipe.generation, recipe.train.precision
    return VllmEngine(folder, *settings, load_weights, sharing, routes)


def start_replica(
    folder: Path,
    recipe: Recipe,
    replica: int,
    rendezvous: Rendezvous,
    listener: socket.socket | None,
    load_weights: bool,
) -> EngineRank:
    """Start one rank of a replica of the engine. Every rank must be given the same calls."""
    if recipe.generation.chosen_engine == "megatron":
        from omnigrpo.core.model.process_groups import join_world

        join_world((rendezvous.store(listener), rendezvous.rank, rendezvous.size))
    else:
        from omnigrpo.core.rollouts.engines.vllm.options import join_replica

        join_replica(replica, rendezvous, listener)
    return start_engine(folder, recipe, load_weights)
