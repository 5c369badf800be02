"""Each check, on a card that passes until one thing is made wrong."""

import json
import math
import shutil

import pytest

from omnigrpo.core.hardware import GPUS
from omnigrpo.core.training.guards import find_alarm, health_problems
from omnigrpo.core.verification.card import WORKFLOWS
from omnigrpo.core.verification.checkout import CATALOG, RECIPES, SUPPORT_TABLE, Checkout
from omnigrpo.core.verification.checks import check_cards
from omnigrpo.core.verification.filling import fill_card
from omnigrpo.core.verification.pages import write_pages
from tests.support.cards import (
    commit_all,
    days_ago,
    edit_card,
    git,
    made_up_record,
    replace_in,
    small_repository,
    step_metrics,
)
from tests.support.command import omnigrpo


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    checkout = small_repository(tmp_path_factory.mktemp("filled"))
    assert not fill_card(checkout, made_up_record(checkout)).refused
    # One verified item is enough, and each costs several calls of git.
    others = {workflow: {"status": "unverified"} for workflow in WORKFLOWS if workflow != "train"}
    edit_card(checkout, lambda card: items(card).update(others))
    write_pages(checkout)
    commit_all(checkout.root)
    return checkout.root


@pytest.fixture
def checkout(filled, tmp_path):
    return Checkout(shutil.copytree(filled, tmp_path / "clone"))


def items(card):
    return card["setups"]["gpu"]["items"]


def recorded_settings(card):
    [ran] = card["recipes"].values()
    return ran["convergence"]


def short_context(card):
    train = items(card)["train"]
    return train | {"metrics": train["metrics"] | {"longest_tokens": 8192}}


def problems(checkout):
    return "\n".join(check_cards(checkout).problems)


def test_the_projects_own_cards_hold(tmp_path):
    found = omnigrpo(tmp_path, "cards", "check", "--json").json
    assert (found["ok"], found["problems"]) == (True, [])
    assert all("commit" in text for text in found["unchecked"])  # and so the pages were checked


def test_a_setup_gets_the_layout_for_its_hardware():
    for setup in Checkout().cards()["omni-30b"].setups.values():
        cluster = Checkout().recipe(setup.recipe, setup.overrides).cluster
        gpus = 1 if setup.recipe.endswith("-1g") else GPUS[setup.hardware].gpus_per_node
        assert (cluster.gpu, cluster.gpus_per_node) == (setup.hardware, gpus)


def test_a_card_that_a_run_filled_holds(checkout):
    found = check_cards(checkout)
    assert (found.problems, found.unchecked, found.verified_items) == ([], [], 1)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"date": days_ago(2)}, "is before its commit"),
        ({"commit": "0123456789" * 3 + "abcdefabcd"}, "not in this branch's history"),
        ({"commit": "HEAD"}, "commit: String should match"),
        ({"gpus": 4}, "tokens/s/GPU is not"),
        ({"device": "NVIDIA A100-SXM4-80GB"}, "but the setup is for Hopper"),
        ({"recipe": "other"}, "has no other under `recipes`"),
        ({"status": "unverified"}, "commit: no such key here"),
        ({"gpus": 0}, "with 0 GPUs, but the setup is for Hopper"),
        ({"date": "31/01/2026"}, "date: write it as YYYY-MM-DD, not 31/01/2026"),
    ],
)
def test_a_wrong_item_fails(checkout, change, problem):
    edit_card(checkout, lambda card: items(card)["train"].update(change))
    assert problem in problems(checkout)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"tokens_per_s_per_gpu": 751}, "tokens/s/GPU is not"),
        ({"tokens_per_step": 7600}, "tokens/s/GPU is not"),
        ({"step_seconds": 4.9}, "tokens/s/GPU is not"),
        ({"last_loss": math.nan}, "finite"),
        ({"steps": 9}, "the means need 10"),
    ],
)
def test_a_wrong_metric_fails(checkout, change, problem):
    edit_card(checkout, lambda card: items(card)["train"]["metrics"].update(change))
    assert problem in problems(checkout)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda card: items(card)["train"]["metrics"].pop("peak_gib"), "no value for peak_gib"),
        (lambda card: items(card).update(serve={"status": "verified"}), "commit: this key is required"),
        (lambda card: items(card).update(serve={"status": "unsupported"}), "reason: this key is required"),
        (lambda card: items(card).pop("serve"), "Hopper has no item for serve"),
        (lambda card: card["setups"]["gpu"].update(hardware="TPU"), "hardware TPU is unknown"),
        (lambda card: card["setups"]["gpu"].update(hardware="CPU"), "gpus_per_node does not suit CPU"),
        (lambda card: card["setups"]["gpu"].update(recipe="gone"), "There is no recipe"),
        (lambda card: card["setups"]["gpu"]["overrides"].append("train.seed=1"), "train.seed from 42 to 1"),
        (lambda card: card.update(model="owner/other"), "not owner/other"),
        (lambda card: card.update(format_version=2), "Upgrade omnigrpo"),
        (lambda card: card.clear(), "has no format_version"),
        (lambda card: card.update(title=None), "title: it has no value"),
        (
            lambda card: items(card).update(serve={"status": "Unverified"}),
            "'Unverified' found using 'status'",
        ),
        (lambda card: items(card).update(long_context=short_context(card)), "8192 tokens, not over 8192"),
    ],
)
def test_a_wrong_card_fails(checkout, change, problem):
    edit_card(checkout, change)
    assert problem in problems(checkout)


