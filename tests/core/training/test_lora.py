"""What LoRA holds, saves, merges and refuses. tests/families/test_lora.py checks its numbers."""

import json
import shutil

import pytest
import torch
from pydantic import ValidationError

from omnigrpo.core.benchmarks import merge
from omnigrpo.core.checkpoints.checkpoint import Checkpoint
from omnigrpo.core.checkpoints.convert import export
from omnigrpo.core.checkpoints.torch_dist_index import read_index
from omnigrpo.core.errors import UserError
from omnigrpo.core.hub.folder import HubWeights
from omnigrpo.core.planning.parameters import held_bytes
from omnigrpo.core.precision.bf16 import round_stochastically
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.rollouts.engines.start import start_engine
from omnigrpo.core.training.checkpointing import Saves
from tests.support.lora import adapted, every_target, resumed, saved
from tests.support.models import (
    OMNI,
    SMOLVLM,
    converted,
    examples,
    hub_folder,
    new_trainer,
    recorded_groups,
    round_trip,
    same_bits,
    train_settings,
    with_each_tensor,
)
from tests.support.precision import two_steps, without_rounding
from tests.support.rollouts import matching_trainer, rollouts, tmpe
from tests.support.training import tiny_recipe, train_in_process


@pytest.mark.parametrize("name", [OMNI, SMOLVLM, "random:tiny-qwen3-moe"])
def test_only_adapters_have_gradients_and_state_and_plan_counts_them(name):
    trainer = new_trainer(converted(name), lora=every_target(name, but=["tower"]), precision="bf16")
    trained = {key: it for key, it in trainer.policy.named_parameters() if hasattr(it, "main_grad")}
    assert trained and all("_adapter." in key for key in trained)
    held = held_bytes(trainer.policy.family, trainer.settings, ranks=1)
    assert held.gradients == sum(it.main_grad.nbytes for it in trained.values())
    assert held.optimizer == sum(it.nbytes for it in trainer.optimizer.state_tensors())
    assert held.weights == pytest.approx(sum(it.nbytes for it in trainer.policy.parameters()), rel=0.02)


def test_the_kl_reference_is_the_model_with_its_adapters_off():
    groups, keys = recorded_groups(OMNI), {"lora": every_target(OMNI), "loss": {"kl": 0.1}}
    trainer = new_trainer(converted(OMNI), **keys)
    assert trainer.train(groups, 1)["kl"] == 0 < trainer.train(groups, 2)["kl"]
    (update,) = trainer.batch_builder.build(groups)[0]
    [[reference]], [row] = trainer._reference_logprobs([update]), update.rows
    torch.testing.assert_close(reference, row.targets.sampler_logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["fp8", "nvfp4"])
