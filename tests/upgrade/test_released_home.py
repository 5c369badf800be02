"""Today's code on a project and a home that the first release wrote. The home is opened in another place.

The fixture has two nights: one made a champion, and the next was paused while MLflow did not answer.
"""

import json
import shutil
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from filelock import FileLock
from prefect.flows import load_flow_from_entrypoint

from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.evaluation.result import Evaluation
from omnigrpo.core.families.processor_files import image_config
from omnigrpo.core.promotion.lineage import Lineage
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.results.slot import Slot
from omnigrpo.flows.cli.models import fetch
from omnigrpo.flows.nightly import tonights_recipe
from omnigrpo.infra.mlflow.client import mlflow_client
from omnigrpo.infra.services.servers import SERVERS, servers
from omnigrpo.infra.storage.retention import clean
from omnigrpo.tasks.nightly.budget import GpuUsage
from omnigrpo.tasks.promotion.gate import champion
from omnigrpo.tasks.stages.inputs import Inputs, resolve_checkpoint
from omnigrpo.tasks.stages.keys import prepare_job, train_job
from omnigrpo.tasks.stages.lineage import trained_as
from tests.support.command import Command
from tests.upgrade.write_fixture import ARCHIVE, PLACE, PROJECT

NAME, STEPS = "released", 12
AS_A_WORKER_DOES = """
import json, sys
from prefect.flows import load_flow_from_entrypoint

state = load_flow_from_entrypoint(sys.argv[1])(**json.loads(sys.argv[2]), return_state=True)
print(json.dumps([state.name, state.message]))
"""


