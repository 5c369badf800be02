"""A step's rollouts: which rows come next, their sampled groups, and what those earn."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from statistics import fmean

import numpy as np

from omnigrpo.core.evaluation.evaluate import evaluate
from omnigrpo.core.example import Example
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.groups import Group
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rewards.grader import FailureWatch, Grade, Grader
from omnigrpo.core.rollouts.engine import Engine, Request, Sampling
from omnigrpo.core.seeds import derive_seed
from omnigrpo.core.tracking import SampleRollout
from omnigrpo.core.training.advantages import rewards_differ
from omnigrpo.core.training.checkpointing import VALIDATION_SCORE
from omnigrpo.core.training.packing import RewardedGroup
from omnigrpo.core.training.phases import PhaseTimer

_SHOWN_GROUPS = 2


@dataclass(frozen=True)
class Batch:
    groups: list[RewardedGroup]
    rows_drawn: int  # more than the groups, under dynamic sampling
    metrics: dict[str, float]
    samples: list[SampleRollout]


@dataclass(frozen=True)
class _Graded:
    example: Example
    group: Group
    responses: list[str]
    grades: list[Grade]

    @property
    def rewards(self) -> list[float]:
        return [grade.reward for grade in self.grades]

    @property
    def teaches(self) -> bool:
        return rewards_differ(self.rewards)

    def as_sample(self) -> SampleRollout:
        images = [media.image for media in self.group.prompt.media if media.image]
        example = self.example
        return SampleRollout(
            example.id, example.question, example.answer, images, self.responses, self.rewards
        )


@dataclass(frozen=True)
class Rollouts:
    recipe: Recipe
    train_rows: Sequence[Example]
    held_out: Mapping[str, Sequence[Example]]
    processor: Processor
    grader: Grader

    @property
    def last_step(self) -> int:
        return self.recipe.train.steps

    @cached_property
    def _failures(self) -> FailureWatch:
        return FailureWatch(self.recipe.rewards)

    def draw(self, engine: Engine, step: int, rows_before: int, timer: PhaseTimer) -> Batch:
        """The same step and count of earlier rows always give the same rows and seeds."""
        wanted = self.recipe.train.prompts_per_step
        drawn: list[_Graded] = []
        for _ in range(self.recipe.train.sampling_rounds):
            first = self.recipe.train.first_row + rows_before + len(drawn)
            drawn += self._sample(engine, step, range(first, first + wanted), timer)
            if sum(graded.teaches for graded in drawn) >= wanted:
                break
        self._failures.check([grade for graded in drawn for grade in graded.grades], f"of step {step}")
        # If the rounds run out, groups with nothing to teach fill the batch; they cost almost nothing.
        best = sorted(range(len(drawn)), key=lambda index: not drawn[index].teaches)[:wanted]
        groups = [RewardedGroup(drawn[index].group, drawn[index].rewards) for index in sorted(best)]
        metrics = _metrics(drawn) | {
            "epoch": (self.recipe.train.first_row + rows_before + len(drawn)) / len(self.train_rows),
            "stale_steps": step - 1 - drawn[0].group.policy_version,
        }
        return Batch(
            groups, len(drawn), metrics, [drawn[index].as_sample() for index in best[:_SHOWN_GROUPS]]
        )

    def validate_if_due(self, engine: Engine, step: int, timer: PhaseTimer) -> dict[str, float]:
        validation = self.recipe.train.validation
        if not validation.is_due(step):
            return {}
        settings = self.recipe.for_evaluation().evaluate.model_copy(update={"max_rows": validation.rows})
        with timer("validate"):
            new_tokens = self.recipe.generation.max_new_tokens
            scored = evaluate(engine, self.processor, self.grader, self.held_out, settings, new_tokens)
        by_set = {f"validation/{name}/accuracy": result.accuracy for name, result in scored.sets.items()}
        return by_set | {VALIDATION_SCORE: scored.accuracy}

    def _sample(self, engine: Engine, step: int, places: range, timer: PhaseTimer) -> list[_Graded]:
        train, generation = self.recipe.train, self.recipe.generation
        sampling = Sampling(
            train.group_size,
            generation.max_new_tokens,
            generation.temperature,
            generation.top_p,
            generation.top_k,
        )
        with ThreadPoolExecutor() as threads:
            with timer("prompts"):
                examples = [
                    self.train_rows[row_at(place, len(self.train_rows), train.seed)] for place in places
                ]
                prompts = threads.map(self.processor.encode, examples)
                requests = [
                    Request(prompt, derive_seed(train.seed, step, place))
                    for prompt, place in zip(prompts, places, strict=True)
                ]
            with timer("generate"):
                groups = engine.generate(requests, sampling)
            with timer("reward"):
                return list(threads.map(self._grade, examples, groups))

    def _grade(self, example: Example, group: Group) -> _Graded:
        responses = [self.processor.decode(completion.token_ids) for completion in group.completions]
        return _Graded(example, group, responses, self.grader.grade(responses, example))


def row_at(place: int, rows: int, seed: int) -> int:
    """The row at a place in the run's endless order, which holds every row once an epoch."""
    epoch, offset = divmod(place, rows)
    return int(_epoch_order(rows, derive_seed(seed, "epoch", epoch))[offset])


@lru_cache(maxsize=2)
def _epoch_order(rows: int, seed: int) -> np.ndarray:
    # NumPy promises that a bit generator's raw stream never changes; it does not for `permutation`.
    return np.random.PCG64(seed).random_raw(rows).argsort(kind="stable")


def _metrics(drawn: Sequence[_Graded]) -> dict[str, float]:
    """Over all that was drawn: leaving out what dynamic sampling dropped would bias them."""
    grades = [grade for graded in drawn for grade in graded.grades]
    completions = [completion for graded in drawn for completion in graded.group.completions]
    lengths = [len(completion.token_ids) for completion in completions]
    return {
        "reward": fmean(grade.reward for grade in grades),
        "accuracy": fmean(grade.correct for grade in grades),
        "format_rate": fmean(grade.formatted for grade in grades),
        "grader_failures": sum(grade.failed for grade in grades),
        "teaching_groups_share": fmean(graded.teaches for graded in drawn),
        "prompt_length": fmean(len(graded.group.prompt.token_ids) for graded in drawn),
        "completion_length": fmean(lengths),
        "longest_completion": max(lengths),
        "truncation_rate": fmean(completion.finish_reason == "length" for completion in completions),
        "entropy": -sum(sum(completion.logprobs) for completion in completions) / sum(lengths),
    }
