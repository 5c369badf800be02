"""Keeps a run's MLflow records on disk, and sends them in order in the background.

The records outlive an outage and the flow itself, and delivering one twice does no harm. On a full disk
they are only kept in memory: that never ends a run.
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
ENDINGS = ("FINISHED", "FAILED", "KILLED")
ATTEMPTS = 3
PAUSE_SECONDS = 1.0

logger = logging.getLogger(__name__)


class MlflowRecord(BaseModel):
    model_config = ConfigDict(frozen=True)

    format_version: int = FORMAT_VERSION
    kind: str
    values: dict[str, Any]
    facts: list[str] = []  # deduplication keys, for what must be logged only once

    def deliver(self, client: MlflowClient, run_id: str) -> None:
        _DELIVERIES[self.kind](client, run_id, **self.values)


class Spool:
    """The folder in which one run's records wait until MLflow has them."""

    def __init__(self, run_id: str):
        self.run_id = run_id
        self._folder = home() / "tracking" / run_id
        self._waiting = self._folder / "waiting"  # there until the run has ended and all was delivered
        self._lock = FileLock(self._folder / "lock", thread_local=False)
        self._facts: set[str] = set()
        self._count = 0
        self._adding = threading.Lock()

    @classmethod
    def unfinished(cls) -> list["Spool"]:
        return [cls(waiting.parent.name) for waiting in sorted(home().glob("tracking/*/waiting"))]

    def claim(self) -> bool:
        """Lock the spool, or return False if another flow has it. The lock ends when its flow dies."""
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
        """The run's final status, or None if it is still running or its flow was killed."""
        with contextlib.suppress(FileNotFoundError):
            if (status := (self._folder / "status").read_text(errors="replace")) in ENDINGS:
                return status
        return None

    def note_status(self, status: str | None) -> None:
        with contextlib.suppress(OSError):
            (self._folder / "status").write_text(status or "")

    def knows(self, fact: str) -> bool:
        return fact in self._facts

    def add(self, record: MlflowRecord) -> Path:
        with self._adding:
            self._facts.update(record.facts)
            self._count += 1
            file = self._waiting / f"{self._count:09}.json"
        with contextlib.suppress(OSError):
            self._waiting.mkdir(exist_ok=True)
            file.write_text(sealed(record.model_dump()))
        return file

    def mark_delivered(self, file: Path, record: MlflowRecord) -> None:
        with contextlib.suppress(OSError):
            if record.facts:
                with (self._folder / "delivered").open("a") as delivered:
                    # The newline also ends a line that was cut short.
                    delivered.write("\n" + sealed({"facts": record.facts}))
            file.unlink()

    def waiting(self) -> Iterator[tuple[Path, MlflowRecord]]:
        for file in sorted(self._waiting.glob("*.json")):
            try:
                values = unsealed(file.read_bytes())
                if values["format_version"] <= FORMAT_VERSION:  # else it waits for a newer omnigrpo
                    yield file, MlflowRecord(**values)
            except (ValueError, KeyError, TypeError):
                logger.warning("Leaving out the MLflow record %s, which is damaged or was cut short", file)
                file.unlink()

    def _delivered(self) -> Iterator[str]:
        with contextlib.suppress(FileNotFoundError):
            for line in (self._folder / "delivered").read_bytes().splitlines():
                with contextlib.suppress(ValueError):
                    # The first release wrote bare lists.
                    yield from json.loads(line) if line.startswith(b"[") else unsealed(line)["facts"]


def claim_lock() -> FileLock:
    """Return the lock to hold while claiming an old run, so that a mere delivery is not seen as its owner."""
    return FileLock(lock_file("tracking"))


class BackgroundSender:
    """Makes calls to MLflow in order on a background thread, and waits through outages."""

    def __init__(self, ping: Callable[[], object], warn: Callable[[str], None]):
        """`ping` must raise while the server is down, which tells an outage from one bad record."""
        self._ping = ping
        self._warn = warn
        self._messages: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._last_contact = time.monotonic()
        self._closed = threading.Event()
        threading.Thread(target=self._send_all, daemon=True).start()

    def put(self, send: Callable[[], object]) -> None:
        self._messages.put(send)

    def flush(self, timeout: float) -> bool:
        """Wait until everything is sent. Return False if nothing got through for `timeout` seconds."""
        done = threading.Event()
        self._last_contact = time.monotonic()
        self.put(done.set)
        while not done.wait(0.1):
            if time.monotonic() - self._last_contact > timeout:
                return False
        return True

    def close(self) -> None:
        """Stop sending. What is left is on disk, for another flow to send."""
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
                self._warn(f"MLflow refused a record, which the next run will try once more: {error}")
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


def _params(client: MlflowClient, run_id: str, params: dict[str, str]) -> None:
    """Log parameters. MLflow refuses to change one, so a resumed run's new value goes into a tag."""
    stored = client.get_run(run_id).data
    client.log_batch(run_id, params=[Param(*pair) for pair in params.items() if pair[0] not in stored.params])
    for name, value in params.items():
        if stored.params.get(name, value) != value or CHANGED_PARAM + name in stored.tags:
            client.set_tag(run_id, CHANGED_PARAM + name, value)


def _metrics(client: MlflowClient, run_id: str, points: list[tuple[str, float, int]], time: int) -> None:
    """Log metrics. The record holds their time, so that MLflow recognises a second delivery."""
    client.log_batch(run_id, metrics=[Metric(name, value, time, step) for name, value, step in points])


def _table(client: MlflowClient, run_id: str, columns: dict[str, list[Any]], path: str) -> None:
    """Log a table, replacing any earlier one. `log_table` would append to an earlier attempt's rows."""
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
