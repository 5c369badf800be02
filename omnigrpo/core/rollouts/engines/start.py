"""The engine that a recipe asks for. Each is imported only when chosen: both are slow to load."""

from __future__ import annotations

import socket
from pathlib import Path
from typing import TYPE_CHECKING

from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rollouts.weight_sync import Rendezvous

if TYPE_CHECKING:
    from omnigrpo.core.rollouts.engines.megatron.engine import StandaloneEngine
    from omnigrpo.core.rollouts.engines.vllm.engine import VllmEngine


def start_engine(folder: Path, recipe: Recipe, load_weights: bool = True) -> VllmEngine | StandaloneEngine:
    """With a model of its own. Without `load_weights`, it waits for its first refit."""
    if recipe.generation.chosen_engine == "megatron":
        from omnigrpo.core.rollouts.engines.megatron.engine import StandaloneEngine

        return StandaloneEngine(folder, recipe, load_weights)
    from omnigrpo.core.rollouts.engines.vllm.engine import VllmEngine

    sharing = recipe.cluster.gpus_per_node if recipe.cluster.share_gpus else 0
    return VllmEngine(folder, recipe.model, recipe.generation, recipe.train.precision, load_weights, sharing)


def start_replica(
    folder: Path,
    recipe: Recipe,
    replica: int,
    rendezvous: Rendezvous,
    listener: socket.socket | None,
    load_weights: bool,
) -> VllmEngine | StandaloneEngine:
    """One rank of such an engine. Every rank must be given the same calls."""
    if recipe.generation.chosen_engine == "megatron":
        from omnigrpo.core.model.process_groups import join_world

        join_world((rendezvous.store(listener), rendezvous.rank, rendezvous.size))
    else:
        from omnigrpo.core.rollouts.engines.vllm.options import join_replica

        join_replica(replica, rendezvous, listener)
    return start_engine(folder, recipe, load_weights)
