"""The whole pipeline as a Prefect flow, and each stage as a flow of its own. Each returns JSON values."""

from pathlib import Path
from uuid import uuid4

from omnigrpo.core.checkpoints.source import ModelSource
from omnigrpo.core.families.registry import read_config
from omnigrpo.core.planning.dimensions import read_dimensions
from omnigrpo.core.promotion.lineage import Lineage
from omnigrpo.core.publishing.card import Prompting, model_card, trained_prompting
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.results.slot import Result
from omnigrpo.core.rewards.formats import instruction
from omnigrpo.core.training.guards import under_tmpe_limit
from omnigrpo.flows import preflight
from omnigrpo.flows.frame import planned, recorded, result_summary, summary
from omnigrpo.infra.jobs.specs import Summary
from omnigrpo.infra.mlflow.artifacts import check_artifact_store
from omnigrpo.tasks.decorators import flow
from omnigrpo.tasks.preflight.clearance import EVALUATION, PUBLISHING, TRAINING
from omnigrpo.tasks.promotion import gate, monitoring
from omnigrpo.tasks.promotion.gate import champion
from omnigrpo.tasks.stages import tasks as stages
from omnigrpo.tasks.stages.inputs import Inputs, resolve_other_model, resolve_source
from omnigrpo.tasks.stages.keys import Weights, train_plan, training_settings
from omnigrpo.tasks.stages.lineage import lineage_folder, lineage_of, record_training, trained_as
from omnigrpo.tasks.stages.session import Session


@flow(name="omnigrpo-run")
def run(recipe: Recipe) -> Summary:
    """Convert, prepare, evaluate, train, export, evaluate again, publish, and promote if it is better."""
    with planned(recipe):
        inputs = Inputs.resolve(recipe)
        with recorded(inputs.portable, train_plan(inputs)) as session:
            check_artifact_store(session.run)
            results = _ready_to_train(session, inputs)
            base = stages.servable(session, recipe, inputs.model, "baseline", results["convert"])
            baseline = stages.evaluate(session, inputs, base, "baseline")
            trained = results["train"] = stages.train(session, inputs)
            lineage = record_training(inputs, results)
            exported = stages.export(
                session,
                inputs.recipe,
                trained.folder,
                trained.manifest.content,
                prompted_as=inputs.recipe.model,
            )
            weights = Weights.of_export(exported)
            final = stages.evaluate(session, inputs, weights, "trained")
            names = inputs.portable.model.source, f"{recipe.name} at step {recipe.train.steps}"
            comparison = stages.compare(session, inputs, baseline, final, names)
            scores = {"baseline": _score(baseline), "trained": _score(final)}
            card = _card(recipe, inputs.model, Lineage.load(lineage), scores, _training(inputs.recipe))
            published = stages.publish(session, inputs.recipe, weights, card, results, lineage)
            training = _judged(trained, recipe)
            candidate = gate.Candidate(published.version, final, lineage, training["health_problems"])
            decision = gate.pass_gate(session, inputs, candidate, baseline)
            return summary(
                session,
                **scores,
                comparison=comparison,
                training=training,
                evaluation_engine=stages.engine_of(final),
                decision=decision.model_dump(mode="json"),
                **_where(recipe, published),
            )


@flow(name="omnigrpo-monitor")
def monitor(recipe: Recipe) -> Summary:
    """Score the champion anew, add that to its curve, and flag a regression."""
    with planned(recipe, EVALUATION):
        if (current := champion(recipe.name, recipe.publish.uri)) is None:
            with recorded(recipe) as session:
                return summary(session, champion=None, regression=False, regressions=[])
        inputs = Inputs.resolve(recipe)
        with recorded(inputs.portable) as session:
            check_artifact_store(session.run)
            stages.prepare(session, inputs)
            gate.refuse_leaks(session, inputs, {current.reference: current.lineage})
            weights = gate.champion_weights(inputs, current)
            result = stages.evaluate(session, inputs, weights, "champion", anew=uuid4().hex)
            earlier = monitoring.earlier_champion(session, inputs, current.version, result)
            found = monitoring.track(session, recipe, current.version, result, earlier)
            return result_summary(
                session, result, champion=current.reference, regression=bool(found), regressions=found
            )


@flow(name="omnigrpo-convert")
def convert(recipe: Recipe) -> Summary:
    """Convert the recipe's model to a Megatron checkpoint."""
    with planned(recipe, ["convert"]):
        model = resolve_source(recipe.model)
        with recorded(recipe) as session:
            return result_summary(session, stages.convert(session, recipe, model))


