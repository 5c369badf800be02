"""Follows one RayJob from its queue to its deletion, and reads from its pods why it waits or fails."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

from omnigrpo.core.errors import UserError
from omnigrpo.infra.host.processes import LogTail, exists_on_nfs
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.infra.jobs.runtime import UNFINISHED, Status
from omnigrpo.infra.runtimes.kuberay.api import Api, RefusedError
from omnigrpo.infra.runtimes.kuberay.manifest import FOLDER_ANNOTATION, LOG, KubeObject

POLL_SECONDS = 2
CANCEL_SECONDS = 20
CREATION_SECONDS = 60  # a quota may still count the last stage's pods, and a webhook may be restarting
NEVER_CREATED = re.compile(r"is forbidden: (?!exceeded quota)|is invalid")
QUEUED = ("Suspending", "Suspended")  # by Kueue, before it admits a job and after it preempts one
ENDED = ("Complete", "Failed", "ValidationFailed")


class KubeRayJob:
    def __init__(self, api: Api, job: KubeObject, start_seconds: float | None):
        self.id = job["metadata"]["name"]
        self.image_digest = ""  # as the nodes pulled it
        self._api, self._job, self._start_seconds = api, job, start_seconds
        self._folder = JobFolder(Path(job["metadata"]["annotations"][FOLDER_ANNOTATION]))
        self._log = LogTail(self._folder.path / LOG)
        self._status: Status = "pending"
        self._head = HeadWatch()
        self._next_poll = self._starting_since = self._refused_since = time.monotonic()

    def status(self) -> Status:
        if self._status in UNFINISHED and time.monotonic() >= self._next_poll:
            self._next_poll = time.monotonic() + POLL_SECONDS
            try:
                self._ask()
            except (OSError, RefusedError) as error:  # the job runs on without us
                self._log.remark(f"Kubernetes does not answer for RayJob {self.id}: {error}")
                self._use_outcome_file()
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
            exists_on_nfs(self._log.file)  # so that NFS shows the outcome beside it
        if self._status == "stopped" and self._folder.read_outcome().summary is not None:
            self._status = "succeeded"  # an operator may be set to delete the jobs that end
        if job is None:
            return
        if self._status == "pending":
            self._wait(job)
            return
        self._starting_since = self._refused_since = time.monotonic()
        pods = self._pods(job)
        self.image_digest = self.image_digest or image_digest(pods or [])
        if self._status == "failed":
            status = job["status"]
            self._log.remark(f"RayJob {self.id} failed ({status.get('reason')}): {status.get('message')}")
        if self._status != "running":
            self._api.delete(job)
        elif pods is not None:
            self._check_head(job, pods)

    def _check_head(self, job: KubeObject, pods: list[KubeObject]) -> None:
        cluster = job["status"].get("rayClusterName")
        if not (loss := self._head.loss(cluster, pods)):
            return
        # Pods also go when their job ends or is preempted, which may have happened since it was read.
        now = _current(self._api, job)
        if not now or status_of(now) != "running" or now["spec"].get("suspend"):
            return
        self._api.delete(job)
        self._log.remark(f"The head pod of RayJob {self.id} {loss}. `kubectl get events` may say more.")
        exists_on_nfs(self._log.file)  # so that NFS shows the outcome beside it
        self._status = "failed" if self._folder.read_outcome().summary is None else "succeeded"

    def _wait(self, job: KubeObject) -> None:
        if _phase(job) in QUEUED or job["spec"].get("suspend"):
            self._starting_since = self._refused_since = time.monotonic()
            self._log.remark(f"RayJob {self.id} is suspended, and waits in its queue.")
            return
        unattended = [] if _phase(job) else ["KubeRay's operator has not taken it up"]
        if failure := creation_failure(job):
            self._check_creation(failure)
        else:
            self._refused_since = time.monotonic()
        why = failure or "; ".join(sorted({*unattended, *obstacles(self._pods(job) or [])}))
        self._log.remark(f"RayJob {self.id} is starting{f': {why}' if why else '.'}")
        if self._start_seconds and time.monotonic() - self._starting_since > self._start_seconds:
            head = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"][0]
            raise UserError(
                f"RayJob {self.id}, whose pods each need {head['resources']['requests']}, has not started in "
                f"{self._start_seconds:.0f} s: {why or 'its pods are not ready'}. "
                "Ask for less in the recipe's cluster section, or raise cluster.kuberay.start_seconds."
            )

    def _check_creation(self, failure: str) -> None:
        """Refuse pods that Kubernetes will never create, and those that it has refused for a while."""
        is_lasting = self._start_seconds and time.monotonic() - self._refused_since > CREATION_SECONDS
        if is_lasting or NEVER_CREATED.search(failure):
            raise UserError(
                f"Kubernetes refuses the pods of RayJob {self.id}: {failure.rstrip('.')}. "
                "Change the recipe's cluster.kuberay section, or the namespace's quota or policy."
            )

    def _pods(self, job: KubeObject) -> list[KubeObject] | None:
        """Return the job's pods, or None if we may not list them."""
        with contextlib.suppress(RefusedError):
            return self._api.pods(job)
        return None

    def _use_outcome_file(self) -> None:
        outcome = self._folder.read_outcome()
        if outcome.summary is not None:
            self._status = "succeeded"
        elif outcome.refusal or outcome.paused or outcome.crash:
            self._status = "failed"


