"""Ranks on this machine's GPUs, which they share if there are too few, and Omni's real widths for them."""

import functools
import importlib.metadata
from contextlib import contextmanager

import pytest
import ray

from omnigrpo.core.checkpoints.random_models import write_random_model
from omnigrpo.core.families.registry import random_config
from omnigrpo.core.planning.tiny_recipe import shrunken_config
from omnigrpo.core.recipes.loading import load_recipe
from omnigrpo.infra.host.gpus import gpus_for, visible_gpus
from omnigrpo.infra.services.local_ray import LocalRay
from tests.support.models import scratch_folder
from tests.support.released import OMNI_30B

TMPE_LIMIT = 1.1
needs_cuda_vllm = pytest.mark.skipif(
    not any(importlib.metadata.distributions(name="vllm")), reason="needs vLLM for CUDA: `make test-gpu`"
)


def on_gpus(count):
    """Overrides of `smoke`."""
    return [
        f"cluster.gpus_per_node={count}",
        f"cluster.share_gpus={count > len(visible_gpus())}",
        "generation.gpu_memory_fraction=0.05",
        "train.precision=bf16",
        "train.freeze=[]",
    ]


@contextmanager
def ray_for(recipe):
    cluster = LocalRay(gpus_for(recipe.cluster.gpus_per_node))
    try:
        ray.init(address=cluster.wait())
        yield
    finally:
        ray.shutdown()
        cluster.stop()


@functools.cache
def wide_omni(real_tower=True):
    """The folder of the model that `doctor` makes of the 30B Omni for GPUs."""
    config = shrunken_config(load_recipe("omni-clevr-1n8g"), OMNI_30B)
    if not real_tower:
        config = random_config("tiny-omni") | {"text_config": config["text_config"]}
    return str(write_random_model(config, scratch_folder()))


def with_heads_for_vllm(name):
    """The tiny model, with wider value heads if vLLM's GPU kernels refuse its own, as no released model's."""
    config = random_config(name.removeprefix("random:"))
    text = config.get("text_config", config)
    if "linear_key_head_dim" in text:
        text["linear_value_head_dim"] = text["linear_key_head_dim"]
    elif "kv_lora_rank" in text:
        text["v_head_dim"] = 128
    else:
        return name
    return str(write_random_model(config, scratch_folder()))
