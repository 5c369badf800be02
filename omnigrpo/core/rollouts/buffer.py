"""Supplies the training loop with batches of rewarded groups, and keeps its place in the data."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from omnigrpo.core.groups import Group, RewardedGroup, rewards_differ
from omnigrpo.core.images import decode_image
from omnigrpo.core.rewards.grader import FailureWatch
from omnigrpo.core.rewards.means import reward_means
from omnigrpo.core.rollouts.engine import Engine
from omnigrpo.core.rollouts.grading import GradedGroup
from omnigrpo.core.rollouts.in_flight import InFlight, RolloutSource
from omnigrpo.core.tracking import PhaseTimer, SampleRollout

_LOGGED_GROUPS = 2


@dataclass(frozen=True)
class BufferState:
    """What a save holds of the buffer: rows, and no tokens. A resumed run samples what was in flight anew."""

    rows_drawn: int = 0  # for the batches taken so far, and for the rollouts that they left to carry over
    carried_over: tuple[int, ...] = ()  # which of those rows are still to be trained


@dataclass(frozen=True)
class RolloutBatch:
    groups: list[RewardedGroup]
    metrics: dict[str, float]
    samples: list[SampleRollout]
    state: BufferState  # once it has been trained


class RolloutBuffer:
    """Samples each batch when it is taken or, with `generation.overlap`, while the one before is trained."""

    def __init__(self, engine: Engine, source: RolloutSource, state: BufferState) -> None:
        self.state = state
        self._source, self._recipe, self._in_flight = source, source.recipe, InFlight(engine, source)
        self._rows_drawn, self._to_draw_again = state.rows_drawn, list(state.carried_over)
        self._due: dict[int, int] = {}  # the last step that may take each row in flight
        self._failures = FailureWatch(source.recipe.rewards)
        self._thread = ThreadPoolExecutor(1)
        self._ahead: RolloutBatch | None = None

    @contextmanager
    def take(self, step: int, timer: PhaseTimer) -> Iterator[RolloutBatch]:
        """Yield the batch to train on. On exit the engine is idle, so that it can be refitted."""
        batch, generation = self._ahead or self._draw(step, timer), self._recipe.generation
        if generation.max_staleness:
            batch = self._with_probe(batch, step, timer)
        self._in_flight.pause(timer)
        self.state = batch.state
        overlaps = generation.overlap and step < self._recipe.train.steps
        ahead = self._thread.submit(self._draw, step + 1, timer) if overlaps else None
        yield batch
        self._ahead = ahead.result() if ahead else None
        self._in_flight.pause(timer)

    def close(self) -> None:
        self._thread.shutdown(wait=False)  # a stalled engine would never answer
        self._in_flight.close()

    def _with_probe(self, batch: RolloutBatch, step: int, timer: PhaseTimer) -> RolloutBatch:
        """Add a short group of the trainer's present weights, by which a fault shows apart from staleness."""
        probe = self._in_flight.sample_probe(batch.groups[0].group.prompt, step, timer)
        groups = [replace(it, carried_over=_oldest(it.group) < _oldest(probe)) for it in batch.groups]
        metrics = batch.metrics | {"carried_over_share": fmean(it.carried_over for it in groups)}
        return replace(batch, groups=[*groups, RewardedGroup(probe, is_probe=True)], metrics=metrics)

    def _draw(self, step: int, timer: PhaseTimer) -> RolloutBatch:
        train, carries_over = self._recipe.train, self._recipe.generation.carry_over_steps
        drawn = self._first_to_finish(step, timer) if carries_over else self._whole_rounds(step, timer)
        self._failures.check([grade for graded in drawn for grade in graded.grades], f"of step {step}")
        # If the rounds run out, groups with equal rewards fill the batch; they cost almost nothing.
        best = sorted(range(len(drawn)), key=lambda index: not rewards_differ(drawn[index].rewards))
        del best[train.prompts_per_step :]
        groups = [RewardedGroup(drawn[index].group, drawn[index].rewards) for index in sorted(best)]
        state = BufferState(self._rows_drawn, tuple(sorted([*self._due, *self._to_draw_again])))
        rows_used = train.first_row + state.rows_drawn - len(state.carried_over)
        metrics = _metrics(drawn) | {
            "epoch": rows_used / len(self._source.train_rows),
            "stale_steps": staleness(groups, step),
        }
        samples = [_as_sample(drawn[index]) for index in best[:_LOGGED_GROUPS]]
        return RolloutBatch(groups, metrics, samples, state)

    def _whole_rounds(self, step: int, timer: PhaseTimer) -> list[GradedGroup]:
        """Sample batches to their ends, until enough of their groups have rewards that differ."""
        train, drawn = self._recipe.train, list[GradedGroup]()
        for _ in range(train.sampling_rounds):
            rows = self._start_rows(train.prompts_per_step, step, timer)
            while not self._in_flight.finished.issuperset(rows):
                self._in_flight.advance(timer)
            drawn += self._collect(rows, timer)
            if sum(rewards_differ(graded.rewards) for graded in drawn) >= train.prompts_per_step:
                break
        return drawn

    def _first_to_finish(self, step: int, timer: PhaseTimer) -> list[GradedGroup]:
        """Top the engine up, and sample only until a batch is ready. Dropped groups come after it."""
        train, in_flight = self._recipe.train, self._in_flight
        wanted, steps_ahead = train.prompts_per_step, self._last_step_for(step) - step + 1
        self._start_rows(steps_ahead * wanted - len(self._due), step, timer)
        dropped, droppable = list[GradedGroup](), (train.sampling_rounds - 1) * wanted
        while True:
            while not (rows := ready_batch(self._due, in_flight.finished, step, wanted)):
                in_flight.advance(timer)
            graded = zip(rows, in_flight.graded(rows, timer), strict=True)
            useless = [row for row, it in graded if not rewards_differ(it.rewards)][
                : droppable - len(dropped)
            ]
            if not useless:
                return self._collect(rows, timer) + dropped
            dropped += self._collect(useless, timer)
            self._start_rows(len(useless), step, timer)

    def _start_rows(self, count: int, step: int, timer: PhaseTimer) -> list[int]:
        """Start the next rows. The same step and state always give the same rows and seeds."""
        rows = self._upcoming(count)
        self._rows_drawn = max([self._rows_drawn, *(row + 1 for row in rows)])
        del self._to_draw_again[:count]
        self._due |= dict.fromkeys(rows, self._last_step_for(step))
        self._in_flight.start(rows, step, timer)
        train = self._recipe.train
        if self._last_step_for(step) < train.steps or train.sampling_rounds > 1:
            self._in_flight.prepare(self._upcoming(train.prompts_per_step))
        return rows

    def _upcoming(self, count: int) -> list[int]:
        return [*self._to_draw_again, *range(self._rows_drawn, self._rows_drawn + count)][:count]

    def _last_step_for(self, step: int) -> int:
        """Return the step by which a row that starts now is trained. None is left over at the run's end."""
        return min(step + self._recipe.generation.carry_over_steps, max(self._recipe.train.steps, step))

    def _collect(self, rows: Sequence[int], timer: PhaseTimer) -> list[GradedGroup]:
        for row in rows:
            del self._due[row]
        return self._in_flight.collect(rows, timer)


