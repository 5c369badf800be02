"""The real loop with `generation.max_staleness`. tests/system/test_staleness.py shows that it learns."""

import json
from collections import Counter

import pytest

from omnigrpo.core.errors import WatchdogError
from omnigrpo.core.rollouts.in_flight import row_at
from omnigrpo.core.training import loop
from omnigrpo.core.training.guards import health_problems, training_notes
from omnigrpo.core.training.trainer import Trainer
from tests.core.training.test_interruptions import KilledAtStep
from tests.core.training.test_loop import rewarded_by
from tests.support.colours import coloured_squares
from tests.support.models import OMNI, examples, ragged_omni
from tests.support.rewards import only_with_an_image, scattered
from tests.support.training import tiny_recipe, train_in_process

ROWS = coloured_squares(shuffled=False)


def recipe_with(engine="megatron", staleness=1, generation=None, reward=scattered, **train):
    generation = {"engine": engine, "max_staleness": staleness, "max_new_tokens": 32} | (generation or {})
    keys = {"steps": 6, "prompts_per_step": 3, "group_size": 3, "optimizer": {"lr": 1e-4}} | train
    return tiny_recipe(ragged_omni(), rewarded_by(reward), generation, **keys)


@pytest.fixture
def trained(monkeypatch):
    """The groups that each step last gave the trainer, without its probe."""
    by_step, train = {}, Trainer.train

    def watched(self, groups, step):
        by_step[step] = [it.group for it in groups if not it.is_probe]
        return train(self, groups, step)

    monkeypatch.setattr(Trainer, "train", watched)
    return by_step


def assert_each_row_once(trained, recipe):
    count = recipe.train.steps * recipe.train.prompts_per_step
    expected = Counter(ROWS[row_at(index, len(ROWS), recipe.train.seed)].id for index in range(count))
    assert Counter(group.prompt.id for groups in trained.values() for group in groups) == expected


@pytest.mark.parametrize(("engine", "staleness"), [("megatron", 1), ("megatron", 3), ("vllm", 2)])
def test_every_row_is_trained_once_and_whole_within_the_limit(engine, staleness, trained, tmp_path):
    recipe = recipe_with(engine, staleness, validation={"every": 2, "rows": 2})
    state = train_in_process(recipe, ROWS, tmp_path, {"held": ROWS[:2]})
    assert_each_row_once(trained, recipe)
    assert (state.buffer.rows_drawn, state.buffer.carried_over) == (18, ())
    assert max(metrics["stale_steps"] for metrics in state.history) == staleness
    completions = [it for groups in trained.values() for group in groups for it in group.completions]
    assert any(len(set(it.policy_versions)) > 1 for it in completions), "some were sampled across a refit"
    assert all(len(it.token_ids) == 32 for it in completions if it.finish_reason == "length")
    assert max(metrics["tmpe"] for metrics in state.history) < 1.001
    assert max(metrics.get("stale_tmpe", 1) for metrics in state.history) > 1.01


def test_a_kill_neither_loses_nor_repeats_the_rows_in_flight(trained, tmp_path):
    recipe = recipe_with(staleness=2, checkpoints={"every": 1})
    with pytest.raises(KeyboardInterrupt):
        train_in_process(recipe, ROWS, tmp_path, sink=KilledAtStep(2))
    saved = json.loads((tmp_path / "step-000001" / "progress.json").read_text())
    assert (saved["format_version"], saved["rows_drawn"], len(saved["carried_over"])) == (2, 9, 6)
    assert saved["carried_over"] != list(range(3, 9)), "rows were trained out of their order"
    train_in_process(recipe, ROWS, tmp_path)
    assert_each_row_once(trained, recipe)
    assert json.loads((tmp_path / "step-000006" / "progress.json").read_text())["format_version"] == 1


def test_a_run_that_turns_out_shorter_still_takes_its_oldest_rows_first(trained, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train_in_process(
            recipe_with(staleness=3, checkpoints={"every": 1}), ROWS, tmp_path, sink=KilledAtStep(2)
        )
    state = train_in_process(recipe_with(staleness=3, steps=2), ROWS, tmp_path)
    ids = [group.prompt.id for groups in trained.values() for group in groups]
    assert len(set(ids)) == 6 and (state.buffer.rows_drawn, len(state.buffer.carried_over)) == (12, 6)


def test_overlap_counts_as_one_of_the_stale_steps(trained, tmp_path):
    generation = {"colocated": False, "overlap": True}
    recipe = recipe_with("vllm", 2, generation, loss={"importance_cap": 2})
    history = train_in_process(recipe, ROWS, tmp_path).history
    assert_each_row_once(trained, recipe)
    assert max(metrics["stale_steps"] for metrics in history) == 2
    assert max(metrics["tmpe"] for metrics in history) < 1.001


def test_dynamic_sampling_replaces_carried_over_groups_whose_rewards_agree(trained, tmp_path):
    rows = examples(OMNI)[:2]  # the second has no image, and so teaches nothing
    state = train_in_process(
        recipe_with(reward=only_with_an_image, sampling_rounds=6, steps=3), rows, tmp_path
    )
    assert {group.prompt.id for groups in trained.values() for group in groups} == {"wide"}
    assert state.buffer.rows_drawn > 9 and not state.buffer.carried_over


def test_drift_is_no_fault_and_drops_no_completion(tmp_path):
    keys = {
        "optimizer": {"lr": 3e-3},
        "mismatch": {"limit": 1.01},
        "watchdog": {"tmpe": 1.001, "patience": 2},
    }
    recipe = recipe_with(staleness=2, **keys)
    history = train_in_process(recipe, ROWS, tmp_path).history
    assert max(metrics.get("stale_tmpe", 1) for metrics in history) > 1.2
    assert not any(metrics["mismatched_completions"] for metrics in history)
    assert not health_problems(history, recipe.train)
    assert "Lower generation.max_staleness" in training_notes(history)[0]


def test_a_refit_that_does_nothing_is_a_fault_though_every_trained_group_is_stale(monkeypatch, tmp_path):
    def forgetful(trainer, engine, version, trained_only):
        engine.refit([] if version else trainer.weights(trained_only), version)

    monkeypatch.setattr(loop, "sync_weights", forgetful)
    keys = {"optimizer": {"lr": 3e-3}, "mismatch": {"limit": 1.01}}
    with pytest.raises(WatchdogError, match="at step 2: sampler and trainer disagree on 3 of 3"):
        train_in_process(recipe_with("vllm", 3, **keys), ROWS, tmp_path)


@pytest.mark.parametrize(("engine", "overlap"), [("megatron", False), ("vllm", False), ("vllm", True)])
def test_if_the_weights_hardly_move_carried_over_tokens_agree_with_the_trainer(engine, overlap, tmp_path):
    generation = {"colocated": not overlap, "overlap": overlap}
    keys = {"optimizer": {"lr": 1e-12}, "loss": {"importance_cap": 2}, "router_replay": "auto"}
    history = train_in_process(recipe_with(engine, 2, generation, **keys), ROWS, tmp_path).history
    assert max(metrics["stale_tmpe"] for metrics in history if "stale_tmpe" in metrics) < 1.001
