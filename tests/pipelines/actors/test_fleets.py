"""A refit into a vLLM replica of two ranks, and the death of one. tests/system/test_refit.py has more."""

import os
import signal
import time

import pytest
import ray

from omnigrpo.pipelines.actors.fleet import ActorError
from tests.support.fleets import SAMPLING, check_refits, fleets, requests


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
