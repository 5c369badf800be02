"""The one MLflow run of a flow run. After it is created, nothing here waits or raises."""

import contextlib
import hashlib
import json
import posixpath
import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException

from omnigrpo.infra.tracking.client import mlflow_client, refusing_errors
from omnigrpo.infra.tracking.outbox import Outbox

LONGEST_NAME = 250
LONGEST_PARAM = 1000  # a hundred of them must fit one request
PATIENCE_SECONDS = {"FINISHED": 120, "FAILED": 30, "KILLED": 10}


def legal_name(name: str) -> str:
    """The name itself where MLflow takes it. Else a hash keeps `pass@1` apart from `pass#1`."""
    legal = re.sub(r"[^\w./ -]", "_", name)
    if posixpath.normpath(legal) != legal or legal.startswith((".", "/")):
        legal = re.sub(r"[./]", "_", legal)
    if legal == name and 0 < len(name) <= LONGEST_NAME:
        return name
    return f"{legal[: LONGEST_NAME - 7]}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


class TrackedRun:
    def __init__(self, experiment: str, name: str, tags: Mapping[str, str], warn: Callable[[str], None]):
        with refusing_errors(f"start a run in the experiment {experiment!r}"):
            self.client = mlflow_client()
            self.experiment_id = _experiment_id(self.client, experiment)
            self.id: str = self.client.create_run(self.experiment_id, tags=tags, run_name=name).info.run_id
        self._warn = warn
        self._outbox = Outbox(lambda: self.client.get_experiment(self.experiment_id), warn)

    def log_params(self, values: Mapping[str, Any]) -> None:
        params = [Param(legal_name(key), _shortened(value)) for key, value in _flattened(values)]
        self._outbox.put(lambda: self.client.log_batch(self.id, params=params))

    def log_metrics(self, steps: Mapping[int, Mapping[str, float]], prefix: str = "") -> None:
        now = int(time.time() * 1000)
        metrics = [
            Metric(legal_name(prefix + name), value, now, step)
            for step, values in steps.items()
            for name, value in values.items()
        ]
        self._outbox.put(lambda: self.client.log_batch(self.id, metrics=metrics))

    def set_tag(self, name: str, value: str) -> None:
        self._outbox.put(lambda: self.client.set_tag(self.id, name, value))

    def log_text(self, text: str, path: str) -> None:
        self._outbox.put(lambda: self.client.log_text(self.id, text, path))

    def log_file(self, file: Path, folder: str) -> None:
        self._outbox.put(lambda: self.client.log_artifact(self.id, str(file), folder))

    def log_table(self, columns: Mapping[str, list[Any]], path: str) -> None:
        self._outbox.put(lambda: self.client.log_table(self.id, dict(columns), path))

    def end(self, status: str) -> None:
        self._outbox.put(lambda: self.client.set_terminated(self.id, status))
        if not self._outbox.flush(PATIENCE_SECONDS[status]):
            self._warn("MLflow stayed down, so its run is incomplete. Running again records everything anew.")


@contextlib.contextmanager
def tracked_run(
    experiment: str, name: str, tags: Mapping[str, str], warn: Callable[[str], None]
) -> Iterator[TrackedRun]:
    run = TrackedRun(experiment, name, tags, warn)
    try:
        yield run
    except BaseException as error:
        # Ctrl-C, SIGTERM and a cancellation in Prefect are not Exceptions.
        run.end("FAILED" if isinstance(error, Exception) else "KILLED")
        raise
    run.end("FINISHED")


def _experiment_id(client: MlflowClient, name: str) -> str:
    if experiment := client.get_experiment_by_name(name):
        return experiment.experiment_id
    try:
        # The kind makes the UI open on runs and charts rather than on traces.
        return client.create_experiment(name, tags={"mlflow.experimentKind": "custom_model_development"})
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
        return client.get_experiment_by_name(name).experiment_id


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _shortened(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= LONGEST_PARAM else text[: LONGEST_PARAM - 1] + "…"
