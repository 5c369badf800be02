"""The warm-up through the real commands and a real worker. The first four tests run in order."""

import json
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from mlflow import MlflowClient

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.checkpoints.torch_dist import TorchDistReader
from omnigrpo.core.hub.folder import HubWeights
from omnigrpo.core.promotion.lineage import Lineage
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.infra.storage.retention import unfinished
from tests.support.colours import squares
from tests.support.command import as_flags, omnigrpo
from tests.support.prefect_api import PrefectApi
from tests.support.real_runs import ONE_RANK, RealRun, weights_of

pytestmark = [pytest.mark.system, pytest.mark.timeout(2400)]

WARM_UP_STEPS = 6  # enough for some right answers, and too few for most


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A random Omni must name a square's colour in answer tags, which it never writes by chance."""
    folder = tmp_path_factory.mktemp("sft")
    home, file = folder / "home", folder / "colours.yaml"
    train_rows, held_out = squares(folder / "train", 240, 0), squares(folder / "val", 80, 1)
    recipe = {
        "name": "colours",
        "model": {"source": "random:tiny-omni", "context": 512, "check_parity": False},
        "data": {"source": train_rows, "held_out": {"val": held_out}},
        "prompt": {"instruction": "Use tags."},
        "rewards": {"answer_format": "tags", "weights": {"format": 0.1, "exact": 0.9}},
        "generation": {"engine": "megatron", "max_new_tokens": 24, "cpu_cache_gib": 0.1},
        "sft": {"steps": WARM_UP_STEPS, "lr": 3e-3},
        "train": {"steps": 30, "group_size": 8, "precision": "fp32", "optimizer": {"lr": 3e-4}},
    }
    file.write_text(yaml.safe_dump(recipe))
    nightly = {"recipe": file.name, "timezone": "UTC", "train": "0 0 29 2 *", "gpu_hours": 10}
    (folder / "schedules.yaml").write_text(yaml.safe_dump({"version": 1, "nightly": [nightly]}))
    ports = ("--prefect-port=0", "--mlflow-port=0")
    served = omnigrpo(home, "up", folder / "schedules.yaml", "--json", *ports).json
    mlflow = MlflowClient(served["mlflow_url"], served["mlflow_url"])

    def command(name, *arguments, settings=(), expect=0):
        return omnigrpo(home, name, *arguments, *as_flags(settings), "--json", expect=expect).json

    def curve(run_id, name):
        return [it.value for it in sorted(mlflow.get_metric_history(run_id, name), key=lambda it: it.step)]

    def start(deployment, **parameters):
        prefect = PrefectApi(served["prefect_url"])
        state = prefect.ending(prefect.start(served["deployments"][deployment], **parameters))
        assert state["name"] == "Completed", state
        return command("status")["runs"][0]

    yield SimpleNamespace(**locals())
    omnigrpo(home, "down")


def test_a_task_on_which_grpo_alone_earns_nothing_is_learnt_after_a_warm_up(site):
    cold = site.command("run", site.file, settings=["sft.steps=0", "name=cold"])
    assert site.curve(cold["mlflow_run_id"], "train/reward") == [0] * 30
    assert cold["trained"]["accuracy"] == 0 and "nothing was learnt" in " ".join(cold["decision"]["reasons"])

    warm = site.command("run", site.file)
    rewards, losses = (site.curve(warm["mlflow_run_id"], name) for name in ("train/reward", "sft/loss"))
    warmed = site.command("evaluate", site.file, warm["sft"]["folder"])
    print("losses", losses, "rewards", rewards, "after the warm-up", warmed["accuracy"], warm["trained"])
    assert (len(losses), len(rewards)) == (WARM_UP_STEPS, 30)
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.2 > 0.2
    assert warm["baseline"]["accuracy"] == 0 and warm["trained"]["accuracy"] > 0.9
    assert warm["decision"]["promoted"] and not warmed["leaks"]

    published = Path(warm["published_uri"])
    card, (run,) = (published / "README.md").read_text(), Lineage.load(published / "lineage").runs
    assert "Trained with supervised fine-tuning and GRPO from" in card and f"steps: {WARM_UP_STEPS}" in card
    assert run.results["train"]["inputs"]["sft"]["key"] == run.results["sft"]["key"]


