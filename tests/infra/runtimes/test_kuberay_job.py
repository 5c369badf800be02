"""Following a RayJob whose pods die or are refused, on a stand-in for the API server."""

import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.infra.jobs.folder import JobFolder, Outcome
from omnigrpo.infra.jobs.runtime import JobRequest
from omnigrpo.infra.runtimes.kuberay import job as kuberay_job
from omnigrpo.infra.runtimes.kuberay.runtime import open_kuberay
from tests.support.kubernetes_api import kubernetes_api

OUT_OF_MEMORY = {"terminated": {"reason": "OOMKilled", "exitCode": 137}}
DRAINED = {"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}
QUOTA = 'pods "head" is forbidden: exceeded quota: gpus, requested: requests.nvidia.com/gpu=8'
POLICY = 'pods "head" is forbidden: violates PodSecurity "restricted:latest": unrestricted capabilities'


@pytest.fixture
def api(tmp_path, monkeypatch):
    monkeypatch.setattr(kuberay_job, "POLL_SECONDS", 0)
    with kubernetes_api(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def job(api, tmp_path):
    volumes = {str(tmp_path): {"hostPath": {"path": str(tmp_path)}}}
    with open_kuberay(ClusterSettings(image="image", kuberay={"volumes": volumes})) as runtime:
        yield runtime.submit(JobRequest("stage", "module", tmp_path))


@pytest.fixture
def running(api, job):
    set_status(api, "Running")
    api.pods = [pod("worker", "worker"), pod()]
    assert job.status() == "running"
    return job


def set_status(api, phase, cluster="first", **more):
    api.job["status"] = {"jobDeploymentStatus": phase, "rayClusterName": cluster, **more}


def refuse_pods(api, message, status="True"):
    failure = {
        "type": "ReplicaFailure",
        "status": status,
        "reason": "FailedCreateHeadPod",
        "message": message,
    }
    set_status(api, "Initializing", rayClusterStatus={"conditions": [failure]})


def pod(uid="head", role="head", container=(), metadata=(), **status):
    return {
        "metadata": {"uid": uid, "labels": {"ray.io/node-type": role}, **dict(metadata)},
        "status": {"phase": "Running", "containerStatuses": [{"name": "ray", **dict(container)}], **status},
    }


@pytest.mark.parametrize(
    ("heads", "reason"),
    [
        ([], "is gone"),
        ([pod("another")], "was replaced"),
        ([pod(phase="Failed", container={"state": OUT_OF_MEMORY})], "died (OOMKilled, exit code 137)"),
        ([pod(container={"restartCount": 1, "lastState": OUT_OF_MEMORY})], "died (OOMKilled"),
        ([pod(phase="Failed", reason="Evicted", message="Low on disk")], "died (Evicted: Low on disk)"),
        ([pod(metadata={"deletionTimestamp": "now"}, conditions=[DRAINED])], "was deleted (EvictionBy"),
    ],
)
def test_a_lost_head_fails_the_job_with_its_reason_before_kuberay_submits_it_again(
    api, running, heads, reason
):
    api.pods = [pod("worker", "worker"), *heads]
    assert (running.status(), api.job) == ("failed", None)
    assert f"The head pod of RayJob stage {reason}" in running.read_log()


def test_a_head_that_is_lost_after_the_stage_finished_costs_nothing(api, running, tmp_path):
    JobFolder(tmp_path).write_outcome(Outcome(summary={}))
    api.pods = []
    assert running.status() == "succeeded"


def test_a_preempted_job_goes_on_with_a_new_head(api, running):
    api.pods = lambda: set_status(api, "Suspending") or []  # between the two requests of one poll
    assert [running.status(), running.status()] == ["running", "pending"]
    set_status(api, "Running", cluster="second")
    api.pods = [pod("another")]
    assert running.status() == "running"


def test_pods_that_may_not_be_listed_are_not_taken_for_lost(api, running):
    api.pods = None
    assert running.status() == "running"


def test_pods_that_a_policy_forbids_are_refused_at_once(api, job):
    refuse_pods(api, POLICY, status="False")
    assert job.status() == "pending"
    refuse_pods(api, POLICY)
    with pytest.raises(UserError, match="violates PodSecurity"):
        job.status()


def test_a_full_quota_is_reported_at_once_and_refused_if_it_lasts(api, job, monkeypatch):
    refuse_pods(api, QUOTA)
    assert (job.status(), QUOTA in job.read_log()) == ("pending", True)
    monkeypatch.setattr(kuberay_job, "CREATION_SECONDS", 0)
    with pytest.raises(UserError, match="exceeded quota: gpus"):
        job.status()
