"""Recipes that build on others, the learning rate's schedule, and the names of metrics."""

import pytest
import torch
from transformers import get_scheduler

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.recipes.train import OptimizerSettings
from tests.support.data import write


def test_a_recipe_is_its_bases_with_its_own_keys_on_top_and_each_path_is_its_own_files(tmp_path):
    write(tmp_path / "team/rows.csv", "")
    write(tmp_path / "team/ask.jinja", "\ufeffQ: {{ question }}\n")
    base = "extends: smoke\ndata: {source: rows.csv}\nprompt: {template: ask.jinja, system: Hi}"
    write(tmp_path / "team/base.yaml", base + "\ntrain: {seed: 1}")
    own = (
        "extends: ../team/base.yaml\nprompt: {system: null}\ntrain: {steps: 9}\nrewards: {weights: {anls: 1}}"
    )
    changes = [
        f"data.source={tmp_path}/team/rows.csv",
        "train.seed=1",
        "train.steps=9",
        "rewards.weights={anls: 1}",
    ]
    expected = load_recipe("smoke", changes, {"prompt": {"template": "Q: {{ question }}\n"}})
    assert load_recipe(write(tmp_path / "me/mine.yaml", own)) == expected


def test_extending_a_shipped_recipe_gives_its_preset_as_overrides_do(tmp_path):
    own = write(
        tmp_path / "mine.yaml", "extends: omni-clevr-1n8g\ncluster: {gpu: GB200}\ngeneration: {tp: 2}"
    )
    assert load_recipe(own) == load_recipe("omni-clevr-1n8g", ["cluster.gpu=GB200", "generation.tp=2"])
    assert load_recipe(own).cluster.gpus_per_node == 4


@pytest.mark.parametrize(
    ("base", "cause"),
    [("b.yaml", "extends itself"), ("smok", "Did you mean smoke"), ("[a, b]", "one recipe")],
)
def test_a_base_that_cannot_be_used_is_named(base, cause, tmp_path):
    write(tmp_path / "b.yaml", "extends: a.yaml")
    with pytest.raises(UserError, match=cause):
        load_recipe(write(tmp_path / "a.yaml", f"extends: {base}"))


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_schedule_is_that_of_transformers(schedule):
    ours = OptimizerSettings(lr=0.5, schedule=schedule, warmup_steps=3, warmup_from=0)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    theirs = get_scheduler(schedule, optimizer, 3, 12).lr_lambdas[0]
    assert [ours.lr_at(step + 1, 12) for step in range(12)] == pytest.approx(
        [0.5 * theirs(it) for it in range(12)]
    )
    assert OptimizerSettings(lr=1, schedule=schedule, decay_steps=4, decay_to=0.1).lr_at(9, 12) == 0.1


@pytest.mark.parametrize(
    ("metric", "name"),
    [
        ("reward", "reward"),
        ("anls", "anls"),
        ("near", "near"),
        ("near/low", "near/low"),
        ("mine.py:near/low", "near/low"),
    ],
)
def test_a_metric_is_named_in_short_or_as_its_reward_is(metric, name, tmp_path):
    write(tmp_path / "mine.py", "")
    text = f"rewards: {{weights: {{'mine.py:near': 1}}}}\nevaluate: {{metric: '{metric}'}}"
    assert load_recipe(write(tmp_path / "a.yaml", text)).metric.name == name


@pytest.mark.parametrize(
    ("metric", "remedy"), [("neer", "Use one of accuracy, reward, exact"), ("judge", "judge.url")]
)
def test_a_metric_that_cannot_be_had_is_refused(metric, remedy):
    with pytest.raises(UserError, match=remedy):
        load_recipe("smoke", [f"evaluate.metric={metric}"])


def test_a_users_function_takes_a_built_in_name_unless_the_recipe_uses_both():
    own = ["rewards.weights={'mine:iou': 1}", "evaluate.metric=iou"]
    assert load_recipe(None, own).metric == ("iou", "mine:iou")
    both = load_recipe(None, [*own, "rewards.weights.iou=1"])
    assert (both.metric, both.rewards.labels()["mine:iou"]) == (("iou", "iou"), "iou-2")
