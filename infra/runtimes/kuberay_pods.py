"""Reads what Kubernetes says of a RayJob's pods: why they do not start, and whether the head was lost."""

from collections.abc import Iterator

from omnigrpo.infra.runtimes.kuberay_manifest import Manifest


class HeadWatch:
    """Notices that a running job's head pod has died, gone or been replaced.

    KubeRay makes a new head and submits the job again, without limit, while the RayJob stays `Running`.
    """

    def __init__(self) -> None:
        self._first_seen: dict[str, tuple[str, int]] = {}  # by cluster: a job that is suspended gets another

    def loss(self, cluster: str, pods: list[Manifest]) -> str | None:
        """What has happened to the head, if anything."""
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


def creation_failure(job: Manifest) -> str | None:
    """Why the operator cannot create the pods, as under a quota or a Pod Security policy."""
    for condition in job.get("status", {}).get("rayClusterStatus", {}).get("conditions", []):
        if (condition["type"], condition["status"]) == ("ReplicaFailure", "True"):
            return " ".join((condition.get("message") or condition["reason"]).split())
    return None


def obstacles(pods: list[Manifest]) -> Iterator[str]:
    """What the scheduler and the kubelets say of pods that have not started."""
    for pod in pods:
        for condition in pod["status"].get("conditions", []):
            if condition["type"] == "PodScheduled" and condition["status"] == "False":
                yield condition.get("message", "a pod fits no node")
        for container in _containers(pod):
            if (waiting := container.get("state", {}).get("waiting", {})).get("message"):
                yield waiting["message"]


def image_digest(pods: list[Manifest]) -> str:
    ids = [found.get("imageID", "") for pod in pods for found in _ray_containers(pod)]
    return next((id.rpartition("@")[2] for id in ids if "sha256:" in id), "")


def _identity(pod: Manifest) -> tuple[str, int]:
    return pod["metadata"]["uid"], sum(found.get("restartCount", 0) for found in _ray_containers(pod))


def _causes_of_death(pod: Manifest) -> Iterator[str]:
    status = pod["status"]
    disruptions = [found for found in status.get("conditions", []) if found["type"] == "DisruptionTarget"]
    for told in (status, *disruptions):
        if told.get("reason"):
            yield f"{told['reason']}: {told.get('message', '')}".strip(": ")
    for container in _ray_containers(pod):
        for state in ("state", "lastState"):
            if ended := container.get(state, {}).get("terminated"):
                yield f"{ended.get('reason', 'Error')}, exit code {ended['exitCode']}"


def _ray_containers(pod: Manifest) -> list[Manifest]:
    return [found for found in _containers(pod) if found["name"] == "ray"]


def _containers(pod: Manifest) -> list[Manifest]:
    return [*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])]
