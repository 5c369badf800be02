"""GRPO steps on a few layers of each maths recipe's model, at its real widths."""

import pytest

from omnigrpo.core.benchmarks.measuring import run_isolated
from tests.support.gpus import needs_cuda_vllm
from tests.support.slices import grpo_steps

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

TMPE_LIMIT = 1.2  # random weights magnify rounding: GPT-OSS's slice has 1.06 in bf16 and 1.11 in FP8


@pytest.mark.parametrize("engine", ["megatron", pytest.param("vllm", marks=needs_cuda_vllm)])
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("family", ["qwen3-moe", "gpt-oss", "deepseek-v3"])
def test_the_sampler_follows_the_trainer(family, precision, engine):
    overrides = ["cluster.gpus_per_node=1", "cluster.share_gpus=true", f"train.precision={precision}"]
    (history, stale), _ = run_isolated(grpo_steps, f"random:{family}-slice", engine, overrides)
    print(f"TMPE {[round(step['tmpe'], 4) for step in history]}, and {stale:.3f} for stale samples")
    assert all(step["grad_norm"] > 0 for step in history)
    assert max(step["tmpe"] for step in history) < TMPE_LIMIT < stale
