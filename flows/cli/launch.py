"""Starts a command's flow or job. Bad input is refused before any server starts."""

import importlib
import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.flows.alerts import reporting_failure
from omnigrpo.flows.cli.output import Report, as_yaml, command_line, labelled
from omnigrpo.infra.mlflow.model_uris import REGISTRY_SCHEME, is_remote
from omnigrpo.infra.services.servers import SERVERS, servers
from omnigrpo.tasks.preflight.review import FLOW_STAGES, Review, require_runnable
from omnigrpo.tasks.stages.inputs import Inputs, load_for_this_machine, resolve_other_model
from omnigrpo.tasks.stages.keys import StageJob, train_job
from omnigrpo.tasks.stages.runner import open_runner
from omnigrpo.tasks.stages.summary import findings


def run_job(job: StageJob, recipe: Recipe, out: Path) -> Report:
    """Run one stage's job into `out`, without Prefect or MLflow."""
    with open_runner(recipe.cluster) as runner:
        result = runner.build_into(job, out)
    return as_yaml(result.summary | {"folder": str(result.folder)})


def run_flow(
    flow: str, name: str, overrides: Sequence[str] | None, must_be_trained: bool = False, **models: str | None
) -> Report:
    """Check the recipe `name` and pin its inputs, then start the servers and run a flow of `grpo` on them."""
    recipe, stages = load_for_this_machine(name, overrides or [])[0], FLOW_STAGES[flow]
    # Only MLflow can resolve a registered model's name, so for those it starts before the checks.
    registry = servers("mlflow") if recipe.model.source.startswith(REGISTRY_SCHEME) else nullcontext()
    with reporting_failure(recipe.name), registry:
        review = preflight(recipe, stages)  # first, because hashing the data can take minutes
        inputs = Inputs.resolve(recipe) if "prepare" in stages else None
        recipe = inputs.portable if inputs else recipe
        if must_be_trained and inputs and not train_job(inputs).slot.folder.exists():
            raise UserError(
                f"{recipe.name} has not been trained with these settings. "
                "Run `omnigrpo train` first, or name the model to publish."
            )
        for model in models.values():
            if model and not is_remote(model):  # the flow looks up remote ones, as an alias needs MLflow
                resolve_other_model(recipe, model)
        with flow_servers("omnigrpo.flows.grpo"):
            from omnigrpo.flows import grpo

            summary = grpo.after_preflight(flow, review, inputs)(recipe, **models)
    rows = [*findings(summary), ("Run", summary["run_id"]), *_links(summary)]
    return summary, "\n" + labelled(rows)


def preflight(recipe: Recipe, stages: Collection[str]) -> Review:
    """Refuse a recipe that cannot run these stages, and print its warnings."""
    review = require_runnable(recipe, stages)
    for warning in review.found.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    return review


@contextmanager
def flow_servers(module: str) -> Iterator[None]:
    """Provide Prefect and MLflow for a flow, and import the flow's slow `module` while they start."""
    # Prefect reads its settings on import. Its log stays in its UI, and the terminal has the bars.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    with servers("prefect", "mlflow", meanwhile=lambda: importlib.import_module(module)):
        from omnigrpo.tasks.decorators import drain_prefect

        _check_prefect()
        try:
            yield
        finally:
            drain_prefect()


def _check_prefect() -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise UserError(
                f"Cannot reach Prefect at {SERVERS['prefect'].configured}: {error}. "
                "Check PREFECT_API_URL, or unset it to use an embedded server."
            )


def _links(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    prefect, mlflow = SERVERS["prefect"].ui_address, SERVERS["mlflow"].ui_address
    run_page = f"/#/experiments/{summary['mlflow_experiment_id']}/runs/{summary['mlflow_run_id']}"
    run_page += "?workflowType=machine_learning"  # else the UI opens with its menus for traces
    rows = [("MLflow run", mlflow + run_page if mlflow else summary["mlflow_run_id"])]
    if prefect:
        rows.append(("Prefect", prefect))
    if not (prefect and mlflow):
        rows.append(("Open the UIs", command_line("up")))
    return rows
