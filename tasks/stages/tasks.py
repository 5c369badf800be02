"""The Prefect tasks: one for each stage, and what each leaves in MLflow."""

import contextlib
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect import Task

from omnigrpo.core.checkpoints.source import ModelPin, ModelSource
from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.evaluation.compare import compare as compare_evaluations
from omnigrpo.core.evaluation.pages import comparison_page, evaluation_page
from omnigrpo.core.evaluation.result import Evaluation
from omnigrpo.core.example import Example
from omnigrpo.core.promotion.lineage import Lineage
from omnigrpo.core.publishing.bundle import CARD, CHECKSUMS, STAGE
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.results.manifest import digest, result_key
from omnigrpo.core.results.slot import DamagedResultError, Result
from omnigrpo.core.verification.checkout import Checkout
from omnigrpo.core.verification.pages import for_published_model
from omnigrpo.infra.host.code_fingerprint import commit_tags
from omnigrpo.infra.jobs.runtime import JobError
from omnigrpo.infra.mlflow.model_uris import location
from omnigrpo.infra.mlflow.moves import follow_moves
from omnigrpo.infra.mlflow.registry import CARD_FOLDER, WEIGHTS_TAG, register
from omnigrpo.infra.mlflow.resuming import PUBLISHED_TAG
from omnigrpo.infra.storage.in_use_locks import hold
from omnigrpo.infra.storage.retention import training_to
from omnigrpo.tasks.decorators import task
from omnigrpo.tasks.stages import keys
from omnigrpo.tasks.stages.inputs import Inputs
from omnigrpo.tasks.stages.keys import StageJob, Weights
from omnigrpo.tasks.stages.lineage import trained_as
from omnigrpo.tasks.stages.session import Session


def stage[**P, R](run_name: str) -> Callable[[Callable[P, R]], Task[P, R]]:
    """Retry only a job's crash: a refusal would be repeated, and a stopped job should stay stopped."""
    return task(run_name, retry_on=JobError)


@dataclass(frozen=True)
class Published:
    uri: str
    version: int


@stage("{label}")
def convert(session: Session, recipe: Recipe, model: ModelSource, label: str = "convert") -> Result:
    converted = _build(session, keys.convert_plan(recipe, model), label)
    figures = {
        name: converted.summary[name] for name in converted.summary.keys() & {"tensors", "logprob_gap"}
    }
    session.run.log_metrics({0: figures}, f"{label}/")
    return converted


@stage("prepare")
def prepare(session: Session, inputs: Inputs) -> Result:
    prepared = _build(session, keys.prepare_plan(inputs))
    for name in ("report.html", "dropped.jsonl"):
        session.run.log_file(prepared.folder / name, "data")
    return prepared


@stage("train")
def train(session: Session, inputs: Inputs) -> Result:
    plan = keys.train_plan(inputs)
    assert plan.history
    hold(plan.history)
    if plan.earlier:
        plan.earlier.claim()
    _log_rewards(session, inputs)
    needs = [plan.fields["checkpoint"], plan.fields["data"], inputs.model.metadata_folder()]
    with training_to(inputs.recipe.train.steps, plan.history, needs):
        trained = _build(session, plan)
    session.run.set_tag("engine", engine_of(trained))
    return trained


@stage("{label}")
def export(
    session: Session,
    recipe: Recipe,
    checkpoint: Path,
    identity: str,
    label: str = "export",
    pin: ModelPin | None = None,
    prompted_as: ModelSettings | None = None,
) -> Result:
    hold(checkpoint)
    return _build(session, keys.export_plan(recipe, checkpoint, identity, pin, prompted_as), label)


def servable(
    session: Session, recipe: Recipe, model: ModelSource, role: str, converted: Result | None = None
) -> Weights:
    """A folder or hub id that either engine can load, by whichever stages that takes."""
    if model.is_servable:
        return Weights.of_source(model)
    return _exported(session, recipe, model, role, converted)


def publishable(session: Session, recipe: Recipe, model: ModelSource) -> Weights:
    """As `servable`, but a model whose defaults are not those of its training is exported again."""
    if model.is_servable and (settings := trained_as(model)):
        from omnigrpo.core.publishing.defaults import changed_files  # loads torch

        if changed_files(model.metadata_folder(), settings):
            return _exported(session, recipe, model, "model")
    return servable(session, recipe, model, "model")


