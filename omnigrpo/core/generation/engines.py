"""The engine that a recipe asks for. Each is imported only when chosen: both are slow to load."""

from __future__ import annotations

import socket
from pathlib import Path
from typing import TYPE_CHECKING

from omnigrpo.core.generation.transports import Meeting
from omnigrpo.core.models.processor import Processor
from omnigrpo.core.recipes.recipe import Recipe

if TYPE_CHECKING:
    from omnigrpo.core.generation.megatron.engine import MegatronEngine
    from omnigrpo.core.generation.megatron.standalone import StandaloneEngine
    from omnigrpo.core.generation.vllm.engine import VllmEngine
    from omnigrpo.core.training.trainer import Trainer


def start_engine(folder: Path, recipe: Recipe, load_weights: bool = True) -> VllmEngine | StandaloneEngine:
    """With a model of its own. Without `load_weights`, it waits for its first refit."""
    if recipe.generation.chosen_engine == "megatron":
        from omnigrpo.core.generation.megatron.standalone import StandaloneEngine

        return StandaloneEngine(folder, recipe, load_weights)
    from omnigrpo.core.generation.vllm.engine import VllmEngine

    sharing = recipe.cluster.gpus_per_node if recipe.cluster.share_gpus else 0
    return VllmEngine(folder, recipe.model, recipe.generation, recipe.train.precision, load_weights, sharing)


def start_replica(
    folder: Path,
    recipe: Recipe,
    replica: int,
    meeting: Meeting,
    listener: socket.socket | None,
    load_weights: bool,
) -> VllmEngine | StandaloneEngine:
    """One rank of such an engine. Every rank must be given the same calls."""
    if recipe.generation.chosen_engine == "megatron":
        from omnigrpo.core.models.megatron.ranks import join_world

        join_world((meeting.store(listener), meeting.rank, meeting.size))
    else:
        from omnigrpo.core.generation.vllm.options import join_replica

        join_replica(replica, meeting, listener)
    return start_engine(folder, recipe, load_weights)


def engine_on(trainer: Trainer, metadata_folder: Path, recipe: Recipe) -> MegatronEngine:
    """The engine that samples from this trainer's weights."""
    from omnigrpo.core.generation.megatron.engine import engine_over

    return engine_over(trainer, Processor(metadata_folder, recipe.model), recipe.generation)
