"""The engine that a recipe asks for."""

import socket
from pathlib import Path

from omnigrpo.core.generation.transports import Meeting
from omnigrpo.core.generation.vllm.engine import VllmEngine
from omnigrpo.core.generation.vllm.options import join_replica
from omnigrpo.core.recipes.recipe import Recipe

_ENGINES = {"vllm": VllmEngine}


def start_engine(folder: Path, recipe: Recipe) -> VllmEngine:
    """An engine that loads the folder's weights, and has its share of this machine to itself."""
    tp = min(recipe.generation.tp, recipe.cluster.gpus_per_node or 1)
    generation = recipe.generation.model_copy(update={"tp": tp, "colocated": False})
    return _ENGINES[generation.engine](folder, recipe.model, generation, recipe.train.precision)


def start_replica(
    folder: Path, recipe: Recipe, replica: int, meeting: Meeting, listener: socket.socket | None
) -> VllmEngine:
    """One rank of an engine that waits for its first refit. Every rank must be given the same calls."""
    join_replica(replica, meeting, listener)
    kind = _ENGINES[recipe.generation.engine]
    return kind(folder, recipe.model, recipe.generation, recipe.train.precision, load_weights=False)
