"""Measures how far our bf16 logprobs, and transformers' own, are from transformers' in fp32."""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from omnigrpo.core.benchmarks.measuring import device_name, release_memory
from omnigrpo.core.benchmarks.peer_kernels import fast_kernels
from omnigrpo.core.benchmarks.subject import GroupSize, build_trainer, load_processor, plan_update
from omnigrpo.core.benchmarks.transformers_peer import TransformersPeer
from omnigrpo.core.benchmarks.workload import make_groups
from omnigrpo.core.devices import compute_device
from omnigrpo.core.families.family import Family
from omnigrpo.core.groups import Group


def run(
    model: str = "random:omni-slice", group_size: GroupSize = 8, tokens: PositiveInt = 1024
) -> dict[str, Any]:
    """Measure both sides. `error_ratio` is our mean absolute error divided by the peer's."""
    processor = load_processor(model)
    family, groups = processor.family, make_groups(processor, 1, group_size, tokens)
    exact = _transformers_logprobs(family, groups, torch.float32)
    with fast_kernels(family, compute_device()):
        peer = _errors(_transformers_logprobs(family, groups, torch.bfloat16), exact)
    one_row = len(groups[0].prompt.token_ids) + group_size * tokens
    trainer = build_trainer(family, row_tokens=one_row, optimizer={"state": "compact"})
    (logprobs,) = trainer.logprobs(plan_update(trainer, groups).rows)
    assert logprobs is not None
    ours = _errors(logprobs.cpu(), exact)
    return {"device": device_name(), "error_ratio": ours["mean"] / peer["mean"], "ours": ours, "peer": peer}


@torch.no_grad()
def _transformers_logprobs(family: Family, groups: Sequence[Group], dtype: torch.dtype) -> Tensor:
    release_memory()
    return TransformersPeer(family, compute_device(), dtype).logprobs(groups, micro_batch=1).flatten()


def _errors(logprobs: Tensor, exact: Tensor) -> dict[str, float]:
    errors = (logprobs - exact).abs()
    return {"mean": errors.mean().item(), "median": errors.median().item(), "max": errors.max().item()}
