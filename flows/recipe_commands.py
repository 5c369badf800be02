"""The commands that run a Prefect flow on a recipe, and record it in MLflow."""

import importlib
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.flows import preflight, reports
from omnigrpo.flows.alerts import reporting_failure
from omnigrpo.flows.process import Report
from omnigrpo.infra.mlflow.model_uris import REGISTRY_SCHEME, is_remote
from omnigrpo.infra.services.servers import SERVERS, servers
from omnigrpo.tasks.preflight.clearance import EVALUATION, PUBLISHING, TRAINING, clear
from omnigrpo.tasks.preflight.review import STAGES
from omnigrpo.tasks.stages.inputs import Inputs, load_for_this_machine, resolve_other_model

FLOWS = "omnigrpo.flows.grpo"
DRAIN_SECONDS = 10


def run(name: str, overrides: Sequence[str]) -> Report:
    with _cleared(_load(name, overrides), STAGES) as inputs:
        return _run_flow("run", inputs.portable)


def train(name: str, overrides: Sequence[str]) -> Report:
    with _cleared(_load(name, overrides), TRAINING) as inputs:
        return _run_flow("train", inputs.portable)


def evaluate(name: str, overrides: Sequence[str], model: str | None, against: str | None) -> Report:
    with _cleared(_load(name, overrides), EVALUATION) as inputs:
        recipe = inputs.portable
        return _run_flow("evaluate", recipe, model=_checked(recipe, model), against=_checked(recipe, against))


def monitor(name: str, overrides: Sequence[str]) -> Report:
    with _cleared(_load(name, overrides), EVALUATION) as inputs:
        return _run_flow("monitor", inputs.portable)


def publish(name: str, overrides: Sequence[str], model: str | None) -> Report:
    recipe = _load(name, overrides)
    if model:
        with clear(recipe, PUBLISHING).covering(recipe):
            return _run_flow("publish", recipe, model=_checked(recipe, model))
    # The card needs both scores, so this is the whole flow, with its training reused.
    with _cleared(recipe, STAGES) as inputs:
        preflight.require_trained(inputs)
        return _run_flow("run", inputs.portable)


def _load(name: str, overrides: Sequence[str]) -> Recipe:
    return load_for_this_machine(name, overrides)[0]


@contextmanager
def _cleared(recipe: Recipe, stages: Collection[str]) -> Iterator[Inputs]:
    """No server starts before the checks, unless the model's name is one that only MLflow knows."""
    registry = servers("mlflow") if recipe.model.source.startswith(REGISTRY_SCHEME) else nullcontext()
    with reporting_failure(recipe.name), registry:
        clearance = clear(recipe, stages)  # first: hashing the data can take minutes
        inputs = Inputs.resolve(recipe)
        with inputs.remembered(), clearance.covering(inputs.portable):
            yield inputs


def _checked(recipe: Recipe, model: str | None) -> str | None:
    """An alias needs MLflow, so the flow looks it up."""
    if model and not is_remote(model):
        resolve_other_model(recipe, model)
    return model


def _run_flow(name: str, recipe: Recipe, **parameters: Any) -> Report:
    summary = call_flow(FLOWS, name, recipe, **parameters)
    return summary, reports.of_flow(summary)


def call_flow(module: str, name: str, *arguments: Any, **parameters: Any) -> dict[str, Any]:
    # Prefect reads its settings on import. Its log stays in its UI, and the terminal has the bars.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    with servers("prefect", "mlflow", meanwhile=lambda: importlib.import_module(module)):
        _check_prefect()
        try:
            return getattr(importlib.import_module(module), name)(*arguments, **parameters)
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


def drain_prefect() -> None:
    """Task states and logs are sent in the background, and must arrive before the server stops."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    EventsWorker.drain_all(timeout=DRAIN_SECONDS)
    APILogWorker.drain_all(timeout=DRAIN_SECONDS)
