"""Compiled vLLM on one GPU, against transformers."""

import pytest
import torch

from omnigrpo.core.checkpoints.convert import export
from omnigrpo.core.checkpoints.random_models import write_random_model
from omnigrpo.core.families.reference import reference_logprobs
from omnigrpo.core.families.registry import random_config
from omnigrpo.core.publishing.defaults import write_defaults
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.core.rollouts.engine import Request, Sampling
from omnigrpo.core.verification.probes import check_serving
from omnigrpo.infra.ray.placement import reserve
from omnigrpo.pipelines.workers.engine import EngineWorkers
from omnigrpo.pipelines.workers.worker_group import results
from tests.support.gpus import TMPE_LIMIT, needs_cuda_vllm, on_gpus, ray_for, wide_omni
from tests.support.models import converted, examples, processor, reference_model

pytestmark = [pytest.mark.gpu, needs_cuda_vllm]


@pytest.mark.timeout(900)
def test_plain_vllm_serves_an_exported_omni(tmp_path):
    export(converted(wide_omni()).folder, tmp_path)
    recipe = load_recipe("smoke", [*on_gpus(1), "train.parallel={}", "cluster.share_gpus=true"])
    write_defaults(tmp_path, recipe.model)
    print(served := check_serving(tmp_path, recipe))
    assert served["tokens"] > 0 and served["tmpe"] < TMPE_LIMIT


def test_a_width_that_inductor_would_pad_is_read_rightly(tmp_path):
    def always_pad():
        """Inductor decides by timing whether to pad. This makes it, unless the engine forbids it."""
        from torch._inductor import config

        config.force_shape_pad = True

    config = random_config("tiny-omni")
    # Mamba's input projection is then 388 wide, as on each of two ranks.
    config["text_config"] |= {"mamba_num_heads": 4, "n_groups": 4}
    model = str(write_random_model(config, tmp_path))
    recipe = load_recipe(
        "smoke",
        [*on_gpus(1), "train.parallel={}", "generation.logprobs=raw", "cluster.share_gpus=true"],
    )
    requests = [Request(processor(model).encode(row), 100 * n) for n, row in enumerate(examples(model))]
    with ray_for(recipe), reserve(recipe) as reservation:
        replicas = reservation.layout.replicas
        engine = EngineWorkers([reservation.placements(replicas[0], replicas)], recipe)
        engine.on_ranks(always_pad)
        results(engine.begin_start(tmp_path, load_weights=True))
        engine.finish_start()
        groups = engine.generate(requests, Sampling(4, 16, ignore_stop=True))
    reference = reference_model(model)
    with torch.no_grad():
        gaps = [
            reference_logprobs(reference, group.prompt, completion) - torch.tensor(completion.logprobs)
            for group in groups
            for completion in group.completions
        ]
    print(f"TMPE {(tmpe := torch.cat(gaps).abs().exp().mean().item()):.4f}")
    assert tmpe < TMPE_LIMIT
