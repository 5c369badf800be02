"""Submits one RayJob for each stage, which KubeRay's operator runs."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from secrets import token_hex

from filelock import FileLock

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.infra.host.home import home, lock_file
from omnigrpo.infra.host.secrets import job_secrets
from omnigrpo.infra.jobs.runtime import UNFINISHED, JobError, JobRequest, Resources, Runtime, with_retries
from omnigrpo.infra.runtimes.kuberay.api import CONFLICT, NOT_FOUND, Api, RefusedError
from omnigrpo.infra.runtimes.kuberay.job import KubeRayJob, remove, status_of
from omnigrpo.infra.runtimes.kuberay.manifest import GPU, LOG, KubeObject, is_mounted, ray_job
from omnigrpo.infra.runtimes.mounts import wants_rdma

CHECK_SECONDS = 4
REMOVAL_SECONDS = 180
NO_IMAGE = "cluster.runtime is kuberay, but no image is named. Set cluster.image."


@contextmanager
def open_kuberay(cluster: ClusterSettings) -> Iterator[Runtime]:
    if not cluster.image:
        raise UserError(NO_IMAGE)
    with closing(Api(cluster.kuberay.namespace)) as api:
        yield KubeRay(cluster, api)


def problems(cluster: ClusterSettings) -> list[str]:
    """Return what Kubernetes objects to in a dry run of training's RayJob, which stores nothing."""
    found = [] if cluster.image else [NO_IMAGE]
    needs = Resources(cluster.nodes, cluster.gpus_per_node)
    request = JobRequest(f"omnigrpo-plan-{token_hex(4)}", "omnigrpo.pipelines.train", home(), resources=needs)
    try:
        with closing(Api(cluster.kuberay.namespace, CHECK_SECONDS)) as api, _explained(api):
            api.create(ray_job(cluster, request, cluster.kuberay.secrets), dry_run=True)
    except (UserError, JobError) as error:
        found.append(str(error))
    return found


def offered_rdma(cluster: ClusterSettings, api: Api) -> dict[str, int]:
    """Return one of each `rdma/` resource that all GPU nodes offer, or none if we may not list nodes."""
    try:
        nodes = api.nodes(cluster.kuberay.node_selector)
    except RefusedError:
        return {}
    amounts = [node["status"].get("allocatable", {}) for node in nodes]
    offers = [{name for name, amount in own.items() if amount != "0"} for own in amounts]
    common = set.intersection(*[own for own in offers if GPU in own] or [set()])
    return {name: 1 for name in sorted(common) if name.startswith("rdma/")}


class KubeRay:
    def __init__(self, cluster: ClusterSettings, api: Api):
        self._cluster, self._api = cluster, api
        self._latest: KubeRayJob | None = None

    def provenance(self) -> dict[str, str]:
        image = str(self._cluster.image)
        digest = image.partition("@")[2] or (self._latest.image_digest if self._latest else "")
        return {"image": image} | ({"image_digest": digest} if digest else {})

    def submit(self, request: JobRequest) -> KubeRayJob:
        if not is_mounted(request.folder, self._cluster.kuberay):
            raise UserError(f"The pods cannot see {request.folder}. Add it to cluster.kuberay.volumes.")
        with FileLock(lock_file(request.key)), _explained(self._api):
            if earlier := with_retries(self._api.get)(request.key):
                if status_of(earlier) in UNFINISHED:
                    return self._follow(earlier)
                if not remove(self._api, earlier, REMOVAL_SECONDS):
                    raise JobError(
                        f"The earlier RayJob {request.key} cannot be deleted. Is its operator running?"
                    )
            (request.folder / LOG).unlink(missing_ok=True)
            return self._follow(self._create(request))

    def attach(self, key: str) -> KubeRayJob | None:
        with _explained(self._api):
            job = with_retries(self._api.get)(key)
        return self._follow(job) if job and status_of(job) in UNFINISHED else None

    def _follow(self, job: KubeObject) -> KubeRayJob:
        self._latest = KubeRayJob(self._api, job, self._cluster.kuberay.start_seconds)
        return self._latest

    def _create(self, request: JobRequest) -> KubeObject:
        cluster, named = self._cluster, self._cluster.kuberay.secrets
        if wants_rdma(cluster, request.resources) and not cluster.kuberay.rdma:
            cluster = changed(cluster, {"kuberay.rdma": with_retries(offered_rdma)(cluster, self._api)})
        values, own = {} if named else job_secrets(), f"{request.key}-{token_hex(3)}"
        try:
            job = with_retries(self._api.create)(ray_job(cluster, request, [own] if values else named))
        except RefusedError as error:
            # Our own first try arrived, though its answer did not.
            if error.status != CONFLICT or not (arrived := self._api.get(request.key)):
                raise
            job = arrived
        try:
            if values:  # the Secret needs the job as its owner; the pods wait for it
                self._api.create_secret(own, values, owner=job)
        except BaseException:
            self._api.delete(job)
            raise
        return job


@contextmanager
def _explained(api: Api) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        remedies = {
            401: "Log in again.",
            403: "Grant the role in docs/clusters.md#kubernetes.",
            NOT_FOUND: "Install KubeRay 1.6 or later, and check cluster.kuberay.namespace.",
        }
        remedy = remedies.get(error.status, "Correct the recipe's cluster.kuberay section.")
        raise UserError(
            f"Kubernetes refuses a RayJob in the namespace {api.namespace}: {error}. {remedy}"
        ) from None
    except OSError as error:
        raise JobError(f"Cannot reach Kubernetes at {api.host}: {error}. Check KUBECONFIG.") from None
