"""Real trainers and real vLLM replicas on Ray: a refit across layouts, and what happens when one dies."""

import os
import signal
import time
from dataclasses import replace

import pytest
import ray

from omnigrpo.core.generation.engine import Request, Sampling
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.training.updates import RewardedGroup
from omnigrpo.pipelines.actors.fleet import ActorError
from omnigrpo.pipelines.actors.fleets import start_fleets
from tests.support.engines import refit_engine
from tests.support.models import OMNI, converted, examples, processor
from tests.support.nodes import added_nodes, kill_node

SAMPLING = Sampling(samples=4, max_new_tokens=8)


def fleets(*overrides):
    """The trainer is `smoke`'s. It masks no completion, however stale."""
    recipe = load_recipe("smoke", ["train.mismatch.limit=1000000", "generation.colocated=false", *overrides])
    assert (recipe.train.parallel.tp, recipe.train.parallel.ep) == (2, 2)
    return start_fleets(recipe, converted(OMNI), None)


def requests():
    return [Request(processor(OMNI).encode(example), 1000 * n) for n, example in enumerate(examples(OMNI))]


def step(engine, trainer, number):
    groups = [RewardedGroup(group, [0.0, 1.0, 0.3, 0.6]) for group in engine.generate(requests(), SAMPLING)]
    return trainer.train(groups, number)["tmpe"]


def in_small_buckets(weights):
    return replace(weights, bucket_bytes=2**18)


def check_refits(engine, trainer):
    engine.refit(in_small_buckets(trainer.weights(trained_only=False)), 0)
    first, stale = step(engine, trainer, 1), step(engine, trainer, 2)
    engine.refit(trainer.weights(trained_only=True), 2)

    alone = refit_engine(OMNI)
    alone.refit(trainer.weights(trained_only=False), 2)
    expected = alone.generate(requests(), SAMPLING)
    for count in (4, 3, 1):
        for ours, theirs in zip(engine.generate(requests()[:count], SAMPLING), expected[:count], strict=True):
            assert ours.policy_version == 2
            for completion, same in zip(ours.completions, theirs.completions, strict=True):
                assert completion.token_ids == same.token_ids
                assert completion.logprobs == pytest.approx(same.logprobs, abs=1e-4)

    refitted = step(engine, trainer, 3)
    print(f"TMPE: {first:.7f} at first, {stale:.4f} with stale weights, {refitted:.7f} after a refit")
    assert first < 1.001 and refitted < 1.001
    assert stale > 1.003, "the update must be large enough to show"


def test_a_refit_into_two_replicas_on_another_node_whose_death_then_fails_the_next_call(ray_driver):
    with (
        added_nodes(other={"num_cpus": 2}) as nodes,
        fleets("generation.replicas=2", "cluster.nodes=2") as (engine, trainer),
    ):
        here = {
            fleet: set(fleet.on_ranks(lambda: ray.get_runtime_context().get_node_id()))
            for fleet in (engine, trainer)
        }
        assert len(engine.actors) == 2 and len(here[engine] | here[trainer]) == 2
        assert not here[engine] & here[trainer]
        check_refits(engine, trainer)

        kill_node(nodes["other"])
        with pytest.raises(ActorError, match=r"on \S+ \(127\.0\.0\.1\) died"):
            engine.refit(trainer.weights(trained_only=True), 3)


def test_a_refit_into_a_replica_with_tp2_whose_second_rank_is_then_killed(ray_driver):
    def vllms_rank():
        from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size

        return get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()

    with fleets("generation.tp=2") as (engine, trainer):
        assert engine.on_ranks(vllms_rank) == [(0, 2), (1, 2)]
        check_refits(engine, trainer)

        os.kill(engine.on_ranks(os.getpid)[1], signal.SIGKILL)
        began = time.monotonic()
        with pytest.raises(ActorError, match=r"engine's replica 0, rank 1, on .* died"):
            engine.generate(requests(), SAMPLING)
        print(f"failed {time.monotonic() - began:.1f} s after the kill")
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}
