"""Runs that earlier flows left: the one that a training goes on in, and those that were cut off."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from omnigrpo.core.results.manifest import digest, sealed, unsealed
from omnigrpo.infra.mlflow.durable_queue import FORMAT_VERSION, Record, Spool, handover

ENDING_TAG = "omnigrpo.ending"
PUBLISHED_TAG = "published_uri"


def step_fact(step: int) -> str:
    return f"step {step}"


@dataclass(frozen=True)
class Training:
    folder: Path  # of its checkpoints: without them it starts again, and so in a new run
    steps: int

    def note_run(self, experiment: str, experiment_id: str, run_id: str) -> None:
        noted = {"format_version": FORMAT_VERSION, "experiment_id": experiment_id, "run_id": run_id}
        self.folder.mkdir(parents=True, exist_ok=True)
        self._note(experiment).write_text(sealed(noted))

    def claim_run(self, client: MlflowClient, experiment: str) -> tuple[str, Spool] | None:
        """The experiment's id and the run, if this training continues one that no living flow has."""
        try:
            noted = unsealed(self._note(experiment).read_bytes())
            experiment_id, spool = noted["experiment_id"], Spool(noted["run_id"])
        except (FileNotFoundError, ValueError, KeyError):
            return None
        with handover():
            if not spool.claim():
                return None
        if not self._continues(client, spool) or _is_gone(client, spool.run_id):
            spool.release()
            return None
        return experiment_id, spool

    def _continues(self, client: MlflowClient, spool: Spool) -> bool:
        if spool.knows(step_fact(self.steps + 1)):
            return False
        if spool.knows(step_fact(self.steps)):
            return spool.status != "FINISHED"  # else this only repeats it
        # More steps make another model, whose scores and decision would replace those of the run's version.
        return not _has_published(client, spool)

    def _note(self, experiment: str) -> Path:
        return self.folder / f"mlflow-{digest(experiment)}.json"


def settle_abandoned(client: MlflowClient, warn: Callable[[str], None]) -> None:
    """Deliver what ended flows could not, and mark the runs of killed ones."""
    for spool in Spool.unsettled():
        with handover():
            if not spool.claim():
                continue
            try:
                if not _is_gone(client, spool.run_id):  # it may belong to another server
                    _settle(client, spool, warn)
            finally:
                spool.release()


def ending_records(status: str, reason: str) -> list[Record]:
    return [
        Record(kind="tag", values={"name": ENDING_TAG, "value": reason}),
        Record(kind="end", values={"status": status, "time": int(time.time() * 1000)}),
    ]


def _settle(client: MlflowClient, spool: Spool, warn: Callable[[str], None]) -> None:
    if not spool.status:
        for record in ending_records("KILLED", "Its flow was killed."):
            spool.add(record)
        spool.note_status("KILLED")
    for file, record in spool.waiting():
        try:
            record.deliver(client, spool.run_id)
        except Exception as error:
            client.get_run(spool.run_id)  # raises in an outage, and the record goes on waiting
            warn(f"MLflow refused a record of the earlier run {spool.run_id}, which is left out: {error}")
        spool.settle(file, record)


def _has_published(client: MlflowClient, spool: Spool) -> bool:
    """If the server does not answer, a run that finished is taken to have."""
    if any(record.values.get("name") == PUBLISHED_TAG for _, record in spool.waiting()):
        return True
    try:
        return PUBLISHED_TAG in client.get_run(spool.run_id).data.tags
    except MlflowException:
        return spool.status == "FINISHED"


def _is_gone(client: MlflowClient, run_id: str) -> bool:
    """A server that does not answer is taken to have the run still."""
    try:
        return bool(client.get_run(run_id).info.lifecycle_stage == "deleted")
    except MlflowException as error:
        return bool(error.error_code == "RESOURCE_DOES_NOT_EXIST")
