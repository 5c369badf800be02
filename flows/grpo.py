"""The whole pipeline as a Prefect flow, and each stage as a flow of its own. Each returns JSON values.

The command line, nightly runs and `verify` open a session themselves, and call a flow's `*_in` function.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from prefect import Flow, get_run_logger

from omnigrpo.core.checkpoints.source import ModelSource
from omnigrpo.core.families.registry import family_of, read_config
from omnigrpo.core.hub.folder import ADAPTER_FOLDER
from omnigrpo.core.promotion.lineage import Lineage
from omnigrpo.core.publishing.card import model_card
from omnigrpo.core.publishing.prompting import trained_prompting
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.results.slot import Result
from omnigrpo.core.training.guards import under_tmpe_limit
from omnigrpo.flows.alerts import reporting_failure
from omnigrpo.infra.jobs.specs import Summary
from omnigrpo.infra.mlflow.artifacts import check_artifact_store
from omnigrpo.infra.storage.in_use_locks import holding
from omnigrpo.tasks.decorators import flow, task
from omnigrpo.tasks.preflight.report import as_text
from omnigrpo.tasks.preflight.review import FLOW_STAGES, Review, require_runnable
from omnigrpo.tasks.promotion import gate, monitoring
from omnigrpo.tasks.stages import tasks as stages
from omnigrpo.tasks.stages.inputs import Inputs, resolve_checkpoint, resolve_other_model, resolve_source
from omnigrpo.tasks.stages.keys import (
    Weights,
    next_training_job,
    sft_job,
    train_job,
    training_settings,
    warm_up_settings,
)
from omnigrpo.tasks.stages.lineage import lineage_folder, lineage_of, record_training, trained_as
from omnigrpo.tasks.stages.session import Session, open_session


@flow(name="omnigrpo-run")
def run(recipe: Recipe) -> Summary:
    """Convert, prepare, evaluate, warm up, train, export, evaluate again, publish, and promote if better."""
    with reporting_failure(recipe.name), flow_session(recipe, FLOW_STAGES["run"]) as session:
        return run_in(session)


@flow(name="omnigrpo-monitor")
def monitor(recipe: Recipe) -> Summary:
    """Score the champion again, add that to its curve, and flag a regression."""
    with reporting_failure(recipe.name), flow_session(recipe, FLOW_STAGES["monitor"]) as session:
        return monitor_in(session)


@flow(name="omnigrpo-convert")
def convert(recipe: Recipe) -> Summary:
    """Convert the recipe's model to a Megatron checkpoint."""
    with reporting_failure(recipe.name), flow_session(recipe, FLOW_STAGES["convert"]) as session:
        model = resolve_source(recipe.model)
        session.start_run()
        return session.finish(stages.convert(session, recipe, model))


@flow(name="omnigrpo-prepare")
def prepare(recipe: Recipe) -> Summary:
    """Prepare the recipe's data."""
    with reporting_failure(recipe.name), flow_session(recipe, FLOW_STAGES["prepare"]) as session:
        inputs = session.inputs
        session.start_run()
        return session.finish(stages.prepare(session, inputs))


@flow(name="omnigrpo-sft")
def sft(recipe: Recipe) -> Summary:
    """Run the supervised warm-up alone, converting and preparing first if that was not done."""
    with reporting_failure(recipe.name), flow_session(recipe, FLOW_STAGES["sft"]) as session:
        return sft_in(session)


@flow(name="omnigrpo-train")
def train(recipe: Recipe) -> Summary:
    """Train, converting, preparing and warming up first if that was not done."""
    with reporting_failure(recipe.name), flow_session(recipe, FLOW_STAGES["train"]) as session:
        return train_in(session)


@flow(name="omnigrpo-export")
def export(recipe: Recipe, checkpoint: str) -> Summary:
    """Export one of our checkpoints as a Hugging Face folder."""
    with reporting_failure(recipe.name), flow_session(recipe, FLOW_STAGES["export"]) as session:
        source = resolve_checkpoint(checkpoint)
        session.start_run()
        folder, settings = source.weights_folder(), trained_as(source)
        exported = stages.export(session, recipe, folder, source.identity, "export", source.pin, settings)
        return session.finish(exported)


@flow(name="omnigrpo-evaluate")
def evaluate(recipe: Recipe, model: str | None = None, against: str | None = None) -> Summary:
    """Score a model, the recipe's own by default, and compare it row by row with another."""
    with reporting_failure(recipe.name), flow_session(recipe, FLOW_STAGES["evaluate"]) as session:
        return evaluate_in(session, model, against)


