"""Stops a run that has gone wrong or stalled, so that it does not succeed with a worse model.

This module must not import torch: commands that train nothing use it to judge a finished run.
"""

import math
import signal
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median
from typing import Self

from omnigrpo.core.errors import WatchdogError
from omnigrpo.core.recipes.train import MismatchSettings, TrainSettings, WatchdogSettings

_TOLERATED_SHARE = 0.01  # of completions, that a healthy run may lose
_FAULT_COUNTS = {
    "grader_failures": "responses could not be graded, and earned nothing",
    "mismatched_completions": "completions were left out because sampler and trainer disagreed on them",
    "skipped_updates": "updates were skipped because their gradient was not finite",
}
_NOTHING_LEARNT = "No group's rewards ever differed, so nothing was learnt. Check the rewards and the prompt."
_MUST_BE_FINITE = ("loss", "reward", "tmpe")
_REFERENCE_STEPS = 20
_STANDARD_ERRORS = 5  # many, as the test is made at every step, against the best stretch of the run
_SIGNAL = signal.SIGRTMIN  # the named ones belong to schedulers and test runners

type MetricsHistory = Sequence[Mapping[str, float]]  # one entry per step


def check_agreement(
    sums: Mapping[str, float], settings: MismatchSettings, step: int, group_size: int
) -> None:
    """Stop the run if sampler and trainer disagree on most completions. A stray one is only masked.

    An update may pack very few, of which a stray one would be most, so it counts as at least one group.
    """
    mismatched, measured = sums["mismatched"], sums["completions"]
    if mismatched and (settings.action == "stop" or mismatched > max(measured, group_size) / 2):
        raise WatchdogError(
            f"The watchdog stopped training at step {step}: "
            f"sampler and trainer disagree on {mismatched:.0f} of {measured:.0f} completions "
            f"(worst TMPE {sums['worst_tmpe']:.3g}, limit {settings.limit}). The update was not applied. "
            "If a short run with train.precision=fp32 agrees, this is rounding: raise train.mismatch.limit."
        )


def check_gradients(norms: Sequence[float], step: int) -> None:
    """Stop the run if every update of a step was skipped because its gradient was not finite."""
    if not any(math.isfinite(norm) for norm in norms):
        raise WatchdogError(
            f"The watchdog stopped training at step {step}: the gradient is not finite. "
            "Weights and optimizer are as they were before it. "
            "Check the rewards, or lower train.optimizer.lr."
        )


def training_notes(history: MetricsHistory) -> list[str]:
    """List what the owner of a finished run should know without opening its curves."""
    notes = _findings(history, dict.fromkeys(_FAULT_COUNTS, 0))
    if drifted := sum(metrics.get("drifted_completions", 0) for metrics in history):
        notes.append(
            f"The policy had moved beyond train.mismatch.limit on {drifted:.0f} carried-over completions, "
            "which capped importance weights correct only in part. Lower generation.max_staleness or "
            "train.optimizer.lr."
        )
    return notes


def health_problems(history: MetricsHistory, settings: TrainSettings) -> list[str]:
    """List the reasons not to trust a finished run's model, however it scores."""
    few = _TOLERATED_SHARE * len(history) * settings.prompts_per_step * settings.group_size
    problems = _findings(history, dict.fromkeys(_FAULT_COUNTS, few) | {"skipped_updates": 0})
    return under_tmpe_limit(problems, median_tmpe(history), settings.watchdog.tmpe)


def median_tmpe(history: MetricsHistory) -> float:
    return median(metrics["tmpe"] for metrics in history)


def under_tmpe_limit(problems: Sequence[str], tmpe: float, limit: float) -> list[str]:
    """Judge a run's median TMPE again under `limit`, and keep its other problems as they are."""
    too_high = f"The median TMPE was {tmpe:.3f}, above train.watchdog.tmpe."
    return [problem for problem in problems if problem != too_high] + [too_high] * (tmpe > limit)


