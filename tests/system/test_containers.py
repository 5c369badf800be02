"""The `container` runtime, with a real Podman and the image that docker/ builds."""

import hashlib
import os
import secrets

import psutil
import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.cluster import ClusterSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.infra.jobs.folder import JobFolder
from omnigrpo.infra.jobs.runtime import JobError, JobStoppedError, Resources
from omnigrpo.infra.runtimes.choice import open_runtime, runtime_problems
from omnigrpo.tasks.stages.job_monitor import JobCallbacks
from omnigrpo.tasks.stages.keys import StageJob
from omnigrpo.tasks.stages.runner import job_request, open_runner
from tests.support import podman
from tests.support.canary import commands_holding, files_holding
from tests.support.scripted_stage import ScriptedSpec

pytestmark = [pytest.mark.system, pytest.mark.timeout(3600)]

NOBODY = 4321  # the image has no such account


@pytest.fixture(scope="module")
def engines():
    podman.build("cpu", "omnigrpo:cpu")
    with podman.machines() as engines:
        yield engines


@pytest.fixture(autouse=True)
def nothing_is_left(engines, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", engines[0])
    monkeypatch.setenv("OMNIGRPO_HOME", str(tmp_path / "home"))
    yield
    assert podman.containers() == []


def cluster_of(tmp_path, nodes=1, **container):
    container = {
        "mounts": [f"{podman.ROOT}/tests:ro", str(tmp_path)],
        "environment": {"PYTHONPATH": str(podman.ROOT)},  # which holds only the tests there
    } | container
    return ClusterSettings(runtime="container", nodes=nodes, container=container)


def job_of(tmp_path, nodes=1):
    fields = {"recipe": Recipe(), "control": tmp_path}
    return StageJob(
        "looking", {}, "tests.support.looking_stage", ScriptedSpec, fields, resources=Resources(nodes)
    )


def build(tmp_path, nodes=1, once_working=lambda: None, **container):
    """The job is held until `once_working` has been called."""

    def log(text):
        if "working" in text.splitlines() and once_working() != "hold":
            (tmp_path / "hold").unlink()

    (tmp_path / "hold").touch()
    with open_runner(cluster_of(tmp_path, nodes, **container)) as runner:
        return runner.build(job_of(tmp_path, nodes), "looking", JobCallbacks(log=log))


def submit_and_abandon(tmp_path):
    job = job_of(tmp_path)
    folder = JobFolder(job.slot.staging)
    folder.write_spec(ScriptedSpec(out=folder.out, work=folder.work, **job.fields))
    with open_runtime(cluster_of(tmp_path)) as runtime:
        for _ in range(2):
            runtime.submit(job_request(job, folder))
    assert len(podman.containers()) == 1


@pytest.fixture
def called_by_nobody(tmp_path, monkeypatch):
    """This process must stay root, to run Podman."""
    monkeypatch.setattr(os, "getuid", lambda: NOBODY)
    tmp_path.chmod(0o777)
    mask = os.umask(0)
    yield
    os.umask(mask)


@pytest.mark.usefixtures("called_by_nobody")
def test_two_nodes_on_one_machine_stay_on_loopback_and_keep_the_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", canary := secrets.token_hex(16))
    seen = {}

    def look():
        seen.update(listeners=podman.listeners(), commands=commands_holding(canary, psutil.process_iter()))

    result = build(tmp_path, nodes=2, once_working=look)

    assert seen == {"listeners": {"127.0.0.1"}, "commands": []}
    assert result.summary["nodes"] == ["127.0.0.1"] * 2
    assert result.summary["secret_hash"] == hashlib.sha256(canary.encode()).hexdigest()
    assert result.summary["shared_memory"] > psutil.virtual_memory().total / 3
    digest = podman.podman("image", "inspect", "--format={{.Digest}}", "omnigrpo:cpu").strip()
    assert result.summary["made_by"] == {"image": "omnigrpo:cpu", "image_digest": digest}
    assert (result.folder / "made").stat().st_uid == NOBODY
    assert files_holding("the token is [redacted]", tmp_path) and not files_holding(canary, tmp_path)


def test_a_crash_shows_its_cause(tmp_path):
    (tmp_path / "crash").touch()
    with pytest.raises(JobError, match="PermissionError"):
        build(tmp_path)


def test_a_node_that_dies_on_another_machine_fails_the_job(tmp_path, engines):
    def kill_the_worker():
        podman.podman("kill", max(podman.containers()))
        return "hold"

    with pytest.raises(JobError, match=r"-1 ended with code 137"):
        build(tmp_path, nodes=2, once_working=kill_the_worker, hosts=engines)


def test_an_interruption_removes_every_node(tmp_path, engines):
    def interrupt():
        assert len(podman.containers()) == 2
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build(tmp_path, nodes=2, once_working=interrupt, hosts=engines)


def test_a_job_that_somebody_stops_is_not_a_crash(tmp_path):
    with pytest.raises(JobStoppedError):
        build(tmp_path, once_working=lambda: podman.podman("stop", *podman.containers()) and "hold")


def test_a_job_that_outlived_its_flow_is_attached_to(tmp_path):
    (tmp_path / "hold").touch()
    submit_and_abandon(tmp_path)
    build(tmp_path)
    assert (tmp_path / "runs").read_text() == "x"


def test_a_job_that_ended_unwatched_is_taken_and_then_cleared(tmp_path):
    submit_and_abandon(tmp_path)
    assert podman.podman("wait", *podman.containers()).strip() == "0"
    build(tmp_path)
    with open_runtime(cluster_of(tmp_path)):
        assert (tmp_path / "runs").read_text() == "x"


def test_an_image_with_other_code_is_refused(tmp_path):
    (tmp_path / "extra.py").touch()
    (tmp_path / "Dockerfile").write_text(
        "FROM omnigrpo:cpu AS other\n"
        "COPY extra.py /opt/omnigrpo/venv/lib/python3.12/site-packages/omnigrpo/core/\n"
    )
    image = podman.build("other", "omnigrpo:other", tmp_path, tmp_path / "Dockerfile")
    cluster = cluster_of(tmp_path).model_copy(update={"image": image})
    with open_runner(cluster) as runner, pytest.raises(UserError, match="is not the flow's"):
        runner.build(job_of(tmp_path), "looking", JobCallbacks())
    podman.podman("rmi", image)


def test_what_is_missing_is_named_before_anything_starts(tmp_path):
    cluster = cluster_of(tmp_path)
    assert runtime_problems(cluster) == []
    [problem] = runtime_problems(cluster.model_copy(update={"image": "omnigrpo:absent"}))
    assert "has no image omnigrpo:absent" in problem