@flow(name="omnigrpo-publish")
def publish(recipe: Recipe, model: str) -> Summary:
    """Publish any model under the recipe's name. It is neither evaluated nor promoted."""
    with reporting_failure(recipe.name), flow_session(recipe, FLOW_STAGES["publish"]) as session:
        return publish_in(session, model)


@contextmanager
def flow_session(
    recipe: Recipe, needed: Collection[str], inputs: Inputs | None = None, review: Review | None = None
) -> Iterator[Session]:
    """Check that a recipe can run the `needed` stages, then open a session whose results retention keeps.

    A caller that has pinned the inputs, or reviewed the recipe, passes them so that neither is done again.
    """
    with holding():
        plan(recipe, needed, review)
        with open_session(recipe, inputs) as session:
            yield session


def after_preflight(name: str, review: Review, inputs: Inputs | None) -> Flow[..., Summary]:
    """Return the flow `name` for a caller that has reviewed the recipe, and that reports failures itself."""
    bodies: dict[str, tuple[Flow[..., Summary], Callable[..., Summary]]] = {
        "run": (run, run_in),
        "monitor": (monitor, monitor_in),
        "sft": (sft, sft_in),
        "train": (train, train_in),
        "evaluate": (evaluate, evaluate_in),
        "publish": (publish, publish_in),
    }
    public, body = bodies[name]

    @functools.wraps(public.fn)
    def reviewed(recipe: Recipe, *arguments: Any, **keywords: Any) -> Summary:
        with flow_session(recipe, FLOW_STAGES[name], inputs, review) as session:
            return body(session, *arguments, **keywords)

    return flow(name=public.name)(reviewed)


def run_in(session: Session) -> Summary:
    recipe, inputs = session.recipe, session.inputs
    session.start_run(next_training_job(inputs))
    check_artifact_store(session.run)
    results = _ready_to_train(session, inputs)
    base = stages.servable(session, recipe, inputs.model, "baseline", results["convert"])
    baseline = stages.evaluate(session, inputs, base, "baseline")
    warm_up = _warm_up_for_grpo(session, results)
    trained = results["train"] = stages.train(session, inputs)
    lineage = record_training(inputs, results)
    exported = stages.export(
        session, inputs.recipe, trained.folder, trained.manifest.content, prompted_as=inputs.recipe.model
    )
    weights = Weights.of_export(exported)
    final = stages.evaluate(session, inputs, weights, "trained")
    names = inputs.portable.model.source, f"{recipe.name} at step {recipe.train.steps}"
    comparison = stages.compare(session, inputs, baseline, final, names)
    scores = {"baseline": _score(baseline), "trained": _score(final)}
    card = _card(recipe, inputs.model, weights, Lineage.load(lineage), scores, _training(inputs.recipe))
    published = stages.publish(session, inputs.recipe, weights, card, results, lineage)
    training = _with_current_health(trained, recipe)
    candidate = gate.Candidate(published.version, final, lineage, training["health_problems"])
    decision = gate.pass_gate(session, inputs, candidate, baseline)
    return session.finish(
        **scores,
        comparison=comparison,
        **warm_up,
        training=training,
        evaluation_engine=stages.engine_of(final),
        decision=decision.model_dump(mode="json"),
        **_where(recipe, published, weights),
    )


def monitor_in(session: Session) -> Summary:
    recipe = session.recipe
    if (current := gate.champion(recipe.name, recipe.publish.uri)) is None:
        session.start_run()
        return session.finish(champion=None, regression=False, regressions=[])
    inputs = session.inputs
    session.start_run()
    check_artifact_store(session.run)
    stages.prepare(session, inputs)
    gate.refuse_leaks(session, inputs, {current.reference: current.lineage})
    weights = gate.champion_weights(inputs, current)
    result = stages.evaluate(session, inputs, weights, "champion", anew=uuid4().hex)
    earlier = monitoring.earlier_champion(session, inputs, current.version, result)
    found = monitoring.track(session, recipe, current.version, result, earlier)
    return session.finish(result, champion=current.reference, regression=bool(found), regressions=found)


def sft_in(session: Session) -> Summary:
    session.start_run(sft_job(session.inputs))
    return session.finish(_warm_up(session, _ready_to_train(session, session.inputs)))


