"""Keeps every test on loopback and out of the user's own state, and shares the slow servers."""

import os
import secrets
from pathlib import Path

import pytest

from omnigrpo.infra.host.environment import LOOPBACK_ONLY, NO_TELEMETRY

ROOT = Path(__file__).parent.parent

for name in list(os.environ):
    if name.startswith(("AWS_", "MLFLOW_", "PREFECT_", "RAY_")) and name != "AWS_CA_BUNDLE":
        del os.environ[name]
os.environ.update(NO_TELEMETRY | LOOPBACK_ONLY)
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    RAY_AUTH_MODE="token",
    RAY_AUTH_TOKEN=secrets.token_hex(32),
    RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
    # Until `ray_driver` connects, a stray `ray.init()` must fail rather than start a default cluster.
    RAY_ADDRESS="use-the-ray_driver-fixture://",
    PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Give each of `make test`'s two processes its own folders, so that no engine or server starts twice."""
    folders = [ROOT / "tests" / it for it in ("flows", "upgrade", "tasks", "infra", "pipelines/workers")]
    for item in items:
        starts_commands = any(map(item.path.is_relative_to, folders))
        item.add_marker(pytest.mark.xdist_group("commands" if starts_commands else "library"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def session_home(tmp_path_factory):
    os.environ["OMNIGRPO_HOME"] = str(tmp_path_factory.mktemp("home"))
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect"))
    return Path(os.environ["OMNIGRPO_HOME"])


@pytest.fixture(scope="session")
def ray_cluster(session_home):
    """The embedded cluster."""
    from omnigrpo.infra.services.local_ray import LocalRay

    cluster = LocalRay()
    try:
        cluster.wait()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture(scope="session")
def ray_driver(ray_cluster):
    """Connects this process to the cluster, so that tests can call tasks and actors."""
    import ray

    ray.init(address=ray_cluster.wait())
    yield
    ray.shutdown()


@pytest.fixture
def journal(tmp_path):
    """A real journal, for calling a stage's program directly."""
    from omnigrpo.infra.jobs.journal import Journal

    journal = Journal(tmp_path / "journal")
    journal.begin_attempt()
    return journal


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """A real SeaweedFS, and the environment that points boto3 at it."""
    from tests.support.seaweed import seaweed

    with seaweed(tmp_path_factory.mktemp("s3")) as environment:
        yield environment


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """The name of a new, empty bucket. This process's boto3 reaches it; Ray's workers do not."""
    import boto3

    for name, value in s3_server.items():
        monkeypatch.setenv(name, value)
    name = f"test-{secrets.token_hex(4)}"
    boto3.client("s3").create_bucket(Bucket=name)
    return name


@pytest.fixture
def become_reader(bucket, monkeypatch):
    """A call that leaves this process only the rights to read and list buckets."""
    import boto3
    from mlflow.store.artifact.s3_artifact_repo import _cached_get_s3_client

    from tests.support.seaweed import READER

    def become():
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", READER)
        monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)  # it remembers the credentials
        _cached_get_s3_client.cache_clear()  # and so does MLflow

    yield become
    _cached_get_s3_client.cache_clear()


@pytest.fixture(scope="session")
def mlflow_server(session_home):
    """The address of an embedded MLflow. Only `mlflow` points clients at it."""
    from omnigrpo.infra.services.servers import SERVERS
    from omnigrpo.infra.services.service import release

    service = SERVERS["mlflow"].join()
    try:
        SERVERS["mlflow"].wait(service)
        yield service.url
    finally:
        release(service)


@pytest.fixture
def mlflow(mlflow_server, monkeypatch):
    from omnigrpo.infra.mlflow.client import mlflow_client

    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow_server)
    return mlflow_client()


@pytest.fixture(scope="module")
def prefect(session_home):
    from tests.support.servers import running_prefect

    with running_prefect() as api:
        yield api


@pytest.fixture
def flows(prefect, mlflow, ray_cluster, tmp_path, request):
    """Real flow processes, on a stand-in for training."""
    from tests.support.scripted_runs import Flows

    flows = Flows(request.node.name[:40], tmp_path, prefect, mlflow, ray_cluster)
    yield flows
    flows.stop()
