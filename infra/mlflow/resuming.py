"""Handles the MLflow runs of earlier flows: resumes a training's run, and closes those cut off."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from omnigrpo.core.results.manifest import digest, sealed, unsealed
from omnigrpo.infra.mlflow.durable_queue import FORMAT_VERSION, MlflowRecord, Spool, claim_lock

ENDING_TAG = "omnigrpo.ending"
PUBLISHED_TAG = "published_uri"


def step_fact(step: int, stage: str = "train") -> str:
    """Name a logged step. The warm-up counts its steps apart from GRPO's, which share its run."""
    return f"sft step {step}" if stage == "sft" else f"step {step}"


@dataclass(frozen=True)
class Training:
    folder: Path  # of its checkpoints; if they are deleted, training restarts in a new run
    steps: int
    stage: str = "train"

    def note_run(self, experiment: str, experiment_id: str, run_id: str) -> None:
        noted = {"format_version": FORMAT_VERSION, "experiment_id": experiment_id, "run_id": run_id}
        self.folder.mkdir(parents=True, exist_ok=True)
        self._note(experiment).write_text(sealed(noted))

    def claim_run(self, client: MlflowClient, experiment: str) -> tuple[str, Spool] | None:
        """Return the experiment id and claimed spool of the run to continue, if no flow has that run."""
        try:
            noted = unsealed(self._note(experiment).read_bytes())
            experiment_id, spool = noted["experiment_id"], Spool(noted["run_id"])
        except (FileNotFoundError, ValueError, KeyError):
            return None
        with claim_lock():
            if not spool.claim():
                return None
        if not self._continues(client, spool) or _is_gone(client, spool.run_id):
            spool.release()
            return None
        return experiment_id, spool

    def _continues(self, client: MlflowClient, spool: Spool) -> bool:
        if self.stage == "sft" and spool.knows(step_fact(1)):
            return False  # its GRPO curves are of a model that an earlier state of this warm-up led to
        if spool.knows(step_fact(self.steps + 1, self.stage)):
            return False
        if spool.knows(step_fact(self.steps, self.stage)):
            return spool.status != "FINISHED"  # a finished run would only be repeated
        # More steps make another model, whose scores and decision would replace those of the run's version.
        return not _has_published(client, spool)

    def _note(self, experiment: str) -> Path:
        return self.folder / f"mlflow-{digest(experiment)}.json"


def close_abandoned_runs(client: MlflowClient, warn: Callable[[str], None]) -> None:
    """Deliver the records that ended flows left behind, and mark the runs of killed flows."""
    for spool in Spool.unfinished():
        with claim_lock():
            if not spool.claim():
                continue
            try:
                if not _is_gone(client, spool.run_id):  # it may belong to another server
                    _close_run(client, spool, warn)
            finally:
                spool.release()


def ending_records(status: str, reason: str) -> list[MlflowRecord]:
    return [
        MlflowRecord(kind="tag", values={"name": ENDING_TAG, "value": reason}),
        MlflowRecord(kind="end", values={"status": status, "time": int(time.time() * 1000)}),
    ]


def _close_run(client: MlflowClient, spool: Spool, warn: Callable[[str], None]) -> None:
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
        spool.mark_delivered(file, record)


def _has_published(client: MlflowClient, spool: Spool) -> bool:
    """Return whether the run published a model. In an outage, a finished run is assumed to have."""
    if any(record.values.get("name") == PUBLISHED_TAG for _, record in spool.waiting()):
        return True
    try:
        return PUBLISHED_TAG in client.get_run(spool.run_id).data.tags
    except MlflowException:
        return spool.status == "FINISHED"


def _is_gone(client: MlflowClient, run_id: str) -> bool:
    """Return whether the run was deleted. In an outage, it is assumed to exist."""
    try:
        return bool(client.get_run(run_id).info.lifecycle_stage == "deleted")
    except MlflowException as error:
        return bool(error.error_code == "RESOURCE_DOES_NOT_EXIST")
