"""Runs Mamba2 in training, prefill and decoding."""

from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.ssm import mamba_layer
from megatron.core.ssm.mamba_mixer import MambaMixer, MambaMixerSubmodules
from megatron.core.transformer import ModuleSpec
from torch import Tensor, nn

from omnigrpo.core.kernels.norms import grouped_rms_norm
from omnigrpo.core.layers.linear import ColumnLinear, RowLinear
from omnigrpo.core.layers.mamba.decode_kernels import mamba_step
from omnigrpo.core.layers.mamba.kernels import mamba_scan
from omnigrpo.core.layers.mamba.spec import MambaSpec
from omnigrpo.core.layers.module import Batch, Decode, Layer, LayerPart, Prefill, RowParams, cut_by_heads
from omnigrpo.core.layers.state import LayerCache, MambaState, ScanWeights


class MambaLayer(Layer, mamba_layer.MambaLayer):
    stack_field = "mamba_layer"
    norm_field = "norm"
    spec: MambaSpec

    @staticmethod
    def megatron_submodules(spec: MambaSpec, norm: type) -> Any:
        return mamba_layer.MambaLayerSubmodules(
            norm=norm,
            mixer=ModuleSpec(MambaMixer, submodules=MambaMixerSubmodules(ColumnLinear, RowLinear, Scan)),
            mamba_bda=get_bias_dropout_add,
            sharded_state_dict_keys_map={"norm.": spec.norm_key.removesuffix("weight")},
        )

    def infer(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        mixer, state = self.mixer, MambaState._make([*cache.tensors, cache.addresses])
        weights = ScanWeights(
            mixer.conv1d_weight[:, 0], mixer.conv1d_bias, mixer.dt_bias, mixer.A_log, mixer.D
        )
        zxbcdt = mixer.in_proj.infer(x)
        if isinstance(batch, Decode):
            gated = mamba_step(zxbcdt, weights, state, batch.cursors)
        else:
            assert isinstance(batch, Prefill)
            gated = self._prefill(zxbcdt, weights, state, batch)
        return mixer.out_proj.infer(mixer.norm(gated))

    def _prefill(self, zxbcdt: Tensor, weights: ScanWeights, state: MambaState, batch: Prefill) -> Tensor:
        dt_bias, a = weights.dt_bias.float(), -weights.a_log.float().exp()
        sizes = {"groups": state.groups, "head_dim": self.spec.head_dim, "state_dim": self.spec.state_dim}
        gated, ends = mamba_scan(
            zxbcdt, *weights[:2], dt_bias, a, weights.d, segments=batch.segments, **sizes
        )
        batch.fork_states(state, ends, state.split(zxbcdt)[1])
        return gated


class Scan(LayerPart, nn.Module):
    """Training's convolution and scan, which Megatron would take from mamba_ssm."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(
        self,
        zxbcdt: Tensor,
        *weights: Tensor,
        D: Tensor,
        ngroups: int,
        packed_seq_params: RowParams,
        **_: Any,
    ) -> Tensor:
        sizes = {"groups": ngroups, "head_dim": self.spec.head_dim, "state_dim": self.spec.state_dim}
        row, segments = zxbcdt.squeeze(0), packed_seq_params.segments
        return mamba_scan(row, *weights, D, segments=segments, **sizes)[0].unsqueeze(0)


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
        return cut_by_heads(self, prefix, sharded_offsets, metadata)