class HeadWatch:
    """Notices that a running job's head pod has died, gone or been replaced.

    KubeRay makes a new head and submits the job again, without limit, while the RayJob stays `Running`.
    """

    def __init__(self) -> None:
        self._first_seen: dict[str, tuple[str, int]] = {}  # by cluster: a job that is suspended gets another

    def loss(self, cluster: str, pods: list[KubeObject]) -> str | None:
        """Describe how the head pod was lost, or return None if it was not."""
        heads = [pod for pod in pods if pod["metadata"].get("labels", {}).get("ray.io/node-type") == "head"]
        if not heads:
            return "is gone"
        uid, restarts = self._first_seen.setdefault(cluster, _identity(heads[0]))
        if not (head := next((pod for pod in heads if pod["metadata"]["uid"] == uid), None)):
            return "was replaced"
        causes = "; ".join(_causes_of_death(head))
        if _identity(head) != (uid, restarts) or head["status"].get("phase") in ("Failed", "Succeeded"):
            return f"died ({causes or 'no reason was given'})"
        if head["metadata"].get("deletionTimestamp"):
            return f"was deleted ({causes or 'no reason was given'})"
        return None


def status_of(job: KubeObject) -> Status:
    if job["metadata"].get("deletionTimestamp"):
        return "stopped"
    if _phase(job) not in ENDED:
        return "running" if _phase(job) == "Running" else "pending"
    endings: dict[str, Status] = {"SUCCEEDED": "succeeded", "STOPPED": "stopped"}
    return endings.get(job["status"].get("jobStatus"), "failed")


def remove(api: Api, job: KubeObject, seconds: float) -> bool:
    """Delete a RayJob, and return whether it and its pods were gone within `seconds`."""
    api.delete(job)
    deadline = time.monotonic() + seconds
    while _current(api, job):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.5)
    return True


def creation_failure(job: KubeObject) -> str | None:
    """Return why the operator cannot create the pods, as under a quota or a Pod Security policy."""
    for condition in job.get("status", {}).get("rayClusterStatus", {}).get("conditions", []):
        if (condition["type"], condition["status"]) == ("ReplicaFailure", "True"):
            return " ".join((condition.get("message") or condition["reason"]).split())
    return None


def obstacles(pods: list[KubeObject]) -> Iterator[str]:
    """Yield the scheduler's and the kubelets' messages about pods that have not started."""
    for pod in pods:
        for condition in pod["status"].get("conditions", []):
            if condition["type"] == "PodScheduled" and condition["status"] == "False":
                yield condition.get("message", "a pod fits no node")
        for container in _containers(pod):
            if (waiting := container.get("state", {}).get("waiting", {})).get("message"):
                yield waiting["message"]


def image_digest(pods: list[KubeObject]) -> str:
    ids = [found.get("imageID", "") for pod in pods for found in _ray_containers(pod)]
    return next((id.rpartition("@")[2] for id in ids if "sha256:" in id), "")


def _current(api: Api, job: KubeObject) -> KubeObject | None:
    found = api.get(job["metadata"]["name"])
    return found if found and found["metadata"]["uid"] == job["metadata"]["uid"] else None


def _phase(job: KubeObject) -> str:
    return job.get("status", {}).get("jobDeploymentStatus", "")


def _identity(pod: KubeObject) -> tuple[str, int]:
    return pod["metadata"]["uid"], sum(found.get("restartCount", 0) for found in _ray_containers(pod))


def _causes_of_death(pod: KubeObject) -> Iterator[str]:
    status = pod["status"]
    disruptions = [found for found in status.get("conditions", []) if found["type"] == "DisruptionTarget"]
    for source in (status, *disruptions):
        if source.get("reason"):
            yield f"{source['reason']}: {source.get('message', '')}".strip(": ")
    for container in _ray_containers(pod):
        for state in ("state", "lastState"):
            if ended := container.get(state, {}).get("terminated"):
                yield f"{ended.get('reason', 'Error')}, exit code {ended['exitCode']}"


def _ray_containers(pod: KubeObject) -> list[KubeObject]:
    return [found for found in _containers(pod) if found["name"] == "ray"]


def _containers(pod: KubeObject) -> list[KubeObject]:
    return [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]
