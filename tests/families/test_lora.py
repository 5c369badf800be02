"""LoRA on every family, against PEFT, merged weights and one process."""

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file

from omnigrpo.core.checkpoints.convert import export
from omnigrpo.core.families.reference import reference_logprobs
from omnigrpo.core.hub.folder import copy_metadata, write_weights
from tests.support.engines import refit_engine
from tests.support.gradients import assert_same_gradients, backward_of_grpo, gradients, hub_gradients
from tests.support.layouts import assert_same_training, run, widest_layout
from tests.support.lora import adapted, every_target, resumed, saved
from tests.support.models import (
    EVERY_FAMILY,
    HYBRID,
    hub_folder,
    processor,
    recorded_groups,
    reference_model,
    scratch_folder,
)
from tests.support.rollouts import matching_trainer, rollouts, tmpe

pytestmark = pytest.mark.parametrize("name", EVERY_FAMILY)


def peft_adapter(checkpoint):
    export(checkpoint.folder, out := scratch_folder())
    return out / "adapter"


def in_peft(name, checkpoint):
    return PeftModel.from_pretrained(
        reference_model(name), peft_adapter(checkpoint), is_trainable=True
    ).eval()


def logprobs_of(trainer, groups):
    (row,) = trainer.batch_builder.build(groups)[0][0].rows
    by_sampler = dict(zip(row.targets.sampler_logprobs.tolist(), trainer.logprobs([row])[0], strict=True))
    return torch.stack([by_sampler[it] for own in groups for c in own.group.completions for it in c.logprobs])


@torch.no_grad()
def reference_logprobs_of(model, groups):
    pairs = [(own.group.prompt, completion) for own in groups for completion in own.group.completions]
    return torch.cat([reference_logprobs(model, *pair) for pair in pairs])


@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_peft_loads_the_adapter_and_gives_the_same_logprobs_and_gradients(name):
    checkpoint = adapted(name, but=("mamba_out",) * (name == HYBRID))  # PEFT refuses that one
    trainer, model, groups = resumed(checkpoint), in_peft(name, checkpoint), recorded_groups(name)
    ours = logprobs_of(trainer, groups)
    torch.testing.assert_close(ours, reference_logprobs_of(model, groups), atol=1e-4, rtol=0)
    with model.disable_adapter():
        assert (ours - reference_logprobs_of(model, groups)).abs().mean() > 0.05

    gradients(trainer, groups)  # leaves each gradient in its parameter
    ours = load_file(peft_adapter(saved(trainer)) / "adapter_model.safetensors")
    backward_of_grpo(model, groups, trainer.settings.loss)
    found = {key: weight.grad for key, weight in model.named_parameters() if weight.requires_grad}
    theirs = get_peft_model_state_dict(model, found)
    assert ours.keys() == theirs.keys() and all(gradient.any() for gradient in ours.values())
    assert_same_gradients(ours, theirs, 1e-3)


def test_merged_weights_give_the_same_logprobs_and_by_the_chain_rule_the_same_gradients(name, tmp_path):
    trainer, groups, family = resumed(adapted(name)), recorded_groups(name), processor(name).family
    copy_metadata(hub_folder(name), tmp_path)
    write_weights(trainer.weights(trained_only=False), tmp_path)
    model = family.load_reference(tmp_path, torch.float32)
    expected = reference_logprobs_of(model, groups)
    torch.testing.assert_close(logprobs_of(trainer, groups), expected, atol=1e-4, rtol=0)

    def factors(linear):
        read = trainer.trained_shards.read
        return [torch.cat([read(it) for it in own]).clone() for own in ([linear.a], linear.b)]

    backward_of_grpo(model, groups, trainer.settings.loss)
    merged, scale = hub_gradients(model), trainer.settings.lora.scale
    dense = {it: factors(it) for it in trainer.policy.adapters.linears if "mixer.out_proj" in it.hub_name}
    gradients(trainer, groups)
    for linear, (a, b) in dense.items():
        whole = scale * merged[linear.hub_name]
        assert_same_gradients(dict(enumerate(factors(linear))), [b.T @ whole, whole @ a.T], 1e-3)


def test_many_ranks_train_as_one_process_does_and_one_resumes_their_save(name, tmp_path):
    (ranks, parallel), keys = (
        widest_layout(name),
        {"lora": every_target(name), "optimizer": {"lr": 1e-3, "eps": 1e-5}},
    )
    (alone,) = run(name, 1, **keys)
    first = run(name, ranks, (1, 2), parallel=parallel, recompute=True, save_to=tmp_path, **keys)
    assert [it["grad_norm"] for it in first[0]["metrics"]] == pytest.approx(
        [it["grad_norm"] for it in alone["metrics"][:2]], rel=1e-4
    )
    assert_same_training(run(name, 1, (3,), resume_from=tmp_path, **keys), alone, skip=2)


def test_vllm_follows_the_merged_weights(name):
    trainer = matching_trainer(name, lora=every_target(name), optimizer={"lr": 1e-2})
    engine = refit_engine(name)
    engine.refit(trainer.weights(trained_only=False), 0)
    trainer.train(rollouts(engine, name), 1)
    assert tmpe(trainer, rollouts(engine, name)) > 1.003, "the update must be large enough to show"
    engine.refit(trainer.weights(), 1)
    assert tmpe(trainer, rollouts(engine, name)) < 1.001
