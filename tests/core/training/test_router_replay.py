"""Router replay: the engine reports the experts that it used, and the trainer takes them."""

import functools
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.training.checkpoint_trainer import engine_on
from tests.support.gradients import assert_same_gradients, backward_of_grpo, gradients, hub_gradients
from tests.support.lora import adapted
from tests.support.models import OMNI, converted, examples, new_trainer, processor, reference_model
from tests.support.rank_programs import sample_with_routes
from tests.support.ranks import LAYOUTS, on_ranks
from tests.support.rollouts import SAMPLING, matching_trainer, requests, rerouted, rollouts, tmpe
from tests.support.training import tiny_recipe, train_in_process

WITH_ROUTES = replace(SAMPLING, routed_experts=True)
SOFTMAX = "random:tiny-qwen3-moe"


def sampled(trainer, name, sampling=WITH_ROUTES):
    return rollouts(engine_on(trainer, processor(name), GenerationSettings()), name, sampling)


def force_routes(model, groups, name):
    """Make transformers' routers take each completion's recorded experts, by raising those scores' rank."""
    completions = iter(it for rewarded in groups for it in rewarded.group.completions)
    routers = [module for key, module in model.named_modules() if key.endswith(".gate")]
    routes = []

    def next_completion(*_):
        it = next(completions)
        routes[:] = torch.from_numpy(np.concatenate([it.prompt_experts, it.routed_experts])).long().unbind(1)

    def replayed(_router, _inputs, outputs):
        logits, chosen = outputs[0], routes.pop(0)
        scores = (logits.softmax(1) if name == SOFTMAX else logits.sigmoid()).gather(1, chosen)
        return logits, (1 if name == SOFTMAX else 2.5) * scores / scores.sum(1, keepdim=True), chosen

    model.register_forward_pre_hook(next_completion)
    for router in routers:
        router.register_forward_hook(replayed)


@pytest.mark.parametrize("name", [OMNI, SOFTMAX])
@pytest.mark.parametrize("share_prompts", [True, False], ids=["shared", "plain"])
def test_given_routes_give_the_gradients_that_transformers_gives_them_the_routers_too(name, share_prompts):
    groups = rerouted(sampled(matching_trainer(name), name))
    keys = {"router_replay": True, "freeze": [], "share_prompts": share_prompts, "recompute": share_prompts}
    trainer, model = new_trainer(converted(name), **keys), reference_model(name)
    sums, ours = gradients(trainer, groups)
    force_routes(model, groups, name)
    backward_of_grpo(model, groups, trainer.settings.loss)
    assert_same_gradients(ours, hub_gradients(model), 1e-3)
    assert all(gradient.any() for key, gradient in ours.items() if key.endswith(".gate.weight"))
    assert 0.5 < sums["differing_choices"] / sums["replayed_choices"] < 1


def test_it_removes_the_mismatch_that_flipped_choices_make_in_bf16():
    with_replay, without = (
        matching_trainer(OMNI, precision="bf16", router_replay=it) for it in (True, False)
    )
    # A sampler in fp32 stands for one whose kernels round otherwise.
    groups = sampled(matching_trainer(OMNI), OMNI, replace(WITH_ROUTES, max_new_tokens=40, ignore_stop=True))
    assert tmpe(with_replay, groups) - 1 < 0.6 * (tmpe(without, groups) - 1)
    assert 0 < with_replay.train(groups, 1)["router_mismatch_share"] < 0.05
    assert "router_mismatch_share" not in without.train(groups, 1)


@functools.cache
def sample_and_train(ranks, **parallel):
    keys = {
        "parallel": parallel,
        "recompute": ranks > 1,
        "row_tokens": 128,
        "optimizer": {"lr": 1e-4, "eps": 1e-5},
    }
    return on_ranks(ranks, sample_with_routes, adapted(OMNI).folder, pickle.dumps(requests(OMNI)), **keys)[0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_with_adapters_reports_and_replays_the_routes_of_one_process(layout):
    ranks, parallel = LAYOUTS[layout]
    (groups, metrics), (expected_groups, expected) = sample_and_train(ranks, **parallel), sample_and_train(1)
    for group, expected_group in zip(groups, expected_groups, strict=True):
        for ours, theirs in zip(group, expected_group, strict=True):
            assert ours.token_ids == theirs.token_ids
            for field in ("routed_experts", "prompt_experts"):
                assert np.array_equal(np.sort(getattr(ours, field)), np.sort(getattr(theirs, field)))
    assert metrics[0]["tmpe"] < 1.001 and metrics[0]["router_mismatch_share"] == 0
    assert metrics[1]["tmpe"] > 1.1
    for ours, theirs in zip(metrics, expected, strict=True):
        for key in ("tmpe", "grad_norm", "router_mismatch_share"):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-4), key


@pytest.mark.parametrize(("engine", "is_replayed"), [("megatron", True), ("vllm", False)])
def test_auto_replays_with_the_megatron_engine_alone(engine, is_replayed, tmp_path):
    recipe = tiny_recipe(generation={"engine": engine}, router_replay="auto")
    (metrics,) = train_in_process(recipe, examples(OMNI), tmp_path).history
    assert metrics.get("router_mismatch_share") == (0 if is_replayed else None)
