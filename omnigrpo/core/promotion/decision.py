"""Whether a candidate has earned the champion's place, and why."""

from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, ConfigDict

from omnigrpo.core.evaluation.compare import Comparison, SetComparison, compare
from omnigrpo.core.evaluation.result import Evaluation, SetResult
from omnigrpo.core.promotion.power import smallest_detectable_gain
from omnigrpo.core.recipes.gate import GateSettings

FORMAT_VERSION = 1


class Change(BaseModel):
    """On one held-out set, from the opponent to the candidate."""

    before: float
    after: float
    difference: float
    interval: tuple[float, float]
    p_value: float  # two-sided
    n: int

    @classmethod
    def of(cls, comparison: SetComparison) -> Self:
        return cls.model_validate(comparison, from_attributes=True)

    def is_gain(self, rate: float) -> bool:
        return self.difference > 0 and self.p_value <= 2 * rate

    def is_loss(self, rate: float) -> bool:
        return self.difference < 0 and self.p_value <= 2 * rate

    def __str__(self) -> str:
        return f"{100 * self.difference:+.1f} points on {self.n} rows, p = {self.p_value:.2g}"


class Decision(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    promoted: bool
    reasons: tuple[str, ...]  # every one against it; if there is none, those for it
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
    """Leaves out the rows on which a reward failed for the opponent, as those count as its mistakes."""
    graded = {
        name: [pair for pair in it.pairs if not any(response.grade.failed for response in pair[0].responses)]
        for name, it in comparison.sets.items()
    }
    if not all(graded.values()):
        return False
    before = Evaluation({name: SetResult([old for old, _ in pairs]) for name, pairs in graded.items()})
    after = Evaluation({name: SetResult([new for _, new in pairs]) for name, pairs in graded.items()})
    return decide(compare(before, after), settings, version=0, against=None).promoted
