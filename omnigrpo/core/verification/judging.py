"""Judges a record: each workflow's metrics or the reason that it is not verified, and how they drifted."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.training.guards import health_problems
from omnigrpo.core.verification.card import Metrics, Workflow
from omnigrpo.core.verification.record import Curves, VerificationRecord, read_record
from omnigrpo.core.verification.setup import Verification, gpus_of

type _History = list[dict[str, float]]

DRIFT = 0.05  # as a share of the last value
_NOISE = 1e-4  # losses and gaps this small differ by rounding alone
LAST_STEPS = 10
LONG_TOKENS = 8192  # the whole context of the ordinary recipes
_TRAINING_METRICS = (
    *("steps", "first_loss", "last_loss", "first_reward", "last_reward", "tmpe"),
    *("step_seconds", "tokens_per_step", "tokens_per_s_per_gpu", "tflops_per_gpu", "peak_gib"),
)
METRICS: dict[Workflow, tuple[str, ...]] = {
    "convert": ("tensors",),
    "round_trip": ("equal_tensors",),
    "forward_parity": ("logprob_gap",),
    "train": _TRAINING_METRICS,
    "resume": ("resumed_from", "compared_steps", "largest_difference"),
    "long_context": (*_TRAINING_METRICS, "longest_tokens"),
    "evaluate": ("accuracy", "rows"),
    "serve": ("tokens", "tmpe"),
}
# An on-policy loss is near zero whatever the weights are, so alone it would prove little.
_REPEATED_ON_RESUMING = ("loss", "reward", "entropy", "grad_norm")
_EVERY_STEP_HAS = (
    *_REPEATED_ON_RESUMING,
    *("tmpe", "needed_tokens", "needed_tflop", "seconds/step", "seconds/train"),
    *("prompt_length", "completion_length", "longest_completion", "teaching_groups_share"),
    *("skipped_updates", "grader_failures", "mismatched_completions"),
)
_PEAKS = ("peak_memory_gib", "peak_host_memory_gib")  # on GPUs, and on CPUs
CURVES = (*_EVERY_STEP_HAS, *_PEAKS)


@dataclass(frozen=True)
class Drift:
    workflow: Workflow
    metric: str
    before: float
    after: float

    def __str__(self) -> str:
        share = f" ({(self.after - self.before) / abs(self.before):+.0%})" if self.before else ""
        return f"{self.workflow}: {self.metric} went from {self.before} to {self.after}{share}"


@dataclass
class Judgement:
    verified: dict[Workflow, Metrics] = field(default_factory=dict)
    refused: dict[Workflow, str] = field(default_factory=dict)
    drift: list[Drift] = field(default_factory=list)

    def values(self) -> dict[str, Any]:
        return {"ok": not self.refused, **asdict(self)}

    def lines(self) -> list[str]:
        return [
            *(f"Verified {workflow}: {_listed(metrics)}" for workflow, metrics in self.verified.items()),
            *(f"Drift in {drift}" for drift in self.drift),
            *(f"Not verified: {workflow}. {reason}" for workflow, reason in self.refused.items()),
        ]


def judge(
    record: VerificationRecord, verification: Verification, last: Mapping[Workflow, Metrics] | None = None
) -> Judgement:
    """Decide which workflows the record verifies. Drift is measured from the metrics in `last`."""
    judgement = Judgement()
    for workflow in verification.setup.verifiable:
        try:
            judgement.verified[workflow] = metrics = _metrics_of(workflow, record, verification.recipe)
            judgement.drift += _drift(workflow, (last or {}).get(workflow, {}), metrics)
        except UserError as refusal:
            judgement.refused[workflow] = str(refusal)
    return judgement


def last_metrics(verification: Verification, records: Path) -> dict[Workflow, Metrics]:
    """Find each workflow's latest metrics: in the newest record that verifies it, or else in the card."""
    last = verification.setup.metrics
    for file in sorted(records.glob("*.json")):
        with suppress(UserError):  # an unreadable record only makes the comparison older
            last |= judge(read_record(file), verification).verified
    return last


def gpus_used(record: VerificationRecord, recipe: Recipe) -> int:
    return gpus_of(recipe) if record.gpus is None else record.gpus


def _metrics_of(workflow: Workflow, record: VerificationRecord, recipe: Recipe) -> Metrics:
    if workflow in record.failures:
        raise UserError(record.failures[workflow])
    gpus = gpus_used(record, recipe)
    if workflow == "resume":
        found = _resume_metrics(record, recipe, gpus)
    elif workflow in ("train", "long_context"):
        found = _training_metrics(_history(record.curves, recipe, gpus), gpus)
    else:
        found = record.figures.get(workflow, {})
    if problem := metrics_problem(workflow, found):
        raise UserError(problem)
    return {name: _rounded(found[name]) for name in METRICS[workflow]}


