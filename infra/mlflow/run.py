"""Logs a flow run, or a resumed training, to one MLflow run. Logging never blocks or raises."""

import base64
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from omnigrpo.core.errors import UserError
from omnigrpo.infra.host.secrets import redacted, without_login
from omnigrpo.infra.jobs.journal import Journal, JournalEntry
from omnigrpo.infra.jobs.runtime import JobPausedError, JobStoppedError
from omnigrpo.infra.mlflow.client import flattened, legal_name, mlflow_client, refusing_errors, shortened
from omnigrpo.infra.mlflow.durable_queue import BackgroundSender, MlflowRecord, Spool
from omnigrpo.infra.mlflow.resuming import (
    ENDING_TAG,
    Training,
    close_abandoned_runs,
    ending_records,
    step_fact,
)

FLUSH_SECONDS = {"FINISHED": 30, "FAILED": 10, "KILLED": 5}  # a cancelled flow has 30 s in all
STYLE = (
    "body{font:14px system-ui;margin:1em;background:#fff;color:#111}img{max-width:280px;margin-right:.5em}"
    "td,p{white-space:pre-wrap;overflow-wrap:anywhere}td{border-top:1px solid #ddd;padding:.2em 1em .2em 0}"
    "th{text-align:left;padding-right:1em}"
)

type Point = tuple[str, float, int]  # name, value, step


class TrackedRun:
    def __init__(self, client: MlflowClient, experiment_id: str, spool: Spool, warn: Callable[[str], None]):
        self.client, self.experiment_id, self.id = client, experiment_id, spool.run_id
        self.paused: str | None = None  # the reason, if the flow handled a pause and ended normally
        self._spool, self._warn = spool, warn
        self._sender = BackgroundSender(lambda: client.get_experiment(experiment_id), warn)
        self._sender.put(lambda: close_abandoned_runs(client, warn))
        for file, record in spool.waiting():
            self._queue(file, record)

    @property
    def url(self) -> str:
        """The run's page. The query keeps the UI from opening with its menus for traces."""
        server = without_login(self.client.tracking_uri).rstrip("/")
        return f"{server}/#/experiments/{self.experiment_id}/runs/{self.id}?workflowType=machine_learning"

    def log_params(self, values: Mapping[str, Any]) -> None:
        self._add("params", params={legal_name(key): shortened(value) for key, value in flattened(values)})

    def log_metrics(self, steps: Mapping[int, Mapping[str, float]], prefix: str = "") -> None:
        """Log metrics by step, leaving out the points that the run already has."""
        points = _points(steps, prefix)
        self._add_points({f"{step} {name} = {value}": (name, value, step) for name, value, step in points})

    def log_curves(self, steps: Mapping[int, Mapping[str, float]], stage: str = "train") -> None:
        """Log a job's metrics. MLflow cannot replace a point, so a repeated step keeps its first values."""
        points = {f"{step} {name}": (name, value, step) for name, value, step in _points(steps, "")}
        self._add_points(points, [step_fact(step, stage) for step in steps])

    def set_tag(self, name: str, value: str) -> None:
        self._add("tag", name=name, value=redacted(value))

    def log_text(self, text: str, path: str) -> None:
        self._add("text", text=redacted(text), path=path)

    def log_text_once(self, write: Callable[[], str], path: str) -> None:
        if not self._spool.knows(path):
            self._add("text", [path], text=redacted(write()), path=path)

    def log_file(self, file: Path, folder: str) -> None:
        self._add("file", file=str(file.absolute()), folder=folder)

    def log_table(self, columns: Mapping[str, list[Any]], path: str) -> None:
        self._add("table", columns=dict(columns), path=path)

    def reopen(self, tags: Mapping[str, str]) -> None:
        self._spool.note_status(None)
        self._add("reopen")
        for name, value in {**tags, ENDING_TAG: "Resumed."}.items():
            self.set_tag(name, value)

    def end(self, status: str, reason: str) -> None:
        for record in ending_records(status, shortened(reason)):
            self._queue(self._spool.add(record), record)
        self._spool.note_status(status)
        try:
            if not self._sender.flush(FLUSH_SECONDS[status]):
                self._warn("MLflow is still down. This run's records are kept, and the next run sends them.")
        finally:
            self._sender.close()
            self._spool.release()

    def _add_points(self, by_fact: Mapping[str, Point], more_facts: Sequence[str] = ()) -> None:
        if new := {fact: point for fact, point in by_fact.items() if not self._spool.knows(fact)}:
            self._add("metrics", [*new, *more_facts], points=list(new.values()), time=int(time.time() * 1000))

    def _add(self, kind: str, facts: Sequence[str] = (), **values: Any) -> None:
        record = MlflowRecord(kind=kind, values=values, facts=list(facts))
        self._queue(self._spool.add(record), record)

    def _queue(self, file: Path, record: MlflowRecord) -> None:
        def send() -> None:
            record.deliver(self.client, self.id)
            self._spool.mark_delivered(file, record)

        self._sender.put(send)


