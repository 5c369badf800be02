"""Estimates how long training takes, and how much of the data it sees."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from omnigrpo.core.data import synthetic
from omnigrpo.core.data.sample import count_training_rows
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Family
from omnigrpo.core.hardware import Gpu
from omnigrpo.core.planning.released import TRAINING_ROWS
from omnigrpo.core.planning.step_time import ASSUMED_GPU, Lengths, assumed_lengths, step_seconds
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.storage.paces import Pace, newest_pace, reference_seconds

_COUNTING_SECONDS = 1


@dataclass(frozen=True)
class Duration:
    step_seconds: float | None  # None on CPUs, until the recipe has trained once
    lengths: Lengths
    basis: str
    train_rows: int | None


def estimate_duration(recipe: Recipe, model: Family, gpu: Gpu | None) -> Duration:
    pace, lengths = newest_pace(recipe, model), assumed_lengths(recipe, model)
    rows = pace.train_rows if pace and pace.has_data_of(recipe) else _training_rows(recipe)
    if pace:
        lengths = _within_limit(pace, recipe.generation.max_new_tokens)
        seconds = pace.slowdown * reference_seconds(recipe, model, lengths)
        return Duration(seconds, lengths, "this recipe's last training", rows)
    if not recipe.cluster.gpus_per_node:
        return Duration(None, lengths, "", rows)
    gpu = gpu or ASSUMED_GPU
    return Duration(step_seconds(recipe, model, lengths, gpu), lengths, f"the {gpu.name}'s limits", rows)


def save_warnings(recipe: Recipe, duration: Duration) -> Iterator[str]:
    """Warn if a step outlasts the time that Slurm's warning leaves for it and a save."""
    step, allowed = duration.step_seconds or 0, recipe.cluster.slurm.save_seconds
    if recipe.cluster.runtime == "slurm" and step > allowed:
        yield (
            f"A step takes about {step:.0f} s, and cluster.slurm.save_seconds is {allowed}. Raise it to hold "
            "a step and a save, or each time limit may cost the steps since the last regular save."
        )


def _within_limit(pace: Pace, limit: int) -> Lengths:
    """Apply another limit to measured lengths. Completions that met the old one may reach the new."""
    measured = pace.lengths
    longest = limit if measured.longest >= pace.max_new_tokens else min(measured.longest, limit)
    return Lengths(measured.prompt, min(measured.completion, limit), longest)


def _training_rows(recipe: Recipe) -> int | None:
    data = recipe.data
    if data.mix:
        return None
    if data.source == synthetic.SOURCE:
        return round(data.synthetic.images * (1 if data.held_out else 1 - data.held_out_share))
    if Path(data.source).is_absolute():
        with suppress(UserError, OSError):  # the data's own probe reports it
            return count_training_rows(data, _COUNTING_SECONDS)
    return TRAINING_ROWS.get(data.source)
