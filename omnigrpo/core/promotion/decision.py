"""Decides whether a candidate beats the champion, what gain could be detected, and what is a regression."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import NormalDist
from typing import Self

from pydantic import BaseModel, ConfigDict

from omnigrpo.core.evaluation.compare import Comparison, SetComparison, compare, compare_set, same_rows
from omnigrpo.core.evaluation.result import Evaluation, SetResult
from omnigrpo.core.evaluation.statistics import gap_interval, standard_error
from omnigrpo.core.evaluation.wording import change_text, score_text
from omnigrpo.core.recipes.release import GateSettings
from omnigrpo.core.recipes.rewards import ACCURACY

FORMAT_VERSION = 1
POWER = 0.8


def smallest_detectable_gain(comparison: SetComparison, rate: float) -> float | None:
    """Return the true gain that passes the test with probability POWER, if any would.

    It assumes that the gain comes on top of the disagreement between these two models, and is clustered by
    image as that is. This is the normal approximation of the sign-flip test, with a continuity correction.
    """
    from scipy import optimize

    needed = NormalDist().inv_cdf(1 - rate) + NormalDist().inv_cdf(POWER)
    if comparison.metric != ACCURACY:
        return _detectable_shift(comparison, rate, needed)
    noise, step = _disagreement(comparison)

    def surplus(rows: float) -> float:
        return rows - step / 2 - needed * math.sqrt(noise + step * rows)

    room = comparison.n * (1 - comparison.before)
    return optimize.brentq(surplus, 0, room) / comparison.n if surplus(room) > 0 else None


def _detectable_shift(comparison: SetComparison, rate: float, standard_errors: float) -> float | None:
    """Return the gain for any other metric. If no score changed, the scores' own spread is assumed."""
    images = [after.image for _, after in comparison.pairs]
    if 2.0 ** -len(set(images)) > rate:  # even a gain on every image could be chance
        return None
    scores = [[row.score(comparison.metric) for row in pair] for pair in comparison.pairs]
    error = standard_error([new - old for old, new in scores], images)
    return standard_errors * (
        error or standard_error([old for old, _ in scores], images) or 1 / len(set(images))
    )


def _disagreement(comparison: SetComparison) -> tuple[float, float]:
    """Return the variance of the changes that cancel out, and how many rows of an image change together."""
    changes: dict[str, float] = defaultdict(float)
    for before, after in comparison.pairs:
        changes[after.image] += after.accuracy - before.accuracy
    moved = sum(map(abs, changes.values()))
    if moved < 1e-9:  # no row changed, so assume the worst: all rows of an image change together
        sizes = Counter(after.image for _, after in comparison.pairs).values()
        return 0.0, sum(size**2 for size in sizes) / comparison.n
    squares = sum(change**2 for change in changes.values())
    # Chance alone gives a net change whose square is about `squares`. Only the rest is a real difference.
    real = math.sqrt(max(sum(changes.values()) ** 2 - squares, 0))
    return squares * (1 - real / moved), squares / moved


class Change(BaseModel):
    """The change in score on one held-out set, from the champion or base model to the candidate."""

    before: float
    after: float
    difference: float
    interval: tuple[float, float]
    p_value: float  # two-sided
    n: int
    metric: str = ACCURACY

    @classmethod
    def of(cls, comparison: SetComparison) -> Self:
        return cls.model_validate(comparison, from_attributes=True)

    def is_gain(self, rate: float) -> bool:
        return self.difference > 0 and self.p_value <= 2 * rate

    def is_loss(self, rate: float) -> bool:
        return self.difference < 0 and self.p_value <= 2 * rate

    def __str__(self) -> str:
        return f"{change_text(self.difference, self.metric)} on {self.n} rows, p = {self.p_value:.2g}"


class Decision(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    promoted: bool
    reasons: tuple[str, ...]  # all reasons against promotion, or else those for it
    version: int  # the candidate's
    against: int | None  # the champion's version; None is the base model
    sets: dict[str, Change]  # the first is the main one, and the others are guards
    false_promotion_rate: float
    smallest_detectable_gain: float | None
    trial: str  # a hash of both models, the rows and the settings
    repeated: bool = False  # an earlier run decided this

    def overruled(self, objections: Sequence[str]) -> Self:
        if not objections:
            return self
        reasons = (*objections, *(() if self.promoted else self.reasons))
        return self.model_copy(update={"promoted": False, "reasons": reasons})

    def metrics(self) -> dict[str, float]:
        metrics = {"promoted": float(self.promoted)}
        if self.smallest_detectable_gain is not None:
            metrics["smallest_detectable_gain"] = self.smallest_detectable_gain
        for name, change in self.sets.items():
            metrics |= {f"{name}/difference": change.difference, f"{name}/p_value": change.p_value}
        return metrics


def decide(
    comparison: Comparison, settings: GateSettings, version: int, against: int | None, trial: str = ""
) -> Decision:
    rate = settings.false_promotion_rate
    sets = {name: Change.of(compared) for name, compared in comparison.sets.items()}
    (main_name, main), *guards = sets.items()
    opponent = "the base model" if against is None else f"version {against}"
    faults = [
        f"It regresses on the guard set {name}: {change}."
        for name, change in guards
        if change.is_loss(rate) or round(-change.difference, 9) > settings.max_guard_drop
    ]
    if main.is_loss(rate):
        faults.insert(0, f"It is worse than {opponent} on {main_name}: {main}.")
    elif not main.is_gain(rate):
        needs = f"a promotion needs a gain with p at most {2 * rate:g}"
        faults.insert(0, f"It is not shown to beat {opponent} on {main_name}: {main}; {needs}.")
    merits = [f"It beats {opponent} on {main_name}: {main}."]
    merits += [f"It holds on the guard set {name}: {change}." for name, change in guards]
    return Decision(
        promoted=not faults,
        reasons=tuple(faults or merits),
        version=version,
        against=against,
        sets=sets,
        false_promotion_rate=rate,
        smallest_detectable_gain=smallest_detectable_gain(comparison.main, rate),
        trial=trial,
    )


def passes_where_graded(comparison: Comparison, settings: GateSettings) -> bool:
    """Decide again without the rows on which a reward failed for the opponent, which count as wrong."""
    graded = {
        name: [pair for pair in it.pairs if not any(response.grade.failed for response in pair[0].responses)]
        for name, it in comparison.sets.items()
    }
    if not all(graded.values()):
        return False
    metric = comparison.main.metric
    before = Evaluation({name: SetResult([old for old, _ in it], metric) for name, it in graded.items()})
    after = Evaluation({name: SetResult([new for _, new in it], metric) for name, it in graded.items()})
    return decide(compare(before, after), settings, version=0, against=None).promoted


def regression(earlier: SetResult, now: SetResult, rate: float) -> str | None:
    """Describe a drop in score that is significant at the level `rate`, or return None."""
    fall = f"from {score_text(earlier.score, now.metric)} to {score_text(now.score, now.metric)}"
    if same_rows(earlier, now):
        change = Change.of(compare_set(earlier, now))
        return f"{fall} on the same rows (p = {change.p_value:.2g})" if change.is_loss(rate) else None
    intervals = [it.interval_at(1 - 2 * rate) for it in (now, earlier)]
    _, highest = gap_interval(now.score, intervals[0], earlier.score, intervals[1])
    return f"{fall}, on rows that have changed since" if highest < 0 else None