def ready_batch(due: dict[int, int], finished: Iterable[int], step: int, size: int) -> list[int]:
    """Return the oldest finished rows, if they fill a batch and later steps can take the rest in time."""
    batch = sorted(finished, key=lambda row: (due[row], row))[:size]
    rest = sorted(due[row] for row in due.keys() - batch)
    in_time = all(last > step + place // size for place, last in enumerate(rest))
    return batch if len(batch) == size and in_time else []


def staleness(groups: Sequence[RewardedGroup], step: int) -> int:
    """Count the training steps by which the oldest sampled token lags the weights that begin `step`."""
    return step - 1 - min(_oldest(rewarded.group) for rewarded in groups)


def _oldest(group: Group) -> int:
    return min(it.unmasked(it.policy_versions or ())[0] for it in group.completions)


def _as_sample(graded: GradedGroup) -> SampleRollout:
    row, images = graded.example, [decode_image(file.data) for file in graded.example.images]
    return SampleRollout(row.id, row.question, row.answer, images, graded.responses, graded.rewards)


def _metrics(drawn: Sequence[GradedGroup]) -> dict[str, float]:
    """Summarise all that was drawn. Leaving out what dynamic sampling dropped would bias the metrics."""
    grades = [grade for graded in drawn for grade in graded.grades]
    completions = [completion for graded in drawn for completion in graded.group.completions]
    lengths = [len(completion.token_ids) for completion in completions]
    logprobs = [np.asarray(completion.unmasked(completion.logprobs)) for completion in completions]
    typed = ((graded.example.question_type, grade) for graded in drawn for grade in graded.grades)
    return reward_means(typed) | {
        "reward": fmean(grade.reward for grade in grades),
        "accuracy": fmean(grade.correct for grade in grades),
        "format_rate": fmean(grade.formatted for grade in grades),
        "grader_failures": sum(grade.failed for grade in grades),
        "teaching_groups_share": fmean(rewards_differ(graded.rewards) for graded in drawn),
        "prompt_length": fmean(len(graded.group.prompt.token_ids) for graded in drawn),
        "completion_length": fmean(lengths),
        "longest_completion": max(lengths),
        "truncation_rate": fmean(completion.finish_reason == "length" for completion in completions),
        "entropy": -sum(float(own.sum(dtype=float)) for own in logprobs) / sum(map(len, logprobs)),
    }
