"""The scheduled flows: nightly training, and nightly evaluation of the champion."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from prefect import State, get_run_logger
from prefect.runtime import flow_run
from prefect.states import Completed, Failed

from omnigrpo.core.errors import WatchdogError
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.flows import grpo
from omnigrpo.flows.alerts import report_crash, reporting_failure
from omnigrpo.infra.host.secrets import load_secret_blocks
from omnigrpo.infra.jobs.runtime import JobPausedError
from omnigrpo.infra.jobs.specs import Summary
from omnigrpo.infra.storage import nights
from omnigrpo.infra.storage.retention import clean
from omnigrpo.tasks.decorators import flow
from omnigrpo.tasks.nightly.budget import Budget
from omnigrpo.tasks.nightly.locking import SkipError, take_turn
from omnigrpo.tasks.preflight.review import FLOW_STAGES
from omnigrpo.tasks.promotion.gate import champion
from omnigrpo.tasks.stages.inputs import load_for_this_machine
from omnigrpo.tasks.stages.session import Session


@flow(name="omnigrpo-nightly-training", on_crashed=[report_crash])
def train(recipe: str, timezone: str, gpu_hours: float | None = None) -> State:
    """Train from the champion on the next unseen rows, or resume a stopped run, and then run the gate."""
    return _run_nightly(_train, recipe, timezone, gpu_hours, "training")


@flow(name="omnigrpo-nightly-evaluation", on_crashed=[report_crash])
def evaluate(recipe: str, timezone: str, gpu_hours: float | None = None) -> State:
    """Score the champion again, and flag a regression."""
    return _run_nightly(_evaluate, recipe, timezone, gpu_hours, "evaluation")


def _run_nightly(
    work: Callable[[Recipe, Budget], State], name: str, timezone: str, gpu_hours: float | None, kind: str
) -> State:
    with reporting_failure(name):
        load_secret_blocks()  # MLflow is asked for the champion before there is a session
        recipe, _ = load_for_this_machine(name)
    with reporting_failure(recipe.name):
        try:
            with take_turn(recipe.name, kind):
                # A worker may start a run a little early, by its own clock.
                night = nights.night_of(max(datetime.now(UTC), flow_run.scheduled_start_time), timezone)
                with Budget(recipe, night, gpu_hours, monitoring=kind == "evaluation") as budget:
                    return work(recipe, budget)
        except SkipError as reason:
            return Completed(name="Skipped", message=str(reason))
        except JobPausedError as reason:
            return Completed(name="Unfinished", message=f"{str(reason).rstrip('.')}. The next night resumes.")


def _train(recipe: Recipe, budget: Budget) -> State:
    clean(recipe)  # first, or a run that fails on a full disk would never reach it
    summary = _train_once(recipe, budget)
    # Go on to new rows if these were trained already: by hand, or by a run that ended before its gate.
    while summary["stages"]["train"] == "reused" or summary["training"]["resumed_from"] == recipe.train.steps:
        summary = _train_once(recipe, budget)
    decision = summary["decision"]
    verdict = "is the champion" if decision["promoted"] else "was not promoted"
    return Completed(message=" ".join([f"{summary['registered_as']} {verdict}.", *decision["reasons"]]))


def _train_once(recipe: Recipe, budget: Budget) -> Summary:
    tonight = tonights_recipe(recipe)
    get_run_logger().info("Training %s from row %d", tonight.model.source, tonight.train.first_row)
    with skipping_rows_if_diverged(tonight), _budgeted_session(tonight, "run", budget) as session:
        summary = grpo.run_in(session)
    nights.use_rows(recipe.name, up_to=summary["training"]["next_row"])
    return summary


@contextmanager
def skipping_rows_if_diverged(tonight: Recipe) -> Iterator[None]:
    try:
        yield
    except WatchdogError:  # resuming would trip the watchdog again every night
        train = tonight.train
        most_rows = train.steps * train.prompts_per_step * train.sampling_rounds
        nights.use_rows(tonight.name, up_to=train.first_row + most_rows)
        raise


def tonights_recipe(recipe: Recipe) -> Recipe:
    """Start the recipe from the champion and the next rows. If neither changed, a stopped run resumes."""
    model, first_row = recipe.model, max(recipe.train.first_row, nights.next_row(recipe.name))
    if best := champion(recipe.name, recipe.publish.uri):
        model = model.model_copy(update={"source": best.reference, "revision": None, "hf_config": None})
        recipe, first_row = _past_the_warm_up(recipe), max(first_row, best.next_row)
    return changed(recipe, {"model": model, "train.first_row": first_row})


def _past_the_warm_up(recipe: Recipe) -> Recipe:
    """Return the recipe for a champion, which a warm-up would pull back from what GRPO has taught it."""
    return changed(recipe, {"sft.steps": 0})


def _evaluate(recipe: Recipe, budget: Budget) -> State:
    # As in training from the champion, so that the two share their prepared data.
    with _budgeted_session(_past_the_warm_up(recipe), "monitor", budget) as session:
        summary = grpo.monitor_in(session)
    if summary["champion"] is None:
        return Completed(name="Skipped", message=f"{recipe.name} has no champion yet.")
    if summary["regression"]:
        return Failed(name="Regression", message=" ".join(summary["regressions"]))
    return Completed(message=f"The champion of {recipe.name} shows no regression.")


@contextmanager
def _budgeted_session(recipe: Recipe, name: str, budget: Budget) -> Iterator[Session]:
    with grpo.flow_session(recipe, FLOW_STAGES[name]) as session:
        session.check_jobs(budget.check)
        session.watch_jobs(budget.watch)
        try:
            yield session
        finally:
            get_run_logger().info("Tonight has used %.3g GPU-hours", budget.used_hours)
            if session.stages:  # else there may be no MLflow run
                session.run.log_metrics({0: {"gpu_hours": budget.used_hours}}, "night/")
