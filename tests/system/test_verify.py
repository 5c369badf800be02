"""The verify flow for real: from a wheel, in a clone, and from a schedule."""

import json
import zipfile
from pathlib import Path

import pytest
import yaml
from mlflow import MlflowClient

from omnigrpo.core.results.files import checksums, file_names
from omnigrpo.core.verification.checkout import CARDS, Checkout
from omnigrpo.core.verification.checks import check_cards
from tests.support.cards import commit_all, copy_of_the_project, edit_card, git
from tests.support.command import omnigrpo
from tests.support.prefect_api import PrefectApi
from tests.support.uv import uv

pytestmark = [pytest.mark.system, pytest.mark.timeout(2400)]


@pytest.fixture
def clone(tmp_path):
    """With the one card, and nothing verified in a history that this clone lacks."""
    checkout = Checkout(copy_of_the_project(tmp_path / "project"))
    for name in set(checkout.card_names) - {"tiny-omni"}:
        (checkout.root / CARDS / f"{name}.yaml").unlink()

    def forget(card):
        setup = card["setups"]["cpu"]
        setup["items"] |= {
            name: {"status": "unverified"} for name in checkout.setup("tiny-omni", "cpu").verified
        }
        card.update(setups={"cpu": setup}, recipes={})

    edit_card(checkout, forget, "tiny-omni")
    commit_all(checkout.root)
    return checkout


def test_one_command_verifies_tiny_omni(clone, tmp_path):
    home = tmp_path / "home"
    command = omnigrpo(home, "verify", "tiny-omni", "cpu", "--json", PYTHONPATH=str(clone.root))
    assert command.json["commit"] == git(clone.root, "rev-parse", "HEAD")
    assert not git(clone.root, "status", "--short")
    omnigrpo(home, "cards", "fill", command.json["record"], PYTHONPATH=str(clone.root))
    items = clone.setup("tiny-omni", "cpu").verified
    assert list(items) == ["convert", "round_trip", "forward_parity", "train", "resume", "evaluate"]
    assert {name: item.metrics for name, item in items.items()} == command.json["verified"]
    assert {item.commit for item in items.values()} == {git(clone.root, "rev-parse", "HEAD")}
    assert items["resume"].metrics["resumed_from"] == 10
    assert len(set(command.json["mlflow_run_ids"].values())) == 5
    found = check_cards(clone)
    assert (found.problems, found.unchecked) == ([], [])
    assert not list(home.rglob("manifest.json"))
    assert (command.addresses, command.left_behind) == ({"127.0.0.1"}, [])


def only_convert(checkout):
    setup = {"items": {"convert": {"status": "unverified"}}, "overrides": ["model.check_parity=false"]}
    edit_card(checkout, lambda card: card["setups"]["cpu"].update(setup), "tiny-omni")


def test_a_wheel_writes_only_a_record_which_a_clone_takes_in(clone, tmp_path, monkeypatch):
    uv("build", "--wheel", "--out-dir", tmp_path / "dist")
    [wheel] = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
    only_convert(Checkout(site))
    only_convert(clone)
    (site / CARDS / "smolvlm.yaml").write_text("{")
    monkeypatch.chdir(tmp_path)

    def contents():
        return checksums(site, [name for name in file_names(site) if "__pycache__" not in name])

    home, before = tmp_path / "home", contents()
    summary = omnigrpo(home, "verify", "tiny-omni", "cpu", "--json", PYTHONPATH=str(site)).json
    assert (summary["ok"], list(summary["verified"]), summary["commit"]) == (True, ["convert"], None)
    assert Path(summary["record"]).parent == home / "verifications/tiny-omni-cpu"
    omnigrpo(home, "cards", "fill", summary["record"], expect=2, PYTHONPATH=str(site))
    assert contents() == before

    omnigrpo(home, "cards", "fill", summary["record"], PYTHONPATH=str(clone.root))
    item = clone.setup("tiny-omni", "cpu").verified["convert"]
    assert (item.commit, item.metrics) == (
        git(clone.root, "rev-parse", "HEAD"),
        summary["verified"]["convert"],
    )


def test_a_model_is_published_though_its_verification_card_is_unreadable(clone, tmp_path):
    clone.card_file("tiny-omni").write_text("{")
    arguments = ("publish", "smoke", "random:tiny-omni", "--json")
    command = omnigrpo(tmp_path / "home", *arguments, PYTHONPATH=str(clone.root))
    assert "without the verification card tiny-omni" in command.stderr
    published = file_names(Path(command.json["published_uri"]))
    assert "README.md" in published and "verification.json" not in published


def test_a_scheduled_verification_runs_anew_and_reports_drift_also_in_a_dirty_tree(clone, tmp_path):
    only_convert(clone)
    entry = {"card": "tiny-omni", "setup": "cpu", "cron": "0 3 29 2 *", "timezone": "UTC"}
    (file := tmp_path / "schedules.yaml").write_text(yaml.safe_dump({"version": 1, "verify": [entry]}))
    home, ports = tmp_path / "home", ["--prefect-port=0", "--mlflow-port=0"]
    served = omnigrpo(home, "up", file, "--json", *ports, PYTHONPATH=str(clone.root)).json
    try:
        prefect, deployment = PrefectApi(served["prefect_url"]), served["deployments"]["verify-tiny-omni-cpu"]
        assert served["schedules"] == {"verify-tiny-omni-cpu": "0 3 29 2 * (UTC)"}
        assert (state := prefect.ending(prefect.start(deployment)))["name"] == "Completed", state

        [first] = home.glob("verifications/tiny-omni-cpu/*.json")
        first.write_text(json.dumps(json.loads(first.read_text()) | {"figures": {"convert": {"tensors": 1}}}))
        (clone.root / "notes.txt").touch()
        state = prefect.ending(prefect.start(deployment))
        assert state["name"] == "Drifted" and "tensors went from 1 to" in state["message"], state
        mlflow = MlflowClient(served["mlflow_url"], served["mlflow_url"])
        runs = mlflow.search_runs([mlflow.get_experiment_by_name("verify-tiny-omni").experiment_id])
        assert (
            len({run.data.tags["result.convert"] for run in runs if "result.convert" in run.data.tags}) == 2
        )
        second = max(first.parent.glob("*.json"))
        assert str(second) in state["message"]
        assert "dirty" in omnigrpo(home, "cards", "fill", second, expect=2, PYTHONPATH=str(clone.root)).stderr
    finally:
        omnigrpo(home, "down")
