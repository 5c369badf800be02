"""The engine and the trainer, started together on the nodes that suit them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.placement import reserve_slots
from omnigrpo.pipelines.actors.engine import EngineFleet
from omnigrpo.pipelines.actors.trainer import TrainerFleet


@contextmanager
def start_fleets(
    recipe: Recipe, checkpoint: Checkpoint, save: Path | None
) -> Iterator[tuple[EngineFleet, TrainerFleet]]:
    """The trainer holds `save`, or else `checkpoint`. The engine has no weights until its first refit."""
    if not ray.is_initialized():
        ray.init()
    with reserve_slots(recipe.cluster) as slots:
        engine = EngineFleet(slots, recipe, checkpoint.metadata_folder)
        try:
            if recipe.cluster.gpus_per_node:
                engine.wait()  # vLLM sizes its cache from free memory, which the trainer is about to take
            trainer = TrainerFleet(slots, recipe, checkpoint.folder, save)
            trainer.wait()
            engine.wait()
            yield engine, trainer
        finally:
            for actor in engine.actors:  # the trainer's end with their slots
                ray.kill(actor)