def test_the_warm_up_is_reused_and_its_model_can_be_exported_published_and_trained_from(site):
    folder = site.command("sft", site.file)["folder"]
    other = site.command("train", site.file, settings=["train.steps=1", "train.group_size=4"])
    assert (other["stages"]["sft"], other["stages"]["train"]) == ("reused", "built")
    from_the_form = site.start("sft", recipe=str(site.file))
    assert (from_the_form["stages"]["sft"]["state"], from_the_form["summary"]["folder"]) == ("reused", folder)

    exported = site.command("export", folder, "--out", site.folder / "exported")["folder"]
    published = site.command("publish", site.file, exported, settings=["name=warmed"])
    card = Path(published["published_uri"], "README.md").read_text()
    assert "Trained with supervised fine-tuning from" in card and "Use tags." in card

    from_it = [f"model.source={published['registered_as']}", "sft.steps=0", "train.steps=1", "name=next"]
    leaking = [f"data.held_out.val={site.train_rows}", f"data.source={site.held_out}"]
    refused = site.command("train", site.file, settings=[*from_it, *leaking], expect=2)
    assert "Held-out rows are in the training lineage" in refused["error"]
    continued = site.command("train", site.file, settings=[*from_it, "train.group_size=4"])
    assert site.curve(continued["mlflow_run_id"], "train/reward")[0] > 0  # the base model earns none
    # An export rounds to the source's bf16, which changes some draws, so the weights are compared instead.
    weights = HubWeights(Path(published["published_uri"]))
    family, warmed = Checkpoint(Path(folder)).family, TorchDistReader(Path(folder))
    for tensor in family.model_tensors:
        found, trained = weights.read(tensor.name), tensor.assemble(warmed)
        assert torch.allclose(found.float(), trained.float(), rtol=2**-7, atol=0), tensor.name


def test_a_night_from_the_champion_does_not_warm_up_again(site):
    site.file.write_text(yaml.safe_dump(site.recipe | {"train": site.recipe["train"] | {"steps": 2}}))
    night = site.start("colours-training")
    assert "sft" not in night["stages"] and night["stages"]["train"]["state"] == "built"
    lineage = Lineage.load(Path(night["summary"]["published_uri"], "lineage"))
    assert ["sft" in run.results for run in lineage.runs] == [True, False]


def test_a_first_night_warms_up_and_is_charged_for_it(site):
    first = load_recipe(site.file, ["name=first", "sft.steps=2", "train.steps=1"])
    site.file.write_text(yaml.safe_dump(first.model_dump(mode="json")))
    assert site.start("colours-training")["stages"]["sft"]["state"] == "built"
    (accounts,) = json.loads((site.home / "nights/first/ledger.json").read_text())["nights"].values()
    assert accounts["sft"] > 0


def test_a_warm_up_that_is_paused_and_killed_leads_to_the_training_of_an_unbroken_one(
    prefect, mlflow, tmp_path
):
    settings = [*ONE_RANK, "sft.steps=40", "train.steps=2", "train.checkpoints.every=5"]
    settings += ["generation.engine=megatron", "model.check_parity=false"]
    servers = {"PREFECT_API_URL": str(prefect.base_url)}
    unbroken, broken = (
        RealRun(tmp_path / it, it, settings, mlflow, servers) for it in ("unbroken", "broken")
    )
    expected = unbroken.complete("train")

    broken.start("train")
    broken.await_step(2)
    broken.command.process.send_signal(signal.SIGINT)
    assert broken.command.finish().code == 130 and "Training is saved at step" in broken.command.stderr
    assert unfinished(broken.history) and broken.saves  # which retention then spares
    broken.start("train")
    broken.await_step(18)
    broken.kill(*broken.find("flow"), in_save=False)
    broken.command.finish()
    found = broken.complete("train")

    assert 10 <= found["sft"]["resumed_from"] < 40
    assert weights_of(found["folder"]) == weights_of(expected["folder"])
    for name in ("sft/loss", "train/loss"):
        assert broken.curve(name) == unbroken.curve(name)
    broken.assert_told_once(2)
