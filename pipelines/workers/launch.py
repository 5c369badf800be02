"""Starts the engine's and the trainer's workers together, on the nodes that suit them."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import ray

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rollouts.engine import Engine
from omnigrpo.core.rollouts.engines.start import start_engine
from omnigrpo.infra.ray.placement import reserve, reserve_evaluator
from omnigrpo.pipelines.workers.engine import EngineWorkers, SharedWeightsEngine
from omnigrpo.pipelines.workers.trainer import TrainerWorkers
from omnigrpo.pipelines.workers.worker_group import results

type RolloutEngine = EngineWorkers | SharedWeightsEngine


@contextmanager
def start_workers(
    recipe: Recipe, checkpoint: Checkpoint, save: Path | None, **variables: str
) -> Iterator[tuple[RolloutEngine, TrainerWorkers]]:
    """Start the trainer from `save`, or else `checkpoint`, and an engine that needs a refit before use.

    `variables` are added to every actor's environment.
    """
    if not ray.is_initialized():
        ray.init()
    with reserve(recipe) as reservation, ExitStack() as stack:
        print("Placed:", *reservation.layout.describe(), sep="\n  ", flush=True)
        ranks, replicas = reservation.layout.trainer, reservation.layout.replicas
        everyone = (ranks, *replicas) if recipe.generation.overlap else None  # else they take turns
        placements = [reservation.placements(own, everyone or replicas, **variables) for own in replicas]
        engine = EngineWorkers(placements, recipe)
        stack.callback(engine.stop)
        variables |= _for_trainer(recipe)
        trainer = TrainerWorkers(reservation.placements(ranks, everyone or (ranks,), **variables), recipe)
        stack.callback(trainer.stop)

        starting = engine.begin_start(checkpoint.metadata_folder)
        if recipe.cluster.gpus_per_node and recipe.generation.colocated:
            results(starting)  # vLLM sizes its cache from free memory, which the trainer is about to take
        results({**starting, **trainer.begin_start(checkpoint.folder, save)})
        trainer.finish_start()
        if recipe.generation.shares_weights:
            yield SharedWeightsEngine(trainer, recipe), trainer
        else:
            engine.finish_start()
            engine.connect(trainer)
            yield engine, trainer


@contextmanager
def start_sft_workers(recipe: Recipe, checkpoint: Checkpoint, save: Path | None) -> Iterator[TrainerWorkers]:
    """Start the warm-up's trainer from `save`, or else `checkpoint`, for a recipe that `for_sft` returned."""
    if not ray.is_initialized():
        ray.init()
    with reserve(recipe) as reservation:
        ranks = reservation.layout.trainer
        trainer = TrainerWorkers(reservation.placements(ranks, [ranks], **_for_trainer(recipe)), recipe)
        try:
            print("Placed the trainer on", ", ".join(dict.fromkeys(trainer.hosts)), flush=True)
            trainer.begin_start(checkpoint.folder, save, supervised=True)
            trainer.finish_start()
            yield trainer
        finally:
            trainer.stop()


@contextmanager
def start_evaluator(folder: Path, recipe: Recipe) -> Iterator[Engine]:
    """Start an engine with the folder's weights. Several ranks are actors, as in training."""
    if recipe.generation.replica_size == 1:
        with closing(start_engine(folder, recipe)) as engine:
            yield engine
        return
    with reserve_evaluator(recipe) as placements:
        workers = EngineWorkers([placements], recipe)
        try:
            results(workers.begin_start(folder, load_weights=True))
            workers.finish_start()
            yield workers
        finally:
            workers.stop()


def _for_trainer(recipe: Recipe) -> dict[str, str]:
    """Give a TP rank one queue to its GPU, so that collectives start before the products that hide them."""
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    return {name: os.environ.get(name, "1")} if recipe.train.parallel.tp > 1 else {}