def unpacked(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = unpacked(tmp_path_factory.mktemp("upgraded"))
    with FileLock(f"{PLACE}.lock"), pytest.MonkeyPatch.context() as patch:
        shutil.rmtree(PLACE, ignore_errors=True)
        shutil.copytree(folder / "project", PROJECT)
        patch.setenv("OMNIGRPO_HOME", str(folder / "home"))
        patch.delenv("RAY_ADDRESS")
        try:
            with servers("prefect", "mlflow"):
                found = httpx.post(f"{SERVERS['prefect'].configured}/deployments/filter", trust_env=False)
                deployments = {deployment["name"]: deployment for deployment in found.json()}
                yield SimpleNamespace(home=folder / "home", mlflow=mlflow_client(), deployments=deployments)
        finally:
            shutil.rmtree(PLACE)


@pytest.fixture(scope="module")
def night(site):
    """What the registered nightly deployment does next, and what was stored before it."""
    [history] = {note.parent for note in site.home.glob("training/*/*.paused")}
    [save] = history.glob("checkpoints/step-*")
    [waiting] = site.home.glob("tracking/*/waiting")
    before = {"step": int(save.name.removeprefix("step-")), "unsent": len(list(waiting.iterdir()))}
    before["ledger"] = GpuUsage.read(site.home / "nights" / NAME / "ledger.json")
    before["recipe"] = tonights_recipe(load_recipe(str(PROJECT / "nightly.yaml")))
    deployment = site.deployments[f"{NAME}-training"]
    arguments = deployment["entrypoint"], json.dumps(deployment["parameters"])
    command = Command(site.home, *arguments, program=(sys.executable, "-c", AS_A_WORKER_DOES)).finish()
    assert command.code == 0 and command.json[0] == "Completed", command.stderr
    run = site.mlflow.get_run(waiting.parent.name)
    return SimpleNamespace(**before, history=history, run=run, message=command.json[1], log=command.stderr)


def test_every_stored_result_opens(tmp_path):
    home = unpacked(tmp_path) / "home"
    results = [Slot(folder, folder.name).find() for folder in home.glob("results/*/[0-9a-f]*")]
    by_stage = {result.manifest.stage: result for result in results}
    assert by_stage.keys() == {"convert", "prepare", "train", "export", "evaluate", "publish"}
    data, scored = PreparedData(by_stage["prepare"].folder), by_stage["evaluate"]
    assert len(data.train) == by_stage["prepare"].summary["train_rows"] and data.train[0].images[0].data
    evaluation = Evaluation.load(scored.folder)
    assert (evaluation.accuracy, evaluation.n) == (scored.summary["accuracy"], len(data.held_out["val"]))


def test_retention_keeps_what_the_paused_training_needs(tmp_path, monkeypatch):
    monkeypatch.setenv("OMNIGRPO_HOME", str(unpacked(tmp_path) / "home"))
    kept = clean(load_recipe(None, ["retention.days=0"])).kept
    assert sorted(folder.parent.name for folder in kept) == ["convert", "fetched", "prepare", "training"]


def test_the_champion_is_found_with_its_lineage_and_can_be_fetched(site, tmp_path):
    assert fetch(f"models:/{NAME}@champion", tmp_path)[0]["model"] == f"models:/{NAME}/1"
    found = champion(NAME)
    assert (found.version, found.next_row, len(found.lineage.runs)) == (1, 4 * STEPS, 1)
    assert found.lineage == Lineage.load(tmp_path / "lineage") and found.lineage.seen


def test_every_registered_deployment_loads_and_takes_its_parameters(site):
    assert len(site.deployments) == 9
    for deployment in site.deployments.values():
        flow = load_flow_from_entrypoint(deployment["entrypoint"])
        assert (
            deployment["parameter_openapi_schema"]["properties"].keys() <= flow.parameters.properties.keys()
        )


def test_the_paused_training_resumes_and_meets_the_champion(site, night):
    trained = train_job(Inputs.resolve(night.recipe)).slot.find().summary
    assert 0 < night.step < STEPS and (trained["resumed_from"], trained["steps"]) == (night.step, STEPS)
    assert (trained["next_row"], trained["health_problems"]) == (8 * STEPS, [])
    assert night.message.startswith(f"models:/{NAME}/2 ") and "version 1" in night.message
    assert "prepare: reused" in night.log and "convert: reused" in night.log


def test_its_run_gets_the_unsent_records_and_one_whole_curve(site, night):
    assert night.unsent and not list(site.home.glob("tracking/*/waiting")) and "refused" not in night.log
    curve = site.mlflow.get_metric_history(night.run.info.run_id, "train/reward")
    assert sorted(point.step for point in curve) == list(range(1, STEPS + 1))
    assert night.run.info.status == "FINISHED"


def test_the_ledger_keeps_its_hours_and_gains_the_nights(site, night):
    ledger = GpuUsage.read(site.home / "nights" / NAME / "ledger.json")
    before, after = (sum(map(it.spent, it.nights)) for it in (night.ledger, ledger))
    assert 0 < before < after and night.ledger.nights.keys() <= ledger.nights.keys()


def test_the_new_version_has_its_rewards_source_and_no_local_path(site, night):
    folder = Path(night.run.data.tags["published_uri"])
    source = (PROJECT / "mine.py").read_text()
    first, second = Lineage.load(folder / "lineage").runs
    assert (first.reward_code, second.reward_code["mine.py"]) == ({}, source)
    assert (
        Path(site.mlflow.download_artifacts(night.run.info.run_id, "rewards/mine.py")).read_text() == source
    )
    for file in filter(Path.is_file, folder.rglob("*")):
        assert not any(str(path).encode() in file.read_bytes() for path in (PLACE, site.home)), file


def test_the_new_version_has_the_image_settings_and_the_prompt_of_its_training(night):
    folder = Path(night.run.data.tags["published_uri"])
    assert image_config(folder)["do_image_splitting"] is False
    assert "\n    Give a very brief answer.\n" in (folder / "README.md").read_text()


def test_an_export_of_a_finished_training_is_told_how_that_was_prompted(site):
    trained = train_job(Inputs.resolve(load_recipe(str(PROJECT / "nightly.yaml")))).slot.folder
    assert trained_as(resolve_checkpoint(str(trained))) == ModelSettings(context=128, split_images=False)


def test_the_training_is_still_found_when_its_project_moves_and_not_when_its_reward_changes(night, tmp_path):
    moved = shutil.copytree(PROJECT, tmp_path / "project")
    recipe = night.recipe.model_copy(update={"rewards": load_recipe(str(moved / "nightly.yaml")).rewards})
    assert train_job(Inputs.resolve(recipe)).history == night.history
    (moved / "mine.py").write_text("def letters(response, example): return 1")
    assert not train_job(Inputs.resolve(recipe)).history.exists()


def test_data_that_was_stored_without_its_columns_is_prepared_again_for_a_reward_that_reads_them(
    site, tmp_path
):
    moved = shutil.copytree(PROJECT, tmp_path / "project")
    for mention, is_reused in (
        ("", True),
        ("\nimport operator\nread = operator.attrgetter('columns')", False),
    ):
        (moved / "mine.py").write_text((PROJECT / "mine.py").read_text() + mention)
        job = prepare_job(Inputs.resolve(load_recipe(str(moved / "nightly.yaml"))))
        assert job.slot.folder.exists() == is_reused


def test_a_finished_training_is_reused(site):
    assert train_job(Inputs.resolve(load_recipe(str(PROJECT / "nightly.yaml")))).slot.find()
