"""GRPO's loss, against values worked out by hand and against clean batches."""

import math

import pytest
import torch

from omnigrpo.core.model.rows import Targets
from omnigrpo.core.recipes.train import LossSettings, OptimizerSettings, TrainSettings
from omnigrpo.core.training.objectives import GrpoObjective, Logprobs, advantages


def loss_and_gradient(
    current, old, ids, advantage, sampler=None, reference=None, mask=None, stale=None, **keys
):
    current = torch.tensor(current, requires_grad=True)
    old = torch.tensor(old)
    targets = Targets(
        indices=torch.arange(len(ids)),
        labels=torch.zeros(len(ids), dtype=torch.long),
        sampler_logprobs=old if sampler is None else torch.tensor(sampler),
        sequence_ids=torch.tensor(ids),
        loss_weights=torch.tensor(advantage),
        loss_mask=torch.tensor(mask or [True] * len(advantage)),
        carried_over=torch.tensor(stale or [False] * len(advantage)),
    )
    logprobs = Logprobs(current, old, reference and torch.tensor(reference))
    loss, _ = GrpoObjective(TrainSettings(loss=keys, mismatch={"limit": 1e6})).loss(logprobs, targets)
    loss.backward()
    return loss.item(), current.grad.tolist()


@pytest.mark.parametrize(
    ("ratio", "advantage", "keys", "loss", "gradient"),
    [
        (1.1, 2.0, {}, -2.2, -2.2),
        (1.25, 2.0, {}, -2.4, 0.0),
        (1.25, 2.0, {"clip_high": 0.28}, -2.5, -2.5),
        (0.5, 2.0, {}, -1.0, -1.0),
        (0.5, -1.0, {}, 0.8, 0.0),
        (0.5, -1.0, {"clip_low": 0.6}, 0.5, 0.5),
        (5.0, -1.0, {}, 5.0, 5.0),
        (5.0, -1.0, {"dual_clip": 3}, 3.0, 0.0),
    ],
)
def test_clipping(ratio, advantage, keys, loss, gradient):
    found = loss_and_gradient([math.log(ratio) - 3], [-3.0], [0], [advantage], **keys)
    assert found == (pytest.approx(loss), [pytest.approx(gradient)])


def test_the_sequence_level_clips_a_completions_mean_ratio_and_weighs_completions_equally():
    # The first completion's tokens would each be clipped, but their mean log-ratio is 0.05.
    loss, gradient = loss_and_gradient(
        [-0.4, -1.5, -1.0], [-1.0] * 3, [0, 0, 1], [1.0, -1.0], level="sequence"
    )
    assert loss == pytest.approx(1 - math.exp(0.05))
    assert gradient == pytest.approx([-math.exp(0.05) / 2] * 2 + [1.0])


@pytest.mark.parametrize(
    ("level", "expected"), [("token", [-math.exp(-0.5), -2.0]), ("sequence", [-math.exp(0.5) / 2] * 2)]
)
def test_importance_weights_are_truncated(level, expected):
    old, sampler = [-1.0, -1.0], [-0.5, -2.0]
    _, gradient = loss_and_gradient(old, old, [0, 0], [1.0], sampler, importance_cap=2, level=level)
    assert gradient == pytest.approx(expected)


def test_the_kl_terms_expected_value_and_gradient_are_those_of_the_true_kl():
    logits = torch.tensor([0.3, -0.5, 1.0], requires_grad=True)
    policy, reference = logits.log_softmax(0), torch.tensor([0.2, 0.5, 0.3]).log()
    exact = (policy.exp() * (policy - reference)).sum()
    (exact_gradient,) = torch.autograd.grad(exact, logits, retain_graph=True)
    draws = [
        loss_and_gradient([own], [own], [0], [0.0], reference=[theirs], kl=1)
        for own, theirs in zip(policy.tolist(), reference.tolist(), strict=True)
    ]
    chances = policy.detach().exp()
    assert (chances * torch.tensor([value for value, _ in draws])).sum() == pytest.approx(exact.item())
    policy.backward(chances * torch.tensor([gradient[0] for _, gradient in draws]))
    torch.testing.assert_close(logits.grad, exact_gradient)


