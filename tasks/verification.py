"""What the verify flow needs beside the stages: an empty home, the probes, and metrics from MLflow."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self
from uuid import uuid4

from filelock import FileLock, Timeout

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.verification.card import Metrics, Workflow
from omnigrpo.core.verification.judging import CURVES
from omnigrpo.core.verification.record import Curves
from omnigrpo.infra.host.environment import environment
from omnigrpo.infra.host.home import home, lock_file
from omnigrpo.infra.jobs.runtime import Resources
from omnigrpo.infra.jobs.specs import ProbeSpec
from omnigrpo.infra.mlflow.client import mlflow_client, refusing_errors
from omnigrpo.tasks.stages.inputs import Inputs
from omnigrpo.tasks.stages.keys import StageJob, evaluation_gpus, train_job
from omnigrpo.tasks.stages.session import Session
from omnigrpo.tasks.stages.tasks import stage

# The name in MLflow of each metric, by workflow.
_LOGGED_AS: dict[Workflow, dict[str, str]] = {
    "convert": {"tensors": "convert/tensors"},
    "forward_parity": {"logprob_gap": "convert/logprob_gap"},
    "round_trip": {"equal_tensors": "round_trip/equal_tensors"},
    "serve": {"tokens": "serve/tokens", "tmpe": "serve/tmpe"},
    "evaluate": {"accuracy": "model/accuracy", "rows": "model/n"},
}
_OUTLIVES_THE_RUN = ("logs", "locks")


def new_record_file(name: str) -> Path:
    """Name a new record by the time, in a folder that retention never clears."""
    (folder := home() / "verifications" / name).mkdir(parents=True, exist_ok=True)
    return folder / f"{datetime.now(UTC):%Y-%m-%dT%H%M%SZ}.json"


@contextmanager
def empty_home(name: str) -> Iterator[None]:
    """Use an empty OMNIGRPO_HOME, so that no result is reused. The jobs' logs stay until the next run."""
    try:
        held = FileLock(lock_file(f"verify-{name}")).acquire(blocking=False)
    except Timeout:
        raise UserError(f"{name} is being verified already. Wait for that run, or stop it.") from None
    with held:
        shutil.rmtree(parent := home() / "verifying" / name, ignore_errors=True)
        # The name is new because a job is identified by its folder, and an old job may still be running.
        (scratch := parent / uuid4().hex[:8]).mkdir(parents=True)
        try:
            with environment({"OMNIGRPO_HOME": str(scratch)}):
                yield
        finally:
            for folder in scratch.iterdir():
                if folder.name not in _OUTLIVES_THE_RUN:
                    shutil.rmtree(folder, ignore_errors=True)


@stage("probe {name}")
def probe(session: Session, recipe: Recipe, name: str, exported: Path | None = None) -> None:
    gpus = {"device": min(recipe.cluster.gpus_per_node, 1), "serve": evaluation_gpus(recipe)}.get(name, 0)
    fields = {"recipe": recipe, "probe": name, "checkpoint": exported}
    job = StageJob(
        "probe", {"probe": name}, "omnigrpo.pipelines.probe", ProbeSpec, fields, gpus, Resources(1, gpus)
    )
    result = session.build(job, name.replace("_", " "))
    for tag in ("device", "software") if name == "device" else ():
        session.run.set_tag(tag, result.summary[tag])


def remove_last_checkpoint(inputs: Inputs) -> None:
    """Delete a finished training's last checkpoint and its result, so that running it again resumes."""
    job = train_job(inputs)
    assert job.history
    *earlier, last = sorted(job.fields["checkpoints"].glob("step-*"))
    if not earlier:
        raise UserError("There is no checkpoint before the last step. Lower train.checkpoints.every.")
    # The journal goes too, or MLflow would be told the first run's steps again.
    for folder in (last, job.slot.folder, job.history / "journal"):
        shutil.rmtree(folder)


@dataclass(frozen=True)
class LoggedRun:
    """An MLflow run, as read back from the server."""

    id: str
    status: str
    tags: dict[str, str]
    metrics: dict[str, float]

    @classmethod
    def read(cls, run_id: str) -> Self:
        with refusing_errors("read a run"):
            run = mlflow_client().get_run(run_id)
        return cls(run_id, run.info.status, run.data.tags, run.data.metrics)

    def workflow_metrics(self) -> dict[Workflow, Metrics]:
        return {
            workflow: {name: self.metrics[logged] for name, logged in names.items()}
            for workflow, names in _LOGGED_AS.items()
            if all(logged in self.metrics for logged in names.values())
        }

    def curves(self) -> Curves:
        if self.status != "FINISHED":
            raise UserError(f"The MLflow run {self.id} is {self.status}, not FINISHED. Is MLflow still up?")
        with refusing_errors("read a run's curves"):
            client = mlflow_client()
            logged = {
                it: client.get_metric_history(self.id, it if "/" in it else f"train/{it}") for it in CURVES
            }
        return {name: [(point.step, point.value) for point in points] for name, points in logged.items()}

    @property
    def image(self) -> str | None:
        image, digest = self.tags.get("image"), self.tags.get("image_digest")
        return f"{image}@{digest}" if image and digest and "@" not in image else image
