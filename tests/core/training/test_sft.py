"""The warm-up in one process, against transformers' own training and against an unbroken run."""

import itertools
from dataclasses import replace

import pytest
import torch

from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.errors import UserError, WatchdogError
from omnigrpo.core.example import Columns, Example
from omnigrpo.core.families.reference import model_inputs
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.rollouts.buffer import BufferState
from omnigrpo.core.training.checkpoint_trainer import start_sft_trainer, start_trainer
from omnigrpo.core.training.checkpointing import Saves
from omnigrpo.core.training.sft import SupervisedSource, sft_summary
from tests.support.gradients import assert_same_gradients, gradients, hub_gradients
from tests.support.models import OMNI, SMOLVLM, converted, examples, processor, reference_model
from tests.support.real_runs import weights_of
from tests.support.training import warm_up_in_process

RESPONSES = ["<answer>1</answer>", "It has none. <answer>2</answer>", "No.", "An <image> of </s> grey."]


def recipe_with(*overrides, model=OMNI):
    settings = ["model.context=512", "train.precision=fp32", "sft.steps=4", "sft.batch_size=4", "sft.lr=1e-3"]
    return load_recipe(None, [f"model.source={model}", *settings, *overrides])


def with_responses(rows, responses):
    return [replace(row, columns=Columns(trace=it)) for row, it in zip(rows, responses, strict=True)]


def text_rows(*responses):
    return with_responses([Example(f"row{n}", f"Is it {n}?", "1") for n in range(len(responses))], responses)


NAMED = "data.columns.response=trace"


