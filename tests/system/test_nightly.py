"""Nights on real servers, a real worker and a tiny model. The first four run in order."""

import json
import shlex
import sys
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import yaml
from mlflow import MlflowClient

import omnigrpo.infra
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.infra.mlflow.registry import URI_TAG
from omnigrpo.infra.services.service import supervisor_of
from tests.support.command import Command
from tests.support.command import omnigrpo as command
from tests.support.prefect_api import FINAL, PrefectApi, slowly
from tests.support.processes import addresses, alive, descendants, eventually

pytestmark = [pytest.mark.system, pytest.mark.timeout(2400)]

CHEAP = ["name=vision", "train.parallel.tp=1", "train.parallel.ep=1", "cluster.cpu_ranks=1"]
CHEAP += ["train.checkpoints.every=2", "train.optimizer.lr=1e-5", "model.check_parity=false"]
ROWS_A_NIGHT = 2 * load_recipe("smoke").train.prompts_per_step
# Where it is now about midnight, so that the tests fall in one night's budget.
TIMEZONE = f"Etc/GMT{(datetime.now(UTC).hour + 12) % 24 - 12:+d}"


class Site:
    def __init__(self, folder):
        self.folder, self.home = folder, folder / "home"

    def up(self, steps, **schedules):
        recipe = load_recipe("smoke", [*CHEAP, f"train.steps={steps}"])
        (self.folder / "vision.yaml").write_text(yaml.safe_dump(recipe.model_dump(mode="json")))
        nightly = {"recipe": "vision.yaml", "timezone": TIMEZONE, **schedules}
        self.file = self.folder / "schedules.yaml"
        self.file.write_text(yaml.safe_dump({"version": 1, "nightly": [nightly]}))
        served = command(self.home, "up", self.file, "--json", "--prefect-port=0", "--mlflow-port=0").json
        self.deployments, self.training = served["deployments"], served["deployments"].get("vision-training")
        self.prefect = PrefectApi(served["prefect_url"])
        self.mlflow = MlflowClient(served["mlflow_url"], served["mlflow_url"])
        return served

    def processes(self, service="*"):
        folders = self.home.glob(f"servers/running/*/{service}")
        supervisors = [supervisor for folder in folders if (supervisor := supervisor_of(folder).find())]
        return {
            process for supervisor in supervisors for process in {supervisor} | descendants(supervisor.pid)
        }

    def running(self, *words):
        found = []
        for process in alive(self.processes("worker")):
            try:
                found += [process] if set(words) & set(process.cmdline()) else []
            except psutil.NoSuchProcess:
                continue
        return found

    def trainings(self):
        """The MLflow runs that trained, oldest first."""
        experiment = self.mlflow.get_experiment_by_name("vision").experiment_id
        runs = self.mlflow.search_runs([experiment], order_by=["start_time ASC"])
        return [run for run in runs if "train/reward" in run.data.metrics]

    def steps(self, run):
        return sorted(
            {point.step for point in self.mlflow.get_metric_history(run.info.run_id, "train/reward")}
        )

    def ledger(self):
        ledger = json.loads((self.home / "nights/vision/ledger.json").read_text())
        [tonight] = ledger["nights"].values()
        return SimpleNamespace(hours=sum(tonight.values()) / 3600, accounts=tonight, paces=ledger["paces"])

    def newest_save(self):
        return max(int(save.name[5:]) for save in self.home.glob("training/*/checkpoints/step-*"))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("nightly"))
    yield site
    command(site.home, "down")


@pytest.fixture
def champion(site):
    """As the first four tests leave it. Without them, an untrained model is made the champion."""
    if not site.home.exists():
        site.up(steps=10_000, train="0 12 * * *", evaluate="0 12 * * *")
        command(site.home, "publish", site.folder / "vision.yaml", "random:tiny-omni")
        site.mlflow.set_registered_model_alias("vision", "champion", "1")


def test_three_nights_train_on_the_next_rows_with_no_edit_between_them(site):
    site.up(steps=2, train="* * * * *")

    def nights():
        runs = site.prefect.due_runs(site.training)
        ended = [run for run in runs if run["state_type"] in FINAL and run["state_name"] != "Skipped"]
        assert [run["state"] for run in ended if run["state_name"] != "Completed"] == []
        return ended[2:] and ended

    # Paused while the third trains, so that no fourth begins.
    slowly(lambda: nights() or len(list(site.home.glob("training/*/checkpoints"))) == 3, 2000)
    site.prefect.call("POST", f"/deployments/{site.training}/pause_deployment")
    for night in slowly(nights):
        print(f"{night['state_name']} in {night['total_run_time']:.0f} s: {night['state']['message']}")
    runs = site.trainings()
    assert [int(run.data.params["train.first_row"]) for run in runs] == [0, ROWS_A_NIGHT, 2 * ROWS_A_NIGHT]
    assert [site.steps(run) for run in runs] == [[1, 2]] * 3
    weights = [
        Path(version.tags[URI_TAG], "model.safetensors") for version in site.mlflow.search_model_versions()
    ]
    assert len({file.read_bytes() for file in weights}) == 3
    site.start_seconds = site.ledger().paces["train"]["least"]


