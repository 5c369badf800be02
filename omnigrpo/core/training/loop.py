"""The GRPO loop."""

from collections.abc import Callable

from omnigrpo.core.errors import WatchdogError
from omnigrpo.core.rollouts.engine import Engine
from omnigrpo.core.tracking import MetricsSink
from omnigrpo.core.training.batches import Batches
from omnigrpo.core.training.checkpointing import CheckpointManager, Progress, Saves
from omnigrpo.core.training.guards import find_alarm
from omnigrpo.core.training.learner import Learner
from omnigrpo.core.training.phases import PhaseTimer
from omnigrpo.core.training.rollouts import Rollouts


def run_grpo(
    engine: Engine,
    trainer: Learner,
    rollouts: Rollouts,
    saves: Saves,
    sink: MetricsSink,
    start: Progress,
    should_pause: Callable[[], bool] = lambda: False,
) -> Progress:
    """Train from `start`, whose weights the trainer holds, to the last step or a pause; either is saved.

    The engine starts asleep.
    """
    progress = start
    sync_weights(trainer, engine, progress.step, trained_only=False)
    with Batches(rollouts, engine) as batches, CheckpointManager(trainer, saves) as saver:
        for step in range(start.step + 1, rollouts.last_step + 1):
            timer = PhaseTimer()
            with batches.take(step, progress.rows_drawn, timer) as batch, timer("train"):
                engine.sleep()
                trainer.restore()
                metrics = batch.metrics | trainer.train(batch.groups, step)
            pausing = should_pause()
            with timer("save"):
                saver.advance(step, force=pausing)
            with timer("refit"):
                sync_weights(trainer, engine, step, trained_only=True)
            metrics |= rollouts.validate_if_due(engine, step, timer)
            progress = progress.after(batch.rows_drawn, metrics | timer.metrics())
            sink.log_metrics(step, progress.history[-1])
            sink.log_samples(step, batch.samples)
            watch(progress, saves)
            saver.approve(progress)
            if pausing:
                break
    return progress


def sync_weights(trainer: Learner, engine: Engine, version: int, trained_only: bool) -> None:
    """Give the engine the new weights and the devices' memory. Only the weights are ever held twice."""
    if engine.shares_weights:
        engine.refit((), version)
        return
    trainer.offload(weights=False)
    engine.wake()
    engine.refit(trainer.weights(trained_only), version)
    trainer.offload(weights=True)


def watch(progress: Progress, saves: Saves) -> None:
    if alarm := find_alarm(progress.history, saves.settings.watchdog):
        good = saves.fall_back(progress.step - alarm.bad_steps, progress.step)
        kept = f"The last good save is {good}." if good else "No save is older than the fault."
        raise WatchdogError(f"The watchdog stopped training at step {progress.step}: {alarm.reason} {kept}")