def _exported(
    session: Session, recipe: Recipe, model: ModelSource, role: str, converted: Result | None = None
) -> Weights:
    folder, identity, pin = model.weights_folder(), model.identity, model.pin
    if model.layout != "omnigrpo":
        converted = converted or convert(session, recipe, model, f"convert {role}")
        folder, identity, pin = converted.folder, converted.manifest.key, None
    exported = export(session, recipe, folder, identity, f"export {role}", pin, trained_as(model))
    return Weights.of_export(exported, model.name)


@stage("evaluate {role}")
def evaluate(
    session: Session, inputs: Inputs, weights: Weights, role: str, anew: str | None = None
) -> Result:
    """`role` names the model in MLflow: `baseline`, `trained`, `champion`."""
    _log_rewards(session, inputs)
    result = _build(session, keys.evaluate_plan(inputs, weights, anew), f"evaluate {role}")
    evaluation = Evaluation.load(result.folder)
    figures = {"accuracy": evaluation.accuracy, "n": evaluation.n, **evaluation.metrics()}
    session.run.log_metrics({0: figures}, f"{role}/")
    session.run.set_tag(f"{role}/engine", engine_of(result))
    session.run.log_table(evaluation.table(), f"evaluation/{role}.json")
    session.run.log_text(evaluation_page(evaluation, held_out(inputs)), f"evaluation/{role}.html")
    return result


@stage("compare")
def compare(
    session: Session, inputs: Inputs, before: Result, after: Result, names: tuple[str, str] | None = None
) -> dict[str, Any]:
    """The paired comparison on the main set. It is light, so it runs here rather than as a job."""
    comparison = compare_evaluations(Evaluation.load(before.folder), Evaluation.load(after.folder))
    session.run.log_metrics({0: comparison.metrics()}, "comparison/")
    session.run.log_text(comparison_page(comparison, held_out(inputs), names), "evaluation/comparison.html")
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
    session: Session,
    recipe: Recipe,
    weights: Weights,
    card: str,
    results: Mapping[str, Result],
    lineage: Path | None,
) -> Published:
    """`results` are those of convert, prepare and train, if the model was trained here."""
    training = results["train"].manifest.inputs if results else None
    base = Lineage.load(lineage).base if lineage else weights.name
    section, verification = for_published_model(Checkout(), base, session.say)
    plan = keys.publish_plan(recipe, weights, card + section, training, lineage, verification)
    uri = plan.fields["uri"]
    # This stage's result is only a receipt, which is void once the model is gone.
    if plan.slot.folder.exists() and not location(uri).holds(result_key(STAGE, plan.fields["inputs"])):
        shutil.rmtree(plan.slot.folder)
    receipt = _build(session, plan)
    key, content = receipt.summary["key"], receipt.summary["content"]
    for name in (CARD, CHECKSUMS):
        session.run.log_file(receipt.folder / name, f"{CARD_FOLDER}/{key}")
    session.run.set_tag(PUBLISHED_TAG, uri)
    tags = {WEIGHTS_TAG: weights.identity, **commit_tags(), **_origin_tags(recipe, results)}
    follow_moves(recipe.name, recipe.publish.uri)
    return Published(uri, register(recipe.name, uri, key, content, session.run.id, tags))


def held_out(inputs: Inputs) -> Mapping[str, Sequence[Example]]:
    return PreparedData(keys.prepare_plan(inputs).slot.folder).held_out


def is_stored(plan: StageJob) -> bool:
    hold(plan.slot.folder)
    with contextlib.suppress(DamagedResultError):
        return plan.slot.find() is not None
    return False


def _build(session: Session, plan: StageJob, label: str | None = None) -> Result:
    hold(plan.slot.folder)
    result = session.build(plan, label)
    session.run.set_tag(f"hash.{label or plan.stage}", result.manifest.content)
    return result


def _log_rewards(session: Session, inputs: Inputs) -> None:
    for name, text in inputs.reward_sources.items():
        session.run.log_text(text, f"rewards/{name}")


def engine_of(result: Result) -> str:
    """Results from before there was a choice do not say."""
    return str(result.summary.get("engine", "vllm"))


def _origin_tags(recipe: Recipe, results: Mapping[str, Result]) -> dict[str, str]:
    """A version outlives its run's later attempts, so it keeps these itself."""
    if not results:
        return {}
    hashes = {f"hash.{stage}": result.manifest.content for stage, result in results.items()}
    settings = digest(keys.training_settings(recipe))
    return hashes | {"hash.settings": settings} | results["train"].summary.get("made_by", {})
