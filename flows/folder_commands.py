"""The commands that fill `--out`. They run a stage's own job, without waiting for Prefect or MLflow."""

from collections.abc import Sequence
from pathlib import Path

from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.flows import preflight, reports
from omnigrpo.flows.process import Report
from omnigrpo.infra.usage import hold
from omnigrpo.tasks import plans
from omnigrpo.tasks.builder import open_builder
from omnigrpo.tasks.inputs import Inputs
from omnigrpo.tasks.lineages import trained_as
from omnigrpo.tasks.sources import resolve_source


def convert(
    source: str, out: Path, hf_config: str | None, name: str | None, overrides: Sequence[str]
) -> Report:
    given = [f"model.source={source}", *([f"model.hf_config={hf_config}"] if hf_config else [])]
    recipe = load_recipe(name, [*given, *overrides])
    return _fill(out, recipe, plans.convert_plan(recipe, resolve_source(recipe.model)))


def export(checkpoint: str, out: Path, name: str | None, overrides: Sequence[str]) -> Report:
    recipe, source = load_recipe(name, overrides), preflight.for_export(checkpoint)
    hold(source.weights_folder())
    plan = plans.export_plan(recipe, source.weights_folder(), source.identity, source.pin, trained_as(source))
    return _fill(out, recipe, plan)


def prepare(source: str, out: Path, name: str | None, overrides: Sequence[str]) -> Report:
    recipe = load_recipe(name, [f"data.source={source}", *overrides])
    return _fill(out, recipe, plans.prepare_plan(Inputs.resolve(recipe)))


def _fill(out: Path, recipe: Recipe, plan: plans.Plan) -> Report:
    with open_builder(recipe.cluster) as builder:
        result = builder.build_into(plan, out)
    summary = result.summary | {"folder": str(result.folder)}
    return summary, reports.of_values(summary)
