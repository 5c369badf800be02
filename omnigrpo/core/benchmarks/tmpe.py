"""Measures the TMPE (token multiplicative probability error) of a low precision, and of bf16 against fp32."""

from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from omnigrpo.core.benchmarks.measuring import device_name, release_memory
from omnigrpo.core.benchmarks.subject import GroupSize, load_processor, load_random_weights
from omnigrpo.core.benchmarks.workload import make_groups
from omnigrpo.core.families.family import Family
from omnigrpo.core.groups import Group
from omnigrpo.core.model.policy import Distribution, Policy
from omnigrpo.core.model.process_groups import arrange_ranks
from omnigrpo.core.recipes.train import LowPrecision, TrainSettings
from omnigrpo.core.training.packing import GroupChunk, Packer


def run(
    model: str = "random:omni-slice",
    precision: LowPrecision = "fp8",
    emulate: bool = False,
    group_size: GroupSize = 8,
    tokens: PositiveInt = 1024,
) -> dict[str, Any]:
    processor = load_processor(model)
    family, (group,) = processor.family, make_groups(processor, 1, group_size, tokens)
    low, bf16, fp32 = (
        _logprobs(family, group, TrainSettings(precision=each, emulate_precision=emulate))
        for each in (precision, "bf16", "fp32")
    )
    return {
        "device": device_name(),
        f"{precision}_against_bf16": _gap(low, bf16),
        "bf16_against_fp32": _gap(bf16, fp32),
    }


@torch.no_grad()
def _logprobs(family: Family, group: Group, settings: TrainSettings) -> Tensor:
    release_memory()
    arrange_ranks(settings.parallel)
    policy = Policy(family, settings, Distribution())
    load_random_weights(family, policy.weight_shards)
    return policy(Packer.of(settings, family).row([GroupChunk.whole(group)]))


def _gap(logprobs: Tensor, reference: Tensor) -> dict[str, float]:
    errors = (logprobs - reference).abs()
    return {
        "tmpe": errors.exp().mean().item(),
        "mean": errors.mean().item(),
        "median": errors.median().item(),
    }
