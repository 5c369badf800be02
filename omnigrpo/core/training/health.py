"""When a run must stop rather than end green with a worse model."""

import math
from collections.abc import Mapping, Sequence
from statistics import median

from omnigrpo.core.errors import WatchdogError
from omnigrpo.core.recipes.train import MismatchSettings, TrainSettings

_TOLERATED_SHARE = 0.01  # of completions, that a healthy run may lose
_LOSSES = {
    "grader_failures": "responses could not be graded, and earned nothing",
    "mismatched_completions": "completions were left out because sampler and trainer disagreed on them",
    "skipped_updates": "updates were skipped because their gradient was not finite",
}
_NOTHING_LEARNT = "No group's rewards ever differed, so nothing was learnt. Check the rewards and the prompt."


def check_agreement(
    figures: Mapping[str, float], settings: MismatchSettings, step: int, group_size: int = 2
) -> None:
    """Stop the run if most completions disagree: the sampler has another model. A stray one is masked.

    An update may pack very few, of which a stray one would be most, so it counts as at least one group.
    """
    mismatched, measured = figures["mismatched"], figures["completions"]
    if mismatched and (settings.action == "stop" or mismatched > max(measured, group_size) / 2):
        raise WatchdogError(
            f"The watchdog stopped training at step {step}: "
            f"sampler and trainer disagree on {mismatched:.0f} of {measured:.0f} completions "
            f"(worst TMPE {figures['worst_tmpe']:.3g}, limit {settings.limit}). The update was not applied. "
            "If a short run with train.precision=fp32 agrees, this is rounding: raise train.mismatch.limit."
        )


def check_gradients(norms: Sequence[float], step: int) -> None:
    """An update whose gradient is not finite is skipped. A step that had no other has failed."""
    if not any(math.isfinite(norm) for norm in norms):
        raise WatchdogError(
            f"The watchdog stopped training at step {step}: the gradient is not finite. "
            "Weights and optimizer are as they were before it. "
            "Check the rewards, or lower train.optimizer.lr."
        )


def training_notes(history: Sequence[Mapping[str, float]]) -> list[str]:
    """What the owner of a finished run should know without opening its curves."""
    return _findings(history, dict.fromkeys(_LOSSES, 0))


def health_problems(history: Sequence[Mapping[str, float]], settings: TrainSettings) -> list[str]:
    """Why a finished run's model should not be trusted, however it scores."""
    few = _TOLERATED_SHARE * len(history) * settings.prompts_per_step * settings.group_size
    problems = _findings(history, dict.fromkeys(_LOSSES, few) | {"skipped_updates": 0})
    return under_tmpe_limit(problems, median_tmpe(history), settings.watchdog.tmpe)


def median_tmpe(history: Sequence[Mapping[str, float]]) -> float:
    return median(metrics["tmpe"] for metrics in history)


def under_tmpe_limit(problems: Sequence[str], tmpe: float, limit: float) -> list[str]:
    """The problems of a run with this median, whichever limit they were first found under."""
    too_high = f"The median TMPE was {tmpe:.3f}, above train.watchdog.tmpe."
    return [problem for problem in problems if problem != too_high] + [too_high] * (tmpe > limit)


def _findings(history: Sequence[Mapping[str, float]], tolerated: Mapping[str, float]) -> list[str]:
    totals = {name: sum(metrics[name] for metrics in history) for name in _LOSSES}
    found = [
        f"{totals[name]:.0f} {text}." for name, text in _LOSSES.items() if totals[name] > tolerated[name]
    ]
    return (
        found if any(metrics["teaching_groups_share"] for metrics in history) else [*found, _NOTHING_LEARNT]
    )
