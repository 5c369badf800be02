"""Keeps how fast each training went, beside its saves, for `plan` to estimate the next one from."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import fmean, median

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Family
from omnigrpo.core.hardware import GPUS
from omnigrpo.core.planning.parameters import whole_model
from omnigrpo.core.planning.step_time import ASSUMED_GPU, Lengths, step_seconds
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.results.manifest import digest
from omnigrpo.core.training.guards import MetricsHistory
from omnigrpo.infra.host.home import home
from omnigrpo.infra.storage.state_file import StateFile

_FILE = "pace.json"
_RECENT_STEPS = 20


class Pace(StateFile):
    subject: str = ""  # see `_subject`
    data: str = ""  # a digest of the recipe's `data`
    train_rows: int = 0
    lengths: Lengths = Lengths(0, 0, 0)
    max_new_tokens: int = 0
    slowdown: float = 1  # the measured seconds of a step, over those that `step_seconds` gives for it

    def has_data_of(self, recipe: Recipe) -> bool:
        return self.data == _data(recipe)


def record_pace(folder: Path, recipe: Recipe, model: Family, steps: MetricsHistory, train_rows: int) -> None:
    """Record the pace of steps that one job took. Its first is left out, as that compiles kernels."""
    if not (recent := steps[1:][-_RECENT_STEPS:]):
        return
    names = ("prompt_length", "completion_length", "longest_completion")
    lengths = Lengths(*(fmean(it[name] for it in recent) for name in names))
    seconds = median(it["seconds/step"] - it.get("seconds/validate", 0) for it in recent)
    Pace(
        subject=_subject(recipe, model),
        data=_data(recipe),
        train_rows=train_rows,
        lengths=lengths,
        max_new_tokens=recipe.generation.max_new_tokens,
        slowdown=seconds / reference_seconds(recipe, model, lengths),
    ).write(folder / _FILE)


def newest_pace(recipe: Recipe, model: Family) -> Pace | None:
    """Return the pace of the last training under this recipe's name, of this size, on this hardware."""
    subject = _subject(recipe, model)
    return next((pace for pace in _newest_first() if pace.subject == subject), None)


def reference_seconds(recipe: Recipe, model: Family, lengths: Lengths) -> float:
    """Return the estimate that a slowdown is relative to. For CPUs, it says only how the time scales."""
    return step_seconds(recipe, model, lengths, GPUS[recipe.cluster.gpu or ASSUMED_GPU.name])


def _newest_first() -> Iterator[Pace]:
    files = {}
    for file in home().glob(f"training/*/{_FILE}"):
        with suppress(OSError):  # a clean-up may be removing it
            files[file] = file.stat().st_mtime
    for file in sorted(files, key=files.__getitem__, reverse=True):
        with suppress(UserError, OSError):  # an estimate is not worth refusing a run for
            yield Pace.read(file)


def _subject(recipe: Recipe, model: Family) -> str:
    hardware = recipe.cluster.gpu or ("GPU" if recipe.cluster.gpus_per_node else "CPU")
    return f"{recipe.name}: {whole_model(model):.0f} parameters on {hardware}"


def _data(recipe: Recipe) -> str:
    return digest(recipe.data.convergence_settings())
