"""The modules that Megatron would take from Transformer Engine and mamba_ssm, on our own kernels."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from omnigrpo.core.devices import compute_device
from omnigrpo.core.kernels.liger import liger_rms_norm
from omnigrpo.core.kernels.norms import grouped_rms_norm, rms_norm
from omnigrpo.core.kernels.segments import Segments
from omnigrpo.core.layers.attention.kernels import shared_prompt_attention
from omnigrpo.core.layers.context_parallel import attend_across_ranks
from omnigrpo.core.layers.mamba.kernels import mamba_scan
from omnigrpo.core.layers.moe.dispatchers import through_experts
from omnigrpo.core.layers.moe.kernels import route, routed_experts
from omnigrpo.core.layers.rope import Rotation, rotate


@dataclass(kw_only=True)
class RowParams(PackedSeqParams):
    """To Megatron a row is one sequence. These fields tell our attention and scan what it really holds."""

    segments: Segments
    rotation: Rotation | None  # RoPE's, for this rank's tokens


def _parameter(config: Any, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=compute_device()))


class Norm(nn.Module):
    def __init__(self, config: Any, hidden_size: int, **_: Any) -> None:
        super().__init__()
        self.eps = config.layernorm_epsilon
        self.weight = _parameter(config, hidden_size)
        # Each rank sees its own tokens, so Megatron must add up their gradients.
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight, self.eps)


class LigerNorm(Norm):
    def forward(self, hidden: Tensor) -> Tensor:
        return liger_rms_norm(hidden, self.weight, self.eps)


class GroupedNorm(nn.Module):
    """Mamba's output norm. The scan has already applied the gate."""

    tp_group: Any  # set by the mixer

    def __init__(self, width: int, eps: float, group_size: int, device: Any, dtype: Any, **_: Any) -> None:
        super().__init__()
        self.eps, self.group_size = eps, group_size
        self.weight = nn.Parameter(torch.empty(width, device=device, dtype=dtype))

    def forward(self, hidden: Tensor) -> Tensor:
        return grouped_rms_norm(hidden, self.weight, self.group_size, self.eps)

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> Any:
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        state = self.state_dict(keep_vars=True)
        return make_sharded_tensors_for_checkpoint(state, prefix, {"weight": 0}, sharded_offsets, **groups)


class Attention(nn.Module):
    def __init__(self, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self.cp_group = pg_collection.cp

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *_: Any, packed_seq_params: RowParams, **__: Any
    ) -> Tensor:
        row = packed_seq_params
        # Megatron's own RoPE counts a packed row's positions from its lengths, which is wrong for a branch.
        if row.rotation:
            q, k = rotate(q, *row.rotation), rotate(k, *row.rotation)
        if self.cp_group.size() == 1:
            return shared_prompt_attention(q, k, v, row.segments)
        return attend_across_ranks(q, k, v, row.segments, self.cp_group)


class Scan(nn.Module):
    def __init__(self, headdim: int, d_state: int, **_: Any) -> None:
        super().__init__()
        self.head_dim, self.state_dim = headdim, d_state

    def forward(
        self,
        projected: Tensor,
        *weights: Tensor,
        D: Tensor,
        ngroups: int,
        packed_seq_params: RowParams,
        **_: Any,
    ) -> Tensor:
        conv_weight, conv_bias, dt_bias, a = weights
        scanned = mamba_scan(
            projected.squeeze(0),
            conv_weight,
            conv_bias,
            dt_bias,
            a,
            D,
            groups=ngroups,
            head_dim=self.head_dim,
            state_dim=self.state_dim,
            segments=packed_seq_params.segments,
        )
        return scanned.unsqueeze(0)


class Experts(nn.Module):
    """This rank's routed experts, stacked, so that they run as one grouped product."""

    def __init__(self, count: int, config: Any, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self.groups = pg_collection
        self.up = _parameter(config, count, config.moe_ffn_hidden_size, config.hidden_size)
        self.down = _parameter(config, count, config.hidden_size, config.moe_ffn_hidden_size)
        for weight in (self.up, self.down):
            # Their gradients are reduced over the ranks that hold the same experts, not over all replicas.
            vars(weight)["allreduce"] = False

    def forward(self, tokens: Tensor, chosen: Tensor, probs: Tensor) -> Tensor:
        return routed_experts(tokens, chosen, probs, self.up, self.down)

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> Any:
        share = (0, self.groups.ep.rank(), self.groups.ep.size())
        replica = (0, 0, self.groups.expt_dp.rank())
        return {
            prefix + name: ShardedTensor.from_rank_offsets(
                f"{prefix}experts.{key}.weight", weight, share, replica_id=replica
            )
            for name, key, weight in (("up", "linear_fc1", self.up), ("down", "linear_fc2", self.down))
        }


class Mixture(MoELayer):
    """Megatron's layer and weights on our routing.

    Without Transformer Engine, its own dispatcher waits for the device several times, compiles as lengths
    change, and sums the experts' outputs with bf16 atomics.
    """

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        tokens, router = hidden.flatten(0, 1), self.router
        scale = self.config.moe_router_topk_scaling_factor
        chosen, probs = route(tokens, router.weight, router.expert_bias, router.topk, scale)
        routed = through_experts(self, tokens, chosen, probs)
        return routed.view_as(hidden) + self.shared_experts(hidden), None
