"""Megatron's distributed AdamW, with a state that can be saved in one layout and loaded in another."""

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

from omnigrpo.core.checkpoints.tensor_map import Region, cut
from omnigrpo.core.checkpoints.torch_dist import TorchDistReader
from omnigrpo.core.models.megatron.shards import Shard
from omnigrpo.core.recipes.train import OptimizerSettings

_MOMENTS = ("exp_avg", "exp_avg_sq")
_MASTER = "master"
_COUNTERS = "counters.json"


class Optimizer:
    def __init__(self, model: Any, shards: Sequence[Shard], settings: OptimizerSettings) -> None:
        config = OptimizerConfig(
            lr=settings.lr,
            min_lr=0.0,
            adam_beta1=settings.beta1,
            adam_beta2=settings.beta2,
            adam_eps=settings.eps,
            weight_decay=settings.weight_decay,
            bf16=model.config.bf16,
            params_dtype=model.config.params_dtype,
            use_distributed_optimizer=True,
        )
        self._megatron = get_megatron_optimizer(config, [model], use_gloo_process_groups=False)
        self._parts = [part for part in self._megatron.chained_optimizers if not part.is_stub_optimizer]
        self._shards = [shard for shard in shards if shard.tensor.requires_grad]
        self._clip = settings.clip_grad
        self._updates = 0
        for part in self._parts:
            for group in part.optimizer.param_groups:
                group["fused"] = True

    def zero_grad(self) -> None:
        self._megatron.zero_grad()

    def step(self, lr: float) -> float:
        """Update, unless the gradient is not finite. Returns its norm before clipping."""
        self._megatron.prepare_grads()
        norm = float(self._megatron.get_grad_norm())
        if not math.isfinite(norm):
            return norm
        for part in self._parts:
            # The fused kernel divides by this as it reads each gradient, which saves clipping a pass.
            scale = torch.tensor(norm / self._clip, device=part.buffers[0].grad_data.device)
            part.optimizer.grad_scale = scale if norm > self._clip else None
            for group in part.optimizer.param_groups:
                group["lr"] = lr
        self._megatron.step_with_ready_grads()
        self._updates += 1
        return norm

    def state_regions(self) -> Iterator[tuple[Region, Tensor]]:
        """This rank's part of the state, under the keys of the weights that it belongs to. Collective."""
        held = self._held_state()
        for shard in self._shards:
            span, state = held.get(shard.tensor, (slice(0), {}))
            for kind in _kinds(shard):
                whole = torch.zeros_like(shard.tensor, dtype=torch.float32)
                if state:
                    whole.view(-1)[span] = state[kind]
                dist.all_reduce(whole, group=_replicas_of(shard))
                if shard.is_main:
                    yield from cut(whole, _of_kind(shard, kind).regions)

    def save_counters(self, folder: Path) -> None:
        (folder / _COUNTERS).write_text(json.dumps({"updates": self._updates}))

    def load(self, folder: Path) -> None:
        reader = TorchDistReader(folder)
        self._updates = json.loads((folder / _COUNTERS).read_bytes())["updates"]
        held = self._held_state()
        for shard in self._shards:
            if shard.tensor in held:
                span, state = held[shard.tensor]
                state["step"].fill_(self._updates)
                for kind in _kinds(shard):
                    whole = _of_kind(shard, kind).fill(torch.empty(shard.tensor.shape), reader)
                    state[kind].copy_(whole.view(-1)[span])

    def _held_state(self) -> dict[Tensor, tuple[slice, dict[str, Tensor]]]:
        """For each parameter that this rank updates a part of: that part, flattened, and its state."""
        held = {}
        for part in self._parts:
            parameters = part.model_fp32_groups + part.model_float16_groups
            masters = part.shard_fp32_groups + part.shard_fp32_from_float16_groups
            for group, group_masters in zip(parameters, masters, strict=True):
                for parameter, master in zip(group, group_masters, strict=True):
                    span = part._get_model_param_range_map(parameter)["param"]
                    state = _adam_state(part.optimizer, master) | {_MASTER: master.detach()}
                    held[parameter] = (slice(span.start, span.end), state)
        return held


def _adam_state(adam: torch.optim.Optimizer, master: Tensor) -> dict[str, Tensor]:
    """Adam makes its state on first use. Each parameter needs a `step` of its own, as each counts it up."""
    if not (state := adam.state[master]):
        state.update({name: torch.zeros_like(master) for name in _MOMENTS}, step=master.new_zeros(()))
    return state


def _kinds(shard: Shard) -> tuple[str, ...]:
    return _MOMENTS if shard.tensor.dtype == torch.float32 else (*_MOMENTS, _MASTER)


def _of_kind(shard: Shard, kind: str) -> Shard:
    return replace(
        shard, regions=tuple(replace(region, key=f"{kind}.{region.key}") for region in shard.regions)
    )


def _replicas_of(shard: Shard) -> Any:
    if vars(shard.tensor).get("allreduce", True):
        return parallel_state.get_data_parallel_group(with_context_parallel=True)
    return parallel_state.get_expert_data_parallel_group()
