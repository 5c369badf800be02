"""Refits into replicas of several ranks, and the death of one. tests/system/test_refit.py has more."""

import os
import signal
import time

import pytest
import ray

from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.pipelines.workers.launch import start_evaluator
from omnigrpo.pipelines.workers.worker_group import ActorError
from tests.support.engines import unchanged_engine
from tests.support.models import OMNI, hub_folder
from tests.support.nodes import added_nodes
from tests.support.workers import SAMPLING, check_refits, requests, workers


def test_a_refit_into_a_replica_with_tp2_whose_second_rank_is_then_killed(ray_driver):
    def vllms_rank():
        from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size

        return get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size()

    with workers("generation.tp=2") as (engine, trainer):
        assert engine.on_ranks(vllms_rank) == [(0, 2), (1, 2)]
        check_refits(engine, trainer)

        os.kill(engine.on_ranks(os.getpid)[1], signal.SIGKILL)
        began = time.monotonic()
        with pytest.raises(ActorError, match=r"engine's replica 0, rank 1, on .* died"):
            engine.generate(requests(), SAMPLING)
        print(f"failed {time.monotonic() - began:.1f} s after the kill")
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


def test_a_refit_from_tp2_with_ep2_into_a_megatron_replica_with_ep4(ray_driver):
    def shards():
        from megatron.core import parallel_state as state

        return state.get_tensor_model_parallel_world_size(), state.get_expert_model_parallel_world_size()

    with workers("generation.engine=megatron", "generation.ep=4") as (engine, trainer):
        assert (trainer.on_ranks(shards), engine.on_ranks(shards)) == ([(2, 2)] * 2, [(1, 4)] * 4)
        check_refits(engine, trainer, "megatron")


@pytest.mark.parametrize("nodes", [pytest.param(1, marks=pytest.mark.system), 2])
def test_an_evaluation_on_two_megatron_ranks_samples_as_one_process(nodes, ray_driver):
    overrides = ["generation.engine=megatron", "generation.tp=2", f"cluster.nodes={nodes}"]
    recipe = load_recipe("smoke", [*overrides, "evaluate.across_nodes=true"])
    more = {"second": {"num_cpus": 1}} if nodes > 1 else {}
    with added_nodes(**more), start_evaluator(hub_folder(OMNI), recipe) as engine:
        places = engine.on_ranks(lambda: ray.get_runtime_context().get_node_id())
        assert (len(places), len(set(places))) == (2, nodes)
        groups = engine.generate(requests(), SAMPLING)
    for ours, alone in zip(groups, unchanged_engine("megatron").generate(requests(), SAMPLING), strict=True):
        assert [c.token_ids for c in ours.completions] == [c.token_ids for c in alone.completions]
