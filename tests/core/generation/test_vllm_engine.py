"""vLLM against the trainer: the same ids, and the same logprobs before and after a refit."""

import inspect
from dataclasses import replace

import pytest
import torch
from pydantic import ValidationError

from omnigrpo.core.data.example import Example
from omnigrpo.core.errors import UserError
from omnigrpo.core.generation.engine import RefitError, Request, Sampling
from omnigrpo.core.models.megatron.policy import Distribution
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.training.checkpoint_trainer import start_trainer
from omnigrpo.core.training.updates import RewardedGroup
from tests.support.engines import new_engine, refit_engine, unchanged_engine
from tests.support.models import (
    HYBRID,
    OMNI,
    SMOLVLM,
    converted,
    examples,
    image_file,
    model_settings,
    new_trainer,
    processor,
)

SAMPLING = Sampling(samples=3, max_new_tokens=8)


def requests(name):
    return [Request(processor(name).encode(example), 1000 * n) for n, example in enumerate(examples(name))]


def rollouts(engine, name, sampling=SAMPLING):
    return [RewardedGroup(group, [0.0, 1.0, 0.3]) for group in engine.generate(requests(name), sampling)]


def tmpe(trainer, groups):
    figures = trainer.forward_backward(trainer.planner.plan(groups)[0][0])
    return figures["errors"] / figures["tokens"]


def matching_trainer(name, **keys):
    return new_trainer(converted(name), Distribution(banned=processor(name).banned_token_ids), **keys)


def refitted(name, trainer):
    engine = refit_engine(name)
    engine.refit(trainer.weights(trained_only=False), 0)
    return engine


def test_an_engine_that_loaded_the_folder_itself_agrees_with_the_trainer():
    assert tmpe(matching_trainer(OMNI), rollouts(unchanged_engine(), OMNI)) < 1.001


@pytest.mark.parametrize(
    ("name", "trained"),
    [
        *((OMNI, part) for part in ("tower", "projector", "router", "language_model")),
        *((SMOLVLM, part) for part in ("tower", "language_model")),
        (HYBRID, "language_model"),
    ],
)
def test_a_refit_of_one_part_reaches_prompts_that_the_engine_has_seen_before(name, trained):
    frozen = {"tower", "projector", "router", "language_model"} - {trained}
    trainer = matching_trainer(name, freeze=sorted(frozen), optimizer={"lr": 1e-2})
    engine = refitted(name, trainer)
    assert trainer.train(rollouts(engine, name), 1)["tmpe"] < 1.001
    assert tmpe(trainer, rollouts(engine, name)) > 1.003, "the update must be large enough to show"
    engine.refit(trainer.weights(), 1)
    groups = rollouts(engine, name)
    assert tmpe(trainer, groups) < 1.001
    assert groups[0].group.policy_version == 1


@pytest.mark.parametrize(("logprobs", "filters"), [("processed", {}), ("raw", {"top_p": 0.8, "top_k": 20})])
def test_the_trainer_mirrors_the_samplers_logprobs_at_a_low_temperature(logprobs, filters):
    generation = {"temperature": 0.6, "logprobs": logprobs} | filters
    recipe = Recipe(model=model_settings(OMNI), generation=generation, train={"precision": "fp32"})
    trainer = start_trainer(recipe, converted(OMNI).folder)
    engine = refit_engine(OMNI, "fp32", logprobs)
    engine.refit(trainer.weights(trained_only=False), 0)
    groups = rollouts(engine, OMNI, replace(SAMPLING, temperature=0.6, **filters))
    assert tmpe(trainer, groups) < 1.001
    assert tmpe(matching_trainer(OMNI), groups) > 1.005


def test_filters_with_processed_logprobs_are_refused():
    with pytest.raises(ValidationError, match=r"generation\.logprobs to raw"):
        GenerationSettings(top_p=0.8)


