"""Keeps a run's MLflow records on disk, and sends them in order in the background, through outages.

Delivering a record twice does no harm.

So they outlive an outage, and the flow itself. A full disk costs only that: it never ends a run.
"""

import contextlib
import json
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.utils.mlflow_tags import MLFLOW_LOGGED_ARTIFACTS
from pydantic import BaseModel, ConfigDict

from omnigrpo.core.results.manifest import sealed, unsealed
from omnigrpo.infra.host.home import home, in_this_home, lock_file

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


ENDINGS = ("FINISHED", "FAILED", "KILLED")

logger = logging.getLogger(__name__)


class Spool:
    def __init__(self, run_id: str):
        self.run_id = run_id
        self._folder = home() / "tracking" / run_id
        self._waiting = self._folder / "waiting"  # there until the run has ended and all was delivered
        self._lock = FileLock(self._folder / "lock", thread_local=False)
        self._facts: set[str] = set()
        self._count = 0
        self._adding = threading.Lock()

    @classmethod
    def unsettled(cls) -> list["Spool"]:
        return [cls(waiting.parent.name) for waiting in sorted(home().glob("tracking/*/waiting"))]

    def claim(self) -> bool:
        """False while another flow has this run. The kernel ends a claim, however its flow dies."""
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            return False
        self._facts = {*self._delivered(), *(fact for _, record in self.waiting() for fact in record.facts)}
        self._count = max((int(file.stem) for file in self._waiting.glob("*.json")), default=0)
        return True

    def release(self) -> None:
        if self.status:
            with contextlib.suppress(OSError):  # not empty
                self._waiting.rmdir()
        self._lock.release()

    @property
    def status(self) -> str | None:
        """How the run ended. None while it goes on, and if its flow was killed."""
        with contextlib.suppress(FileNotFoundError):
            if (status := (self._folder / "status").read_text(errors="replace")) in ENDINGS:
                return status
        return None

    def note_status(self, status: str | None) -> None:
        with contextlib.suppress(OSError):
            (self._folder / "status").write_text(status or "")

    def knows(self, fact: str) -> bool:
        return fact in self._facts

    def add(self, record: Record) -> Path:
        with self._adding:
            self._facts.update(record.facts)
            self._count += 1
            file = self._waiting / f"{self._count:09}.json"
        with contextlib.suppress(OSError):
            self._waiting.mkdir(exist_ok=True)
            file.write_text(sealed(record.model_dump()))
        return file

    def settle(self, file: Path, record: Record) -> None:
        with contextlib.suppress(OSError):
            if record.facts:
                with (self._folder / "delivered").open("a") as delivered:
                    # The newline also ends a line that was cut short.
                    delivered.write("\n" + sealed({"facts": record.facts}))
            file.unlink()

    def waiting(self) -> Iterator[tuple[Path, Record]]:
        for file in sorted(self._waiting.glob("*.json")):
            try:
                values = unsealed(file.read_bytes())
                if values["format_version"] <= FORMAT_VERSION:  # else it waits for a newer omnigrpo
                    yield file, Record(**values)
            except (ValueError, KeyError, TypeError):
                logger.warning("Leaving out the MLflow record %s, which is damaged or was cut short", file)
                file.unlink()

    def _delivered(self) -> Iterator[str]:
        with contextlib.suppress(FileNotFoundError):
            for line in (self._folder / "delivered").read_bytes().splitlines():
                with contextlib.suppress(ValueError):
                    # The first release wrote bare lists.
                    yield from json.loads(line) if line.startswith(b"[") else unsealed(line)["facts"]


def handover() -> FileLock:
    """Held to claim an old run, so that a flow that only delivers its records is not taken for its owner."""
    return FileLock(lock_file("tracking"))


ATTEMPTS = 3
PAUSE_SECONDS = 1.0


class Outbox:
    def __init__(self, ping: Callable[[], object], warn: Callable[[str], None]):
        """`ping` raises while the server is down. That tells an outage from one bad message."""
        self._ping = ping
        self._warn = warn
        self._messages: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._last_contact = time.monotonic()
        self._closed = threading.Event()
        threading.Thread(target=self._send_all, daemon=True).start()

    def put(self, send: Callable[[], object]) -> None:
        self._messages.put(send)

    def flush(self, patience: float) -> bool:
        """Wait until everything is sent. False if nothing got through for `patience` seconds."""
        done = threading.Event()
        self._last_contact = time.monotonic()
        self.put(done.set)
        while not done.wait(0.1):
            if time.monotonic() - self._last_contact > patience:
                return False
        return True

    def close(self) -> None:
        """Send no more. What is left is on disk, for another flow to send."""
        self._closed.set()
        self.put(lambda: None)

    def _send_all(self) -> None:
        while not self._closed.is_set():
            self._send(self._messages.get())
            self._last_contact = time.monotonic()

    def _send(self, send: Callable[[], object]) -> None:
        failures = 0
        while not self._closed.is_set() and (error := _attempt(send)) is not None:
            if _attempt(self._ping) is not None:
                self._await_server()
            elif (failures := failures + 1) == ATTEMPTS:
                self._warn(f"MLflow refused a record, which the next run offers once more: {error}")
                return

    def _await_server(self) -> None:
        self._warn("MLflow does not answer. The run goes on, and its records follow when MLflow is back.")
        while _attempt(self._ping) is not None and not self._closed.wait(PAUSE_SECONDS):
            pass


def _attempt(action: Callable[[], object]) -> Exception | None:
    try:
        action()
    except Exception as error:  # whatever tracking raises, it must not end a run
        return error
    return None
