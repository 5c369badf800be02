"""One process, against transformers and against itself by another route."""

import math
from dataclasses import replace

import pytest
import torch
from einops import rearrange

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.reference import model_inputs, reference_logprobs
from omnigrpo.core.groups import Completion, Group, RewardedGroup
from omnigrpo.core.training.objectives import CrossEntropyObjective, advantages
from tests.support.gradients import assert_same_gradients, gradients, hub_gradients, transformers_gradients
from tests.support.models import (
    HYBRID,
    OMNI,
    SMOLVLM,
    converted,
    new_trainer,
    recorded_groups,
    reference_model,
)


def with_completions(rewarded, completions):
    return replace(rewarded, group=replace(rewarded.group, completions=tuple(completions)))


def weights(trainer):
    return {name: tensor.clone() for name, tensor in trainer.weights(trained_only=False)}


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("name", [OMNI, SMOLVLM])
def test_sharing_splitting_and_recomputing_change_neither_loss_nor_gradients(name, level):
    loss = {"level": level, "importance_cap": 2}
    sums, expected = gradients(
        new_trainer(converted(name), loss=loss, share_prompts=False), recorded_groups(name)
    )
    for keys in ({}, {"row_tokens": 48, "recompute": True}):
        found, ours = gradients(new_trainer(converted(name), loss=loss, **keys), recorded_groups(name))
        assert found["loss"] == pytest.approx(sums["loss"], abs=1e-5)
        assert found["row_tokens"] < sums["row_tokens"]
        assert_same_gradients(ours, expected, 1e-4)


def partly_masked(name):
    """The second and third of every four tokens were given. A sampler would have no logprob for them."""

    def masked(completion):
        mask = tuple(index % 4 in (0, 3) for index in range(len(completion.token_ids)))
        logprobs = [
            value + 0.3 * math.sin(token) if kept else math.nan
            for token, value, kept in zip(completion.token_ids, completion.logprobs, mask, strict=True)
        ]
        return replace(completion, logprobs=tuple(logprobs), loss_mask=mask)

    return [with_completions(it, map(masked, it.group.completions)) for it in recorded_groups(name)]


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_a_masked_token_is_context_but_adds_nothing_to_loss_normaliser_importance_weights_or_tmpe(level):
    groups, keys = partly_masked(OMNI), {"loss": {"level": level, "importance_cap": 1.2}, "freeze": []}
    trainer, model = new_trainer(converted(OMNI), mismatch={"limit": 2}, **keys), reference_model(OMNI)
    losses, errors = [], []
    for rewarded in groups:
        own = advantages(rewarded.rewards, trainer.settings.loss)
        for completion, advantage in zip(rewarded.group.completions, own, strict=True):
            mask = torch.tensor(completion.loss_mask)
            logprobs = reference_logprobs(model, rewarded.group.prompt, completion)[mask]
            gap = logprobs.detach() - torch.tensor(completion.logprobs)[mask]
            errors.append(gap.abs().exp())
            if level == "sequence":
                logprobs, gap = logprobs.mean(0, keepdim=True), gap.sum(0, keepdim=True)
            losses.append(-advantage * gap.exp().clamp(max=1.2) * (logprobs - logprobs.detach()).exp())
    (expected := torch.cat(losses).mean()).backward()

    sums, ours = gradients(trainer, groups)
    assert sums["loss"] == pytest.approx(expected.item(), abs=1e-4)
    assert sums["errors"] / sums["tokens"] == pytest.approx(torch.cat(errors).mean().item(), rel=1e-4)
    assert_same_gradients(ours, hub_gradients(model), 1e-3)


@pytest.mark.parametrize("name", [OMNI, SMOLVLM, HYBRID])
def test_cross_entropy_has_the_loss_and_gradient_of_transformers_own(name):
    groups = [
        RewardedGroup(Group(it.group.prompt, tuple(replace(c, logprobs=()) for c in it.group.completions)))
        for it in partly_masked(name)
    ]
    model, expected = reference_model(name), 0
    pairs = [(it.group.prompt, completion) for it in groups for completion in it.group.completions]
    tokens = sum(sum(completion.loss_mask) for _, completion in pairs)
    for prompt, completion in pairs:
        ids = torch.tensor([[*prompt.token_ids, *completion.token_ids]])
        mask = torch.tensor([[False] * len(prompt.token_ids) + list(completion.loss_mask)])
        inputs = model_inputs(prompt, model) | {"input_ids": ids, "labels": ids.where(mask, -100)}
        expected += model(**inputs, use_cache=False).loss * mask.sum() / tokens
    expected.backward()

    keys = {"objective": CrossEntropyObjective(), "freeze": [], "row_tokens": 64}
    assert_same_gradients(
        gradients(new_trainer(converted(name), **keys), groups)[1], hub_gradients(model), 1e-3
    )
    trainer = new_trainer(converted(name), **keys)
    first, second = (trainer.train(groups, step) for step in (1, 2))
    assert first["loss"] == pytest.approx(expected.item(), abs=1e-4)
    assert second["loss"] < first["loss"] and "tmpe" not in first


