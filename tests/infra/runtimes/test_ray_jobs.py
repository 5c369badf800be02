"""Jobs on a real Ray cluster, through a proxy that fails."""

import pytest
from tenacity import nap

from omnigrpo.infra.jobs.runtime import UNFINISHED, JobRequest
from omnigrpo.infra.runtimes.ray_jobs import RayJobs
from tests.support.http import proxy
from tests.support.processes import eventually


@pytest.fixture
def flaky(ray_cluster, monkeypatch):
    """Each new request fails once with each status. A submission arrives, and its answer is lost."""
    monkeypatch.delenv("RAY_ADDRESS")
    monkeypatch.setattr(nap, "time", type("NoPauses", (), {"sleep": lambda seconds: None}))
    failures = {}

    def intercept(request):
        if left := failures.setdefault((request.command, request.path), [502, 429, 503]):
            if request.path == "/api/jobs/":
                request.forward()
            return left.pop(), b"The upstream is not ready."
        return None

    with proxy(ray_cluster.jobs_url, intercept) as server:
        yield RayJobs(server.url), failures


def test_a_job_is_submitted_once_followed_and_read_through_gateway_errors(flaky, tmp_path):
    runtime, failures = flaky
    job = runtime.submit(JobRequest("through-errors", "this", tmp_path))
    failures.clear()
    eventually(lambda: job.status() not in UNFINISHED)
    assert (job.id, job.status()) == ("through-errors-1", "succeeded")
    assert "Readability counts." in job.read_log()


def test_a_job_is_cancelled_through_gateway_errors(flaky, tmp_path):
    runtime, _ = flaky
    job = runtime.submit(JobRequest("cancelled-through-errors", "this", tmp_path, gpus=99))
    job.cancel()
    assert job.status() == "stopped"
