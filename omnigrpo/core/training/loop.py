"""The GRPO loop."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from omnigrpo.core.generation.engine import Engine, NamedTensors
from omnigrpo.core.tracking import MetricsSink
from omnigrpo.core.training.phases import PhaseTimer
from omnigrpo.core.training.rollouts import Rollouts
from omnigrpo.core.training.saves import Progress, Saves
from omnigrpo.core.training.updates import RewardedGroup


class Learner(Protocol):
    """The trainer, whether it is this process or a fleet of actors."""

    def train(self, groups: Sequence[RewardedGroup], step: int) -> dict[str, float]: ...
    def weights(self, trained_only: bool) -> NamedTensors: ...
    def save(self, folder: Path) -> None: ...
    def offload(self, weights: bool) -> None: ...
    def restore(self) -> None: ...


def run_grpo(
    engine: Engine, trainer: Learner, rollouts: Rollouts, saves: Saves, sink: MetricsSink, start: Progress
) -> Progress:
    """Train from `start`, whose weights the trainer holds, to the last step. The engine starts asleep."""
    progress = start
    hand_over(trainer, engine, progress.step, trained_only=False)
    for step in range(start.step + 1, rollouts.last_step + 1):
        timer = PhaseTimer()
        batch = rollouts.draw(engine, step, progress.rows_drawn, timer)
        with timer("train"):
            engine.sleep()
            trainer.restore()
            metrics = batch.metrics | trainer.train(batch.groups, step)
        if saves.is_due(step):
            with timer("save"):
                trainer.save(saves.begin(step))
        with timer("refit"):
            hand_over(trainer, engine, step, trained_only=True)
        metrics |= rollouts.validate_if_due(engine, step, timer)
        progress = progress.after(batch.rows_drawn, metrics | timer.metrics())
        sink.log_metrics(step, progress.history[-1])
        sink.log_samples(step, batch.samples)
        if saves.is_due(step):
            saves.commit(progress)
    return progress


def hand_over(trainer: Learner, engine: Engine, version: int, trained_only: bool) -> None:
    """Give the engine the new weights and the devices' memory. Only the weights are ever held twice."""
    trainer.offload(weights=False)
    engine.wake()
    engine.refit(trainer.weights(trained_only), version)
    trainer.offload(weights=True)
