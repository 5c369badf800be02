"""What a record must hold before it fills an item."""

import math
from pathlib import Path

import pytest

from omnigrpo.core.errors import UserError
from omnigrpo.core.verification.card import WORKFLOWS
from omnigrpo.core.verification.checkout import RECIPES
from omnigrpo.core.verification.filling import fill_card
from omnigrpo.core.verification.judging import Drift
from omnigrpo.core.verification.record import read_record
from tests.support.cards import commit_all, days_ago, git, made_up_record, replace_in, small_repository


@pytest.fixture
def checkout(tmp_path):
    return small_repository(tmp_path)


def verified(checkout):
    return checkout.setup("tiny", "gpu").verified


def set_point(curves, name, step, value):
    curves[name][step - 1] = (step, value)


def test_an_item_gets_its_metrics_from_the_last_ten_steps(checkout):
    fill_card(checkout, made_up_record(checkout))
    item = verified(checkout)["train"]
    assert item.metrics == {
        **{"steps": 12, "first_loss": 0.01, "last_loss": 0.12, "first_reward": 0.05, "last_reward": 0.6},
        **{"tmpe": 1.01, "step_seconds": 5, "tokens_per_step": 7500, "tokens_per_s_per_gpu": 750},
        **{"tflops_per_gpu": 10, "peak_gib": 29},
    }
    assert (item.commit, item.gpus, item.image) == (git(checkout.root, "rev-parse", "HEAD"), 2, None)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda curves: curves["loss"].pop(4), "Step 5 of 12 is missing"),
        (lambda curves: [points.pop() for points in curves.values()], "Step 12 of 12 is missing"),
        (lambda curves: curves["reward"].append((3, 0.2)), "Step 3 has one reward too many"),
        (lambda curves: set_point(curves, "loss", 2, math.nan), "At step 2, loss is nan"),
        (lambda curves: set_point(curves, "grad_norm", 7, math.inf), "At step 7, grad_norm is inf"),
        (lambda curves: set_point(curves, "skipped_updates", 6, 1), "Step 6 skipped 1"),
        (
            lambda curves: [set_point(curves, "teaching_groups_share", n, 0) for n in range(1, 13)],
            "nothing was",
        ),
    ],
)
def test_a_faulty_step_verifies_no_training_and_spares_the_other_items(
    checkout, tmp_path_factory, spoil, reason
):
    spoil((record := made_up_record(checkout)).curves)
    (file := tmp_path_factory.mktemp("record") / "record.json").write_text(record.model_dump_json())
    refused = fill_card(checkout, read_record(file)).refused
    assert list(refused) == ["train", "resume", "long_context"]
    assert reason in refused["train"]
    assert list(verified(checkout)) == ["convert", "round_trip", "forward_parity", "evaluate", "serve"]


@pytest.mark.parametrize(
    ("spoil", "workflow", "reason"),
    [
        (lambda it: set_point(it.resumed_curves, "grad_norm", 11, 1.52), "resume", "grad_norm 1.52, not 1.5"),
        (lambda it: setattr(it, "resumed_from", 0), "resume", "did not resume"),
        (lambda it: setattr(it, "resumed_from", 12), "resume", "did not resume"),
        (
            lambda it: it.curves.update(longest_completion=it.curves["entropy"]),
            "long_context",
            "had 600 tokens",
        ),
        (lambda it: it.figures.pop("serve"), "serve", "no value"),
        (lambda it: it.failures.update(evaluate="It crashed."), "evaluate", "It crashed."),
    ],
)
def test_a_workflow_that_was_not_shown_keeps_its_last_item(checkout, spoil, workflow, reason):
    fill_card(checkout, made_up_record(checkout))
    before, record = verified(checkout), made_up_record(checkout)
    record.software = "torch 3"
    spoil(record)
    refused = fill_card(checkout, record).refused
    assert list(refused) == [workflow] and reason in refused[workflow]
    assert [name for name, item in verified(checkout).items() if item == before[name]] == [workflow]


