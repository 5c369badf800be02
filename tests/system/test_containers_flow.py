"""The whole flow with each stage in a container, against the same training in one process."""

import contextlib
import json
import re
import secrets
from pathlib import Path

import boto3
import psutil
import pytest

from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.results.manifest import MANIFEST
from omnigrpo.infra.host.environment import environment
from omnigrpo.infra.jobs.journal import Journal
from tests.support import podman
from tests.support.canary import files_holding
from tests.support.command import Command
from tests.support.seaweed import seaweed
from tests.support.training import train_in_process

pytestmark = [pytest.mark.system, pytest.mark.timeout(3600)]

STEPS, MORE_STEPS = 3, 5


def omnigrpo(home, *arguments, **variables):
    """It also notes in which containers a trainer's rank ran."""

    def look():
        for process in psutil.process_iter(["name"]):
            with contextlib.suppress(OSError):
                if process.info["name"].startswith("ray::TrainerActor"):
                    groups = Path(f"/proc/{process.pid}/cgroup").read_text()
                    command.trained_in.update(re.findall(r"libpod-(\w+)", groups))

    command = Command(home, *arguments, **variables)
    command.trained_in = set()
    command.watch(until=look)
    assert command.finish().code == 0, command.stderr
    return command


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A run on two machines, which publishes to S3; then more steps in two containers on one."""
    podman.build("cpu", "omnigrpo:cpu")
    home, token = tmp_path_factory.mktemp("containers"), secrets.token_hex(16)
    smoke = ["smoke", "--json", "--set=cluster.runtime=container", "--set=cluster.nodes=2"]
    with podman.machines() as engines, seaweed(tmp_path_factory.mktemp("s3")) as s3, environment(s3):
        boto3.Session().client("s3").create_bucket(Bucket="models")
        apart = [f"--set=cluster.container.hosts={json.dumps(engines)}", "--set=publish.uri=s3://models"]
        whole = omnigrpo(home, "run", *smoke, *apart, f"--set=train.steps={STEPS}", HF_TOKEN=token)
        longer = omnigrpo(home, "train", *smoke, f"--set=train.steps={MORE_STEPS}", DOCKER_HOST=engines[0])
        assert podman.containers() == []
    return home, whole, longer, [token, s3["AWS_SECRET_ACCESS_KEY"]]


def test_every_stage_ran_in_the_image(runs):
    home, whole, _, _ = runs
    assert whole.json["published_uri"].startswith("s3://models/smoke/")
    digest = podman.podman("image", "inspect", "--format={{.Digest}}", "omnigrpo:cpu").strip()
    manifests = [json.loads(file.read_text()) for file in home.glob(f"results/*/*/{MANIFEST}")]
    assert {"convert", "prepare", "train", "export", "evaluate", "publish"} <= {m["stage"] for m in manifests}
    assert {manifest["summary"]["made_by"]["image_digest"] for manifest in manifests} == {digest}
    assert files_holding(digest, home / "servers/mlflow")


def test_training_across_two_containers_gives_the_numbers_of_one_process(runs, tmp_path):
    home, whole, longer, _ = runs
    assert len(whole.trained_in) == len(longer.trained_in) == 2 and longer.json["resumed_from"] == STEPS

    alone = load_recipe("smoke", [f"train.steps={MORE_STEPS}", "train.parallel.tp=1", "train.parallel.ep=1"])
    [data] = home.glob("results/prepare/[!.]*")
    expected = train_in_process(alone, PreparedData(data).train, tmp_path).history
    [journal] = home.glob("training/*/journal")
    logged = [entry["metrics"] for entry in Journal(journal).read_entries()[0] if "metrics" in entry]
    for ours, theirs in zip(logged, expected, strict=True):
        print({name: (ours[name], theirs[name]) for name in ("loss", "grad_norm")}, ours["tmpe"])
        assert ours["tmpe"] < 1.001 and ours["grad_norm"] > 0
        for name in ("reward", "loss", "grad_norm"):
            assert ours[name] == pytest.approx(theirs[name], abs=1e-4)


def test_no_secret_is_in_a_log_a_record_or_the_output(runs):
    home, whole, _, canaries = runs
    for canary in canaries:
        assert not files_holding(canary, home)
        assert canary not in whole.stdout + whole.stderr + " ".join(whole.programs)