def test_a_group_with_equal_rewards_is_not_packed_but_still_counts():
    *others, last = recorded_groups(OMNI)
    groups = [*others, replace(last, rewards=[0.5] * 3)]
    trainer = new_trainer(converted(OMNI))
    sums, ours = gradients(trainer, groups)
    assert sums["completions"] == 9
    assert_same_gradients(ours, transformers_gradients(OMNI, groups, trainer.settings.loss), 1e-3)


def test_with_nothing_to_learn_the_sampler_is_still_checked():
    metrics = new_trainer(converted(OMNI)).train(
        [replace(g, rewards=[1.0] * 3) for g in recorded_groups(OMNI)], 1
    )
    assert (metrics["loss"], metrics["grad_norm"]) == (0, 0)
    assert 1 <= metrics["tmpe"] < 1.001


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_masked_overlong_completions_do_not_dilute_the_loss(level):
    groups, loss = recorded_groups(OMNI), {"mask_truncated": True, "level": level}
    overlong = with_completions(
        groups[0], [replace(c, finish_reason="length") for c in groups[0].group.completions]
    )
    _, expected = gradients(new_trainer(converted(OMNI), loss=loss), groups)
    assert_same_gradients(
        gradients(new_trainer(converted(OMNI), loss=loss), [*groups, overlong])[1], expected
    )
    metrics = new_trainer(converted(OMNI), loss=loss).train([overlong], 1)
    assert (metrics["loss"], metrics["grad_norm"]) == (0, 0)


def sixty_four_with_the_first_changed(change):
    text = recorded_groups(OMNI)[1]
    first, *rest = text.group.completions[:2] * 32
    return [RewardedGroup(Group(text.group.prompt, (change(first), *rest)), [1.0, 0.0] * 32)]


def shifted(completion):
    return replace(completion, logprobs=tuple(value - 5 for value in completion.logprobs))


def test_one_completion_far_from_the_sampler_is_shown_and_masked():
    trainer = new_trainer(converted(OMNI), mismatch={"limit": 2})
    sums, ours = gradients(trainer, sixty_four_with_the_first_changed(shifted))
    assert sums["worst_tmpe"] == pytest.approx(math.exp(5), rel=1e-3) and sums["mismatched"] == 1
    left_out = sixty_four_with_the_first_changed(lambda first: replace(first, finish_reason="length"))
    _, expected = gradients(new_trainer(converted(OMNI), loss={"mask_truncated": True}), left_out)
    assert_same_gradients(ours, expected, 1e-4)


def test_a_stray_completion_is_masked_though_it_is_all_that_an_update_packs():
    [rewarded] = sixty_four_with_the_first_changed(shifted)
    stray, *others = rewarded.group.completions
    truncated = [replace(other, finish_reason="length") for other in others]
    groups = [with_completions(rewarded, [replace(stray, finish_reason="stop"), *truncated])]
    trainer = new_trainer(converted(OMNI), mismatch={"limit": 2}, loss={"mask_truncated": True})
    metrics = trainer.train(groups, 1)
    assert (metrics["mismatched_completions"], metrics["grad_norm"]) == (1, 0)


@pytest.mark.parametrize("action", ["stop", "mask"])
def test_a_mismatch_stops_the_run_when_asked_to_or_when_it_is_the_rule(action):
    groups = sixty_four_with_the_first_changed(shifted)
    if action == "mask":
        groups = [with_completions(g, map(shifted, g.group.completions)) for g in recorded_groups(OMNI)]
    trainer = new_trainer(converted(OMNI), mismatch={"limit": 2, "action": action})
    before = weights(trainer)
    with pytest.raises(UserError, match="sampler and trainer disagree"):
        trainer.train(groups, 1)
    torch.testing.assert_close(weights(trainer), before, atol=0, rtol=0)


def test_a_nan_gradient_leaves_weights_and_optimizer_untouched():
    groups = recorded_groups(OMNI)
    hit = new_trainer(converted(OMNI))
    hit.train(groups, 1)
    hook = hit.policy.vision.projector.layer_norm.weight.register_hook(lambda gradient: gradient * math.nan)
    with pytest.raises(UserError, match="not finite"):
        hit.train(groups, 2)
    hook.remove()
    hit.train(groups, 2)
    expected = weights(hit)
    spared = new_trainer(converted(OMNI))
    for step in (1, 2):
        spared.train(groups, step)
    torch.testing.assert_close(weights(spared), expected, atol=0, rtol=0)