def test_a_high_tmpe_is_refused_unless_the_limit_is_raised_in_the_items_command(checkout):
    def filled(*overrides):
        record = made_up_record(checkout, *overrides)
        record.curves["tmpe"] = [(step, 1.31) for step, _ in record.curves["tmpe"]]
        return fill_card(checkout, record)

    assert "The median TMPE was 1.310" in filled().refused["train"]
    assert filled("train.watchdog.tmpe=1.5").verified["train"]["tmpe"] == 1.31
    assert "--set train.watchdog.tmpe=1.5" in verified(checkout)["train"].command


def test_the_first_of_a_runs_items_can_be_made_unverified_by_hand(checkout):
    fill_card(checkout, made_up_record(checkout))
    text = (file := checkout.card_file("tiny")).read_text()
    first = text[text.index("convert:") : text.index("      round_trip:")]
    replace_in(file, first, "convert: {status: unverified}\n")
    assert list(verified(checkout)) == list(WORKFLOWS[1:])


def test_drift_is_what_moved_by_over_five_percent(checkout):
    assert fill_card(checkout, made_up_record(checkout)).drift == []
    record = made_up_record(checkout)
    record.figures |= {"evaluate": {"accuracy": 0.4, "rows": 6}, "serve": {"tokens": 8, "tmpe": 1.04}}
    judgement = fill_card(checkout, record)
    assert judgement.drift == [Drift("evaluate", "accuracy", 0.5, 0.4)]
    assert "Drift in evaluate: accuracy went from 0.5 to 0.4 (-20%)" in judgement.lines()


def test_a_record_gets_the_commit_whose_code_it_ran(checkout):
    code = checkout.root / "omnigrpo/core/code.py"
    code.write_text("answer = 2\n")
    record = made_up_record(checkout).model_copy(update={"date": days_ago(3)})
    with pytest.raises(UserError, match="its tree was dirty"):
        fill_card(checkout, record)
    ran = commit_all(checkout.root)
    code.write_text("answer = 3\n")
    commit_all(checkout.root)
    fill_card(checkout, record)
    assert (verified(checkout)["train"].commit, verified(checkout)["train"].date) == (
        ran,
        checkout.commit_date(ran),
    )


@pytest.mark.parametrize("override", ["train.seed=1", "train.share_prompts=false"])
def test_a_record_of_another_recipe_is_refused(checkout, override):
    with pytest.raises(UserError, match="not the card's setup"):
        fill_card(checkout, made_up_record(checkout, override))


def test_a_record_of_other_hardware_or_of_a_recipe_that_has_changed_is_refused(checkout):
    record = made_up_record(checkout)
    with pytest.raises(UserError, match="for Hopper, and the device is CPU"):
        fill_card(checkout, record.model_copy(update={"device": "CPU"}))
    replace_in(checkout.root / RECIPES / "tiny.yaml", "1.0e-3", "2.0e-3")
    with pytest.raises(UserError, match="The setup has changed since"):
        fill_card(checkout, record)
    assert not verified(checkout)


def test_execution_keys_are_in_the_command_but_a_sites_names_are_not(checkout):
    record = made_up_record(checkout, "train.recompute=true", "cluster.slurm.account=secret-team")
    fill_card(checkout, record)
    assert "tiny gpu --set train.recompute=true --out" in verified(checkout)["train"].command
    assert "secret-team" not in checkout.card_file("tiny").read_text()


def test_a_record_that_the_released_code_wrote_fills_its_items(checkout):
    judgement = fill_card(checkout, read_record(Path(__file__).with_name("released_record.json")))
    assert list(judgement.verified) == list(WORKFLOWS)
    item = verified(checkout)["train"]
    assert (item.commit, item.gpus) == (git(checkout.root, "rev-parse", "HEAD"), 2)
