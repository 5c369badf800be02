"""Carry-over in bf16: graphs over a cache that moves, FP8 experts, vLLM's sleep, and replicas in lockstep."""

from functools import partial

import pytest

from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.rewards.grader import Grader
from omnigrpo.core.rollouts.in_flight import RolloutSource
from omnigrpo.core.training.checkpointing import Saves, TrainingState
from omnigrpo.core.training.loop import run_grpo
from omnigrpo.pipelines.workers.images import share_image
from omnigrpo.pipelines.workers.launch import start_workers
from tests.support.colours import coloured_squares
from tests.support.gpus import TMPE_LIMIT, needs_cuda_vllm, on_gpus, ray_for
from tests.support.models import converted, processor, ragged_omni
from tests.support.training import ListSink

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]

SETTINGS = [
    "rewards.weights={'tests.support.rewards:scattered': 1}",
    "generation.engine=megatron",
    "generation.max_new_tokens=160",
    "generation.max_staleness=2",
    "train.router_replay=auto",
    "train.steps=5",
    "train.prompts_per_step=4",
    "train.group_size=16",
    "train.optimizer.lr=1.0e-12",  # so that a carried-over token must agree with the trainer too
]
ALONE = "train.parallel={tp: 1, ep: 1}"


@pytest.mark.parametrize(
    ("gpus", "overrides"),
    [
        pytest.param(1, [ALONE], id="bf16"),
        pytest.param(1, [ALONE, "generation.precision=fp8"], id="fp8"),
        pytest.param(4, ["train.parallel={tp: 2, ep: 4}"], id="tp2-ep4"),
        pytest.param(
            1, [ALONE, "generation.engine=vllm", "cluster.share_gpus=true"], id="vllm", marks=needs_cuda_vllm
        ),
    ],
)
def test_tokens_that_were_sampled_across_steps_agree_with_the_trainer(gpus, overrides, tmp_path):
    recipe, model = load_recipe("smoke", [*on_gpus(gpus), *SETTINGS, *overrides]), ragged_omni()
    with (
        Grader(recipe.rewards, opens_thinking=False) as grader,
        ray_for(recipe),
        start_workers(recipe, converted(model), None) as (engine, trainer),
    ):
        share = partial(share_image, recipe.train.precision)
        source = RolloutSource(recipe, coloured_squares(False), {}, processor(model), grader, share)
        state = run_grpo(engine, trainer, source, Saves(tmp_path, recipe.train), ListSink(), TrainingState())
    fresh, stale = ([it[name] for it in state.history if name in it] for name in ("tmpe", "stale_tmpe"))
    print(f"TMPE: {fresh}, and of carried-over groups {stale}")
    assert stale and max(fresh + stale) < TMPE_LIMIT
