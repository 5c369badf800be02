"""What every flow does around its stages."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.results.slot import Result
from omnigrpo.flows import reports
from omnigrpo.flows.alerts import reporting_failure
from omnigrpo.infra.host.code_fingerprint import commit_tags
from omnigrpo.infra.jobs.specs import Summary
from omnigrpo.infra.storage.in_use_locks import holding
from omnigrpo.tasks.preflight import task as planning
from omnigrpo.tasks.stages.keys import StageJob
from omnigrpo.tasks.stages.session import Session, open_session


@contextmanager
def planned(recipe: Recipe, stages: Collection[str] = planning.STAGES) -> Iterator[None]:
    """Inside, a failure goes to the webhook, and retention leaves alone whatever is used."""
    with reporting_failure(recipe.name), holding():
        planning.plan(recipe, stages)
        yield


@contextmanager
def recorded(recipe: Recipe, training: StageJob | None = None) -> Iterator[Session]:
    with open_session(recipe, training) as session:
        for name, value in commit_tags().items():
            session.run.set_tag(name, value)
        yield session


def summary(session: Session, **values: Any) -> Summary:
    """What a flow returns, which its pages in Prefect and MLflow show too."""
    run = session.run
    session.report(findings := reports.as_markdown(values))
    session.conclude(*reports.verdict_of(values), findings)
    return values | {
        "stages": session.stages,
        "mlflow_experiment_id": run.experiment_id,
        "mlflow_run_id": run.id,
    }


def result_summary(session: Session, result: Result, **values: Any) -> Summary:
    return summary(session, **result.summary, folder=str(result.folder), **values)