@pytest.mark.parametrize("name", [SMOLVLM, "random:tiny-gpt-oss"])  # its experts' biases are stacked
def test_the_optimizer_is_adamw_on_the_clipped_gradient(name):
    settings = {"lr": 1e-3, "eps": 1e-3, "clip_grad": 0.1, "weight_decay": 0.5}
    _, gradient = gradients(new_trainer(converted(name), freeze=()), recorded_groups(name))
    trainer = new_trainer(converted(name), freeze=(), optimizer=settings)
    expected = weights(trainer)
    for key, weight in expected.items():
        weight.grad = gradient[key]
    norm = torch.nn.utils.clip_grad_norm_(expected.values(), 0.1)
    by_decay = [
        {"params": [w], "weight_decay": 0.5 * (w.ndim > 1 and "bias" not in key)}
        for key, w in expected.items()
    ]
    torch.optim.AdamW(by_decay, lr=1e-3, eps=1e-3).step()
    assert trainer.train(recorded_groups(name), 1)["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    torch.testing.assert_close(weights(trainer), expected, atol=1e-6, rtol=0)


def test_later_updates_of_a_step_are_clipped_against_the_weights_before_its_first():
    metrics = new_trainer(converted(OMNI), updates_per_step=4).train(recorded_groups(OMNI), 1)
    assert metrics["tmpe"] < 1.001 and metrics["clipped_share"] > 0
    assert new_trainer(converted(OMNI)).train(recorded_groups(OMNI), 1)["clipped_share"] == 0


def test_the_kl_term_is_measured_against_the_starting_model():
    groups = recorded_groups(OMNI)
    trainer = new_trainer(converted(OMNI), loss={"kl": 0.1}, optimizer={"lr": 1e-4})
    assert trainer.train(groups, 1)["kl"] == pytest.approx(0, abs=1e-8)
    (row,) = trainer.batch_builder.build(groups)[0][0].rows
    gap = row.targets.sampler_logprobs - trainer.logprobs([row])[0]
    assert trainer.train(groups, 2)["kl"] == pytest.approx((gap.exp() - 1 - gap).mean().item(), rel=1e-3)


@pytest.mark.parametrize("part", ["tower", "projector", "router", "language_model"])
def test_a_frozen_part_stays_and_is_not_refitted_while_the_rest_learn(part):
    trainer = new_trainer(converted(OMNI), freeze=[part])
    before, parts = weights(trainer), {t.name: t.part for t in converted(OMNI).family.model_tensors}
    trainer.train(recorded_groups(OMNI), 1)
    changed = {
        parts[name] for name, weight in weights(trainer).items() if not torch.equal(weight, before[name])
    }
    assert changed == set(parts.values()) - {part} == {parts[name] for name, _ in trainer.weights()}


def test_an_image_token_in_a_completion_takes_no_features():
    rewarded, family = recorded_groups(OMNI)[0], converted(OMNI).family
    stray = Completion((50, family.image_token_id, 60), (-5.0,) * 3, "stop")
    metrics = new_trainer(converted(OMNI)).train([with_completions(rewarded, [stray] * 3)], 1)
    assert math.isfinite(metrics["loss"]) and metrics["grad_norm"] > 0


@pytest.mark.parametrize("padded", [False, True], ids=["tiles", "padded-with-sizes"])
def test_omni_takes_the_older_tiled_metadata(padded):
    vision = new_trainer(converted(OMNI)).policy.vision
    pixels = recorded_groups(OMNI)[0].group.prompt.media[0].pixels
    rows = pixels["image_grid_hw"][0, 0].item()
    tile = rearrange(pixels["pixel_values"], "(h w) (c p q) -> 1 c (h p) (w q)", h=rows, c=3, p=16)
    older = {"pixel_values": torch.cat([tile, tile])}
    if padded:
        older["imgs_sizes"] = torch.tensor([tile.shape[-2:]] * 2)
        older["pixel_values"] = torch.nn.functional.pad(older["pixel_values"], (0, 32, 0, 64), value=9.0)
    torch.testing.assert_close(vision.run_tower([older])[0], torch.cat(vision.run_tower([pixels, pixels])))


def test_a_tower_for_one_image_size_refuses_mixed_ones():
    first = recorded_groups(SMOLVLM)[0].group.prompt.media[0]
    smaller = replace(first, pixels={"pixel_values": first.pixels["pixel_values"][..., :32]})
    with pytest.raises(UserError, match="one image size"):
        new_trainer(converted(SMOLVLM)).policy.image_features([first, smaller])


def test_freezing_everything_is_refused():
    with pytest.raises(UserError, match="nothing of this model to train"):
        new_trainer(converted(HYBRID), freeze=["language_model", "router"])
