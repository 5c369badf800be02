"""docker/compose.yaml comes up, and its worker runs `smoke` as the run form would start it."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import boto3
import httpx
import psutil
import pytest

from tests.support import podman
from tests.support.canary import commands_holding
from tests.support.processes import eventually
from tests.support.seaweed import TOOLS

pytestmark = [pytest.mark.system, pytest.mark.timeout(3600)]

PREFECT, MLFLOW, RAY, S3 = (f"http://127.0.0.1:{port}" for port in (4200, 5000, 8265, 8333))
COMPOSE = podman.ROOT / ".tools/compose/bin/docker-compose"


class Stack:
    def __init__(self, folder, variables):
        self._command = [COMPOSE, f"--file={folder}/compose.yaml"]
        self._variables = {"PATH": os.environ["PATH"], "DOCKER_CONFIG": str(folder), **variables}
        podman.run(folder / "make-env")
        self.secrets = dict(line.split("=") for line in (folder / ".env").read_text().split())

    def compose(self, *arguments, **options):
        return podman.run(*self._command, *arguments, env=self._variables, **options)

    def prefect(self, method, path, **body):
        login = ("omnigrpo", self.secrets["STACK_PREFECT_PASSWORD"])
        return httpx.request(method, f"{PREFECT}/api{path}", json=body or None, auth=login, timeout=60)

    def deployment(self):
        try:
            return self.prefect("GET", "/deployments/name/omnigrpo-run/run").json().get("id")
        except httpx.TransportError:
            return None

    def in_worker(self, program):
        return podman.run(
            "podman", "exec", "-i", "omnigrpo-worker-1", "python", "-", input=program, env=podman.settings()
        )


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    if not COMPOSE.exists():
        prefix = f"--prefix={COMPOSE.parents[1]}"
        podman.run("micromamba", "create", "--yes", prefix, "--channel=conda-forge", "docker-compose")
    folder = tmp_path_factory.mktemp("compose")
    standins = shutil.copytree(podman.ROOT / "tests/support/standins", folder / "standins")
    shutil.copy(shutil.which("weed") or TOOLS / "weed", standins)
    images = {
        f"{name.upper()}_IMAGE": podman.build(
            name, f"omnigrpo-test-{name}", standins, standins / "Dockerfile"
        )
        for name in ("postgres", "s3")
    }
    podman.build("cpu", "omnigrpo:cpu")
    shutil.copytree(podman.ROOT / "docker", folder / "docker", ignore=shutil.ignore_patterns(".env"))
    with podman.machines() as engines:
        stack = Stack(folder / "docker", images | {"DOCKER_HOST": engines[0]})
        try:
            stack.compose("up", "--detach")
            eventually(stack.deployment, seconds=400)
            yield stack
        finally:
            print(stack.compose("logs", "--tail=60"))
            stack.compose("down", "--volumes", "--timeout=2")


@pytest.fixture(scope="module")
def smoke(stack):
    parameters = {"recipe": "smoke", "overrides": ["publish.uri=s3://omnigrpo/models"]}
    made = stack.prefect("POST", f"/deployments/{stack.deployment()}/create_flow_run", parameters=parameters)

    def ending():
        state = stack.prefect("GET", f"/flow_runs/{made.raise_for_status().json()['id']}").json()["state"]
        return state if state["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") else time.sleep(3)

    return eventually(ending, seconds=1500)


def test_the_worker_runs_smoke_into_mlflow_and_s3(stack, smoke):
    assert smoke["type"] == "COMPLETED", smoke["message"]
    model = httpx.get(f"{MLFLOW}/api/2.0/mlflow/registered-models/get", params={"name": "smoke"}).json()
    assert model["registered_model"]["latest_versions"][0]["source"].startswith("s3://omnigrpo/models/smoke/")
    keys = {"aws_access_key_id": "omnigrpo", "aws_secret_access_key": stack.secrets["STACK_S3_SECRET"]}
    s3 = boto3.client("s3", region_name="us-east-1", endpoint_url=S3, **keys)
    names = [Path(item["Key"]) for item in s3.list_objects_v2(Bucket="omnigrpo")["Contents"]]
    assert {("models", "manifest.json"), ("mlflow", "recipe.yaml")} <= {(n.parts[0], n.name) for n in names}


def test_all_is_on_loopback_and_what_runs_code_or_holds_data_wants_a_password(stack, smoke):
    assert podman.listeners() == {"127.0.0.1"}
    assert httpx.post(f"{PREFECT}/api/flows/filter").status_code == 401
    assert httpx.get(f"{RAY}/api/jobs/").status_code == 401
    assert httpx.get(f"{S3}/omnigrpo").status_code == 403
    psql = ["podman", "exec", "omnigrpo-postgres-1", "psql", "--no-password", "-h127.0.0.1", "-Uomnigrpo"]
    refusal = subprocess.run(psql, env=podman.settings(), capture_output=True, text=True, check=False)
    assert "no password supplied" in refusal.stderr
    assert stack.in_worker("import os; print(os.getuid())").strip() == "1000"


def test_no_secret_is_in_a_log_a_database_a_job_record_or_a_command(stack, smoke):
    token = {"Authorization": f"Bearer {stack.secrets['STACK_RAY_TOKEN']}"}
    jobs = httpx.get(f"{RAY}/api/jobs/", headers=token).text
    databases = podman.podman("exec", "omnigrpo-postgres-1", "pg_dumpall", "-Uomnigrpo")
    assert "omnigrpo.pipelines.publish" in jobs and "train.steps" in databases
    records = jobs + databases + stack.compose("logs")
    for secret in stack.secrets.values():
        assert secret not in records and not commands_holding(secret, psutil.process_iter())


def test_a_secret_block_stands_in_for_a_missing_variable_only(stack):
    printed = stack.in_worker(
        "from prefect.blocks.system import Secret\n"
        "from omnigrpo.infra.host.secrets import job_secrets, redacted\n"
        "Secret(value='from-a-block').save('omnigrpo-hf-token')\n"
        "Secret(value='from-a-block').save('omnigrpo-aws-access-key-id')\n"
        "found = job_secrets()\n"
        "print(found['HF_TOKEN'], redacted(found['HF_TOKEN']), found['AWS_ACCESS_KEY_ID'])"
    )
    assert printed.split() == ["from-a-block", "[redacted]", "omnigrpo"]
