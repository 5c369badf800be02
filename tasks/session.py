"""What the tasks of one flow run share: a builder, the terminal and one MLflow run."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version

import yaml
from prefect import get_run_logger
from prefect.runtime import flow_run

from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.results.slot import Result
from omnigrpo.infra.job_folder import JOURNAL
from omnigrpo.infra.journal import Journal
from omnigrpo.infra.services.servers import servers
from omnigrpo.infra.tracking.journals import JournalRelay
from omnigrpo.infra.tracking.run import TrackedRun, tracked_run
from omnigrpo.tasks.builder import Builder, open_builder
from omnigrpo.tasks.following import Listener
from omnigrpo.tasks.plans import Plan

LOG_CHARACTERS = 100_000  # Prefect drops a larger record


class Session:
    def __init__(self, builder: Builder, run: TrackedRun):
        self.run = run
        self.stages: dict[str, str] = {}
        self._builder = builder
        self._relay = JournalRelay(run)

    def build(self, plan: Plan, label: str | None = None) -> Result:
        """Call this in a task. The job's log goes to that task's, and its journal to MLflow."""
        label = label or plan.stage
        relay = partial(self._relay.send, plan.stage)
        result = self._builder.build(plan, label, Listener(_log_to_prefect, relay))
        kept = Journal(result.folder / JOURNAL)
        relay(kept, kept.read_entries()[0])
        self.stages[label] = "reused" if result.reused else "built"
        self.run.set_tag(f"result.{label}", str(result.folder))
        get_run_logger().info("%s %s", self.stages[label].capitalize(), result.folder)
        return result


@contextmanager
def open_session(recipe: Recipe) -> Iterator[Session]:
    """Call this in a flow."""
    tags = {
        "omnigrpo.version": version("omnigrpo"),
        "prefect.flow": flow_run.flow_name,
        "prefect.flow_run_id": flow_run.id,
    }
    with (
        servers("mlflow"),
        open_builder(recipe.cluster) as builder,
        tracked_run(recipe.name, flow_run.name, tags, builder.display.say) as run,
    ):
        get_run_logger().info("MLflow run %s", run.id)
        values = recipe.model_dump(mode="json")
        run.log_params(values)
        run.log_text(yaml.safe_dump(values, sort_keys=False, allow_unicode=True), "recipe.yaml")
        yield Session(builder, run)


def _log_to_prefect(text: str) -> None:
    for start in range(0, len(text), LOG_CHARACTERS):
        get_run_logger().info("%s", text[start : start + LOG_CHARACTERS].rstrip("\n"))
