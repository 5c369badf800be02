"""A TP2 and EP2 trainer and an engine with devices of its own, on Ray."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from omnigrpo.core.groups import RewardedGroup
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.rollouts.engine import Request, Sampling
from omnigrpo.pipelines.workers.launch import start_workers
from tests.support.engines import refit_engine
from tests.support.models import OMNI, converted, examples, processor

SAMPLING = Sampling(samples=4, max_new_tokens=8)


def workers(*overrides):
    """The trainer is `smoke`'s. It masks no completion, however stale."""
    recipe = load_recipe("smoke", ["train.mismatch.limit=1000000", "generation.colocated=false", *overrides])
    assert (recipe.train.parallel.tp, recipe.train.parallel.ep) == (2, 2)
    return start_workers(recipe, converted(OMNI), None)


def requests():
    return [Request(processor(OMNI).encode(example), 1000 * n) for n, example in enumerate(examples(OMNI))]


def rollouts(engine):
    return [RewardedGroup(group, [0.0, 1.0, 0.3, 0.6]) for group in engine.generate(requests(), SAMPLING)]


def in_small_buckets(weights):
    return replace(weights, bucket_bytes=2**18)


def fetched_weights(trainer):
    def copies(actor):
        return [(name, tensor.clone()) for name, tensor in actor.trainer.weights(trained_only=False)]

    return trainer.call_all("__ray_call__", copies)[0]


def check_refits(engine, trainer, kind="vllm"):
    engine.refit(in_small_buckets(trainer.weights(trained_only=False)), 0)
    groups = rollouts(engine)
    with ThreadPoolExecutor() as threads:  # as with generation.overlap
        overlapped = threads.submit(rollouts, engine)
        first = trainer.train(groups, 1)["tmpe"]
    stale = trainer.train(overlapped.result(), 2)["tmpe"]
    engine.refit(trainer.weights(trained_only=True), 2)

    alone = refit_engine(OMNI, kind=kind)
    alone.refit(fetched_weights(trainer), 2)
    expected = alone.generate(requests(), SAMPLING)
    for count in (4, 3, 1):
        for ours, theirs in zip(engine.generate(requests()[:count], SAMPLING), expected[:count], strict=True):
            for completion, same in zip(ours.completions, theirs.completions, strict=True):
                assert completion.token_ids == same.token_ids
                assert completion.policy_versions == (2,) * len(same.token_ids)
                assert completion.logprobs == pytest.approx(same.logprobs, abs=1e-4)

    refitted = trainer.train(rollouts(engine), 3)["tmpe"]
    print(f"TMPE: {first:.7f} at first, {stale:.4f} with stale weights, {refitted:.7f} after a refit")
    assert first < 1.001 and refitted < 1.001
    assert stale > 1.003, "the update must be large enough to show"
