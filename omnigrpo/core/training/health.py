"""When a run must stop rather than end green with a worse model."""

import math
from collections.abc import Mapping, Sequence

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.train import MismatchSettings


def check_agreement(figures: Mapping[str, float], settings: MismatchSettings, step: int) -> None:
    """Masking suits a stray completion. When most disagree, the sampler has another model."""
    mismatched, measured = figures["mismatched"], figures["completions"]
    if mismatched and (settings.action == "stop" or mismatched > measured / 2):
        raise UserError(
            f"Step {step}: sampler and trainer disagree on {mismatched:.0f} of {measured:.0f} completions "
            f"(worst TMPE {figures['worst_tmpe']:.3g}, limit {settings.limit}). The update was not applied. "
            "If a short run with train.precision=fp32 agrees, this is rounding: raise train.mismatch.limit."
        )


def check_gradients(norms: Sequence[float], step: int) -> None:
    """An update whose gradient is not finite is skipped. A step that had no other has failed."""
    if not any(math.isfinite(norm) for norm in norms):
        raise UserError(
            f"Step {step}: the gradient is not finite. Weights and optimizer are as they were before it. "
            "Check the rewards, or lower train.optimizer.lr."
        )


def training_notes(history: Sequence[Mapping[str, float]]) -> list[str]:
    """What the owner of a finished run should know without opening its curves."""
    counted = {
        "grader_failures": "responses could not be graded, and earned nothing",
        "mismatched_completions": "completions were left out because sampler and trainer disagreed on them",
        "skipped_updates": "updates were skipped because their gradient was not finite",
    }
    totals = {name: sum(metrics[name] for metrics in history) for name in counted}
    notes = [f"{totals[name]:.0f} {text}." for name, text in counted.items() if totals[name]]
    if not any(metrics["teaching_groups_share"] for metrics in history):
        notes.append(
            "No group's rewards ever differed, so nothing was learnt. Check the rewards and the prompt."
        )
    return notes
