"""The verify flow for real, in a clone of the project: by hand, and from a schedule."""

import pytest
import yaml
from mlflow import MlflowClient

from omnigrpo.core.verification.checkout import CARDS, Checkout
from omnigrpo.core.verification.checks import check_cards
from tests.support.cards import commit_all, copy_of_the_project, edit_card, git
from tests.support.command import omnigrpo
from tests.support.prefect_api import PrefectApi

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
    print(clone.card_file("tiny-omni").read_text(), command.stderr)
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


def test_a_scheduled_verification_runs_anew_reports_drift_and_refuses_a_dirty_tree(clone, tmp_path):
    only_convert = {"items": {"convert": {"status": "unverified"}}, "overrides": ["model.check_parity=false"]}
    edit_card(clone, lambda card: card["setups"]["cpu"].update(only_convert), "tiny-omni")
    entry = {"card": "tiny-omni", "setup": "cpu", "cron": "0 3 29 2 *", "timezone": "UTC"}
    (file := tmp_path / "schedules.yaml").write_text(yaml.safe_dump({"version": 1, "verify": [entry]}))
    home, ports = tmp_path / "home", ["--prefect-port=0", "--mlflow-port=0"]
    served = omnigrpo(home, "up", file, "--json", *ports, PYTHONPATH=str(clone.root)).json
    try:
        prefect, deployment = PrefectApi(served["prefect_url"]), served["deployments"]["verify-tiny-omni-cpu"]
        assert served["schedules"] == {"verify-tiny-omni-cpu": "0 3 29 2 * (UTC)"}
        assert (state := prefect.ending(prefect.start(deployment)))["name"] == "Completed", state

        def miscount(card):
            card["setups"]["cpu"]["items"]["convert"]["metrics"]["tensors"] = 1

        edit_card(clone, miscount, "tiny-omni")
        state = prefect.ending(prefect.start(deployment))
        assert state["name"] == "Drifted" and "tensors went from 1 to" in state["message"], state
        mlflow = MlflowClient(served["mlflow_url"], served["mlflow_url"])
        runs = mlflow.search_runs([mlflow.get_experiment_by_name("verify-tiny-omni").experiment_id])
        assert (
            len({run.data.tags["result.convert"] for run in runs if "result.convert" in run.data.tags}) == 2
        )

        (clone.root / "notes.txt").touch()
        state = prefect.ending(prefect.start(deployment))
        assert state["type"] == "FAILED" and "dirty" in state["message"], state
    finally:
        omnigrpo(home, "down")
