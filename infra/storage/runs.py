"""Keeps a small record of each flow run, so that `status`, `logs` and `compare` need no server."""

import contextlib
import fcntl
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from omnigrpo.core.errors import UserError
from omnigrpo.infra.host.home import home, lock_file
from omnigrpo.infra.storage.in_use_locks import try_lock
from omnigrpo.infra.storage.state_file import StateFile

RUNNING = "running"


class StageRecord(BaseModel):
    state: str = RUNNING
    progress: str = ""
    log: str = ""  # these two are relative to the home, which may move
    result: str = ""


class RunRecord(StateFile):
    id: str = ""
    name: str = ""
    flow: str = ""
    state: str = RUNNING
    verdict: str = ""
    detail: str = ""  # the verdict's reason, or the error
    started: datetime = datetime.min.replace(tzinfo=UTC)
    ended: datetime | None = None
    mlflow_run_id: str | None = None
    stages: dict[str, StageRecord] = {}  # noqa: RUF012
    summary: dict[str, Any] = {}  # noqa: RUF012
    recipe: dict[str, Any] = {}  # noqa: RUF012

    @property
    def recipe_name(self) -> str:
        return str(self.recipe.get("name"))


class RunRecorder:
    """Writes a running flow's record. It never raises: on a full disk, the job's error says more."""

    def __init__(self, record: RunRecord) -> None:
        self.record = record

    def save(self) -> None:
        with contextlib.suppress(OSError):
            (home() / "runs").mkdir(exist_ok=True)
            self.record.write(_file(self.record.id))


@contextlib.contextmanager
def recording(record: RunRecord) -> Iterator[RunRecorder]:
    """Keep the record while the block runs. A lock shows readers that its process is alive."""
    with _lock(record.id) as descriptor:
        try_lock(descriptor)
        (recorder := RunRecorder(record)).save()
        try:
            yield recorder
        finally:
            record.ended = datetime.now(UTC)
            record.state = "finished" if record.state == RUNNING else record.state
            recorder.save()
            lock_file(f"run-{record.id}").unlink(missing_ok=True)


def read_run(run_id: str) -> RunRecord:
    if (record := RunRecord.read(_file(run_id))).ended:
        return record
    with _lock(run_id) as descriptor:
        if not try_lock(descriptor, fcntl.LOCK_SH):
            return record
    if not (record := RunRecord.read(_file(run_id))).ended:  # it may have ended meanwhile
        record.state, record.detail = "killed", "Its process is gone. Run the same command to continue."
        for stage in record.stages.values():
            stage.state = "killed" if stage.state == RUNNING else stage.state
    return record


def all_runs() -> list[RunRecord]:
    """Return every run, the newest first. One whose record cannot be read is listed as damaged."""
    records = []
    for file in home().glob("runs/*.json"):
        try:
            records.append(read_run(file.stem))
        except UserError as error:
            written = datetime.fromtimestamp(file.stat().st_mtime, UTC)
            records.append(RunRecord(id=file.stem, state="damaged", detail=str(error), started=written))
    return sorted(records, key=lambda record: record.started, reverse=True)


def find_run(name: str | None) -> RunRecord:
    """Return the newest run, or the newest with this id, run name, MLflow run id or recipe name."""
    for record in (records := all_runs()):
        if name in (None, record.id, record.name, record.mlflow_run_id, record.recipe_name):
            return record
    if not records:
        raise UserError(
            f"There are no runs in {home()}. Start one with `omnigrpo run`, or set OMNIGRPO_HOME."
        )
    raise UserError(f"There is no run {name!r}. `omnigrpo status` lists them; the newest is {records[0].id}.")


def _file(run_id: str) -> Path:
    return home() / "runs" / f"{run_id}.json"


@contextlib.contextmanager
def _lock(run_id: str) -> Iterator[int]:
    with lock_file(f"run-{run_id}").open("a+") as file:
        yield file.fileno()