@pytest.mark.parametrize("name", [OMNI, SMOLVLM])
def test_loss_and_gradients_are_those_of_transformers_with_the_prompt_masked(name):
    # GRPO's temperature and loss must not reach the warm-up.
    of_grpo = ["generation.temperature=2", "train.loss.kl=1", "train.updates_per_step=2"]
    recipe = recipe_with(NAMED, "train.freeze=[]", "train.row_tokens=128", *of_grpo, model=name).for_sft()
    rows, ours, model = with_responses(examples(name), RESPONSES), processor(name), reference_model(name)
    # The tokenizer has a token for each byte, so the expected ids need none of our code.
    targets = [[*(i for letter in f" {it}" for i in ours.tokenize(letter)), 2] for it in RESPONSES]
    expected = 0
    for row, target in zip(rows, targets, strict=True):
        prompt = ours.encode(row)
        ids = torch.tensor([[*prompt.token_ids, *target]])
        labels = torch.tensor([[-100] * len(prompt.token_ids) + target])
        loss = model(**model_inputs(prompt, model) | {"input_ids": ids}, labels=labels).loss
        expected += loss * len(target) / sum(map(len, targets))
    expected.backward()

    batch = SupervisedSource(recipe, rows, ours).draw(BufferState())
    sums, found = gradients(start_sft_trainer(recipe, converted(name).folder), batch.groups)
    assert sums["loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert_same_gradients(found, hub_gradients(model), 1e-3)


def test_a_paused_and_an_extended_warm_up_end_with_the_bits_of_an_unbroken_one(tmp_path):
    rows = text_rows("One.", "", "Two, or so.", "a" * 600, "<answer>1</answer>", "Four.", "Five!")
    recipe, calls = recipe_with(NAMED, "sft.batch_size=3"), itertools.count(1)
    unbroken = warm_up_in_process(recipe, rows, tmp_path / "unbroken")
    assert warm_up_in_process(recipe, rows, tmp_path / "broken", lambda: next(calls) == 1).step == 1
    assert warm_up_in_process(
        recipe_with(NAMED, "sft.batch_size=3", "sft.steps=2"), rows, tmp_path / "broken"
    )
    resumed = warm_up_in_process(recipe, rows, tmp_path / "broken")

    assert [it["loss"] for it in resumed.history] == [it["loss"] for it in unbroken.history]
    assert weights_of(tmp_path / "broken/step-000004") == weights_of(tmp_path / "unbroken/step-000004")
    summary = sft_summary(resumed)
    assert summary == sft_summary(unbroken) and summary["last_loss"] < summary["first_loss"]
    assert (summary["rows"], summary["longest_response"]) == (12, len(" <answer>1</answer>") + 1)
    for remark in ("have no response", "does not fit model.context", "would not earn the format reward"):
        assert any(remark in note for note in summary["notes"])


@pytest.mark.gpu
def test_the_fast_kernels_warm_up_as_fp32_does(tmp_path):
    def losses(precision):
        recipe = recipe_with(NAMED, f"train.precision={precision}")
        return [it["loss"] for it in warm_up_in_process(recipe, rows, tmp_path / precision).history]

    rows = with_responses(examples(OMNI), RESPONSES)
    print(exact := losses("fp32"), fast := losses("bf16"))
    assert fast == pytest.approx(exact, abs=(exact[0] - exact[-1]) / 10) and exact[-1] < exact[0]


def test_grpo_goes_on_from_the_adapters_of_a_lora_warm_up(tmp_path):
    def loss_at(checkpoint):
        trainer = start_sft_trainer(recipe.for_sft(), checkpoint)
        return trainer.train(SupervisedSource(recipe, rows, processor(OMNI)).draw(BufferState()).groups, 1)[
            "loss"
        ]

    rows = text_rows("One.", "Two.", "Three.", "Four.")
    recipe = recipe_with(NAMED, "train.lora.rank=4", "train.router_replay=true", "generation.engine=megatron")
    losses = [it["loss"] for it in warm_up_in_process(recipe, rows, tmp_path / "saves").history]
    Saves(tmp_path / "saves", recipe.for_sft().train).copy_weights(4, result := tmp_path / "result")
    assert Checkpoint(result).lora.model == OMNI and loss_at(result) < losses[-1] < losses[0]
    warmed, base = (dict(start_trainer(recipe, it).weights()) for it in (result, converted(OMNI).folder))
    assert any(not torch.equal(warmed[name], base[name]) for name in base)


def test_an_epoch_teaches_each_usable_row_once_and_counts_and_names_the_others(caplog):
    rows = text_rows("A.", "", "B.", "a" * 600, "C.", None, "D.")
    source = SupervisedSource(recipe_with(NAMED, "sft.batch_size=1"), rows, processor(OMNI))
    batches = [source.draw(BufferState())]
    while batches[-1].after.rows_drawn < 10 * len(rows):
        batches.append(source.draw(batches[-1].after))
    epochs = list(itertools.batched((it.groups[0].group.prompt.id for it in batches[:40]), 4))
    assert {tuple(sorted(ids)) for ids in epochs} == {("row0", "row2", "row4", "row6")} and len(
        set(epochs)
    ) > 1
    blank, long = (
        sum(it.metrics[name] for it in batches) for name in ("rows_without_response", "rows_too_long")
    )
    assert len(batches) + blank + long == batches[-1].after.rows_drawn and long in (10, 11)
    assert "row3: response too long" in caplog.text and "row1" not in caplog.text


def test_data_is_refused_only_if_no_row_has_a_target():
    def draw(*responses):
        return SupervisedSource(recipe_with(NAMED), text_rows(*responses), processor(OMNI)).draw(
            BufferState()
        )

    assert len(draw(*[""] * 20, "One.").groups) == 4
    with pytest.raises(UserError, match=r"no row to train on.*model\.context is 512"):
        draw("a" * 600, "b" * 600)


def test_a_warm_up_that_diverges_names_its_own_learning_rate(tmp_path):
    with pytest.raises(WatchdogError, match=r"Lower sft\.lr"):
        warm_up_in_process(recipe_with(NAMED, "sft.lr=1e30"), text_rows("One."), tmp_path)


@pytest.mark.parametrize(
    ("overrides", "rates"),
    [
        (["sft.lr=null"], [1e-5] * 4),
        (["sft.lr=null", "train.optimizer.lr=2e-4", "train.optimizer.warmup_steps=3"], [2e-4] * 4),
        (["sft.schedule=linear", "train.optimizer.decay_steps=50"], [1e-3, 7.5e-4, 5e-4, 2.5e-4]),
        (["sft.warmup_steps=2"], [1e-4, 5.5e-4, 1e-3, 1e-3]),
    ],
)
def test_the_learning_rate_has_a_schedule_of_its_own(overrides, rates):
    train = recipe_with(*overrides).for_sft().train
    assert [train.optimizer.lr_at(step, train.steps) for step in range(1, 5)] == pytest.approx(rates)
