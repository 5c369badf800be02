"""Runs our fused AdamW inside Megatron's distributed optimizer.

Megatron shards the parameters over DP replicas, takes the gradient's norm and gathers the new weights. The
state is ours: it can be compact or on the host, and can be saved in one layout and loaded in another.
"""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from omnigrpo.core.checkpoints.torch_dist import TorchDistReader
from omnigrpo.core.devices import compute_device
from omnigrpo.core.hub.tensors import Region, cut
from omnigrpo.core.kernels.adam_state import AdamSlice, AdamStep
from omnigrpo.core.kernels.adamw import adamw_step
from omnigrpo.core.model.process_groups import wait_for_ranks
from omnigrpo.core.model.shards import Shard
from omnigrpo.core.recipes.train import OptimizerSettings
from omnigrpo.core.training.offload import host_tensor

_MOMENTS = ("exp_avg", "exp_avg_sq")
_MASTER = "master"
_COUNTERS = "counters.json"
_ALIGNMENT = 64  # elements; every slice's state starts where the kernel can read it at full width


class Optimizer:
    def __init__(
        self, model: Any, shards: Sequence[Shard], settings: OptimizerSettings, on_host: bool
    ) -> None:
        config = OptimizerConfig(
            lr=settings.lr,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
        )
        self._megatron = get_megatron_optimizer(config, [model], use_gloo_process_groups=False)
        self._parts = [part for part in self._megatron.chained_optimizers if not part.is_stub_optimizer]
        self._shards = [shard for shard in shards if shard.tensor.requires_grad]
        self._settings, self._on_host = settings, on_host
        self._updates = 0
        _release_masters(self._parts)
        self._slices = _make_slices(_own_spans(self._parts), settings, on_host)

    def step(self, lr: float) -> float:
        """Update the weights, unless the gradient is not finite. Return its norm before clipping."""
        self._megatron.prepare_grads()
        norm = float(self._megatron.get_grad_norm())
        if not math.isfinite(norm):
            return norm
        self._updates += 1
        settings = self._settings
        clip = settings.clip_grad / max(norm, settings.clip_grad)
        step = AdamStep(self._updates, lr, settings.beta1, settings.beta2, settings.eps, clip)
        for own in self._slices.values():
            adamw_step(own, step)
        if self._on_host and torch.cuda.is_available():
            torch.cuda.synchronize()  # the host may read or free the state from here on
        # One part is enough: each would gather all of the model's buffers.
        for part in self._parts[:1]:
            part.start_param_sync_for_bucket_group_subset()
        return norm

    def state_tensors(self) -> list[Tensor]:
        tensors = (t for own in self._slices.values() for t in (own.exp_avg, own.exp_avg_sq, own.extension))
        return [tensor for tensor in tensors if tensor is not None]

    def state_regions(self) -> Iterator[tuple[Region, Tensor]]:
        """Yield this rank's part of the state in fp32, under the keys of its weights. Collective."""
        for shard in self._shards:
            for kind in _kinds(shard):
                whole = torch.zeros_like(shard.tensor, dtype=torch.float32)
                if own := self._slices.get(shard.tensor):
                    whole.view(-1)[own.span] = own.master() if kind == _MASTER else getattr(own, kind)
                wait_for_ranks(_replicas_of(shard))  # the main one may still be writing the last tensor
                dist.all_reduce(whole, group=_replicas_of(shard))
                if shard.is_main:
                    yield from cut(whole, _of_kind(shard, kind).regions)

    def save_counters(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _COUNTERS).write_text(json.dumps({"updates": self._updates}))

    def load(self, folder: Path) -> None:
        reader = TorchDistReader(folder)
        self._updates = json.loads((folder / _COUNTERS).read_bytes())["updates"]
        for shard in self._shards:
            if own := self._slices.get(shard.tensor):
                for kind in _kinds(shard):
                    whole = _of_kind(shard, kind).fill(torch.empty(shard.tensor.shape), reader)
                    store = own.set_master if kind == _MASTER else getattr(own, kind).copy_
                    store(whole.view(-1)[own.span])


def _release_masters(parts: Sequence[Any]) -> None:
    """Free Megatron's fp32 master weights. They keep their shapes, as it attaches gradients to them."""
    for part in parts:
        for group in part.shard_fp32_from_float16_groups:
            for master in group:
                master.data = master.new_zeros(()).expand_as(master)
    torch.cuda.empty_cache()


def _own_spans(parts: Sequence[Any]) -> dict[Tensor, Any]:
    """Map each parameter that this rank updates to its own span of the flattened parameter."""
    return {
        parameter: part._get_model_param_range_map(parameter)["param"]
        for part in parts
        for group in part.model_fp32_groups + part.model_float16_groups
        for parameter in group
    }


def _make_slices(
    spans: dict[Any, Any], settings: OptimizerSettings, on_host: bool
) -> dict[Tensor, AdamSlice]:
    compact = settings.state == "compact"
    sizes = {parameter: span.size for parameter, span in spans.items()}
    first, second = (_zeros(sizes, torch.bfloat16 if compact else torch.float32, on_host) for _ in _MOMENTS)
    rounded = {parameter: size for parameter, size in sizes.items() if parameter.dtype != torch.float32}
    extensions = _zeros(rounded, torch.int16 if compact else torch.float32, on_host)
    slices = {}
    for parameter, span in spans.items():
        weight, grad = (t.view(-1)[span.start : span.end] for t in (parameter.detach(), parameter.main_grad))
        decay = settings.weight_decay if parameter.ndim - _stacks_experts(parameter) > 1 else 0.0
        state = (first[parameter], second[parameter], extensions.get(parameter))
        slices[parameter] = AdamSlice(weight, grad, *state, decay, span.start)
        if not compact:
            slices[parameter].set_master(weight.float())
    return slices


def _zeros(sizes: dict[Tensor, int], dtype: torch.dtype, on_host: bool) -> dict[Tensor, Tensor]:
    """Return views of one allocation, which can then be pinned or offloaded whole."""
    padded = [size + -size % _ALIGNMENT for size in sizes.values()]
    total = sum(padded)
    whole = host_tensor(total, dtype) if on_host else torch.zeros(total, dtype=dtype, device=compute_device())
    views = whole.split(padded) if padded else ()
    return {parameter: view[:size] for (parameter, size), view in zip(sizes.items(), views, strict=True)}


def _kinds(shard: Shard) -> tuple[str, ...]:
    return _MOMENTS if shard.tensor.dtype == torch.float32 else (*_MOMENTS, _MASTER)


def _of_kind(shard: Shard, kind: str) -> Shard:
    return replace(
        shard, regions=tuple(replace(region, key=f"{kind}.{region.key}") for region in shard.regions)
    )


def _stacks_experts(parameter: Tensor) -> bool:
    """Whether its first axis is the experts', by the mark that Megatron's gradient reduction reads."""
    return not vars(parameter).get("allreduce", True)


def _replicas_of(shard: Shard) -> Any:
    if _stacks_experts(shard.tensor):
        return parallel_state.get_expert_data_parallel_group()
    return parallel_state.get_data_parallel_group(with_context_parallel=True)
