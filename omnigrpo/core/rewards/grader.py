"""Grades responses with the recipe's rewards, combined by weight."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from omnigrpo.core.errors import UserError
from omnigrpo.core.example import Example
from omnigrpo.core.recipes.rewards import RewardSettings
from omnigrpo.core.rewards.checks import (
    are_equivalent,
    is_exact,
    is_readable,
    is_right_choice,
    is_same_text,
    quick_verdict,
)
from omnigrpo.core.rewards.custom import call_reward, check_reward, custom_names
from omnigrpo.core.rewards.extract import final_answer
from omnigrpo.core.rewards.formats import is_formatted
from omnigrpo.core.rewards.sandbox import CallFailed, Sandbox
from omnigrpo.core.rewards.snapshot import Snapshot

logger = logging.getLogger(__name__)

_WARM_UP = (r"\frac{\sqrt{2}}{2}\pi + x^2", r"0.5 \cdot (1 - y)")  # the parser builds its tables on first use
TOLERATED_BATCHES = 2  # failed in a row, after one that worked: a small batch can fail by chance


@dataclass(frozen=True)
class Grade:
    reward: float
    correct: bool
    formatted: bool
    failed: bool = False  # a reward timed out or crashed, and so scored 0
    failure: str = ""
    answer: str | None = None  # the answer that was extracted from the response
    readable: bool = False  # the answer is of the expected kind, such as a number, right or wrong


class Grader:
    """Grades responses, from any thread. Only expressions and custom rewards start the sandbox process."""

    def __init__(self, settings: RewardSettings, opens_thinking: bool, code: Snapshot | None = None) -> None:
        """With `code`, users' rewards are run from that snapshot rather than from their files."""
        self._code = code
        self._settings = settings
        self._opens_thinking = opens_thinking
        self._weights = {name: weight for name, weight in settings.weights.items() if weight}
        self._sandbox = Sandbox(settings.timeout_s)
        for name in custom_names(settings):
            try:
                self._sandbox.prepare(check_reward, name, code)
            except CallFailed as failure:
                self.close()
                raise UserError(
                    f"Cannot load the reward {name}: {failure}. Name a function of (response, example) "
                    "as package.module:function or path/to/file.py:function."
                ) from failure

    def grade(self, responses: Sequence[str], example: Example) -> list[Grade]:
        grades = {response: self._grade(response, example) for response in dict.fromkeys(responses)}
        return [grades[response] for response in responses]

    def close(self) -> None:
        self._sandbox.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _grade(self, response: str, example: Example) -> Grade:
        reply = response.rpartition("</think>")[2].strip()
        # An expected answer may itself look like several sentences, as "St. Louis" does.
        answer = reply if is_same_text(reply, example.answer) else final_answer(response)
        scores = {"format": float(is_formatted(response, self._settings, self._opens_thinking))}
        failures = []
        for name in dict.fromkeys([*self._weights, self._settings.accuracy_reward]):
            try:
                if name not in scores:
                    scores[name] = self._score(name, response, answer, example)
            except CallFailed as failure:
                scores[name] = 0.0
                failures.append(f"{name}: {failure}")
                logger.warning("The reward %s scored 0 on %s: %s", name, example.id, failure)
        correct = scores[self._settings.accuracy_reward] >= 1
        # Dividing once, at the end, makes full marks exactly 1.
        earned = sum(weight * scores[name] for name, weight in self._weights.items())
        return Grade(
            reward=earned / sum(self._weights.values()),
            correct=correct,
            formatted=bool(scores["format"]),
            failed=bool(failures),
            failure="; ".join(failures),
            answer=answer,
            readable=correct or (answer is not None and is_readable(answer, example.answer)),
        )

    def _score(self, name: str, response: str, answer: str | None, example: Example) -> float:
        if ":" in name:
            self._sandbox.prepare(check_reward, name, self._code)
            return self._sandbox.call(call_reward, name, response, example)
        if answer is None:
            return 0.0
        truth = example.answer
        exact = name != "choice" and is_exact(answer, truth)
        chosen = exact or (name != "exact" and is_right_choice(answer, truth, example.question))
        return float(chosen or (name == "math" and self._is_equivalent(answer, truth)))

    def _is_equivalent(self, answer: str, truth: str) -> bool:
        verdict = quick_verdict(answer, truth)
        if isinstance(verdict, bool):
            return verdict
        self._sandbox.prepare(are_equivalent, *_WARM_UP)
        return self._sandbox.call(are_equivalent, *verdict)


class FailureWatch:
    def __init__(self, settings: RewardSettings) -> None:
        self._failed_batches = dict.fromkeys(custom_names(settings), TOLERATED_BATCHES)

    def check(self, grades: Sequence[Grade], what: str) -> None:
        """Raise if a custom reward failed on all of the first batch, or on all of several in a row."""
        for name in self._failed_batches:
            has_failed = bool(grades) and all(f"; {name}: " in f"; {grade.failure}" for grade in grades)
            self._failed_batches[name] = self._failed_batches[name] + 1 if has_failed else 0
            if self._failed_batches[name] > TOLERATED_BATCHES:
                raise UserError(
                    f"A reward failed on every response {what} ({len(grades)}). The first failure was "
                    f"{grades[0].failure}\nFix it, and return 0 for a response that it cannot read. "
                    "If it is only slow, raise rewards.timeout_s."
                )
