"""Defines a Prefect task for each stage, which gets its result and logs it to MLflow."""

import contextlib
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefect import Task

from omnigrpo.core.checkpoints.source import ModelPin, ModelSource
from omnigrpo.core.data import synthetic
from omnigrpo.core.data.prepared import PreparedData, lacks_columns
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
    """Make a task that retries only a crash: bad input would fail again, and a stopped job stays stopped."""
    return task(run_name, retry_on=JobError)


@dataclass(frozen=True)
class Published:
    uri: str
    version: int


@stage("{label}")
def convert(session: Session, recipe: Recipe, model: ModelSource, label: str = "convert") -> Result:
    converted = _build(session, keys.convert_job(recipe, model), label)
    metrics = {
        name: converted.summary[name] for name in converted.summary.keys() & {"tensors", "logprob_gap"}
    }
    session.run.log_metrics({0: metrics}, f"{label}/")
    if recipe.model.check_parity and "logprob_gap" not in metrics:
        session.say(
            f"{label}: This conversion was stored with model.check_parity off, so it was never compared with "
            f"transformers. To have it made and checked anew, remove {converted.folder}."
        )
    return converted


@stage("prepare")
def prepare(session: Session, inputs: Inputs) -> Result:
    prepared = _build(session, keys.prepare_job(inputs))
    if (job := keys.prepare_job(inputs)).key != prepared.manifest.key:  # one of format 1 was damaged
        prepared = _build(session, job)
    source = inputs.recipe.data.source  # a local one's key changes with how it is read
    if lacks_columns(prepared.folder) and not (Path(source).is_absolute() or source == synthetic.SOURCE):
        session.say(
            "prepare: An earlier omnigrpo read this data, and left out any options, system messages and "
            f"earlier turns. If it has those, remove {prepared.folder} and the trainings on it."
        )
    for name in ("report.html", "dropped.jsonl"):
        session.run.log_file(prepared.folder / name, "data")
    return prepared


@stage("sft")
def sft(session: Session, inputs: Inputs) -> Result:
    warmed = _build_resumably(session, inputs, keys.sft_job(inputs))
    if (longest := warmed.summary["longest_response"]) > (most := inputs.recipe.generation.max_new_tokens):
        session.say(
            f"sft: It taught responses of up to {longest} tokens, and generation.max_new_tokens cuts the "
            f"model's at {most}. Raise that."
        )
    return warmed


@stage("train")
def train(session: Session, inputs: Inputs) -> Result:
    _log_rewards(session, inputs)
    trained = _build_resumably(session, inputs, keys.train_job(inputs))
    session.run.set_tag("engine", engine_of(trained))
    return trained


def _build_resumably(session: Session, inputs: Inputs, job: StageJob) -> Result:
    """Get a training's result. While it is unfinished, retention keeps its saves and its inputs."""
    assert job.history
    hold(job.history)
    if job.earlier:
        job.earlier.claim()
    needs = [job.fields["checkpoint"], job.fields["data"], inputs.model.metadata_folder()]
    with training_to(job.steps, job.history, needs):
        return _build(session, job)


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
    return _build(session, keys.export_job(recipe, checkpoint, identity, pin, prompted_as), label)


def servable(
    session: Session, recipe: Recipe, model: ModelSource, role: str, converted: Result | None = None
) -> Weights:
    """Return weights that either engine can load, converting and exporting the model if need be."""
    if model.is_servable:
        return Weights.of_source(model)
    return _exported(session, recipe, model, role, converted)


def publishable(session: Session, recipe: Recipe, model: ModelSource) -> Weights:
    """Return servable weights, exported again if the model's default prompting is not its training's."""
    if model.is_servable and (settings := trained_as(model)):
        from omnigrpo.core.publishing.defaults import changed_files  # loads torch

        if changed_files(model.metadata_folder(), settings):
            return _exported(session, recipe, model, "model")
    return servable(session, recipe, model, "model")


def _exported(
    session: Session, recipe: Recipe, model: ModelSource, role: str, converted: Result | None = None
) -> Weights:
    if model.layout != "omnigrpo":
        converted = converted or convert(session, recipe, model, f"convert {role}")
    folder, identity, pin = keys.checkpoint_of(model, converted)
    exported = export(session, recipe, folder, identity, f"export {role}", pin, trained_as(model))
    return Weights.of_export(exported, model.name)


