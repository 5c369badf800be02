"""Which results a change makes anew, in a recipe with a warm-up."""

import shutil

import pytest

from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.recipes.section import convergence, keyed_values
from omnigrpo.core.recipes.sft import SftSettings
from omnigrpo.core.recipes.train import TrainSettings
from omnigrpo.core.results.manifest import describe
from omnigrpo.tasks.stages import keys
from omnigrpo.tasks.stages.inputs import Inputs
from tests.support.data import json_lines, png, write

ALL = {"sft", "sft saves", "train"}


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("OMNIGRPO_HOME", str(tmp_path / "home"))


def inputs_of(*overrides):
    return Inputs.resolve(load_recipe(None, ["model.source=random:tiny-smolvlm", "sft.steps=5", *overrides]))


def keys_of(*overrides):
    inputs = inputs_of(*overrides)
    warm_up = keys.sft_job(inputs)
    return {"sft": warm_up.key, "sft saves": warm_up.history, "train": keys.train_job(inputs).key}


def differing(before, after):
    return {name for name in before if before[name] != after[name]}


@pytest.mark.parametrize(
    ("override", "changed"),
    [
        *(
            (f"train.{it}", {"train"})
            for it in ("steps=7", "first_row=9", "prompts_per_step=4", "group_size=3")
        ),
        *((f"train.{it}", {"train"}) for it in ("updates_per_step=2", "sampling_rounds=2", "loss.kl=0.1")),
        *((f"train.optimizer.{it}", {"train"}) for it in ("lr=3e-6", "schedule=cosine", "warmup_steps=2")),
        *((f"generation.{it}", {"train"}) for it in ("temperature=2", "max_new_tokens=5", "engine=megatron")),
        ("train.mismatch.limit=9", {"train"}),
        ("rewards.weights={exact: 1}", {"train"}),
        ("rewards.weights={'omnigrpo.core.rewards.examples:letter_share': 1}", {"train"}),
        ("sft.steps=6", {"sft", "train"}),
        *((f"sft.{it}", ALL) for it in ("batch_size=2", "lr=0.1", "schedule=cosine", "warmup_steps=1")),
        *(
            (f"train.{it}", ALL)
            for it in ("seed=1", "freeze=[tower]", "precision=fp32", "optimizer.beta2=0.9")
        ),
        ("train.optimizer.lr=1e-3", ALL),
        ("rewards.answer_format=boxed", ALL),
        ("data.columns.response=none", ALL),
        ("sft.lr=1e-5", set()),
        ("train.parallel.tp=2", set()),
        ("train.checkpoints.every=1", set()),
    ],
)
def test_a_setting_changes_exactly_the_results_that_depend_on_it(override, changed):
    assert differing(keys_of(), keys_of(override)) == changed


@pytest.mark.parametrize(
    ("fixed", "override", "changed"),
    [
        ("sft.lr=1e-4", "train.optimizer.lr=1e-3", {"train"}),
        ("sft.schedule=linear", "sft.steps=6", ALL),
        ("prompt.instruction=Answer.", "rewards.think=true", ALL),
        ("rewards.weights={iou: 1}", "rewards.iou.answer_box=xywh", ALL),
    ],
)
def test_some_settings_count_only_beside_others(fixed, override, changed):
    assert differing(keys_of(fixed), keys_of(fixed, override)) == changed


def test_without_steps_the_warm_ups_keys_change_no_training():
    assert keys_of("sft.steps=0")["train"] == keys_of("sft.steps=0", "sft.lr=1", "sft.batch_size=2")["train"]


def test_a_later_key_of_the_trainer_reaches_the_warm_up_and_its_key():
    class Later(TrainSettings):
        rank: int = convergence(0, "A later key.")

    assert keyed_values(SftSettings(steps=1).trainer_settings(Later(rank=4)), "train")["rank"] == 4


def test_an_edited_response_makes_a_new_warm_up(tmp_path):
    def keys_with(response):
        row = {"image": write(tmp_path / "data/a.png", png(0)).name, "question": "?", "answer": "1"}
        write(tmp_path / "data/rows.jsonl", json_lines([row | {"response": response}]))
        return keys_of(f"data.source={tmp_path / 'data'}")

    assert differing(keys_with("One."), keys_with("Just one.")) == ALL


def test_training_starts_from_the_warm_ups_very_weights_whatever_its_timings(tmp_path):
    def training_after(weights, timings):
        write(tmp_path / "out/weights.distcp", weights)
        write(tmp_path / "out/journal/entries.jsonl", timings)
        shutil.rmtree(warm_up.slot.folder, ignore_errors=True)
        warm_up.slot.folder.parent.mkdir(parents=True, exist_ok=True)
        warm_up.slot.commit(tmp_path / "out", describe(tmp_path / "out", "sft", warm_up.inputs, {}))
        return keys.next_training_job(inputs)

    warm_up = keys.next_training_job(inputs := inputs_of())
    first, again, other = training_after("a", "1 s"), training_after("a", "2 s"), training_after("b", "1 s")
    assert (warm_up.stage, first.stage, first.fields["checkpoint"]) == ("sft", "train", warm_up.slot.folder)
    assert first.history == again.history != other.history
