"""Grades responses with the recipe's rewards, combined by weight."""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, Self

from omnigrpo.core.errors import UserError
from omnigrpo.core.example import Example
from omnigrpo.core.recipes.rewards import ACCURACY, BUILT_IN, REWARD, RewardSettings
from omnigrpo.core.rewards.answer_checks import BENCHMARK_METRICS, answer_in, benchmark_score, check_answer
from omnigrpo.core.rewards.boxes import UnreadableAnswerError, iou, read_shapes
from omnigrpo.core.rewards.checks import is_readable
from omnigrpo.core.rewards.custom import call_reward, check_reward, custom_names, start_reward
from omnigrpo.core.rewards.expressions import WARM_UP, Comparison, are_equivalent
from omnigrpo.core.rewards.extract import whole_answer, without_reasoning
from omnigrpo.core.rewards.formats import is_formatted, right_response
from omnigrpo.core.rewards.judge import Judge
from omnigrpo.core.rewards.sandbox import CallFailed, Sandbox
from omnigrpo.core.rewards.snapshot import Snapshot

logger = logging.getLogger(__name__)

TOLERATED_BATCHES = 2  # failed in a row, after one that worked: a small batch can fail by chance
CONCURRENCY = 128
_CACHED_VERDICTS = 100_000

type _Score = float | tuple[float, dict[str, float]] | CallFailed  # the tuple has a reward's named parts


@dataclass(frozen=True)
class Grade:
    reward: float
    correct: bool
    formatted: bool
    failed: bool = False  # a reward timed out or crashed, and so scored 0
    failure: str = ""
    answer: str | None = None  # the answer that was extracted from the response
    readable: bool = False  # the answer is of the expected kind, such as a number, right or wrong
    scores: dict[str, float] = field(
        default_factory=dict, hash=False
    )  # by each reward's label, and LABEL/PART

    def failed_in(self, reward: str) -> bool:
        return f"; {reward}: " in f"; {self.failure}"

    def score(self, metric: str) -> float:
        """Return a metric's value. A part that the reward did not return is 0."""
        if metric == ACCURACY:
            return float(self.correct)
        return self.reward if metric == REWARD else self.scores.get(metric, 0.0)


class Responses(NamedTuple):
    texts: Sequence[str]
    example: Example
    opens_thinking: bool | None = None  # whether their prompt does; None is as the grader was told


class _Case(NamedTuple):
    response: str
    example: Example
    reply: str  # without the reasoning
    answer: str | None
    formatted: bool