@stage("evaluate {role}")
def evaluate(
    session: Session, inputs: Inputs, weights: Weights, role: str, anew: str | None = None
) -> Result:
    """Score weights on the held-out sets. `role` names them in MLflow, such as `baseline` or `champion`."""
    _log_rewards(session, inputs)
    result = _build(session, keys.evaluate_job(inputs, weights, anew), f"evaluate {role}")
    evaluation = Evaluation.load(result.folder)
    metrics = {
        "score": evaluation.score,
        "accuracy": evaluation.accuracy,
        "n": evaluation.n,
        **evaluation.metrics(),
    }
    session.run.log_metrics({0: metrics}, f"{role}/")
    session.run.set_tag(f"{role}/engine", engine_of(result))
    session.run.log_table(evaluation.table(), f"evaluation/{role}.json")
    session.run.log_text(evaluation_page(evaluation, held_out(inputs)), f"evaluation/{role}.html")
    return result


@stage("compare")
def compare(
    session: Session, inputs: Inputs, before: Result, after: Result, names: tuple[str, str] | None = None
) -> dict[str, Any]:
    """Compare two evaluations row by row on the main set. This is cheap, so it needs no job."""
    comparison = compare_evaluations(Evaluation.load(before.folder), Evaluation.load(after.folder))
    session.run.log_metrics({0: comparison.metrics()}, "comparison/")
    session.run.log_text(comparison_page(comparison, held_out(inputs), names), "evaluation/comparison.html")
    return comparison.summary()


@stage("publish")
def publish(
    session: Session,
    recipe: Recipe,
    weights: Weights,
    card: str,
    results: Mapping[str, Result],
    lineage: Path | None,
) -> Published:
    """Publish and register a model. If it was trained here, `results` has the stages up to train."""
    training = results["train"].manifest.inputs if results else None
    base = Lineage.load(lineage).base if lineage else weights.name
    section, verification = for_published_model(Checkout(), base, session.say)
    job = keys.publish_job(recipe, weights, card + section, training, lineage, verification)
    uri = job.fields["uri"]
    # This stage's result is only a receipt, which is void once the model is gone.
    if job.slot.folder.exists() and not location(uri).holds(result_key(STAGE, job.fields["inputs"])):
        shutil.rmtree(job.slot.folder)
    receipt = _build(session, job)
    key, content = receipt.summary["key"], receipt.summary["content"]
    for name in (CARD, CHECKSUMS):
        session.run.log_file(receipt.folder / name, f"{CARD_FOLDER}/{key}")
    session.run.set_tag(PUBLISHED_TAG, uri)
    tags = {WEIGHTS_TAG: weights.identity, **commit_tags(), **_origin_tags(recipe, results)}
    follow_moves(recipe.name, recipe.publish.uri)
    return Published(uri, register(recipe.name, uri, key, content, session.run.id, tags))


def held_out(inputs: Inputs) -> Mapping[str, Sequence[Example]]:
    return PreparedData(keys.prepare_job(inputs).slot.folder).held_out


def is_stored(job: StageJob) -> bool:
    hold(job.slot.folder)
    with contextlib.suppress(DamagedResultError):
        return job.slot.find() is not None
    return False


def _build(session: Session, job: StageJob, label: str | None = None) -> Result:
    hold(job.slot.folder)
    result = session.build(job, label)
    session.run.set_tag(f"hash.{label or job.stage}", result.manifest.content)
    return result


def _log_rewards(session: Session, inputs: Inputs) -> None:
    for name, text in inputs.reward_sources.items():
        session.run.log_text(text, f"rewards/{name}")


def engine_of(result: Result) -> str:
    """Return the engine that made a result. Those that name none date from when there was only vLLM."""
    return str(result.summary.get("engine", "vllm"))


def _origin_tags(recipe: Recipe, results: Mapping[str, Result]) -> dict[str, str]:
    """Return the hashes to tag a model version with, as a later attempt may overwrite the run's tags."""
    if not results:
        return {}
    hashes = {f"hash.{stage}": result.manifest.content for stage, result in results.items()}
    settings = digest(keys.training_settings(recipe) | keys.warm_up_settings(recipe))
    return hashes | {"hash.settings": settings} | results["train"].summary.get("made_by", {})