def train_in(session: Session) -> Summary:
    inputs = session.inputs
    session.start_run(next_training_job(inputs))
    results = _ready_to_train(session, inputs)
    warm_up = _warm_up_for_grpo(session, results)
    trained = stages.train(session, inputs)
    record_training(inputs, results | {"train": trained})
    return session.finish(trained, **warm_up) | _with_current_health(trained, session.recipe)


def evaluate_in(session: Session, model: str | None = None, against: str | None = None) -> Summary:
    recipe, inputs = session.recipe, session.inputs
    sources = {"model": resolve_other_model(recipe, model) if model else inputs.model}
    if against:
        sources["baseline"] = resolve_other_model(recipe, against)
    session.start_run()
    stages.prepare(session, inputs)
    lineages = {f"the {role}": lineage_of(source) for role, source in sources.items()}
    values: Summary = {"leaks": gate.find_leaks(session, inputs, lineages)}
    results = {
        role: stages.evaluate(session, inputs, stages.servable(session, recipe, source, role), role)
        for role, source in sources.items()
    }
    if against:
        values["baseline"] = _score(results["baseline"])
        names = against, model or inputs.portable.model.source
        values["comparison"] = stages.compare(session, inputs, results["baseline"], results["model"], names)
    return session.finish(results["model"], **values)


def publish_in(session: Session, model: str) -> Summary:
    recipe = session.recipe
    source = resolve_other_model(recipe, model)
    session.start_run()
    weights, lineage = stages.publishable(session, recipe, source), lineage_of(source)
    card = _card(recipe, source, weights, lineage, {}, None)
    published = stages.publish(session, recipe, weights, card, {}, lineage_folder(source))
    return session.finish(**_where(recipe, published, weights))


@task("plan")
def plan(recipe: Recipe, needed: Collection[str], review: Review | None) -> None:
    get_run_logger().info("%s", as_text(review or require_runnable(recipe, needed)))


def _ready_to_train(session: Session, inputs: Inputs) -> dict[str, Result]:
    converted = stages.convert(session, inputs.recipe, inputs.model)
    prepared = stages.prepare(session, inputs)
    gate.check_lineage(session, inputs)
    return {"convert": converted, "prepare": prepared}


def _warm_up(session: Session, results: dict[str, Result]) -> Result:
    """Get the warm-up's result, add it to `results`, and store its own lineage."""
    results["sft"] = stages.sft(session, session.inputs)
    record_training(session.inputs, results)
    return results["sft"]


def _warm_up_for_grpo(session: Session, results: dict[str, Result]) -> Summary:
    """Warm up if the recipe says so, and return what that adds to the flow's summary."""
    if not session.recipe.sft.steps:
        return {}
    warmed = _warm_up(session, results)
    session.continue_run_in(train_job(session.inputs))
    return {"sft": warmed.summary | {"folder": str(warmed.folder)}}


def _with_current_health(trained: Result, recipe: Recipe) -> Summary:
    """Return a training's summary, judged by this recipe's TMPE limit. A reused one may have had another."""
    stored = trained.summary
    if (tmpe := stored.get("median_tmpe")) is None:
        return stored
    problems = under_tmpe_limit(stored["health_problems"], tmpe, recipe.train.watchdog.tmpe)
    return stored | {"health_problems": problems}


def _score(evaluation: Result) -> Summary:
    return {name: evaluation.summary[name] for name in ("metric", "score", "accuracy", "n", "interval")}


def _training(recipe: Recipe) -> Summary:
    data = recipe.data.source
    # A local path means nothing to those who read the model card.
    name = Path(data).name if Path(data).is_absolute() else data
    return {"data": name, **warm_up_settings(recipe), **training_settings(recipe)}


def _card(
    recipe: Recipe,
    model: ModelSource,
    weights: Weights,
    lineage: Lineage,
    scores: Summary,
    training: Summary | None,
) -> str:
    family = family_of(read_config(model.metadata_folder()))
    return model_card(
        recipe.name,
        lineage.base,
        scores,
        training,
        len(lineage.runs),
        takes_images=family.tower is not None,
        prompting=trained_prompting(lineage),
        temperature=recipe.evaluate.temperature,
        methods=lineage.methods,
        has_adapter=weights.has_adapter,
        has_channels=family.has_channels,
    )


def _where(recipe: Recipe, published: stages.Published, weights: Weights) -> Summary:
    where = {"published_uri": published.uri, "registered_as": f"models:/{recipe.name}/{published.version}"}
    return where | ({"adapter_uri": f"{published.uri}/{ADAPTER_FOLDER}"} if weights.has_adapter else {})
