"""What is told to MLflow, as JSON that can wait on disk. Delivering a record twice does no harm."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.utils.mlflow_tags import MLFLOW_LOGGED_ARTIFACTS
from pydantic import BaseModel, ConfigDict

from omnigrpo.infra.home import in_this_home

FORMAT_VERSION = 1
CHANGED_PARAM = "latest."  # begins the tag that holds a parameter's new value


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    kind: str
    values: dict[str, Any]
    facts: list[str] = []  # names for what it tells, where that must be told only once

    def deliver(self, client: MlflowClient, run_id: str) -> None:
        _DELIVERIES[self.kind](client, run_id, **self.values)


def _params(client: MlflowClient, run_id: str, params: dict[str, str]) -> None:
    """MLflow refuses to change a parameter, and a resumed run may have more steps or another layout."""
    stored = client.get_run(run_id).data
    client.log_batch(run_id, params=[Param(*pair) for pair in params.items() if pair[0] not in stored.params])
    for name, value in params.items():
        if stored.params.get(name, value) != value or CHANGED_PARAM + name in stored.tags:
            client.set_tag(run_id, CHANGED_PARAM + name, value)


def _metrics(client: MlflowClient, run_id: str, points: list[tuple[str, float, int]], time: int) -> None:
    """MLflow stores equal points once, which is why the time is part of the record."""
    client.log_batch(run_id, metrics=[Metric(name, value, time, step) for name, value, step in points])


def _table(client: MlflowClient, run_id: str, columns: dict[str, list[Any]], path: str) -> None:
    """`log_table` would append the rows to those of an earlier attempt."""
    rows = list(zip(*columns.values(), strict=True))
    client.log_text(run_id, json.dumps({"columns": list(columns), "data": rows}), path)
    tables = json.loads(client.get_run(run_id).data.tags.get(MLFLOW_LOGGED_ARTIFACTS, "[]"))
    if (table := {"path": path, "type": "table"}) not in tables:
        client.set_tag(run_id, MLFLOW_LOGGED_ARTIFACTS, json.dumps([*tables, table]))


def _file(client: MlflowClient, run_id: str, file: str, folder: str) -> None:
    client.log_artifact(run_id, str(in_this_home(Path(file))), folder)


_DELIVERIES: dict[str, Callable[..., object]] = {
    "params": _params,
    "metrics": _metrics,
    "table": _table,
    "tag": lambda client, run_id, name, value: client.set_tag(run_id, name, value),
    "text": lambda client, run_id, text, path: client.log_text(run_id, text, path),
    "file": _file,
    "reopen": lambda client, run_id: client.update_run(run_id, status="RUNNING"),
    "end": lambda client, run_id, status, time: client.set_terminated(run_id, status, time),
}
