"""Sampling from the tiny models, and holding the result to a trainer."""

from dataclasses import replace

import numpy as np
import pytest

from omnigrpo.core.groups import RewardedGroup
from omnigrpo.core.model.policy import Distribution
from omnigrpo.core.rollouts.engine import Request, Sampling
from tests.support.models import converted, examples, new_trainer, processor

SAMPLING = Sampling(samples=3, max_new_tokens=8)


def requests(name):
    return [Request(processor(name).encode(example), 1000 * n) for n, example in enumerate(examples(name))]


def rollouts(engine, name, sampling=SAMPLING):
    return [RewardedGroup(group, [0.0, 1.0, 0.3]) for group in engine.generate(requests(name), sampling)]


def assert_same_samples(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        for one, other in zip(ours.completions, theirs.completions, strict=True):
            assert (one.token_ids, one.finish_reason) == (other.token_ids, other.finish_reason)
            assert one.logprobs == pytest.approx(other.logprobs, abs=1e-4)
            for name in ("routed_experts", "prompt_experts") * (other.routed_experts is not None):
                assert np.array_equal(*(np.sort(getattr(it, name)) for it in (one, other)))


def rerouted(groups):
    """Send each token to other experts of the eight than the sampler chose."""

    def moved(it):
        return replace(
            it, routed_experts=(3 * it.routed_experts + 1) % 8, prompt_experts=(it.prompt_experts + 3) % 8
        )

    return [
        replace(it, group=replace(it.group, completions=tuple(map(moved, it.group.completions))))
        for it in groups
    ]


def tmpe(trainer, groups):
    sums = trainer.forward_backward(trainer.batch_builder.build(groups)[0][0])
    return sums["errors"] / sums["tokens"]


def matching_trainer(name, **keys):
    return new_trainer(converted(name), Distribution(banned=processor(name).banned_token_ids), **keys)
