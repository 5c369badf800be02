"""The engine and the trainer, started together on the nodes that suit them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.placement import reserve
from omnigrpo.pipelines.actors.engine import EngineFleet
from omnigrpo.pipelines.actors.fleet import results
from omnigrpo.pipelines.actors.trainer import TrainerFleet


@contextmanager
def start_fleets(
    recipe: Recipe, checkpoint: Checkpoint, save: Path | None
) -> Iterator[tuple[EngineFleet, TrainerFleet]]:
    """The trainer holds `save`, or else `checkpoint`. The engine has no weights until its first refit."""
    if not ray.is_initialized():
        ray.init()
    with reserve(recipe) as reservation, ExitStack() as stack:
        print("Placed:", *reservation.layout.describe(), sep="\n  ", flush=True)
        ranks, replicas = reservation.layout.trainer, reservation.layout.replicas
        everyone = (ranks, *replicas) if recipe.generation.overlap else None  # else they take turns
        engine = EngineFleet([reservation.seats(own, everyone or replicas) for own in replicas], recipe)
        stack.callback(engine.stop)
        trainer = TrainerFleet(reservation.seats(ranks, everyone or (ranks,)), recipe)
        stack.callback(trainer.stop)

        starting = engine.begin_start(checkpoint.metadata_folder)
        if recipe.cluster.gpus_per_node and recipe.generation.colocated:
            results(starting)  # vLLM sizes its cache from free memory, which the trainer is about to take
        results({**starting, **trainer.begin_start(checkpoint.folder, save)})
        trainer.finish_start()
        engine.connect(trainer)
        yield engine, trainer
