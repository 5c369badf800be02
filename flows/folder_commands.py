"""The commands that fill `--out`. They run a stage's own job, without waiting for Prefect or MLflow."""

from collections.abc import Sequence
from pathlib import Path

from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.flows import preflight, reports
from omnigrpo.flows.process import Report
from omnigrpo.infra.storage.in_use_locks import hold
from omnigrpo.tasks.stages import keys
from omnigrpo.tasks.stages.inputs import Inputs, resolve_source
from omnigrpo.tasks.stages.lineage import trained_as
from omnigrpo.tasks.stages.runner import open_runner


def convert(
    source: str, out: Path, hf_config: str | None, name: str | None, overrides: Sequence[str]
) -> Report:
    given = [f"model.source={source}", *([f"model.hf_config={hf_config}"] if hf_config else [])]
    recipe = load_recipe(name, [*given, *overrides])
    return _fill(out, recipe, keys.convert_plan(recipe, resolve_source(recipe.model)))


def export(checkpoint: str, out: Path, name: str | None, overrides: Sequence[str]) -> Report:
    recipe, source = load_recipe(name, overrides), preflight.for_export(checkpoint)
    hold(source.weights_folder())
    plan = keys.export_plan(recipe, source.weights_folder(), source.identity, source.pin, trained_as(source))
    return _fill(out, recipe, plan)


def prepare(source: str, out: Path, name: str | None, overrides: Sequence[str]) -> Report:
    recipe = load_recipe(name, [f"data.source={source}", *overrides])
    return _fill(out, recipe, keys.prepare_plan(Inputs.resolve(recipe)))


def _fill(out: Path, recipe: Recipe, plan: keys.StageJob) -> Report:
    with open_runner(recipe.cluster) as builder:
        result = builder.build_into(plan, out)
    summary = result.summary | {"folder": str(result.folder)}
    return summary, reports.of_values(summary)
