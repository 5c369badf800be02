"""Runs the supervised warm-up: draws rows with their targets, trains on them, and saves."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from omnigrpo.core.data.rows import Drop, Reason, attempt
from omnigrpo.core.data.targets import Target, TargetFormat
from omnigrpo.core.errors import UserError, WatchdogError
from omnigrpo.core.example import Example
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.groups import Group, RewardedGroup
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rollouts.buffer import BufferState
from omnigrpo.core.rollouts.in_flight import row_at
from omnigrpo.core.seeds import derive_seed
from omnigrpo.core.tracking import MetricsSink, PhaseTimer
from omnigrpo.core.training.checkpointing import CheckpointManager, Saves, TrainingState
from omnigrpo.core.training.guards import MetricsHistory
from omnigrpo.core.training.loop import TrainerHandle

_MOST_LEFT_OUT = 10_000  # rows in a row, after which the search for a usable one ends
_LEFT_OUT = {
    Reason.NO_RESPONSE: "rows_without_response",
    Reason.RESPONSE_TOO_LONG: "rows_too_long",
    Reason.MALFORMED: "rows_malformed",
}
_NOTES = {
    "rows_without_response": "were left out, as they have no response",
    "rows_too_long": "were left out, as their response does not fit model.context. The log names them",
    "rows_malformed": "were left out, as their response is malformed. The log names them",
    "rows_from_answers": "have no response, so their answer was taught in rewards.answer_format",
    "rows_unformatted": "have a target that would not earn the format reward",
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SupervisedBatch:
    groups: list[RewardedGroup]
    after: BufferState  # the place in the data at which the next batch begins
    metrics: dict[str, float]


class SupervisedSource:
    """Draws batches of training rows with their targets. A row without a usable one is counted, never cut."""

    def __init__(self, recipe: Recipe, rows: Sequence[Example], processor: Processor) -> None:
        self._rows, self._processor, self._format = rows, processor, TargetFormat.of(recipe)
        self._size = recipe.sft.batch_size
        self._seed = derive_seed(recipe.train.seed, "sft")  # or GRPO would begin with the rows just taught

    def draw(self, state: BufferState) -> SupervisedBatch:
        """Return the batch after `state`. The same state always gives the same rows."""
        kept: list[tuple[Group, Target]] = []
        left_out: Counter[Reason] = Counter()
        cursor = last_kept = state.rows_drawn
        with ThreadPoolExecutor() as threads:
            while missing := self._size - len(kept):
                examples = [self._example(index) for index in range(cursor, cursor + missing)]
                for example, encoded in zip(examples, threads.map(self._encode, examples), strict=True):
                    cursor += 1
                    if isinstance(encoded, Drop):
                        left_out[encoded.reason] += 1
                        self._leave_out(example, encoded, cursor - last_kept)
                    else:
                        kept.append(encoded)
                        last_kept = cursor
        counts = {name: left_out[reason] for reason, name in _LEFT_OUT.items()}
        metrics = _metrics(kept) | counts | {"epoch": cursor / len(self._rows)}
        return SupervisedBatch([RewardedGroup(group) for group, _ in kept], BufferState(cursor), metrics)

    def _example(self, index: int) -> Example:
        return self._rows[row_at(index, len(self._rows), self._seed)]

    def _encode(self, example: Example) -> tuple[Group, Target] | Drop:
        return attempt(self._format.encode, example, self._processor)

    def _leave_out(self, example: Example, drop: Drop, in_a_row: int) -> None:
        described = f"{example.id}: {drop.reason} ({drop.detail})"
        # Any stretch of two epochs holds every row, wherever it begins.
        if in_a_row >= min(2 * len(self._rows), _MOST_LEFT_OUT):
            raise UserError(
                f"The warm-up finds no row to train on. The last that it tried was {described}. "
                "Check the targets with `omnigrpo preview`."
            )
        if drop.reason != Reason.NO_RESPONSE:
            log.warning("Leaving out %s", described)


def run_sft(
    trainer: TrainerHandle[Any],
    source: SupervisedSource,
    saves: Saves,
    sink: MetricsSink,
    state: TrainingState,
    should_pause: Callable[[], bool] = lambda: False,
) -> TrainingState:
    """Train from `state`, whose weights the trainer holds, to the last step or a pause; either is saved."""
    checkpoints = CheckpointManager(saves, trainer.save, trainer.finish_save)
    with ThreadPoolExecutor(1) as thread, checkpoints:
        ahead = thread.submit(source.draw, state.buffer)
        for step in range(state.step + 1, saves.settings.steps + 1):
            timer = PhaseTimer()
            with timer("prompts"):
                batch = ahead.result()
            if step < saves.settings.steps:
                ahead = thread.submit(source.draw, batch.after)
            with timer("train"):
                metrics = batch.metrics | _update(trainer, batch, step)
            pausing = should_pause()
            with timer("save"):
                checkpoints.advance(step, force=pausing)
            state = state.after(batch.after, metrics | timer.metrics())
            sink.log_metrics(step, state.history[-1])
            checkpoints.approve(state)
            if pausing:
                break
    return state


def rows_left_out(history: MetricsHistory) -> int:
    return int(sum(metrics[name] for metrics in history for name in _LEFT_OUT.values()))


def sft_summary(state: TrainingState) -> dict[str, Any]:
    """Return a finished warm-up's figures, and what its owner should know without opening its curves."""
    history, drawn = state.history, state.buffer.rows_drawn
    counts = {name: sum(metrics[name] for metrics in history) for name in _NOTES}
    return {
        "first_loss": history[0]["loss"],
        "last_loss": history[-1]["loss"],
        "rows": drawn - rows_left_out(history),
        "rows_left_out": rows_left_out(history),
        "longest_response": int(max(metrics["longest_response"] for metrics in history)),
        "notes": [f"{counts[it]:.0f} of the {drawn} rows drawn {_NOTES[it]}." for it in _NOTES if counts[it]],
    }


def _update(trainer: TrainerHandle[Any], batch: SupervisedBatch, step: int) -> dict[str, float]:
    try:
        return trainer.train(batch.groups, step)
    except WatchdogError as error:  # the trainer's remedy names GRPO's keys
        raise WatchdogError(
            f"The watchdog stopped the warm-up at step {step}: the gradient is not finite. Lower sft.lr."
        ) from error


def _metrics(kept: Sequence[tuple[Group, Target]]) -> dict[str, float]:
    lengths = [len(group.completions[0].token_ids) for group, _ in kept]
    return {
        "prompt_length": fmean(len(group.prompt.token_ids) for group, _ in kept),
        "response_length": fmean(lengths),
        "longest_response": max(lengths),
        "rows_from_answers": sum(target.from_answer for _, target in kept),
        "rows_unformatted": sum(not target.formatted for _, target in kept),
    }
