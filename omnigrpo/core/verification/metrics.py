"""From a record to an item's metrics, or to the reason why the run shows nothing."""

import math
from collections import Counter
from statistics import fmean

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.training.guards import health_problems
from omnigrpo.core.verification.card import Metrics, Workflow
from omnigrpo.core.verification.record import Curves, Record

type History = list[dict[str, float]]

LAST_STEPS = 10
LONG_TOKENS = 8192  # the whole context of the ordinary recipes
_OF_TRAINING = (
    *("steps", "first_loss", "last_loss", "first_reward", "last_reward", "tmpe"),
    *("step_seconds", "tokens_per_step", "tokens_per_s_per_gpu", "tflops_per_gpu", "peak_gib"),
)
METRICS: dict[Workflow, tuple[str, ...]] = {
    "convert": ("tensors",),
    "round_trip": ("equal_tensors",),
    "forward_parity": ("logprob_gap",),
    "train": _OF_TRAINING,
    "resume": ("resumed_from", "compared_steps", "largest_difference"),
    "long_context": (*_OF_TRAINING, "longest_tokens"),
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


def gpus_of(recipe: Recipe) -> int:
    return recipe.cluster.nodes * recipe.cluster.gpus_per_node


def metrics_of(workflow: Workflow, record: Record, recipe: Recipe) -> Metrics:
    if workflow in record.failures:
        raise UserError(record.failures[workflow])
    if workflow == "resume":
        found = _of_resuming(record, recipe)
    elif workflow in ("train", "long_context"):
        found = _of_training(_history(record.curves, recipe), recipe)
    else:
        found = record.figures.get(workflow, {})
    if problem := metrics_problem(workflow, found):
        raise UserError(problem)
    return {name: _rounded(found[name]) for name in METRICS[workflow]}


def metrics_problem(workflow: Workflow, metrics: Metrics) -> str | None:
    if lacking := [name for name in METRICS[workflow] if not math.isfinite(metrics.get(name, math.nan))]:
        return f"It has no figure for {', '.join(lacking)}."
    if metrics.get("steps", LAST_STEPS) < LAST_STEPS:
        return f"It took {metrics['steps']} steps, and the means need {LAST_STEPS}. Raise train.steps."
    if workflow == "long_context" and metrics["longest_tokens"] <= LONG_TOKENS:
        return f"Its longest sequence had {metrics['longest_tokens']} tokens, not over {LONG_TOKENS}."
    return None


def _history(curves: Curves, recipe: Recipe) -> History:
    """Each step's figures, if every step was taken once and in full."""
    steps = range(1, recipe.train.steps + 1)
    history: History = [{} for _ in steps]
    for name in (*_EVERY_STEP_HAS, _peak(recipe)):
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


def _of_training(history: History, recipe: Recipe) -> Metrics:
    last, devices = history[-LAST_STEPS:], max(gpus_of(recipe), 1)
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
        "peak_gib": max(step[_peak(recipe)] for step in history),
        "longest_tokens": int(max(lengths)),
    }


def _of_resuming(record: Record, recipe: Recipe) -> Metrics:
    straight, start = _history(record.curves, recipe), record.resumed_from
    if not 0 < start < len(straight):
        raise UserError("It did not resume from a save before its last step. Lower train.checkpoints.every.")
    resumed = _history(record.resumed_curves, recipe)
    # A GPU adds gradients in no fixed order, so after one update two runs sample other tokens.
    compared = range(start, start + 1 if gpus_of(recipe) else len(straight))
    differences = []
    for index in compared:
        for name in _REPEATED_ON_RESUMING:
            wanted, found = straight[index][name], resumed[index][name]
            differences.append(abs(found - wanted))
            if differences[-1] > 1e-6 + 0.01 * abs(wanted):
                raise UserError(f"Resumed, step {index + 1} has the {name} {found:.6g}, not {wanted:.6g}.")
    return {"resumed_from": start, "compared_steps": len(compared), "largest_difference": max(differences)}


def _peak(recipe: Recipe) -> str:
    return _PEAKS[0] if gpus_of(recipe) else _PEAKS[1]


def _rounded(value: float) -> int | float:
    return int(value) if value == int(value) else float(f"{value:.5g}")