def test_a_low_precision_differs_from_fp32_only_by_rounding(precision):
    keys = {"lora": every_target(OMNI), "optimizer": {"lr": 1e-2, "eps": 1e-5}}
    expected, found = (
        two_steps(OMNI, 1, **keys),
        two_steps(OMNI, 2, without_rounding, precision=precision, parallel={"tp": 2, "ep": 2}, **keys),
    )
    for ours, theirs in zip(found["metrics"], expected["metrics"], strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx(
            (theirs["loss"], theirs["grad_norm"]), rel=1e-3
        )


def test_an_engine_of_its_own_is_refitted_with_the_adapters_alone():
    lora = every_target(OMNI)
    trainer = matching_trainer(OMNI, lora=lora, optimizer={"lr": 1e-2})
    recipe = tiny_recipe(generation={"engine": "megatron", "colocated": False}, lora=lora)
    engine = start_engine(converted(OMNI).metadata_folder, recipe, load_weights=False)
    engine.refit(trainer.unmerged_weights(trained_only=False), 0)
    trainer.train(rollouts(engine, OMNI), 1)
    assert tmpe(trainer, rollouts(engine, OMNI)) > 1.003, "the update must be large enough to show"
    engine.refit(sent := list(trainer.unmerged_weights()), 1)
    assert tmpe(trainer, rollouts(engine, OMNI)) < 1.001
    assert all(".lora_" in key for key, _ in sent)


def test_a_resumed_run_has_an_unbroken_ones_bits_and_its_result_stands_alone(tmp_path):
    def train(steps, folder):
        recipe = tiny_recipe(
            generation={"engine": "megatron"}, steps=steps, lora={"rank": 4}, precision="bf16"
        )
        train_in_process(recipe, examples(OMNI), tmp_path / folder)
        return Saves(tmp_path / folder, recipe.train)

    straight, _, continued = train(3, "straight"), train(1, "continued"), train(3, "continued")
    assert all(".lora_" in key for key in read_index(straight.path(3)))
    export(straight.path(3), tmp_path / "from-save")
    continued.copy_weights(3, tmp_path / "result")
    moved = shutil.move(tmp_path / "result", tmp_path / "elsewhere" / "result")
    assert Checkpoint(moved).base.folder.is_relative_to(moved)
    assert same_bits(tmp_path / "from-save", round_trip(moved, tmp_path))
    assert not same_bits(tmp_path / "from-save", hub_folder(OMNI))
    config = json.loads((tmp_path / "from-save/adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["r"], config["lora_alpha"]) == (OMNI, 4, 8)


def test_an_export_holds_what_vllm_was_refitted_with_and_untouched_weights_keep_their_bits(tmp_path):
    checkpoint = saved(trainer := resumed(adapted(OMNI, but=("tower",)), precision="bf16"))
    export(checkpoint.folder, tmp_path)
    exported, original, refitted = HubWeights(tmp_path), HubWeights(hub_folder(OMNI)), dict(trainer.weights())
    for name in original.shapes:
        assert torch.equal(
            exported.read(name), refitted[name] if name in refitted else original.read(name)
        ), name
    assert not any(torch.equal(original.read(name), weight) for name, weight in refitted.items())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_wider_sources_export_is_what_vllm_was_refitted_with_once_it_is_loaded_in_bf16(dtype, tmp_path):
    wider = with_each_tensor(hub_folder(SMOLVLM), tmp_path, lambda _, it: (1.001 * it.float()).to(dtype))
    trainer = resumed(adapted(str(wider)), precision="bf16")
    export(saved(trainer).folder, tmp_path / "export")
    exported, refitted = HubWeights(tmp_path / "export"), dict(trainer.weights())
    assert refitted and {exported.read(name).dtype for name in refitted} == {dtype}
    for name, weight in refitted.items():  # fp16 lacks bf16's smallest numbers
        torch.testing.assert_close(exported.read(name).bfloat16(), weight, rtol=0, atol=2**-24)


def test_rounding_keeps_a_change_that_is_far_smaller_than_a_step_of_bf16():
    weight = torch.randn(1000, 1200, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    change = torch.randn(1000, 1).sign() * weight.abs() * 2**-12

    def share_kept(merged):
        return ((merged.float() - weight) / change).mean().item()

    assert share_kept((weight + change).bfloat16()) == 0
    assert share_kept(round_stochastically(weight + change, seed=1)) == pytest.approx(1, abs=0.03)
    assert torch.equal(round_stochastically(weight.clone(), seed=1).float(), weight)


def test_the_merge_benchmark_sees_what_rounding_to_the_nearest_loses():
    trainer = new_trainer(converted(SMOLVLM), lora={}, optimizer={"lr": 2e-5})
    trainer.train(recorded_groups(SMOLVLM), 1)
    found = merge.run(saved(trainer).folder, prompts=4)
    assert found["nearest"]["share_kept"] < 0.5 and found["stochastic"]["share_kept"] == pytest.approx(
        1, abs=0.25
    )


def test_a_save_without_its_base_or_with_other_settings_is_refused(tmp_path):
    stray = shutil.copytree(adapted(OMNI).folder, tmp_path / "a" / "b" / "save")
    with pytest.raises(UserError, match=r"holds only LoRA adapters.*omnigrpo train"):
        export(stray, tmp_path / "out")
    with pytest.raises(UserError, match=r"other adapters than train\.lora"):
        new_trainer(adapted(OMNI), lora={"rank": 2})


def test_targets_that_adapt_nothing_or_a_frozen_part_are_refused():
    with pytest.raises(UserError, match="Choose among attention, mlp, projector, tower"):
        new_trainer(converted(SMOLVLM), lora={"targets": ["experts"]})
    with pytest.raises(ValidationError, match="adapts the tower, and freeze lists it"):
        train_settings(lora={"targets": ["tower"]}, freeze=["tower"])


def test_a_recipe_that_extends_another_keeps_its_other_lora_keys(tmp_path):
    (tmp_path / "own.yaml").write_text("extends: omni-clevr-lora-1g\ntrain: {lora: {alpha: 8}}")
    (tmp_path / "wide.yaml").write_text("extends: own.yaml\ntrain: {lora: {rank: 64}}")
    assert load_recipe(str(tmp_path / "wide.yaml")).train.lora.scale == 8 / 64
    assert load_recipe(str(tmp_path / "wide.yaml"), ["train.lora=null"]).train.lora is None
    assert load_recipe("smoke", ["train.lora.rank=4"]).train.lora.scale == 2
