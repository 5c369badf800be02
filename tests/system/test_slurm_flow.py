"""`omnigrpo run smoke` on a real Slurm, with its data and its model in a bucket that no node reaches."""

import json
import shutil
import signal

import boto3
import pytest

from omnigrpo.core.checkpoints.convert import export
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.infra.host.environment import LOOPBACK_ONLY
from omnigrpo.infra.mlflow.model_uris import fetch
from omnigrpo.tasks.stages.inputs import Inputs
from omnigrpo.tasks.stages.job_monitor import JobCallbacks
from omnigrpo.tasks.stages.keys import train_job
from omnigrpo.tasks.stages.runner import open_runner
from tests.support.command import Command
from tests.support.data import facts, own_json_lines
from tests.support.models import same_bits
from tests.support.processes import eventually
from tests.support.slurm import slurm_cluster

pytestmark = [pytest.mark.system, pytest.mark.timeout(1800)]

STEPS = 6


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        for name in LOOPBACK_ONLY:
            monkeypatch.delenv(name)
        for name, value in cluster.environment.items():
            monkeypatch.setenv(name, value)
        yield cluster


def upload_data(folder, bucket):
    own_json_lines(folder, facts(24))
    for file in filter(lambda file: file.is_file(), folder.rglob("*")):
        boto3.client("s3").upload_file(str(file), bucket, f"data/{file.relative_to(folder)}")


def run_into_the_time_limit(slurm, flow, home):
    """The steps are too quick to outlast a limit. So training is held, after its first, until Slurm warns."""
    flow.watch(until=lambda: any(home.glob("results/train/*/slurm/log")))
    (log,) = home.glob("results/train/*/slurm/log")
    eventually(lambda: "step 1/" in log.read_text() or flow.process.poll(), seconds=600)
    program = ["-m", "omnigrpo.pipelines.train"]
    (driver,) = (process for process in slurm.job_processes() if process.cmdline()[1:3] == program)
    driver.send_signal(signal.SIGSTOP)
    slurm.warn_of_the_limit(*slurm.queue())
    eventually(lambda: "time limit is near" in log.read_text())
    driver.send_signal(signal.SIGCONT)


def test_the_flow_trains_past_a_time_limit_to_an_unbroken_runs_weights(slurm, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("OMNIGRPO_HOME", str(home := tmp_path / "home"))
    upload_data(tmp_path / "data", bucket)
    settings = [
        f"data.source=s3://{bucket}/data",
        f"publish.uri=s3://{bucket}/models",
        f"train.steps={STEPS}",
    ]
    settings += ["cluster.runtime=slurm", "cluster.nodes=2", "cluster.slurm.container=none"]
    settings += ["cluster.slurm.time_limit_minutes=30", "cluster.slurm.save_seconds=240"]
    flow = Command(home, "run", "smoke", "--json", *(f"--set={setting}" for setting in settings))
    try:
        run_into_the_time_limit(slurm, flow, home)
    except BaseException:
        flow.process.terminate()
        raise
    finally:
        assert flow.finish().code == 0, flow.stderr
    assert (slurm.queue(), slurm.job_processes(), flow.left_behind) == ([], [], [])
    jobs = slurm("squeue", "--noheader", "--states=all", "--sort=i", "--format=%j %D %T").splitlines()
    print(*jobs, flow.stderr, sep="\n")
    assert [job.split()[1:] for job in jobs if "-train-" in job] == [["2", "COMPLETED"]]

    recipe = load_recipe("smoke", settings)
    stage_job = train_job(Inputs.resolve(recipe))
    continued = stage_job.slot.find().summary
    print(json.dumps(continued))
    assert 0 < continued["resumed_from"] < continued["steps"] == STEPS

    for folder in (stage_job.slot.folder, stage_job.history):
        shutil.rmtree(folder)
    with open_runner(recipe.cluster) as runner:
        unbroken = runner.build(stage_job, "train", JobCallbacks())
    assert unbroken.summary["resumed_from"] == 0
    export(unbroken.folder, tmp_path / "unbroken")
    export(stage_job.fields["checkpoint"], tmp_path / "untrained")
    published = fetch(flow.json["published_uri"]).folder
    assert same_bits(published, tmp_path / "unbroken")
    assert not same_bits(published, tmp_path / "untrained")
