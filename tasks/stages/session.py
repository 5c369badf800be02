"""Holds what the tasks of one flow run share: its inputs, a stage runner and an MLflow run."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import partial
from importlib.metadata import version
from typing import Any
from uuid import uuid4

import yaml
from prefect import get_run_logger
from prefect.runtime import flow_run
from prefect.utilities.urls import url_for

from omnigrpo.core.publishing.card import as_text
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.results.slot import Result
from omnigrpo.infra.host.code_fingerprint import commit_tags
from omnigrpo.infra.host.home import home
from omnigrpo.infra.host.secrets import load_secret_blocks, redacted, without_login
from omnigrpo.infra.jobs.folder import JOURNAL, JobFolder
from omnigrpo.infra.jobs.journal import Journal, StageProgress
from omnigrpo.infra.jobs.runtime import JobPausedError
from omnigrpo.infra.jobs.specs import Summary
from omnigrpo.infra.mlflow.resuming import Training
from omnigrpo.infra.mlflow.run import TrackedRun, relay, tracked_run
from omnigrpo.infra.services.servers import servers
from omnigrpo.infra.storage.runs import RunRecord, RunRecorder, StageRecord, recording
from omnigrpo.tasks.decorators import cause_of
from omnigrpo.tasks.stages.inputs import Inputs
from omnigrpo.tasks.stages.job_monitor import JobCallbacks
from omnigrpo.tasks.stages.keys import StageJob
from omnigrpo.tasks.stages.prefect_artifacts import FlowRunPage, open_page
from omnigrpo.tasks.stages.runner import StageRunner, open_runner, outcome_of
from omnigrpo.tasks.stages.summary import as_markdown, verdict_of

LOG_CHARACTERS = 100_000  # Prefect drops a larger record
NOTE_CHARACTERS = 5000  # MLflow refuses a longer tag
NAME_TAG, NOTE_TAG = "mlflow.runName", "mlflow.note.content"

type JobWatcher = Callable[[StageJob, JobFolder, float], None]


class Session:
    def __init__(
        self,
        recipe: Recipe,
        inputs: Inputs | None,
        runner: StageRunner,
        page: FlowRunPage,
        recorder: RunRecorder,
        stack: ExitStack,
    ):
        self.recipe = recipe
        self.stages: dict[str, str] = {}  # "built" or "reused", by label
        self._inputs, self._runner, self._page, self._stack = inputs, runner, page, stack
        self._run: TrackedRun | None = None
        self._watchers: list[JobWatcher] = []
        self._checks: list[Callable[[StageJob], None]] = []
        self._recorder, self._name = recorder, recorder.record.name
        url = without_login(url_for("flow-run", flow_run.id) or flow_run.ui_url)
        self._link = f"[Open the flow run in Prefect]({url})"
        self._tags = {
            "omnigrpo.version": version("omnigrpo"),
            "prefect.flow": flow_run.flow_name,
            "prefect.flow_run_id": flow_run.id,
            "prefect.flow_run_name": flow_run.name,
            "prefect.flow_run_url": url,
            NAME_TAG: self._name,
            NOTE_TAG: self._link,
        }

    @property
    def inputs(self) -> Inputs:
        """The recipe's inputs. Unless the caller has pinned them, they are pinned on first use."""
        self._inputs = self._inputs or Inputs.resolve(self.recipe)
        return self._inputs

    @property
    def run(self) -> TrackedRun:
        assert self._run, "start_run has not been called"
        return self._run

    def say(self, text: str) -> None:
        self._runner.display.say(text)

    def start_run(self, training: StageJob | None = None) -> None:
        """Open the MLflow run and record the recipe in it, with its revisions if the inputs are pinned.

        A flow that trains passes that job: a training has one MLflow run, however often it is resumed.
        """
        recipe = self._inputs.portable if self._inputs else self.recipe
        resumed = _training_of(training) if training and training.history else None
        opened = tracked_run(recipe.name, self._name, self._tags, self._runner.display.say, resumed)
        run = self._run = self._stack.enter_context(opened)
        get_run_logger().info("MLflow run %s", run.url)
        self._page.link(run.url)
        self._recorder.record.mlflow_run_id = run.id
        values = recipe.model_dump(mode="json")
        run.log_params(values)
        run.log_text(yaml.safe_dump(values, sort_keys=False, allow_unicode=True), "recipe.yaml")
        for name, value in commit_tags().items():
            run.set_tag(name, value)

    def continue_run_in(self, training: StageJob) -> None:
        """Make this MLflow run that of a further training, so that resuming that one reopens it."""
        _training_of(training).note_run(self.recipe.name, self.run.experiment_id, self.run.id)

    def finish(self, result: Result | None = None, /, **values: Any) -> Summary:
        """Show a flow's results in Prefect and MLflow, and return them as its summary."""
        if result:
            values = result.summary | {"folder": str(result.folder)} | values
        self._page.add_section(details := as_markdown(values))
        self._recorder.record.summary = values
        self.conclude(*verdict_of(values), details)
        ids = {"mlflow_experiment_id": self.run.experiment_id, "mlflow_run_id": self.run.id}
        ids["run_id"] = self._recorder.record.id
        return values | {"stages": self.stages} | ids

    def conclude(self, verdict: str, why: str, details: str = "") -> None:
        """Begin the MLflow run's name with a short verdict, and its description with `why`, a plain text.

        `details` is Markdown. The run's record gets the verdict even if no MLflow run was started.
        """
        record = self._recorder.record
        record.verdict, record.detail = verdict, redacted(why)
        if not self._run:
            return
        if verdict:
            self.run.set_tag(NAME_TAG, f"{verdict}: {self._name}")
        headline = f"**{verdict.capitalize()}.** {as_text(why)[: NOTE_CHARACTERS // 2]}" if why else ""
        note = "\n\n".join(filter(None, [headline, self._link, details]))
        self.run.set_tag(NOTE_TAG, note[:NOTE_CHARACTERS])

    def check_jobs(self, check: Callable[[StageJob], None]) -> None:
        """Call `check(job)` before a job is submitted or attached to. It raises to prevent that."""
        self._checks.append(check)

    def watch_jobs(self, watcher: JobWatcher) -> None:
        """While a job runs, call `watcher(job, job_folder, seconds_running)` about twice a second.

        The seconds leave queueing out, and start from zero with each job, a retry's too.
        """
        self._watchers.append(watcher)

    def build(self, job: StageJob, label: str | None = None) -> Result:
        """Get a job's result, from within a task. Its log goes to Prefect, and its journal to MLflow."""
        label, started = label or job.stage, time.monotonic()
        callbacks = JobCallbacks(
            launching=partial(self._check, job),
            log=_log_to_prefect,
            entries=partial(relay, self.run, job.stage),
            running=partial(self._tell_watchers, job),
            progress=partial(self._show_progress, label),
        )
        places = {"log": job.log_file, "result": job.slot.folder}
        stage = StageRecord(**{name: str(path.relative_to(home())) for name, path in places.items()})
        self._recorder.record.stages[label] = stage
        self._recorder.save()
        try:
            callbacks.progress(StageProgress(note="looking for a stored result"))
            result = self._runner.build(job, label, callbacks)
        except BaseException as error:
            reason = str(error).partition("\n")[0] if isinstance(error, Exception) else ""
            self._page.stage_ended(
                label, outcome_of(error), time.monotonic() - started, reason, succeeded=False
            )
            stage.state = outcome_of(error)
            if isinstance(error, JobPausedError):
                self.run.paused, self._recorder.record.state = reason, stage.state
            raise
        self._record(job, label, result)
        stage.state, stage.progress = self.stages[label], ""
        seconds = time.monotonic() - started
        self._page.stage_ended(label, self.stages[label], seconds, _numbers_of(result), succeeded=True)
        return result

    def _record(self, job: StageJob, label: str, result: Result) -> None:
        kept = Journal(result.folder / JOURNAL)
        relay(self.run, job.stage, kept, kept.read_entries()[0])
        self.stages[label] = "reused" if result.reused else "built"
        self.run.set_tag(f"result.{label}", str(result.folder))
        for name, value in result.summary.get("made_by", {}).items():
            self.run.set_tag(name, value)
        get_run_logger().info("%s %s", self.stages[label].capitalize(), result.folder)

    def _show_progress(self, label: str, progress: StageProgress) -> None:
        self._page.progress(label, progress)
        if (stage := self._recorder.record.stages[label]).progress != str(progress):
            stage.progress = str(progress)
            self._recorder.save()

    def _check(self, job: StageJob) -> None:
        for check in self._checks:
            check(job)

    def _tell_watchers(self, job: StageJob, folder: JobFolder, seconds: float) -> None:
        for watcher in self._watchers:
            watcher(job, folder, seconds)