def test_a_key_that_is_set_twice_fails_and_a_quoted_version_does_not(checkout):
    replace_in(file := checkout.card_file("tiny"), "format_version: 1", "format_version: '1'")
    assert problems(checkout) == ""
    replace_in(file, "title: Tiny", "title: Tiny\ntitle: Other")
    assert "title: set twice" in problems(checkout)


def test_the_slices_fp8_setup_tolerates_the_tmpe_that_a_gpu_measured():
    setup = Checkout().setup("omni-slice", "hopper-fp8")
    train = Checkout().recipe(setup.recipe, setup.overrides).train
    history = [step_metrics(step) | {"tmpe": 1.31} for step in range(1, train.steps + 1)]
    assert (find_alarm(history, train.watchdog), health_problems(history, train)) == (None, [])


def test_the_recipe_must_have_existed_at_the_commit(checkout):
    first = git(checkout.root, "rev-list", "--max-parents=0", "HEAD")
    edit_card(checkout, lambda card: items(card)["train"].update(commit=first))
    assert "The recipe tiny did not exist" in problems(checkout)


def test_a_commit_that_was_rebased_away_fails_though_git_still_has_it(checkout):
    dropped = commit_all(checkout.root)
    git(checkout.root, "reset", "--quiet", "HEAD~")
    edit_card(checkout, lambda card: items(card)["train"].update(commit=dropped))
    assert "not in this branch's history" in problems(checkout)


def test_a_convergence_setting_stales_an_item_and_an_execution_setting_does_not(checkout):
    recipe = checkout.root / RECIPES / "tiny.yaml"
    replace_in(recipe, "row_tokens: 4096", "row_tokens: 512\n  parallel: {tp: 2}")
    replace_in(recipe, "gpus_per_node: 2", "gpus_per_node: 8")
    assert problems(checkout) == ""
    replace_in(recipe, "1.0e-3", "2.0e-3")
    assert "train.optimizer.lr from 0.001 to 0.002" in problems(checkout)
    edit_card(checkout, lambda card: recorded_settings(card).update({"train.optimizer.lr": 0.002}))
    assert "is not what the card says ran" in problems(checkout)


def test_an_item_of_another_model_revision_than_the_pinned_one_fails(checkout):
    replace_in(checkout.root / RECIPES / "tiny.yaml", 'tiny-omni"', f'tiny-omni", revision: {"a" * 40}')
    edit_card(checkout, lambda card: items(card)["train"].update(model_revision="b" * 40))
    assert f"It ran model revision {'b' * 40}" in problems(checkout)


def test_a_changed_default_stales_an_item(checkout):
    edit_card(checkout, lambda card: recorded_settings(card).update({"train.loss.clip_low": 0.1}))
    assert "changed since it was verified: train.loss.clip_low from 0.1 to 0.2" in problems(checkout)


def test_a_key_that_is_newer_than_an_item_stales_it_only_when_it_is_set(checkout):
    edit_card(checkout, lambda card: recorded_settings(card).pop("train.seed"))
    edit_card(checkout, lambda card: recorded_settings(card).update({"train.since_removed": 1}))
    assert problems(checkout) == ""
    replace_in(checkout.root / RECIPES / "tiny.yaml", "steps: 12", "steps: 12\n  seed: 7")
    assert "train.seed from 42 to 7" in problems(checkout)


@pytest.mark.parametrize("kind", ["shallow clone", "export", "export inside another repository"])
def test_without_the_history_a_commit_is_unchecked_and_the_rest_is_checked(filled, tmp_path, kind):
    git(tmp_path, "clone", "--quiet", "--depth=1", f"file://{filled}", "copy")
    if kind != "shallow clone":
        shutil.rmtree(tmp_path / "copy/.git")
    if "inside" in kind:
        commit_all(tmp_path)
    found = check_cards(checkout := Checkout(tmp_path / "copy"))
    assert found.problems == []
    assert [text.partition(":")[0] for text in found.unchecked] == ["tiny gpu train"]
    replace_in(checkout.root / RECIPES / "tiny.yaml", "1.0e-3", "2.0e-3")
    assert "train.optimizer.lr" in problems(checkout)


@pytest.mark.parametrize("page", [SUPPORT_TABLE, CATALOG])
def test_a_page_that_drifts_from_the_cards_fails(checkout, page):
    replace_in(checkout.root / page, "unverified", "verified")
    assert problems(checkout).startswith(f"{page} is not what the cards give")
    assert write_pages(checkout) == [page]
    assert problems(checkout) == ""
    edit_card(checkout, lambda card: items(card).update(train={"status": "unverified"}))
    assert page in problems(checkout)


def test_what_is_written_above_the_generated_part_of_the_support_table_is_kept(checkout):
    table = checkout.root / SUPPORT_TABLE
    table.write_text((head := "# What has run\n\n") + table.read_text())
    edit_card(checkout, lambda card: items(card).update(train={"status": "unverified"}))
    assert SUPPORT_TABLE in write_pages(checkout)
    assert table.read_text().startswith(head) and "**verified** |" not in table.read_text()


def test_the_pages_give_each_items_status_and_the_command_that_verifies_it(checkout):
    command = "python -m omnigrpo.core.cards tiny gpu --out record.json"
    [card] = json.loads((checkout.root / CATALOG).read_text())["cards"]
    assert [item["workflow"] for item in card["items"] if item["status"] == "verified"] == ["train"]
    assert {item["verify"] for item in card["items"]} == {command}
    table = (checkout.root / SUPPORT_TABLE).read_text()
    assert "| Two GPUs | Hopper |" + " unverified |" * 3 + " **verified** |" in table
    assert f"| `{command}` |" in table