def test_a_policy_that_wants_the_image_token_never_samples_it():
    trainer, family = matching_trainer(OMNI), converted(OMNI).family
    engine = refitted(OMNI, trainer)
    # With any hidden state, one of these two rows of the output layer gets a huge logit.
    head = dict(trainer.weights())[family.names.head].clone()
    image, start = processor(OMNI).banned_token_ids[:2]
    head[image], head[start] = 500 * head[20], -500 * head[20]
    trainer.shards.load_hub_tensors([(family.names.head, head)])
    engine.refit(trainer.weights(), 1)
    groups = rollouts(engine, OMNI)
    sampled = {token for g in groups for completion in g.group.completions for token in completion.token_ids}
    assert image == family.image_token_id and not sampled & {image, start}
    assert trainer.train(groups, 1)["tmpe"] < 1.001


def test_a_tensor_that_vllm_skips_fails_the_refit():
    native_name = "multi_modal_projector.linear_1.weight"
    with pytest.raises(RefitError, match=native_name):
        refit_engine(OMNI).refit([(native_name, torch.zeros(128, 256))], 1)


def test_a_dummy_start_must_be_sent_every_tensor_and_keeps_the_mamba_state_in_fp32():
    engine = new_engine(OMNI, "bf16", load_weights=False)
    with pytest.raises(RefitError, match=r"never sent: mlp1"):
        engine.refit(matching_trainer(OMNI, freeze=["projector"]).weights(), 0)
    assert engine._llm.llm_engine.vllm_config.cache_config.mamba_ssm_cache_dtype == "float32"


def test_a_prompt_that_vllm_expands_differently_fails():
    prompt = requests(OMNI)[0].prompt
    with pytest.raises(UserError, match="unlike the trainer's"):
        unchanged_engine().generate([Request(replace(prompt, token_ids=prompt.token_ids[1:]), 0)], SAMPLING)


def test_new_tokens_are_capped_by_the_context_left_after_the_image():
    def generate(characters):
        example = Example("long", "<image>" + "x" * characters, "", (image_file(64, 64),))
        prompt = processor(OMNI).encode(example)
        (group,) = unchanged_engine().generate([Request(prompt, 0)], Sampling(2, 100, ignore_stop=True))
        return [(len(prompt.token_ids) + len(c.token_ids), c.finish_reason) for c in group.completions]

    assert generate(470) == [(512, "length")] * 2
    with pytest.raises(UserError, match=r"Raise model\.context"):
        generate(500)


def test_a_seed_gives_the_same_group_in_any_batch_and_its_completions_differ():
    # Too long for one pass together, so that some prompts are computed in two.
    prompt = processor(OMNI).encode(Example("long", "<image>" + "x" * 300, "", (image_file(64, 64),)))
    batch = [Request(prompt, seed) for seed in (0, 1000, 2000)]
    together = unchanged_engine().generate(batch, SAMPLING)
    alone = [unchanged_engine().generate([request], SAMPLING)[0] for request in batch]
    sampled = [[c.token_ids for group in groups for c in group.completions] for groups in (together, alone)]
    assert sampled[0] == sampled[1] and len(set(sampled[0])) == 9


def test_vllm_still_needs_each_patch():
    """When one of these fails, upstream has changed: look at the patch again, or remove it."""
    from vllm.model_executor.layers import utils
    from vllm.model_executor.models import nano_nemotron_vl, nemotron_h, radio
    from vllm.v1.attention.ops import vit_attn_wrappers
    from vllm.v1.worker import cpu_worker, gpu_model_runner

    assert "vit_embeds = vit_embeds.to(dtype=torch.bfloat16)" in inspect.getsource(nano_nemotron_vl)
    assert "ops.create_onednn_mm(origin_weight.t()" in inspect.getsource(utils)
    assert 'if suffix in {"ls1", "ls2"}' in inspect.getsource(radio)
    assert "activation_without_mul(config.mlp_hidden_act)" in inspect.getsource(nemotron_h)
    assert "gen.set_offset(gen.get_offset() - 4)" in inspect.getsource(gpu_model_runner)
    assert "F.scaled_dot_product_attention(" in inspect.getsource(vit_attn_wrappers)
    assert 'else init_method.split(":")[-1]' in inspect.getsource(cpu_worker)