@contextmanager
def open_session(recipe: Recipe, inputs: Inputs | None = None) -> Iterator[Session]:
    """Open the current flow run's session. Pass the recipe's `inputs` if they are pinned already."""
    load_secret_blocks()
    kind, now = str(flow_run.flow_name).removeprefix("omnigrpo-"), datetime.now().astimezone()
    name = recipe.run_name or f"{kind} {now:%Y-%m-%d %H:%M}"
    values = json.loads(redacted(recipe.model_dump_json()))
    with (
        recording(
            RunRecord(id=uuid4().hex[:8], name=name, flow=kind, started=now, recipe=values)
        ) as recorder,
        servers("mlflow"),
        open_page() as page,
        open_runner(recipe.cluster) as runner,
        ExitStack() as stack,
    ):
        session = Session(recipe, inputs, runner, page, recorder, stack)
        try:
            yield session
        except BaseException as error:
            recorder.record.state = outcome_of(error)
            session.conclude(outcome_of(error), cause_of(error) if isinstance(error, Exception) else "")
            raise
        finally:
            runner.close_runtime()  # the cluster is freed before MLflow is waited for


def _training_of(job: StageJob) -> Training:
    assert job.history
    return Training(job.history, job.steps, job.stage)


def _numbers_of(result: Result) -> str:
    numbers = {name: value for name, value in result.summary.items() if isinstance(value, int | float)}
    return ", ".join(f"{name} {round(value, 4)}" for name, value in numbers.items())


def _log_to_prefect(text: str) -> None:
    for start in range(0, len(text), LOG_CHARACTERS):
        get_run_logger().info("%s", text[start : start + LOG_CHARACTERS].rstrip("\n"))
