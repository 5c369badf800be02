"""Router replay and merged LoRA weights with compiled vLLM."""

from dataclasses import replace

import pytest

from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.training.loop import sync_weights
from omnigrpo.pipelines.workers.launch import start_workers
from omnigrpo.pipelines.workers.worker_group import results
from tests.support.gpus import needs_cuda_vllm, on_gpus, ray_for
from tests.support.models import converted
from tests.support.rollouts import SAMPLING, rollouts

pytestmark = [pytest.mark.gpu, needs_cuda_vllm, pytest.mark.timeout(900)]

MODEL = "random:tiny-qwen3-moe"
SETTINGS = [
    "generation.engine=vllm",
    "train.parallel={}",
    "train.router_replay=true",
    "train.lora.rank=16",
    "train.optimizer.lr=1.0e-2",
    "train.mismatch.limit=1e30",
]


def test_vllms_routes_are_the_trainers_but_for_near_ties_through_refits():
    def stop_early(actor):
        """A batch that ends on a stop token can leave a step queued in vLLM."""
        actor._engine.processor.stop_token_ids = tuple(range(20, 50))

    recipe = load_recipe("smoke", [*on_gpus(1), *SETTINGS])
    sampling = replace(SAMPLING, max_new_tokens=200, routed_experts=True)
    with ray_for(recipe), start_workers(recipe, converted(MODEL), None) as (engine, trainer):
        results(engine.start_on_all("__ray_call__", stop_early))
        for step in (1, 2, 3):
            sync_weights(trainer, engine, step - 1, trained_only=step > 1)
            groups = rollouts(engine, MODEL, sampling)
            engine.sleep()
            trainer.restore()
            fresh = trainer.train(groups, step)
            print(f"TMPE {fresh['tmpe']:.4f}; {fresh['router_mismatch_share']:.2%} of the choices differ")
            assert fresh["tmpe"] < 1.03 and fresh["router_mismatch_share"] < 0.03
        stale = trainer.train(groups, 4)
    assert stale["tmpe"] > 1.03 and stale["router_mismatch_share"] > 0.03
