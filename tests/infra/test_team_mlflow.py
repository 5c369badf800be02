"""An MLflow as a team has it: artifacts in a bucket, experiments that people delete, and TLS."""

import os
import re
import secrets
import ssl
import subprocess
import sys
from pathlib import Path

import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.infra.mlflow import artifacts
from omnigrpo.infra.mlflow.client import mlflow_client
from omnigrpo.infra.mlflow.reach import mlflow_problem
from omnigrpo.infra.mlflow.run import tracked_run
from omnigrpo.tasks.preflight.review import require_runnable
from tests.support.http import Handler, serving


def test_an_artifact_root_in_a_bucket_is_really_written(mlflow, bucket, become_reader, monkeypatch):
    monkeypatch.setattr(artifacts, "ATTEMPTS", 1)
    mlflow.create_experiment(bucket, artifact_location=f"s3://{bucket}/runs")
    with tracked_run(bucket, "run", {}, print) as run:
        artifacts.check_artifact_store(run)
        assert [file.path for file in mlflow.list_artifacts(run.id, "scores")] == [artifacts.NOTE_FILE]
    become_reader()
    refused = pytest.raises(UserError, match=rf"(?s)kept in s3://{bucket}/runs/.*AccessDenied.*credentials")
    with refused, tracked_run(bucket, "run", {}, print) as run:
        artifacts.check_artifact_store(run)


def test_a_deleted_experiment_is_refused_with_a_command_that_restores_it(mlflow):
    mlflow.delete_experiment(mlflow.create_experiment(name := secrets.token_hex(4)))
    with pytest.raises(UserError, match="was deleted") as refusal, tracked_run(name, "run", {}, print):
        pass
    program, *arguments = re.search("`(mlflow .*?)`", str(refusal.value))[1].split()
    subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True)
    with tracked_run(name, "run", {}, print) as run:
        assert mlflow.get_experiment(run.experiment_id).name == name


@pytest.mark.parametrize(
    "setting",
    [
        "MLFLOW_TRACKING_URI=databricks",
        "MLFLOW_TRACKING_URI=databricks://profile",
        "MLFLOW_TRACKING_URI=https://dbc-1.cloud.databricks.com/",
        "MLFLOW_REGISTRY_URI=databricks-uc",
    ],
)
def test_databricks_is_refused_before_anything_starts(setting, monkeypatch):
    name, value = setting.split("=")
    monkeypatch.setenv(name, value)
    for start in (mlflow_client, lambda: require_runnable(load_recipe("smoke"), ["export"])):
        with pytest.raises(UserError, match=f"{name} names Databricks"):
            start()


class Healthy(Handler):
    def answer(self):
        return 200, b"OK"


def test_mlflows_tls_variables_apply_to_the_doctors_check(tmp_path, monkeypatch):
    pem = tmp_path / "key-and-certificate.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    pem.write_bytes(subprocess.check_output([*request.split(), "-keyout", "-"], stderr=subprocess.DEVNULL))
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pem)
    tls.load_cert_chain(pem)

    def problem(**settings):
        with monkeypatch.context() as patch, serving(Healthy, tls) as server:
            patch.setenv("no_proxy", "127.0.0.1")
            for name, value in settings.items():
                patch.setenv(f"MLFLOW_TRACKING_{name}", os.fspath(value))
            return mlflow_problem(server.url)

    assert "CERTIFICATE_VERIFY_FAILED" in problem()
    assert problem(INSECURE_TLS="true") is problem(SERVER_CERT_PATH=pem) is None
    tls.verify_mode = ssl.CERT_REQUIRED
    assert problem(SERVER_CERT_PATH=pem)
    assert problem(SERVER_CERT_PATH=pem, CLIENT_CERT_PATH=pem) is None
