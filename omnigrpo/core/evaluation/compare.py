"""Compares two models' evaluations on the same rows, pair by pair."""

from dataclasses import dataclass
from typing import Any

from omnigrpo.core.errors import UserError
from omnigrpo.core.evaluation.result import Evaluation, ScoredRow, SetResult
from omnigrpo.core.evaluation.statistics import (
    Interval,
    continuous_p_value,
    difference_interval,
    sign_flip_p_value,
    span_of,
)
from omnigrpo.core.recipes.rewards import ACCURACY

type Pair = tuple[ScoredRow, ScoredRow]


@dataclass(frozen=True)
class SetComparison:
    before: float
    after: float
    interval: Interval  # of the difference
    p_value: float  # two-sided
    pairs: list[Pair]
    metric: str = ACCURACY

    @property
    def difference(self) -> float:
        return self.after - self.before

    @property
    def n(self) -> int:
        return len(self.pairs)

    @property
    def fixed_pairs(self) -> list[Pair]:
        return [
            (before, after)
            for before, after in self.pairs
            if after.score(self.metric) > before.score(self.metric)
        ]

    @property
    def broken_pairs(self) -> list[Pair]:
        return [
            (before, after)
            for before, after in self.pairs
            if after.score(self.metric) < before.score(self.metric)
        ]

    @property
    def fixed(self) -> int:
        return len(self.fixed_pairs)

    @property
    def broken(self) -> int:
        return len(self.broken_pairs)

    @property
    def fixed_from_unreadable(self) -> int:
        """The fixed rows that had no readable answer before. Only these can be a gain in format alone."""
        return sum(not any(it.grade.readable for it in before.responses) for before, _ in self.fixed_pairs)


@dataclass(frozen=True)
class Comparison:
    before: Evaluation
    after: Evaluation
    sets: dict[str, SetComparison]  # the first is the main one

    @property
    def main(self) -> SetComparison:
        return next(iter(self.sets.values()))

    def summary(self) -> dict[str, Any]:
        """Describe the change on the main set, in JSON values."""
        names = ("metric", "difference", "p_value", "fixed", "fixed_from_unreadable", "broken")
        return {name: getattr(self.main, name) for name in names} | {"interval": list(self.main.interval)}

    def metrics(self) -> dict[str, float]:
        return {
            f"{name}/{metric}": float(value)
            for name, it in self.sets.items()
            for metric, value in {
                "difference": it.difference,
                "difference_low": it.interval[0],
                "difference_high": it.interval[1],
                "p_value": it.p_value,
                "fixed": it.fixed,
                "fixed_from_unreadable": it.fixed_from_unreadable,
                "broken": it.broken,
            }.items()
        }


def compare(before: Evaluation, after: Evaluation, same_prompts: bool = True) -> Comparison:
    if before.sets.keys() != after.sets.keys() or not all(
        same_rows(before.sets[name], result, same_prompts) for name, result in after.sets.items()
    ):
        raise UserError(
            "These evaluations are of different rows, so they cannot be paired. "
            "Evaluate both models with the same data and evaluate settings."
        )
    if before.metric != after.metric:
        raise UserError(
            f"One evaluation is by {before.metric}, and the other by {after.metric}. "
            "Evaluate both models with the same evaluate.metric."
        )
    sets = {name: compare_set(before.sets[name], result) for name, result in after.sets.items()}
    return Comparison(before, after, sets)


def same_rows(before: SetResult, after: SetResult, same_prompts: bool = True) -> bool:
    first, second = (
        [(row.id, row.image, same_prompts and row.question, row.answer) for row in it.rows]
        for it in (before, after)
    )
    return first == second


def compare_set(before: SetResult, after: SetResult) -> SetComparison:
    pairs = list(zip(before.rows, after.rows, strict=True))
    images = [row.image for row in after.rows]
    differences = [new - old for old, new in zip(before.scores, after.scores, strict=True)]
    if after.metric != ACCURACY:
        interval = difference_interval(differences, images, span_of(before.scores + after.scores))
        p_value = continuous_p_value(differences, images)
        return SetComparison(before.score, after.score, interval, p_value, pairs, after.metric)
    # The exact test needs whole numbers, also when the two took different numbers of samples.
    changes = [new.right * len(old.responses) - old.right * len(new.responses) for old, new in pairs]
    interval = difference_interval(differences, images)
    return SetComparison(before.accuracy, after.accuracy, interval, sign_flip_p_value(changes, images), pairs)