class Grader:
    """Grades responses, from any thread. Only expressions and custom rewards start the sandbox process."""

    def __init__(
        self,
        settings: RewardSettings,
        opens_thinking: bool,
        code: Snapshot | None = None,
        also: str | None = None,
    ) -> None:
        """With `code`, users' rewards run from that snapshot. `also` is a reward for scores alone."""
        self.settings, self._opens_thinking, self._code = settings, opens_thinking, code
        self._names, self._labels = settings.used(also), settings.labels()
        self._weights = {name: weight for name, weight in settings.weights.items() if weight}
        self._concurrency = settings.concurrency or CONCURRENCY
        self._sandbox = Sandbox(settings.timeout_s)
        self._judge = Judge(settings.judge, self._concurrency) if "judge" in self._names else None
        self._verdicts: dict[Hashable, Any] = {}
        for name in custom_names(settings, also):
            try:
                self._sandbox.prepare(check_reward, name, code)
            except CallFailed as failure:
                self.close()
                raise UserError(
                    f"Cannot load the reward {name}: {failure}. Name a function of (response, example) "
                    "as package.module:function or path/to/file.py:function."
                ) from failure

    def grade(self, responses: Sequence[str], example: Example) -> list[Grade]:
        return self.grade_groups([Responses(responses, example)])[0]

    def grade_groups(self, groups: Sequence[Responses], for_training: bool = False) -> list[list[Grade]]:
        """Grade a whole batch, with slow calls side by side. Equal responses in a group are graded once."""
        names = self.settings.used() if for_training else self._names
        cases = {
            (number, text): self._case(text, group)
            for number, group in enumerate(groups)
            for text in dict.fromkeys(group.texts)
        }
        by_reward = [self._scores(name, list(cases.values())) for name in names]
        grades = {
            key: self._grade(case, dict(zip(names, it, strict=True)))
            for (key, case), *it in zip(cases.items(), *by_reward, strict=True)
        }
        return [[grades[number, text] for text in group.texts] for number, group in enumerate(groups)]

    def grade_right_answers(self, examples: Sequence[Example]) -> list[tuple[str, Grade]]:
        """Return each row's answer as a well-formed response, with its grade."""
        texts = [right_response(example, self.settings, self._opens_thinking) for example in examples]
        graded = self.grade_groups([Responses([text], it) for text, it in zip(texts, examples, strict=True)])
        return [(text, grade) for text, (grade,) in zip(texts, graded, strict=True)]

    def close(self) -> None:
        self._sandbox.close()
        if self._judge:
            self._judge.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _case(self, response: str, group: Responses) -> _Case:
        opens_thinking = self._opens_thinking if group.opens_thinking is None else group.opens_thinking
        reply = without_reasoning(response, opens_thinking)
        formatted = is_formatted(response, self.settings, opens_thinking)
        return _Case(response, group.example, reply, answer_in(reply, group.example), formatted)

    def _grade(self, case: _Case, results: Mapping[str, _Score]) -> Grade:
        scores, failures = {}, []
        for name, result in results.items():
            if isinstance(result, CallFailed):
                failures.append(f"{name}: {result}")
                logger.warning("The reward %s scored 0 on %s: %s", name, case.example.id, result)
                result = 0.0
            label = self._labels[name]
            scores[label], parts = result if isinstance(result, tuple) else (float(result), {})
            scores |= {f"{label}/{part}": value for part, value in parts.items()}
        is_boxes = (check := self.settings.accuracy_reward) == "iou"
        correct = scores[self._labels[check]] >= (self.settings.iou.threshold if is_boxes else 1)
        if is_boxes:
            readable = bool(read_shapes(whole_answer(case.reply)))
        else:
            readable = case.answer is not None and is_readable(case.answer, case.example.answer)
        # Dividing once, at the end, makes full marks exactly 1.
        earned = sum(weight * scores[self._labels[name]] for name, weight in self._weights.items())
        reward, failure = earned / sum(self._weights.values()), "; ".join(failures)
        return Grade(
            reward, correct, case.formatted, bool(failure), failure, case.answer, correct or readable, scores
        )

    def _scores(self, name: str, cases: Sequence[_Case]) -> Sequence[_Score]:
        if name not in BUILT_IN:
            return self._call_custom(name, cases)
        if name == "format":
            return [case.formatted for case in cases]
        if name == "iou":
            return [self._iou(case) for case in cases]
        if name in BENCHMARK_METRICS:
            return [benchmark_score(name, it.reply, it.example) if it.reply else 0.0 for it in cases]
        if name == "judge":
            assert self._judge
            asked = [Judge.case(case.reply, case.example) if case.reply else "" for case in cases]
            verdicts = self._cached(list(filter(None, asked)), self._judge.score)
            return [verdicts.get(text, 0.0) for text in asked]
        return self._check(name, cases)

    def _iou(self, case: _Case) -> _Score:
        try:
            return iou(whole_answer(case.reply), case.example, self.settings.iou)
        except UnreadableAnswerError as error:
            return CallFailed(str(error))

    def _check(self, name: str, cases: Sequence[_Case]) -> list[_Score]:
        checked = [
            case.answer is not None and check_answer(name, case.answer, case.example) for case in cases
        ]
        undecided = [comparison for it in checked if isinstance(it, list) for comparison in it]
        verdicts = self._cached(undecided, self._compare)

        def settled(comparisons: list[Comparison]) -> _Score:
            results = [verdicts[it] for it in comparisons]
            return True in results or next(filter(None, results), False)  # a failure counts unless one holds

        return [settled(it) if isinstance(it, list) else it for it in checked]

    def _compare(self, comparisons: Sequence[Comparison]) -> Sequence[bool | CallFailed]:
        self._sandbox.prepare(are_equivalent, WARM_UP)
        return self._sandbox.map(are_equivalent, [(it,) for it in comparisons], self._concurrency)

    def _call_custom(self, name: str, cases: Sequence[_Case]) -> Sequence[_Score]:
        try:
            is_class = self._sandbox.prepare(check_reward, name, self._code)  # again, if the sandbox has died
        except CallFailed as failure:
            return [failure] * len(cases)
        most = self.settings.concurrency or (1 if is_class else CONCURRENCY)  # each worker has an instance
        calls = [(name, case.response, case.example) for case in cases]
        return self._sandbox.map(call_reward, calls, most, setup=(start_reward, (name,)))

    def _cached[K: Hashable](
        self, keys: Sequence[K], compute: Callable[[Sequence[K]], Sequence[Any]]
    ) -> dict[K, Any]:
        """Return each key's verdict, computing only those that are new. Failures are not remembered."""
        known = self._verdicts
        found = {key: known[key] for key in keys if key in known}
        if new := [key for key in dict.fromkeys(keys) if key not in found]:
            found |= zip(new, compute(new), strict=True)
            kept = known | {key: found[key] for key in new if not isinstance(found[key], CallFailed)}
            self._verdicts = dict(islice(kept.items(), max(len(kept) - _CACHED_VERDICTS, 0), None))
        return found


def require_metric(metric: str, grades: Sequence[Grade]) -> None:
    """Refuse a part of a reward that no response was given, as it would score every model 0."""
    names = dict.fromkeys(name for grade in grades for name in grade.scores)
    if "/" in metric and metric not in names and not all(grade.failed for grade in grades):
        raise UserError(f"evaluate.metric: no reward returned {metric}. The scores are: {', '.join(names)}.")


class FailureWatch:
    def __init__(self, settings: RewardSettings, also: str | None = None) -> None:
        watched = [name for name in settings.used(also) if name == "iou" or name not in BUILT_IN]
        self._failed_batches = dict.fromkeys(watched, TOLERATED_BATCHES)

    def check(self, grades: Sequence[Grade], what: str) -> None:
        """Raise if a reward failed on all of the first batch, or on all of several in a row."""
        for name in self._failed_batches:
            has_failed = bool(grades) and all(grade.failed_in(name) for grade in grades)
            self._failed_batches[name] = self._failed_batches[name] + 1 if has_failed else 0
            if self._failed_batches[name] > TOLERATED_BATCHES:
                remedy = "Fix it, and return 0 for a response that it cannot read. If it is only slow, raise "
                raise UserError(
                    f"A reward failed on every response {what} ({len(grades)}). The first failure was "
                    f"{grades[0].failure}\n"
                    + (
                        "Check data.columns.answer and rewards.iou."
                        if name == "iou"
                        else f"{remedy}rewards.timeout_s."
                    )
                )
