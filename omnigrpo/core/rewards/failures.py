"""Stops work whose reward has failed on every response, as its scores would all be 0."""

from collections.abc import Sequence

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.rewards import RewardSettings
from omnigrpo.core.rewards.custom import custom_names
from omnigrpo.core.rewards.grader import Grade

TOLERATED_BATCHES = 2  # in a row, once a reward has been seen to work: a small batch can fail by chance


class FailureWatch:
    def __init__(self, settings: RewardSettings) -> None:
        self._failed_batches = dict.fromkeys(custom_names(settings), TOLERATED_BATCHES)

    def check(self, grades: Sequence[Grade], what: str) -> None:
        """Refuse a user's reward that failed on all of the first batch, or on all of several in a row."""
        for name in self._failed_batches:
            has_failed = bool(grades) and all(f"; {name}: " in f"; {grade.failure}" for grade in grades)
            self._failed_batches[name] = self._failed_batches[name] + 1 if has_failed else 0
            if self._failed_batches[name] > TOLERATED_BATCHES:
                raise UserError(
                    f"A reward failed on every response {what} ({len(grades)}). The first failure was "
                    f"{grades[0].failure}\nMend it, and return 0 for a response that it cannot read. "
                    "If it is only slow, raise rewards.timeout_s."
                )
