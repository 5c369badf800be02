"""The whole pipeline as a Prefect flow, and each stage as a flow of its own. Each returns JSON values."""

from pathlib import Path
from typing import Any

from prefect import flow

from omnigrpo.core.models.source import ModelSource, resolve_model
from omnigrpo.core.publishing.card import model_card
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.results.slot import Result
from omnigrpo.flows import preflight
from omnigrpo.infra.specs import Summary
from omnigrpo.tasks import stages
from omnigrpo.tasks.inputs import Inputs, resolve_other_model
from omnigrpo.tasks.plans import Weights, training_settings
from omnigrpo.tasks.session import Session, open_session


@flow(name="omnigrpo-run")
def run(recipe: Recipe) -> Summary:
    """Convert, prepare, evaluate, train, export, evaluate again and publish."""
    inputs = preflight.for_run(recipe)
    with open_session(inputs.recipe) as session:
        converted = stages.convert(session, inputs.recipe, inputs.model)
        stages.prepare(session, inputs)
        base = _weights(session, recipe, inputs.model, "baseline", converted)
        baseline = stages.evaluate(session, inputs, base, "baseline")
        trained = stages.train(session, inputs)
        weights = Weights.of_export(stages.export(session, recipe, trained.folder, trained.manifest.content))
        final = stages.evaluate(session, inputs, weights, "trained")
        comparison = stages.compare(session, inputs, baseline, final)
        scores = {"baseline": baseline.summary, "trained": final.summary}
        training = {"data": _source_name(inputs.recipe.data.source), **training_settings(recipe)}
        card = model_card(recipe.name, inputs.model.name, scores, training)
        published = stages.publish(session, recipe, weights, card, trained.manifest.inputs)
        return _summary(session, **scores, comparison=comparison, **_where(recipe, published))


@flow(name="omnigrpo-convert")
def convert(recipe: Recipe) -> Summary:
    """Convert the recipe's model to a Megatron checkpoint."""
    model = resolve_model(recipe.model)
    with open_session(recipe) as session:
        return _result_summary(session, stages.convert(session, recipe, model))


@flow(name="omnigrpo-prepare")
def prepare(recipe: Recipe) -> Summary:
    """Prepare the recipe's data."""
    inputs = Inputs.resolve(recipe)
    with open_session(inputs.recipe) as session:
        return _result_summary(session, stages.prepare(session, inputs))


@flow(name="omnigrpo-train")
def train(recipe: Recipe) -> Summary:
    """Train, converting and preparing first if that was not done."""
    inputs = preflight.for_train(recipe)
    with open_session(inputs.recipe) as session:
        stages.convert(session, inputs.recipe, inputs.model)
        stages.prepare(session, inputs)
        return _result_summary(session, stages.train(session, inputs))


@flow(name="omnigrpo-export")
def export(recipe: Recipe, checkpoint: str) -> Summary:
    """Export one of our checkpoints as a Hugging Face folder."""
    source = preflight.for_export(checkpoint)
    with open_session(recipe) as session:
        return _result_summary(
            session, stages.export(session, recipe, source.weights_folder(), source.identity)
        )


@flow(name="omnigrpo-evaluate")
def evaluate(recipe: Recipe, model: str | None = None, against: str | None = None) -> Summary:
    """Score a model, the recipe's own by default, and compare it row by row with another."""
    inputs = preflight.for_evaluate(recipe)
    sources = {"model": resolve_other_model(recipe, model) if model else inputs.model}
    if against:
        sources["baseline"] = resolve_other_model(recipe, against)
    with open_session(inputs.recipe) as session:
        stages.prepare(session, inputs)
        results = {
            role: stages.evaluate(session, inputs, _weights(session, recipe, source, role), role)
            for role, source in sources.items()
        }
        summary = _result_summary(session, results["model"])
        if against:
            summary["baseline"] = results["baseline"].summary
            summary["comparison"] = stages.compare(session, inputs, results["baseline"], results["model"])
        return summary


@flow(name="omnigrpo-publish")
def publish(recipe: Recipe, model: str) -> Summary:
    """Publish any model under the recipe's name, as it is, without evaluating it."""
    preflight.for_publish(recipe)
    source = resolve_other_model(recipe, model)
    with open_session(recipe) as session:
        weights = _weights(session, recipe, source, "model")
        published = stages.publish(
            session, recipe, weights, model_card(recipe.name, source.name, {}, None), None
        )
        return _summary(session, **_where(recipe, published))


def _weights(
    session: Session, recipe: Recipe, model: ModelSource, role: str, converted: Result | None = None
) -> Weights:
    """A folder or hub id that vLLM can load, by whichever stages that takes."""
    if model.is_servable:
        return Weights.of_source(model)
    folder, identity = model.weights_folder(), model.identity
    if model.layout != "omnigrpo":
        converted = converted or stages.convert(session, recipe, model, f"convert {role}")
        folder, identity = converted.folder, converted.manifest.key
    return Weights.of_export(stages.export(session, recipe, folder, identity, f"export {role}"))


def _source_name(source: str) -> str:
    """A card is read by others, to whom a local path means nothing."""
    return Path(source).name if Path(source).is_absolute() else source


def _where(recipe: Recipe, published: stages.Published) -> Summary:
    return {"published_uri": published.uri, "registered_as": f"models:/{recipe.name}/{published.version}"}


def _result_summary(session: Session, result: Result) -> Summary:
    return result.summary | _summary(session, folder=str(result.folder))


def _summary(session: Session, **values: Any) -> Summary:
    run = session.run
    return values | {
        "stages": session.stages,
        "mlflow_experiment_id": run.experiment_id,
        "mlflow_run_id": run.id,
    }