@pytest.mark.parametrize("gap", [100.0, -100.0])
def test_a_huge_gap_to_the_reference_keeps_gradients_finite(gap):
    loss, gradient = loss_and_gradient([-101.0], [-101.0], [0], [1.0], reference=[gap - 101], kl=0.1)
    assert all(map(math.isfinite, [loss, *gradient]))


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_garbage_in_masked_slots_changes_nothing(level):
    keys = {"kl": 0.1, "importance_cap": 2, "level": level}
    current, old, sampler, reference = [-1.0, -2.0], [-1.1, -1.9], [-1.2, -2.0], [-0.7, -2.5]
    clean = loss_and_gradient(current, old, [0, 0], [1.0], sampler, reference, **keys)
    junk = [200.0, -math.inf, math.nan]
    dirty = loss_and_gradient(
        *(current + junk, old + junk[::-1], [0, 0, 1, 1, 1], [1.0, -1.0], sampler + junk, reference + junk),
        mask=[True, False],
        **keys,
    )
    assert dirty == (clean[0], clean[1] + [0.0] * 3)


def test_group_and_leave_one_out_baselines():
    rewards = [1.0, 0.0, 0.0, 0.0]
    assert advantages(rewards, LossSettings(scale_by_std=False)) == [0.75, -0.25, -0.25, -0.25]
    others = advantages(rewards, LossSettings(baseline="leave_one_out", scale_by_std=False))
    assert others == pytest.approx([1.0, -1 / 3, -1 / 3, -1 / 3])
    assert advantages(rewards, LossSettings()) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)


@pytest.mark.parametrize("baseline", ["group", "leave_one_out"])
def test_rounding_never_inflates_an_advantage(baseline):
    settings = LossSettings(baseline=baseline)
    for rewards in ([0.35] * 7 + [0.0], [0.95] * 15 + [0.15]):
        assert all(0.1 < abs(value) < 5 for value in advantages(rewards, settings))
    assert advantages([0.9] * 8, settings) == [0.0] * 8
    assert advantages([0.1 + 0.2, 0.3], settings) == [0.0, 0.0]


def test_warm_up_rises_linearly_and_then_holds():
    schedule = OptimizerSettings(lr=1.0, warmup_steps=3, warmup_from=0.1)
    assert [schedule.lr_at(step) for step in range(1, 6)] == pytest.approx([0.1, 0.4, 0.7, 1.0, 1.0])


@pytest.mark.parametrize(
    ("keys", "fresh", "stale"),
    [
        ({}, [1, 1], [0.5, 2]),
        ({"importance_cap": 3}, [0.5, 3], [0.5, 3]),
        ({"importance_cap": 3, "level": "sequence"}, [2 / 2, 2 / 2], [0.5 / 2, 3 / 2]),
    ],
)
def test_a_carried_over_token_is_weighed_by_how_much_likelier_it_has_become(keys, fresh, stale):
    old, sampler = [-3.0] * 4, [-3 - math.log(ratio) for ratio in (0.5, 4, 0.5, 4)]
    _, gradient = loss_and_gradient(old, old, [0, 0, 1, 1], [1.0, 1.0], sampler, stale=[False, True], **keys)
    by_sequence = [sum(stale) / 2] * 2 if "level" in keys else stale  # its tokens share one ratio
    assert [-it for it in gradient] == pytest.approx([*fresh, *by_sequence])


def test_a_carried_over_completion_with_a_logprob_that_is_not_finite_is_still_masked():
    found = loss_and_gradient([-1.0] * 2, [-1.0] * 2, [0, 1], [1.0, 1.0], [math.nan, -1], stale=[True, True])
    assert found == (-1, [0, -1])
