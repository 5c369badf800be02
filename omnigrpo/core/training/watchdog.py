"""Stops a run whose figures have gone wrong, and leaves its last good save as the newest."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from omnigrpo.core.errors import WatchdogError
from omnigrpo.core.recipes.train import WatchdogSettings
from omnigrpo.core.training.saves import Progress, Saves

type History = Sequence[Mapping[str, float]]

_MUST_BE_FINITE = ("loss", "reward", "tmpe", "grad_norm")
_REFERENCE_STEPS = 20
_STANDARD_ERRORS = 5  # the test is made at every step, against the best stretch of the run


@dataclass(frozen=True)
class Alarm:
    bad_steps: int  # at the history's end
    reason: str


def watch(progress: Progress, saves: Saves) -> None:
    if alarm := find_alarm(progress.history, saves.settings.watchdog):
        good = saves.fall_back(progress.step - alarm.bad_steps, progress.step)
        kept = f"The last good save is {good}." if good else "No save is older than the fault."
        raise WatchdogError(f"The watchdog stopped training at step {progress.step}: {alarm.reason} {kept}")


def find_alarm(history: History, settings: WatchdogSettings) -> Alarm | None:
    return _not_finite(history) or _disagreement(history, settings) or _collapse(history, settings)


def _not_finite(history: History) -> Alarm | None:
    for name in _MUST_BE_FINITE:
        if not math.isfinite(value := history[-1][name]):
            return Alarm(1, f"{name} is {value}. Check the rewards, or lower train.optimizer.lr.")
    return None


def _disagreement(history: History, settings: WatchdogSettings) -> Alarm | None:
    tmpes = [metrics["tmpe"] for metrics in history[-settings.patience :]]
    if len(tmpes) < settings.patience or min(tmpes) <= settings.tmpe:
        return None
    return Alarm(
        settings.patience,
        f"TMPE has been {min(tmpes):.3f} or more for {settings.patience} steps, so sampler and trainer "
        "disagree. If `omnigrpo doctor` finds no fault, this is rounding: raise train.watchdog.tmpe.",
    )


def _collapse(history: History, settings: WatchdogSettings) -> Alarm | None:
    """A fall must be both large and far beyond the noise of a few prompts a step."""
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
    """One step's standard deviation, from how far neighbours differ: a trend or one leap adds little."""
    return fmean(abs(after - before) for before, after in pairwise(values)) * math.sqrt(math.pi) / 2