@flow(name="omnigrpo-prepare")
def prepare(recipe: Recipe) -> Summary:
    """Prepare the recipe's data."""
    with planned(recipe, ["prepare"]):
        inputs = Inputs.resolve(recipe)
        with recorded(inputs.portable) as session:
            return result_summary(session, stages.prepare(session, inputs))


@flow(name="omnigrpo-train")
def train(recipe: Recipe) -> Summary:
    """Train, converting and preparing first if that was not done."""
    with planned(recipe, TRAINING):
        inputs = Inputs.resolve(recipe)
        with recorded(inputs.portable, train_plan(inputs)) as session:
            results = _ready_to_train(session, inputs)
            trained = stages.train(session, inputs)
            record_training(inputs, results | {"train": trained})
            return result_summary(session, trained) | _judged(trained, recipe)


@flow(name="omnigrpo-export")
def export(recipe: Recipe, checkpoint: str) -> Summary:
    """Export one of our checkpoints as a Hugging Face folder."""
    with planned(recipe, ["export"]):
        source = preflight.for_export(checkpoint)
        with recorded(recipe) as session:
            exported = stages.export(
                session,
                recipe,
                source.weights_folder(),
                source.identity,
                pin=source.pin,
                prompted_as=trained_as(source),
            )
            return result_summary(session, exported)


@flow(name="omnigrpo-evaluate")
def evaluate(recipe: Recipe, model: str | None = None, against: str | None = None) -> Summary:
    """Score a model, the recipe's own by default, and compare it row by row with another."""
    with planned(recipe, EVALUATION):
        inputs = Inputs.resolve(recipe)
        sources = {"model": resolve_other_model(recipe, model) if model else inputs.model}
        if against:
            sources["baseline"] = resolve_other_model(recipe, against)
        with recorded(inputs.portable) as session:
            stages.prepare(session, inputs)
            lineages = {f"the {role}": lineage_of(source) for role, source in sources.items()}
            values: Summary = {"leaks": gate.find_leaks(session, inputs, lineages)}
            results = {
                role: stages.evaluate(session, inputs, stages.servable(session, recipe, source, role), role)
                for role, source in sources.items()
            }
            if against:
                values["baseline"] = _score(results["baseline"])
                before, after = results["baseline"], results["model"]
                names = against, model or inputs.portable.model.source
                values["comparison"] = stages.compare(session, inputs, before, after, names)
            return result_summary(session, results["model"], **values)


@flow(name="omnigrpo-publish")
def publish(recipe: Recipe, model: str) -> Summary:
    """Publish any model under the recipe's name. It is neither evaluated nor promoted."""
    with planned(recipe, PUBLISHING):
        source = resolve_other_model(recipe, model)
        with recorded(recipe) as session:
            weights, lineage = stages.publishable(session, recipe, source), lineage_of(source)
            card = _card(recipe, source, lineage, {}, None)
            published = stages.publish(session, recipe, weights, card, {}, lineage_folder(source))
            return summary(session, **_where(recipe, published))


def _ready_to_train(session: Session, inputs: Inputs) -> dict[str, Result]:
    converted = stages.convert(session, inputs.recipe, inputs.model)
    prepared = stages.prepare(session, inputs)
    gate.check_lineage(session, inputs)
    return {"convert": converted, "prepare": prepared}


def _judged(trained: Result, recipe: Recipe) -> Summary:
    """The TMPE limit is no part of a result's key, so a reused result may have met another."""
    stored = trained.summary
    if (tmpe := stored.get("median_tmpe")) is None:
        return stored
    problems = under_tmpe_limit(stored["health_problems"], tmpe, recipe.train.watchdog.tmpe)
    return stored | {"health_problems": problems}


def _score(evaluation: Result) -> Summary:
    return {name: evaluation.summary[name] for name in ("accuracy", "n", "interval")}


def _training(recipe: Recipe) -> Summary:
    data = recipe.data.source
    # A card is read by others, to whom a local path means nothing.
    return {"data": Path(data).name if Path(data).is_absolute() else data, **training_settings(recipe)}


def _card(
    recipe: Recipe, model: ModelSource, lineage: Lineage, scores: Summary, training: Summary | None
) -> str:
    as_scored = Prompting(recipe.model, instruction(recipe.rewards), recipe.generation.max_new_tokens)
    return model_card(
        recipe.name,
        lineage.base,
        scores,
        training,
        len(lineage.runs),
        takes_images=read_dimensions(read_config(model.metadata_folder())).vision is not None,
        prompting=as_scored if scores else trained_prompting(lineage),
        temperature=recipe.evaluate.temperature,
    )


def _where(recipe: Recipe, published: stages.Published) -> Summary:
    return {"published_uri": published.uri, "registered_as": f"models:/{recipe.name}/{published.version}"}
