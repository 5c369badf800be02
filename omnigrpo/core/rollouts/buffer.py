"""Supplies the training loop with batches of rewarded groups, and keeps its place in the data."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from statistics import fmean

import numpy as np

from omnigrpo.core.example import Example
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.groups import RewardedGroup, rewards_differ
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rewards.grader import FailureWatch, Grader
from omnigrpo.core.rewards.means import reward_means
from omnigrpo.core.rollouts.engine import Engine, Request, Sampling
from omnigrpo.core.rollouts.grading import GradedGroup, sample_and_grade
from omnigrpo.core.seeds import derive_seed
from omnigrpo.core.tracking import PhaseTimer, SampleRollout

_LOGGED_GROUPS = 2


@dataclass(frozen=True)
class RolloutSource:
    """A run's rows, with the processor that makes prompts of them and the grader that rewards responses."""

    recipe: Recipe
    train_rows: Sequence[Example]
    held_out: Mapping[str, Sequence[Example]]
    processor: Processor
    grader: Grader


@dataclass(frozen=True)
class RolloutBatch:
    groups: list[RewardedGroup]
    rows_drawn: int  # more than the groups, under dynamic sampling
    metrics: dict[str, float]
    samples: list[SampleRollout]


@dataclass(frozen=True)
class BufferState:
    """What a save holds of the buffer. Rows in flight are left out, so a resumed run draws them again."""

    rows_drawn: int = 0  # for the batches taken so far


class RolloutBuffer:
    """Samples each batch when it is taken or, with `generation.overlap`, while the one before is trained."""

    def __init__(self, engine: Engine, source: RolloutSource, state: BufferState) -> None:
        self.state = state
        self._engine, self._source, self._recipe = engine, source, source.recipe
        self._failures = FailureWatch(source.recipe.rewards)
        self._thread = ThreadPoolExecutor(1)
        self._ahead: RolloutBatch | None = None

    @contextmanager
    def take(self, step: int, timer: PhaseTimer) -> Iterator[RolloutBatch]:
        """Yield the batch to train on. On exit the engine is idle, so no batch is over one step stale."""
        batch = self._ahead or self._draw(step, timer)
        self.state = BufferState(self.state.rows_drawn + batch.rows_drawn)
        overlaps = self._recipe.generation.overlap and step < self._recipe.train.steps
        in_flight = self._thread.submit(self._draw, step + 1, timer) if overlaps else None
        yield batch
        self._ahead = in_flight.result() if in_flight else None

    def close(self) -> None:
        self._thread.shutdown(wait=False)  # a stalled engine would never answer

    def _draw(self, step: int, timer: PhaseTimer) -> RolloutBatch:
        """Sample the batch after `state`. The same step and state always give the same rows and seeds."""
        train = self._recipe.train
        wanted, first = train.prompts_per_step, train.first_row + self.state.rows_drawn
        drawn: list[GradedGroup] = []
        for _ in range(train.sampling_rounds):
            cursor = first + len(drawn)
            drawn += self._sample(step, range(cursor, cursor + wanted), timer)
            if sum(rewards_differ(graded.rewards) for graded in drawn) >= wanted:
                break
        self._failures.check([grade for graded in drawn for grade in graded.grades], f"of step {step}")
        # If the rounds run out, groups with equal rewards fill the batch; they cost almost nothing.
        best = sorted(range(len(drawn)), key=lambda index: not rewards_differ(drawn[index].rewards))[:wanted]
        groups = [RewardedGroup(drawn[index].group, drawn[index].rewards) for index in sorted(best)]
        metrics = _metrics(drawn) | {
            "epoch": (first + len(drawn)) / len(self._source.train_rows),
            "stale_steps": staleness(groups, step),
        }
        samples = [_as_sample(drawn[index]) for index in best[:_LOGGED_GROUPS]]
        return RolloutBatch(groups, len(drawn), metrics, samples)

    def _sample(self, step: int, indices: range, timer: PhaseTimer) -> list[GradedGroup]:
        source, train, generation = self._source, self._recipe.train, self._recipe.generation
        sampling = Sampling(
            train.group_size,
            generation.max_new_tokens,
            generation.temperature,
            generation.top_p,
            generation.top_k,
            routed_experts=self._recipe.replays_routes,
        )
        with timer("prompts"), ThreadPoolExecutor() as threads:
            examples = [source.train_rows[row_at(i, len(source.train_rows), train.seed)] for i in indices]
            prompts = zip(threads.map(source.processor.encode, examples), indices, strict=True)
            requests = [Request(prompt, derive_seed(train.seed, step, index)) for prompt, index in prompts]
        return sample_and_grade(
            self._engine,
            source.processor,
            source.grader,
            examples,
            requests,
            sampling,
            timer,
            for_training=True,
        )


def staleness(groups: Sequence[RewardedGroup], step: int) -> int:
    """Count the training steps by which the oldest sampled token lags the weights that begin `step`."""
    completions = (completion for rewarded in groups for completion in rewarded.group.completions)
    return step - 1 - min(min(it.unmasked(it.policy_versions or ())) for it in completions)


def row_at(index: int, rows: int, seed: int) -> int:
    """Return the row at an index of the run's endless data order, which holds every row once an epoch."""
    epoch, offset = divmod(index, rows)
    return int(_epoch_order(rows, derive_seed(seed, "epoch", epoch))[offset])


@lru_cache(maxsize=2)
def _epoch_order(rows: int, seed: int) -> np.ndarray:
    # NumPy promises that a bit generator's raw stream never changes; it does not for `permutation`.
    return np.random.PCG64(seed).random_raw(rows).argsort(kind="stable")


def _as_sample(graded: GradedGroup) -> SampleRollout:
    row, images = graded.example, [media.image for media in graded.group.prompt.media if media.image]
    return SampleRollout(row.id, row.question, row.answer, images, graded.responses, graded.rewards)


def _metrics(drawn: Sequence[GradedGroup]) -> dict[str, float]:
    """Summarise all that was drawn. Leaving out what dynamic sampling dropped would bias the metrics."""
    grades = [grade for graded in drawn for grade in graded.grades]
    completions = [completion for graded in drawn for completion in graded.group.completions]
    lengths = [len(completion.token_ids) for completion in completions]
    logprobs = [completion.unmasked(completion.logprobs) for completion in completions]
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
        "entropy": -sum(map(sum, logprobs)) / sum(map(len, logprobs)),
    }
