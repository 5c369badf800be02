"""What the tasks of one flow run share: a builder, the terminal and one MLflow run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from importlib.metadata import version

import yaml
from prefect import get_run_logger
from prefect.runtime import flow_run

from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.results.slot import Result
from omnigrpo.infra.job_folder import JOURNAL, JobFolder
from omnigrpo.infra.journal import Journal
from omnigrpo.infra.services.servers import SERVERS, servers
from omnigrpo.infra.tracking.journals import JournalRelay
from omnigrpo.infra.tracking.run import TrackedRun, tracked_run
from omnigrpo.tasks.builder import Builder, open_builder
from omnigrpo.tasks.following import Listener
from omnigrpo.tasks.plans import Plan

LOG_CHARACTERS = 100_000  # Prefect drops a larger record

type JobWatcher = Callable[[Plan, JobFolder, float], None]


class Session:
    def __init__(self, recipe: Recipe, training: Plan | None, builder: Builder, stack: ExitStack):
        self.recipe, self.training = recipe, training
        self.stages: dict[str, str] = {}
        self._builder, self._stack = builder, stack
        self._watchers: list[JobWatcher] = []
        self._checks: list[Callable[[Plan], None]] = []
        self._name = flow_run.name
        self._tags = {
            "omnigrpo.version": version("omnigrpo"),
            "prefect.flow": flow_run.flow_name,
            "prefect.flow_run_id": flow_run.id,
        }

    @cached_property
    def run(self) -> TrackedRun:
        """Opened on first use, so that it records the recipe of the innermost `open_session`."""
        say = self._builder.display.say
        run = self._stack.enter_context(tracked_run(self.recipe.name, self._name, self._tags, say))
        get_run_logger().info("MLflow run %s", run.id)
        values = self.recipe.model_dump(mode="json")
        run.log_params(values)
        run.log_text(yaml.safe_dump(values, sort_keys=False, allow_unicode=True), "recipe.yaml")
        return run

    @property
    def mlflow_url(self) -> str:
        page = f"/#/experiments/{self.run.experiment_id}/runs/{self.run.id}"
        return f"{SERVERS['mlflow'].ui_address}{page}?workflowType=machine_learning"

    def check_jobs(self, check: Callable[[Plan], None]) -> None:
        """Call `check(plan)` before a job is submitted or attached to. It raises to prevent that."""
        self._checks.append(check)

    def watch_jobs(self, watcher: JobWatcher) -> None:
        """While a job runs, call `watcher(plan, job_folder, seconds_running)` about twice a second.

        The seconds leave queueing out, and start from zero with each job, a retry's too.
        """
        self._watchers.append(watcher)

    def build(self, plan: Plan, label: str | None = None) -> Result:
        """Call this in a task. The job's log goes to that task's, and its journal to MLflow."""
        label = label or plan.stage
        relay = partial(self._relay.send, plan.stage)
        listener = Listener(
            partial(self._check, plan), _log_to_prefect, relay, partial(self._tell_watchers, plan)
        )
        result = self._builder.build(plan, label, listener)
        kept = Journal(result.folder / JOURNAL)
        relay(kept, kept.read_entries()[0])
        self.stages[label] = "reused" if result.reused else "built"
        self.run.set_tag(f"result.{label}", str(result.folder))
        get_run_logger().info("%s %s", self.stages[label].capitalize(), result.folder)
        return result

    @cached_property
    def _relay(self) -> JournalRelay:
        return JournalRelay(self.run)

    def _check(self, plan: Plan) -> None:
        for check in self._checks:
            check(plan)

    def _tell_watchers(self, plan: Plan, folder: JobFolder, seconds: float) -> None:
        for watcher in self._watchers:
            watcher(plan, folder, seconds)


_open: ContextVar[Session | None] = ContextVar("session", default=None)


@contextmanager
def open_session(recipe: Recipe, training: Plan | None = None) -> Iterator[Session]:
    """Call this in a flow. Inside another session, it joins that one.

    A flow that trains gives that plan: a training has one MLflow run, however often it is resumed.
    """
    if outer := _open.get():
        outer.recipe, outer.training = recipe, training or outer.training
        yield outer
        return
    with servers("mlflow"), open_builder(recipe.cluster) as builder, ExitStack() as stack:
        session = Session(recipe, training, builder, stack)
        stack.callback(_open.reset, _open.set(session))
        yield session


def _log_to_prefect(text: str) -> None:
    for start in range(0, len(text), LOG_CHARACTERS):
        get_run_logger().info("%s", text[start : start + LOG_CHARACTERS].rstrip("\n"))