def test_f21_three_missed_nights_are_one_training_from_the_champion(site):
    site.mlflow.set_registered_model_alias("vision", "champion", "2")
    assert site.up(steps=10_000, evaluate="0 12 * * *")["removed"] == ["vision-training"]
    site.up(steps=10_000, train="0 12 * * *", evaluate="0 12 * * *")
    *older, site.doomed = site.prefect.miss_nights(site.training, 3)
    assert [site.prefect.ending(run)["name"] for run in older] == ["Skipped"] * 2
    slowly(lambda: site.prefect.state(site.doomed)["type"] in FINAL or site.newest_save() >= 4)
    assert site.prefect.state(site.doomed)["name"] == "Running"
    [run] = slowly(lambda: site.trainings()[3:])
    assert run.data.params["train.first_row"] == str(3 * ROWS_A_NIGHT)  # the third was not promoted
    assert site.mlflow.get_run(run.info.run_id).data.params["model.source"] != "random:tiny-omni"
    assert addresses(site.processes()) == {"127.0.0.1"}


def test_f21_the_night_after_a_power_cut_resumes_and_the_budget_stops_it(site):
    doomed = site.processes("worker")
    for process in site.running("omnigrpo.infra.worker", "worker", "prefect.engine"):
        process.kill()
    eventually(lambda: not alive(doomed))
    saved, used = site.newest_save(), site.ledger().hours
    assert site.prefect.state(site.doomed)["name"] == "Running"

    again = command(site.home, "up", "--json").json
    assert set(again["schedules"]) == {"vision-training", "vision-evaluation"}
    budget = used + (1.5 * site.start_seconds + 60) / 3600
    ending = site.prefect.ending(site.prefect.start(site.training, gpu_hours=budget))
    print(f"{ending['message']} Used {site.ledger().hours * 3600:.0f} s of {budget * 3600:.0f} s")
    assert (ending["name"], site.prefect.state(site.doomed)["name"]) == ("Unfinished", "Crashed")
    assert used < site.ledger().hours <= budget
    [run] = site.trainings()[3:]
    assert site.newest_save() > saved
    assert site.steps(run) == list(range(1, site.newest_save() + 1))  # no step was lost

    used = site.ledger().hours
    ending = site.prefect.ending(site.prefect.start(site.training, gpu_hours=used))
    assert (ending["name"], site.ledger().hours) == ("Unfinished", used)


def test_a_stopped_night_goes_on_and_cancel_stops_its_job(site):
    saved, night = site.newest_save(), site.prefect.start(site.training)
    slowly(lambda: site.prefect.state(night)["type"] in FINAL or site.newest_save() > saved)
    [flow] = site.running("prefect.engine")
    processes, cancelled_at = {flow} | descendants(flow.pid), datetime.now(UTC)
    site.prefect.cancel(night)
    eventually(lambda: not alive(processes))
    print(f"Cancel ended {len(processes)} processes in {(datetime.now(UTC) - cancelled_at).seconds} s")
    assert site.prefect.ending(night)["name"] == "Cancelled"
    [run] = site.trainings()[3:]
    assert run.info.status == "KILLED"


@pytest.mark.usefixtures("champion")
def test_the_scheduled_evaluation_scores_the_champion_and_is_charged(site):
    ending = site.prefect.ending(site.prefect.start(site.deployments["vision-evaluation"]))
    assert ending["name"] == "Completed", ending
    assert site.ledger().accounts["monitor"] > 0


@pytest.mark.usefixtures("champion")
def test_deploy_and_the_service_files_worker_run_a_stage_on_an_existing_server(site, tmp_path):
    variables = {"PREFECT_API_URL": site.prefect.url, "MLFLOW_TRACKING_URI": site.mlflow.tracking_uri}
    deployed = command(tmp_path, "deploy", site.file, "--pool=team", "--json", **variables).json
    assert list(deployed["deployments"]) == [f"{name}-team" for name in site.deployments]
    unit = (Path(omnigrpo.infra.__file__).parent / "worker/omnigrpo-worker.service").read_text()
    [start] = [line for line in unit.splitlines() if line.startswith("ExecStart=")]
    program, *arguments = shlex.split(start.replace("${POOL}", "team"))
    program = [Path(sys.executable).with_name(Path(program).name)]
    worker = Command(site.home, *arguments, program=program, **variables).process
    try:
        run = site.prefect.start(deployed["deployments"]["prepare-team"])
        assert site.prefect.ending(run)["name"] == "Completed"
    finally:
        worker.terminate()
        worker.wait()


@pytest.mark.usefixtures("champion")
def test_down_stops_a_run_in_good_order_and_leaves_no_process(site):
    night = site.prefect.start(site.training)
    slowly(lambda: site.running("omnigrpo.pipelines.train"))
    processes = site.processes()
    assert command(site.home, "down", "--json").json == dict.fromkeys(
        ("worker", "prefect", "mlflow"), "stopped"
    )
    assert alive(processes) == []
    assert not (site.home / "nights/vision/training.run").exists()  # it was not killed outright
    site.up(steps=10_000, train="0 12 * * *", evaluate="0 12 * * *")
    assert site.prefect.state(night)["name"] == "Crashed"