def _findings(history: MetricsHistory, tolerated: Mapping[str, float]) -> list[str]:
    totals = {name: sum(metrics[name] for metrics in history) for name in _FAULT_COUNTS}
    found = [
        f"{totals[name]:.0f} {text}."
        for name, text in _FAULT_COUNTS.items()
        if totals[name] > tolerated[name]
    ]
    return (
        found if any(metrics["teaching_groups_share"] for metrics in history) else [*found, _NOTHING_LEARNT]
    )


@dataclass(frozen=True)
class Alarm:
    bad_steps: int  # at the history's end
    reason: str


def find_alarm(history: MetricsHistory, settings: WatchdogSettings) -> Alarm | None:
    return _not_finite(history) or _disagreement(history, settings) or _collapse(history, settings)


def _not_finite(history: MetricsHistory) -> Alarm | None:
    for name in _MUST_BE_FINITE:
        if not math.isfinite(value := history[-1][name]):
            return Alarm(1, f"{name} is {value}. Check the rewards, or lower train.optimizer.lr.")
    return None


def _disagreement(history: MetricsHistory, settings: WatchdogSettings) -> Alarm | None:
    tmpes = [metrics["tmpe"] for metrics in history[-settings.patience :]]
    if len(tmpes) < settings.patience or min(tmpes) <= settings.tmpe:
        return None
    return Alarm(
        settings.patience,
        f"TMPE has been {min(tmpes):.3f} or more for {settings.patience} steps, so sampler and trainer "
        "disagree. If `omnigrpo doctor` finds no fault, this is rounding: raise train.watchdog.tmpe.",
    )


def _collapse(history: MetricsHistory, settings: WatchdogSettings) -> Alarm | None:
    """Detect a fall in reward that is both large and far beyond the noise of a few prompts a step."""
    rewards, recent_steps = [metrics["reward"] for metrics in history], settings.patience
    earlier = rewards[:-recent_steps]
    if settings.reward_drop is None or len(earlier) < max(recent_steps, 2):
        return None
    length = min(len(earlier), _REFERENCE_STEPS)
    best = max(fmean(earlier[start : start + length]) for start in range(len(earlier) - length + 1))
    recent = fmean(rewards[-recent_steps:])
    error = _noise(rewards) * math.sqrt(1 / recent_steps + 1 / length)
    if best - recent <= max(settings.reward_drop * abs(best), _STANDARD_ERRORS * error):
        return None
    return Alarm(
        recent_steps,
        f"the reward fell from {best:.3g} to {recent:.3g}. Read the sample rollouts, then lower "
        "train.optimizer.lr, or unset train.watchdog.reward_drop if the fall is expected.",
    )


def _noise(values: Sequence[float]) -> float:
    """Estimate a step's standard deviation from its neighbours, so that a trend or one leap adds little."""
    return fmean(abs(after - before) for before, after in pairwise(values)) * math.sqrt(math.pi) / 2


class StallError(RuntimeError):
    """The job has stopped moving. This is no UserError, so the job is tried again."""


class StallAlarm:
    """Raises StallError in the main thread, which must enter it, unless `reset` is called in time."""

    def __init__(self, minutes: float) -> None:
        self._minutes = minutes
        self._timer: threading.Timer | None = None
        self._last = ""
        self._rang = False

    def reset(self, last: str, extra_seconds: float = 0) -> None:
        """Start the clock again. `extra_seconds` allows for a wait that has a limit of its own."""
        self._cancel()
        self._last = last
        self._timer = threading.Timer(60 * self._minutes + extra_seconds, self._ring)
        self._timer.daemon = True
        self._timer.start()

    def _ring(self) -> None:
        self._rang = True
        signal.pthread_kill(self._thread, _SIGNAL)

    def _cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def __enter__(self) -> Self:
        self._thread = threading.get_ident()
        # It raises KeyboardInterrupt, the only error that ends one of Ray's waits.
        self._handler = signal.signal(_SIGNAL, signal.default_int_handler)
        self.reset("the start")
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._cancel()
        signal.signal(_SIGNAL, self._handler)
        if self._rang and error:
            raise StallError(
                f"The job has stalled: no step or batch has ended in the {self._minutes:g} minutes since "
                f"{self._last}. Any saves are kept. If one takes that long, raise "
                "train.watchdog.stall_minutes."
            ) from error