@contextlib.contextmanager
def tracked_run(
    experiment: str,
    name: str,
    tags: Mapping[str, str],
    warn: Callable[[str], None],
    training: Training | None = None,
) -> Iterator[TrackedRun]:
    run = _open(experiment, name, tags, warn, training)
    try:
        yield run
    except BaseException as error:
        # Ctrl-C, SIGTERM and a cancellation in Prefect are not Exceptions.
        if not isinstance(error, Exception):
            run.end("KILLED", "Stopped.")
        else:
            run.end("KILLED" if isinstance(error, JobStoppedError | JobPausedError) else "FAILED", str(error))
        raise
    run.end(*(("KILLED", run.paused) if run.paused else ("FINISHED", "Finished.")))


def relay(run: TrackedRun, stage: str, journal: Journal, entries: list[JournalEntry]) -> None:
    """Log a journal's entries to the run. Each step is sent once, however often it is read again."""
    steps: dict[int, dict[str, float]] = defaultdict(dict)
    for entry in entries:
        for name, value in entry.get("metrics", {}).items():
            has_own_section = "/" in name and stage != "sft"  # whose `seconds/step` would overwrite GRPO's
            steps[entry["step"]][name if has_own_section else f"{stage}/{name}"] = value
    run.log_curves(steps, stage)
    for entry in entries:
        if "samples" in entry:
            page = partial(samples_page, entry, journal.folder)
            run.log_text_once(page, f"samples/step-{entry['step']:05}.html")


def samples_page(entry: JournalEntry, images: Path) -> str:
    head = f'<!doctype html><meta charset="utf-8"><style>{STYLE}</style><h2>Step {entry["step"]}</h2>'
    return head + "".join(_group(sample, images) for sample in entry["samples"])


def _open(
    experiment: str,
    name: str,
    tags: Mapping[str, str],
    warn: Callable[[str], None],
    training: Training | None,
) -> TrackedRun:
    """Resume the training's run, or create a new one. Only creating needs the server to answer."""
    with refusing_errors(f"start a run in the experiment {experiment!r}"):
        client = mlflow_client()
        if training and (claimed := training.claim_run(client, experiment)):
            run = TrackedRun(client, *claimed, warn)
            run.reopen(tags)
            return run
        experiment_id = _experiment_id(client, experiment)
        spool = Spool(client.create_run(experiment_id, tags=tags, run_name=name).info.run_id)
    spool.claim()
    if training:
        training.note_run(experiment, experiment_id, spool.run_id)
    return TrackedRun(client, experiment_id, spool, warn)


def _experiment_id(client: MlflowClient, name: str) -> str:
    if experiment := client.get_experiment_by_name(name):
        if experiment.lifecycle_stage == "deleted":
            raise UserError(
                f"The MLflow experiment {name} was deleted, and MLflow keeps its name taken. Restore it with "
                f"`mlflow experiments restore --experiment-id {experiment.experiment_id}`, with "
                "MLFLOW_TRACKING_URI set to your server or to the address that `omnigrpo up` prints. "
                "Or give the recipe another name, which starts with no champion."
            )
        return experiment.experiment_id
    try:
        # The kind makes the UI open on runs and charts rather than on traces.
        return client.create_experiment(name, tags={"mlflow.experimentKind": "custom_model_development"})
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
        return client.get_experiment_by_name(name).experiment_id


def _points(steps: Mapping[int, Mapping[str, float]], prefix: str) -> Iterator[Point]:
    for step, values in steps.items():
        for name, value in values.items():
            yield legal_name(prefix + name), float(value), step


def _group(sample: dict[str, Any], images: Path) -> str:
    pictures = "".join(
        f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(image).decode()}">'
        for image in map(Journal(images).read_image, sample["images"])
        if image
    )
    rows = "".join(
        f"<tr><td>{reward:.2f}</td><td>{escape(response)}</td></tr>"
        for reward, response in zip(sample["rewards"], sample["responses"], strict=True)
    )
    return (
        f"<h3>{escape(sample['id'])}</h3>{pictures}<p>{escape(sample['question'])}</p>"
        f"<p><b>Answer:</b> {escape(sample['answer'])}</p>"
        f"<table><tr><th>Reward</th><th>Response</th></tr>{rows}</table>"
    )
