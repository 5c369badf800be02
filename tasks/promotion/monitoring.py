"""Compares the champion's new scores with earlier ones, to find regressions."""

from collections.abc import Mapping

from prefect import get_run_logger

from omnigrpo.core.errors import UserError
from omnigrpo.core.evaluation.result import Evaluation, SetResult
from omnigrpo.core.promotion.decision import regression
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.results.slot import Result
from omnigrpo.infra.host.webhook import notify
from omnigrpo.infra.mlflow import champion_history
from omnigrpo.tasks.stages.inputs import Inputs, resolve_other_model
from omnigrpo.tasks.stages.keys import Weights, prepare_job
from omnigrpo.tasks.stages.lineage import lineage_of
from omnigrpo.tasks.stages.session import Session
from omnigrpo.tasks.stages.tasks import evaluate, stage

CHARTED = ("score", "score_low", "score_high", "accuracy", "accuracy_low", "accuracy_high", "n")


type VersionScores = tuple[int, Mapping[str, SetResult]]  # a version, and its results by set


def earlier_champion(session: Session, inputs: Inputs, version: int, result: Result) -> VersionScores | None:
    """Return the previous champion's scores under the settings of `result`, scoring it again if need be."""
    name = inputs.recipe.name
    stored, last = (
        champion_history.earlier_champion(name, version, result),
        champion_history.last_version(session.run, name),
    )
    if last is None or last == version or (stored and stored[0] == last and stored[1]):
        return stored
    try:
        model = resolve_other_model(inputs.recipe, f"models:/{name}/{last}")
    except UserError as error:
        get_run_logger().warning("Version %s cannot be scored again for comparison. %s", last, error)
        return stored
    if lineage_of(model).leaks(prepare_job(inputs).slot.folder):  # it has seen held-out rows
        return stored
    again = evaluate(session, inputs, Weights.of_source(model), "earlier")
    return last, Evaluation.load(again.folder).sets


@stage("track")
def track(
    session: Session, recipe: Recipe, version: int, result: Result, earlier: VersionScores | None = None
) -> list[str]:
    """Record the champion's scores, and return a sentence for each regression."""
    name, rate, now = recipe.name, recipe.gate.false_promotion_rate, Evaluation.load(result.folder).sets
    own = champion_history.references(name, version, result, list(now))
    found = _regressions(own, now, rate, f"since version {version} was first scored")
    if earlier := earlier or champion_history.earlier_champion(name, version, result):
        found += _regressions(earlier[1], now, rate, f"between versions {earlier[0]} and {version}")
    session.run.set_tag("champion", str(version))
    session.run.set_tag("regression", str(bool(found)).lower())
    if found:
        text = " ".join(found)
        get_run_logger().warning("Regression. %s", text)
        session.run.set_tag("regression.reasons", text[:5000])
        details = {"model": name, "version": version, "mlflow_url": session.run.url}
        notify("regression", f"{name}: the champion has regressed. {text}", **details)
    if unseen := [held_out for held_out in now if held_out not in own]:
        champion_history.keep_as_reference(session.run, name, version, result, unseen)
    metrics = {
        f"{held_out}/{metric}": it.metrics()[metric] for held_out, it in now.items() for metric in CHARTED
    }
    champion_history.record_check(
        session.run, name, version, result, metrics | {"regression": float(bool(found))}
    )
    return found


def _regressions(
    earlier: Mapping[str, SetResult], now: Mapping[str, SetResult], rate: float, when: str
) -> list[str]:
    falls = {name: regression(earlier[name], result, rate) for name, result in now.items() if name in earlier}
    return [f"{name} fell {when}: {fall}." for name, fall in falls.items() if fall]
