"""Runs the GRPO loop: take a batch, train, save, sync the weights, validate."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Protocol

from omnigrpo.core.errors import WatchdogError
from omnigrpo.core.evaluation.evaluate import evaluate
from omnigrpo.core.groups import RewardedGroup
from omnigrpo.core.rollouts.buffer import RolloutBuffer
from omnigrpo.core.rollouts.engine import Engine
from omnigrpo.core.rollouts.in_flight import RolloutSource
from omnigrpo.core.tracking import MetricsSink, PhaseTimer
from omnigrpo.core.training.checkpointing import CheckpointManager, Saves, TrainingState
from omnigrpo.core.training.guards import find_alarm


class TrainerHandle[Weights](Protocol):
    """The trainer as the loop sees it, whether it is in this process or in a group of workers."""

    def train(self, groups: Sequence[RewardedGroup], step: int) -> dict[str, float]: ...
    def weights(self, trained_only: bool) -> Weights: ...
    def save(self, folder: Path) -> None: ...
    def finish_save(self) -> None: ...
    def offload(self, weights: bool) -> None: ...
    def restore(self) -> None: ...


def run_grpo[Weights](
    engine: Engine[Weights],
    trainer: TrainerHandle[Weights],
    source: RolloutSource,
    saves: Saves,
    sink: MetricsSink,
    state: TrainingState,
    should_pause: Callable[[], bool] = lambda: False,
) -> TrainingState:
    """Train from `state`, whose weights the trainer holds, to the last step or a pause; either is saved.

    The engine starts asleep.
    """
    sync_weights(trainer, engine, state.step, trained_only=False)
    checkpoints = CheckpointManager(saves, trainer.save, trainer.finish_save)
    with closing(RolloutBuffer(engine, source, state.buffer)) as buffer, checkpoints:
        for step in range(state.step + 1, source.recipe.train.steps + 1):
            timer = PhaseTimer()
            with buffer.take(step, timer) as batch, timer("train"):
                engine.sleep()
                trainer.restore()
                metrics = batch.metrics | trainer.train(batch.groups, step)
            pausing = should_pause()
            with timer("save"):
                checkpoints.advance(step, force=pausing)
            with timer("refit"):
                sync_weights(trainer, engine, step, trained_only=True)
            if source.recipe.train.validation.is_due(step):
                with timer("validate"):
                    metrics |= validate(engine, source)
            metrics |= timer.metrics()
            metrics["gpu_wait_share"] = wait_share(metrics, source.recipe.generation.overlap)
            state = state.after(buffer.state, metrics)
            sink.log_metrics(step, state.history[-1])
            sink.log_samples(step, batch.samples)
            watch(state, saves)
            checkpoints.approve(state)
            if pausing:
                break
    return state


def sync_weights[Weights](
    trainer: TrainerHandle[Weights], engine: Engine[Weights], version: int, trained_only: bool
) -> None:
    """Give the engine the new weights and the devices' memory. Only the weights are ever held twice."""
    if engine.shares_weights:
        engine.refit(trainer.weights(trained_only), version)  # it reads none, so none is gathered
        return
    trainer.offload(weights=False)
    engine.wake()
    engine.refit(trainer.weights(trained_only), version)
    trainer.offload(weights=True)


def wait_share(metrics: Mapping[str, float], overlap: bool) -> float:
    """Return the share of a step in which no device sampled, trained, took a refit or validated."""
    engine, updates, *rest = (
        metrics.get(f"seconds/{it}", 0) for it in ("engine", "updates", "refit", "validate")
    )
    busy = (max(engine, updates) if overlap else engine + updates) + sum(rest)
    return max(1 - busy / metrics["seconds/step"], 0)


def validate(engine: Engine, source: RolloutSource) -> dict[str, float]:
    recipe, new_tokens = source.recipe, source.recipe.generation.max_new_tokens
    settings = recipe.for_evaluation().evaluate.model_copy(update={"max_rows": recipe.train.validation.rows})
    scored = evaluate(engine, source.processor, source.grader, source.held_out, settings, new_tokens)
    metrics = {"score": scored.score, "accuracy": scored.accuracy, scored.metric: scored.score}
    for name, result in scored.sets.items():
        metrics |= {f"{name}/score": result.score, f"{name}/accuracy": result.accuracy}
    return {f"validation/{name}": value for name, value in metrics.items()}


def watch(state: TrainingState, saves: Saves) -> None:
    """Stop the run if the watchdog finds a fault, after removing the saves of the faulty steps."""
    if alarm := find_alarm(state.history, saves.settings.watchdog):
        good = saves.fall_back(state.step - alarm.bad_steps, state.step)
        kept = f"The last good save is {good}." if good else "No save is older than the fault."
        raise WatchdogError(f"The watchdog stopped training at step {state.step}: {alarm.reason} {kept}")