def metrics_problem(workflow: Workflow, metrics: Metrics) -> str | None:
    if lacking := [name for name in METRICS[workflow] if not math.isfinite(metrics.get(name, math.nan))]:
        return f"It has no value for {', '.join(lacking)}."
    if metrics.get("steps", LAST_STEPS) < LAST_STEPS:
        return f"It took {metrics['steps']} steps, and the means need {LAST_STEPS}. Raise train.steps."
    if workflow == "long_context" and metrics["longest_tokens"] <= LONG_TOKENS:
        return f"Its longest sequence had {metrics['longest_tokens']} tokens, not over {LONG_TOKENS}."
    return None


def _history(curves: Curves, recipe: Recipe, gpus: int) -> _History:
    """Return each step's metrics. Refuse a run with a missing, repeated, skipped or unhealthy step."""
    steps = range(1, recipe.train.steps + 1)
    history: _History = [{} for _ in steps]
    for name in (*_EVERY_STEP_HAS, _peak(gpus)):
        logged = Counter(step for step, _ in curves.get(name, []))
        if missing := [step for step in steps if step not in logged]:
            raise UserError(f"Step {missing[0]} of {len(steps)} is missing: it has no {name}.")
        if extra := logged - Counter(steps):
            raise UserError(f"Step {min(extra)} has one {name} too many.")
        for step, value in curves[name]:
            if not math.isfinite(value):
                raise UserError(f"At step {step}, {name} is {value}.")
            if name == "skipped_updates" and value:
                raise UserError(f"Step {step} skipped {value:.0f} of its updates.")
            history[step - 1][name] = value
    if problems := health_problems(history, recipe.train):
        raise UserError(" ".join(problems))
    return history


def _training_metrics(history: _History, gpus: int) -> Metrics:
    last, devices = history[-LAST_STEPS:], max(gpus, 1)
    seconds, tokens = (fmean(step[name] for step in last) for name in ("seconds/step", "needed_tokens"))
    # Prompts are logged only as a mean, so this is a lower bound.
    lengths = (max(it["longest_completion"], it["prompt_length"] + it["completion_length"]) for it in history)
    return {
        "steps": len(history),
        "first_loss": history[0]["loss"],
        "last_loss": history[-1]["loss"],
        "first_reward": history[0]["reward"],
        "last_reward": history[-1]["reward"],
        "tmpe": fmean(step["tmpe"] for step in last),
        "step_seconds": seconds,
        "tokens_per_step": tokens,
        "tokens_per_s_per_gpu": tokens / seconds / devices,
        "tflops_per_gpu": fmean(step["needed_tflop"] / step["seconds/train"] for step in last) / devices,
        "peak_gib": max(step[_peak(gpus)] for step in history),
        "longest_tokens": int(max(lengths)),
    }


def _resume_metrics(record: VerificationRecord, recipe: Recipe, gpus: int) -> Metrics:
    straight, start = _history(record.curves, recipe, gpus), record.resumed_from
    if not 0 < start < len(straight):
        raise UserError("It did not resume before its last step. Lower train.checkpoints.every.")
    resumed = _history(record.resumed_curves, recipe, gpus)
    # A GPU adds gradients in no fixed order, so after one update two runs sample other tokens.
    compared = range(start, start + 1 if gpus else len(straight))
    differences = []
    for index in compared:
        for name in _REPEATED_ON_RESUMING:
            wanted, found = straight[index][name], resumed[index][name]
            differences.append(abs(found - wanted))
            if differences[-1] > 1e-6 + 0.01 * abs(wanted):
                raise UserError(f"After resuming, step {index + 1} has {name} {found:.6g}, not {wanted:.6g}.")
    return {"resumed_from": start, "compared_steps": len(compared), "largest_difference": max(differences)}


def _peak(gpus: int) -> str:
    return _PEAKS[0] if gpus else _PEAKS[1]


def _rounded(value: float) -> int | float:
    return int(value) if value == int(value) else float(f"{value:.5g}")


def _drift(workflow: Workflow, before: Metrics, after: Metrics) -> Iterator[Drift]:
    for name, value in after.items():
        if name in before and abs(value - before[name]) > max(DRIFT * abs(before[name]), _NOISE):
            yield Drift(workflow, name, before[name], value)


def _listed(metrics: Metrics) -> str:
    return ", ".join(f"{name} {value}" for name, value in metrics.items())
