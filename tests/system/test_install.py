"""The base install as a user gets it: no extras, no lock file, no checkout. It needs a package index."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.support.command import Command
from tests.support.prefect_api import PrefectApi
from tests.support.uv import ROOT, uv

pytestmark = [pytest.mark.system, pytest.mark.timeout(2400)]


@pytest.fixture(params=["wheel", "git"])
def environment(request, tmp_path):
    """The git URL gives the last commit, and the wheel the working tree."""
    source, folder = f"git+{ROOT.as_uri()}", tmp_path / "environment"
    if request.param == "wheel":
        uv("build", "--out-dir", tmp_path / "dist")
        (source,) = tmp_path.glob("dist/*.whl")
    uv("venv", "--python", sys.executable, folder)
    uv("pip", "install", "--compile-bytecode", "--python", folder, source)
    assert not list(folder.glob("lib/*/site-packages/vllm*"))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def omnigrpo(environment, tmp_path, monkeypatch):
    """Runs in a user's folder, whose own `flows` and `tasks` must never be imported."""
    (tmp_path / "project/flows").mkdir(parents=True)
    for name in ("flows/__init__.py", "tasks.py"):
        (tmp_path / "project" / name).write_text("raise SystemExit('imported the wrong module')")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.delenv("PYTHONPATH")

    def run(*arguments):
        command = Command(tmp_path / "home", *arguments, "--json", program=[environment / "bin/omnigrpo"])
        assert command.finish().code == 0, command.stderr
        return command

    yield run
    run("down")


def test_it_runs_smoke_and_serves_its_deployments(omnigrpo):
    command = omnigrpo("run", "smoke")
    summary = command.json
    assert summary["training"]["engine"] == "megatron" and set(summary["stages"].values()) == {"built"}
    assert (Path(summary["published_uri"]) / "manifest.json").exists()
    assert (command.addresses, command.left_behind) == ({"127.0.0.1"}, [])

    served = omnigrpo("up", "--prefect-port=0", "--mlflow-port=0").json
    prefect = PrefectApi(served["prefect_url"])
    state = prefect.ending(prefect.start(served["deployments"]["run"], recipe="smoke"))
    assert state["type"] == "COMPLETED", state
