"""The Prefect tasks: one for each stage, and what each leaves in MLflow."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect import State, Task, task
from prefect.cache_policies import NO_CACHE

from omnigrpo.core.data.example import Example
from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.evaluation.compare import compare as compare_evaluations
from omnigrpo.core.evaluation.pages import comparison_page, evaluation_page
from omnigrpo.core.evaluation.result import Evaluation
from omnigrpo.core.models.source import ModelSource
from omnigrpo.core.publishing.bundle import CARD, CHECKSUMS, STAGE
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.results.manifest import result_key
from omnigrpo.core.results.slot import Result
from omnigrpo.infra.published import location
from omnigrpo.infra.runtimes.runtime import JobError
from omnigrpo.infra.tracking.registry import CARD_FOLDER, register
from omnigrpo.tasks import plans
from omnigrpo.tasks.inputs import Inputs
from omnigrpo.tasks.plans import Weights
from omnigrpo.tasks.session import Session


def _job_crashed(_task: Any, _run: Any, state: State) -> bool:
    """A refusal would only be repeated, and a job that somebody stopped should stay stopped."""
    return type(state.data) is JobError


def stage[**P, R](run_name: str) -> Callable[[Callable[P, R]], Task[P, R]]:
    """Results are stored and reused by their own keys, so Prefect's cache stays out of it."""
    return task(
        task_run_name=run_name,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=1,
        retry_condition_fn=_job_crashed,
    )


@dataclass(frozen=True)
class Published:
    uri: str
    version: int


@stage("{label}")
def convert(session: Session, recipe: Recipe, model: ModelSource, label: str = "convert") -> Result:
    return session.build(plans.convert_plan(recipe, model), label)


@stage("prepare")
def prepare(session: Session, inputs: Inputs) -> Result:
    prepared = session.build(plans.prepare_plan(inputs))
    for name in ("report.html", "dropped.jsonl"):
        session.run.log_file(prepared.folder / name, "data")
    return prepared


@stage("train")
def train(session: Session, inputs: Inputs) -> Result:
    return session.build(plans.train_plan(inputs))


@stage("{label}")
def export(
    session: Session, recipe: Recipe, checkpoint: Path, identity: str, label: str = "export"
) -> Result:
    return session.build(plans.export_plan(recipe, checkpoint, identity), label)


@stage("evaluate {role}")
def evaluate(session: Session, inputs: Inputs, weights: Weights, role: str) -> Result:
    """`role` names the model in MLflow: `baseline`, `trained`."""
    result = session.build(plans.evaluate_plan(inputs, weights), f"evaluate {role}")
    evaluation = Evaluation.load(result.folder)
    session.run.log_metrics({0: {"accuracy": evaluation.accuracy, **evaluation.metrics()}}, f"{role}/")
    session.run.log_table(evaluation.table(), f"evaluation/{role}.json")
    session.run.log_text(evaluation_page(evaluation, _held_out(inputs)), f"evaluation/{role}.html")
    return result


@stage("compare")
def compare(session: Session, inputs: Inputs, before: Result, after: Result) -> dict[str, Any]:
    """The paired comparison on the main set. It is light, so it runs here rather than as a job."""
    comparison = compare_evaluations(Evaluation.load(before.folder), Evaluation.load(after.folder))
    session.run.log_metrics({0: comparison.metrics()}, "comparison/")
    session.run.log_text(comparison_page(comparison, _held_out(inputs)), "evaluation/comparison.html")
    main = comparison.main
    return {
        "difference": main.difference,
        "interval": list(main.interval),
        "p_value": main.p_value,
        "fixed": main.fixed,
        "fixed_from_unreadable": main.fixed_from_unreadable,
        "broken": main.broken,
    }


@stage("publish")
def publish(
    session: Session, recipe: Recipe, weights: Weights, card: str, training: dict[str, Any] | None
) -> Published:
    plan = plans.publish_plan(recipe, weights, card, training)
    uri = plan.fields["uri"]
    # This stage's result is only a receipt, which is void once the model is gone.
    if plan.slot.folder.exists() and not location(uri).holds(result_key(STAGE, plan.fields["inputs"])):
        shutil.rmtree(plan.slot.folder)
    receipt = session.build(plan)
    for name in (CARD, CHECKSUMS):
        session.run.log_file(receipt.folder / name, CARD_FOLDER)
    session.run.set_tag("published_uri", uri)
    key, content = receipt.summary["key"], receipt.summary["content"]
    return Published(uri, register(recipe.name, uri, key, content, session.run.id))


def _held_out(inputs: Inputs) -> Mapping[str, Sequence[Example]]:
    return PreparedData(plans.prepare_plan(inputs).slot.folder).held_out
