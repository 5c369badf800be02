"""What is refused before a job, and the guards of jobs on an existing cluster."""

import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.infra.jobs.runtime import JobError
from omnigrpo.infra.runtimes import ray_jobs
from omnigrpo.infra.runtimes.choice import open_runtime, ray_address, runtime_problems
from omnigrpo.tasks.stages.job_monitor import JobCallbacks
from omnigrpo.tasks.stages.keys import StageJob
from omnigrpo.tasks.stages.runner import job_request, open_runner
from tests.support.canary import files_holding
from tests.support.scripted_stage import ScriptedSpec


@pytest.fixture
def existing(ray_cluster, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS")
    return ClusterSettings(runtime="ray", address=ray_cluster.jobs_url, wait_seconds=1)


def job_of(tmp_path, module="scripted_stage", gpus=0):
    fields = {"recipe": Recipe(), "control": tmp_path}
    return StageJob("guarded", {"test": str(tmp_path)}, f"tests.support.{module}", ScriptedSpec, fields, gpus)


def build(cluster, stage_job):
    with open_runner(cluster) as runner:
        return runner.build(stage_job, stage_job.stage, JobCallbacks())


def test_a_stray_ray_address_does_not_take_jobs_out_of_their_image(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:1")
    assert ray_address(ClusterSettings()) and not ray_address(ClusterSettings(runtime="container"))


def test_everything_that_containers_lack_here_is_listed(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")
    container = {"mounts": [f"{tmp_path}/absent:ro"]}
    cluster = ClusterSettings(runtime="container", nodes=40, gpus_per_node=8, container=container)
    causes = ["absent, of cluster.container.mounts", "needs 320 GPUs", "Cannot reach the container engine"]
    assert all(cause in problem for cause, problem in zip(causes, runtime_problems(cluster), strict=True))


def test_each_node_needs_an_engine(tmp_path):
    cluster = ClusterSettings(runtime="container", nodes=2, container={"hosts": [f"unix://{tmp_path}/one"]})
    with pytest.raises(UserError, match="one engine for each node"), open_runtime(cluster):
        pass


def test_a_job_that_finds_no_gpu_is_refused_and_never_attached_to(existing, tmp_path):
    stage_job = job_of(tmp_path, gpus=99)
    with pytest.raises(UserError, match="needs 99 GPUs"):
        build(existing, stage_job)
    with open_runtime(existing) as runtime:
        assert runtime.attach(job_request(stage_job, JobFolder(stage_job.slot.staging)).key) is None


def test_a_cluster_with_other_code_refuses_the_job(existing, tmp_path, monkeypatch):
    monkeypatch.setattr(ray_jobs, "code_fingerprint", lambda: "newer")
    with pytest.raises(UserError, match=r"is not the flow's \(code newer\)"):
        build(existing, job_of(tmp_path))
    assert not (tmp_path / "runs").exists()


def test_a_secret_that_a_job_prints_and_raises_is_not_recorded(existing, ray_cluster, tmp_path, session_home):
    (tmp_path / "crash").touch()
    with pytest.raises(JobError, match=r"\[redacted\] was refused"):
        build(existing, job_of(tmp_path, "looking_stage"))
    assert files_holding("the token is [redacted]", session_home / "logs")
    assert not files_holding(ray_cluster.token, session_home)
    records = ray_jobs.JobSubmissionClient(ray_cluster.jobs_url).list_jobs()
    assert records and ray_cluster.token not in str([(job.entrypoint, job.runtime_env) for job in records])
