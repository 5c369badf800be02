"""A real Ray node, started with low limits, caches that cannot be written and a short wait for jobs."""

import resource
import time
from pathlib import Path

import psutil
import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.infra.jobs.runtime import JobRequest
from omnigrpo.infra.runtimes.ray_jobs import RayJobs
from omnigrpo.infra.services.local_ray import LocalRay
from tests.support.processes import alive

LOW = {resource.RLIMIT_NOFILE: 1024, resource.RLIMIT_MEMLOCK: 0}
INHERITED = ("HF_HOME", "XDG_CACHE_HOME", "TRITON_CACHE_DIR")


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caches")
    (folder / "file").touch()  # even root can make no folder in it
    others = set(psutil.Process().children(recursive=True))
    limits = {kind: resource.getrlimit(kind) for kind in LOW}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_JOB_START_TIMEOUT_SECONDS", "0.5")
        patch.setenv("VLLM_CACHE_ROOT", str(folder / "mounted"))
        patch.delenv("HF_HUB_CACHE", raising=False)
        for name in INHERITED:
            patch.setenv(name, str(folder / "file" / name))
        for kind, soft in LOW.items():
            resource.setrlimit(kind, (soft, limits[kind][1]))
        cluster = LocalRay()
        for kind, before in limits.items():
            resource.setrlimit(kind, before)
    try:
        cluster.wait()
        started = alive(set(psutil.Process().children(recursive=True)) - others)
        [raylet] = [process for process in started if process.name() == "raylet"]  # every worker's parent
        yield cluster, raylet, folder
    finally:
        cluster.stop()


def test_the_soft_limits_of_files_and_locked_memory_are_raised(node):
    files, memory = (node[1].rlimit(kind) for kind in LOW)
    assert files[0] == min(files[1], 65536)
    assert memory[0] == memory[1]


def test_caches_that_cannot_be_written_are_moved_and_the_others_stay(node):
    _, raylet, folder = node
    variables = raylet.environ()
    for name in INHERITED:
        Path(variables[name], "compiled").write_text("kernel")
    assert variables["VLLM_CACHE_ROOT"] == str(folder / "mounted")
    assert variables["HF_HUB_CACHE"] == str(folder / "file/HF_HOME/hub")


def test_a_job_waits_for_gpus_beyond_rays_own_limit(node, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS")
    job = RayJobs(node[0].jobs_url, wait_seconds=4).submit(JobRequest("waiting", "this", tmp_path, gpus=99))
    with pytest.raises(UserError, match=r"After 4 s.*needs 99 GPUs"):
        while job.status() == "pending":
            time.sleep(0.1)
    assert job.id != "waiting-1"
