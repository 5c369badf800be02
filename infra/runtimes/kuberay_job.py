"""One RayJob, from its queue to its deletion."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

from omnigrpo.core.errors import UserError
from omnigrpo.infra.job_folder import JobFolder
from omnigrpo.infra.runtimes.kuberay_api import Api, RefusedError
from omnigrpo.infra.runtimes.kuberay_manifest import FOLDER_ANNOTATION, LOG, Manifest
from omnigrpo.infra.runtimes.programs import GrowingLog, is_there
from omnigrpo.infra.runtimes.runtime import UNFINISHED, Status

POLL_SECONDS = 2
CANCEL_SECONDS = 20
QUEUED = ("Suspending", "Suspended")  # by Kueue, before it admits a job and after it preempts one
ENDED = ("Complete", "Failed", "ValidationFailed")


def status_of(job: Manifest) -> Status:
    if job["metadata"].get("deletionTimestamp"):
        return "stopped"
    if _phase(job) not in ENDED:
        return "running" if _phase(job) == "Running" else "pending"
    endings: dict[str, Status] = {"SUCCEEDED": "succeeded", "STOPPED": "stopped"}
    return endings.get(job["status"].get("jobStatus"), "failed")


def remove(api: Api, job: Manifest, seconds: float) -> bool:
    """Whether it has gone in that time, with its pods."""
    api.delete(job)
    deadline = time.monotonic() + seconds
    while _current(api, job):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.5)
    return True


class KubeRayJob:
    def __init__(self, api: Api, job: Manifest, start_seconds: float | None):
        self.id = job["metadata"]["name"]
        self.image_digest = ""  # as the nodes pulled it
        self._api, self._job, self._start_seconds = api, job, start_seconds
        self._folder = JobFolder(Path(job["metadata"]["annotations"][FOLDER_ANNOTATION]))
        self._log = GrowingLog(self._folder.path / LOG)
        self._status: Status = "pending"
        self._next_poll = self._starting_since = time.monotonic()

    def status(self) -> Status:
        if self._status in UNFINISHED and time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + POLL_SECONDS
            try:
                self._ask()
            except (OSError, RefusedError) as error:  # the job runs on without us
                self._log.remark(f"Kubernetes does not answer for RayJob {self.id}: {error}")
                self._go_by_outcome()
        return self._status

    def read_log(self) -> str:
        return self._log.read()

    def cancel(self) -> None:
        remove(self._api, self._job, CANCEL_SECONDS)
        self._next_poll = 0

    def _ask(self) -> None:
        job = _current(self._api, self._job)
        self._status = status_of(job) if job else "stopped"
        if self._status not in UNFINISHED:
            is_there(self._log.file)  # so that NFS shows the outcome beside it
        if self._status == "stopped" and self._folder.read_outcome().summary is not None:
            self._status = "succeeded"  # an operator may be set to delete the jobs that end
        if job is None:
            return
        if self._status == "pending":
            self._wait(job)
            return
        self._starting_since = time.monotonic()
        self.image_digest = self.image_digest or _image_digest(self._pods(job))
        if self._status == "failed":
            told = job["status"]
            self._log.remark(f"RayJob {self.id} failed ({told.get('reason')}): {told.get('message')}")
        if self._status != "running":
            self._api.delete(job)

    def _wait(self, job: Manifest) -> None:
        if _phase(job) in QUEUED or job["spec"].get("suspend"):
            self._starting_since = time.monotonic()
            self._log.remark(f"RayJob {self.id} is suspended, and waits in its queue.")
            return
        unattended = [] if _phase(job) else ["KubeRay's operator has not taken it up"]
        why = "; ".join(sorted({*unattended, *_obstacles(self._pods(job))}))
        self._log.remark(f"RayJob {self.id} is starting{f': {why}' if why else '.'}")
        if self._start_seconds and time.monotonic() - self._starting_since > self._start_seconds:
            head = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"][0]
            raise UserError(
                f"RayJob {self.id}, whose pods each need {head['resources']['requests']}, has not started in "
                f"{self._start_seconds:.0f} s: {why or 'its pods are not ready'}. "
                "Ask for less in the recipe's cluster section, or raise cluster.kuberay.start_seconds."
            )

    def _pods(self, job: Manifest) -> list[Manifest]:
        with contextlib.suppress(RefusedError):  # they only add detail
            return self._api.pods(job)
        return []

    def _go_by_outcome(self) -> None:
        outcome = self._folder.read_outcome()
        if outcome.summary is not None:
            self._status = "succeeded"
        elif outcome.refusal or outcome.paused or outcome.crash:
            self._status = "failed"


def _current(api: Api, job: Manifest) -> Manifest | None:
    found = api.get(job["metadata"]["name"])
    return found if found and found["metadata"]["uid"] == job["metadata"]["uid"] else None


def _phase(job: Manifest) -> str:
    return job.get("status", {}).get("jobDeploymentStatus", "")


def _obstacles(pods: list[Manifest]) -> Iterator[str]:
    for pod in pods:
        for condition in pod["status"].get("conditions", []):
            if condition["type"] == "PodScheduled" and condition["status"] == "False":
                yield condition.get("message", "a pod fits no node")
        for container in _containers(pod):
            if (waiting := container.get("state", {}).get("waiting", {})).get("message"):
                yield waiting["message"]


def _image_digest(pods: list[Manifest]) -> str:
    ids = [found.get("imageID", "") for pod in pods for found in _containers(pod) if found["name"] == "ray"]
    return next((id.rpartition("@")[2] for id in ids if "sha256:" in id), "")


def _containers(pod: Manifest) -> list[Manifest]:
    return [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]
