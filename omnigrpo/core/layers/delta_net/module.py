"""Runs a gated delta net in training, prefill and decoding."""

from typing import Any

from einops import rearrange
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.tensor_parallel import all_to_all, set_tensor_model_parallel_attributes
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from omnigrpo.core.kernels.norms import gated_rms_norm
from omnigrpo.core.kernels.segments import Segments
from omnigrpo.core.layers.delta_net.kernels import delta_scan, delta_step, split_projection
from omnigrpo.core.layers.delta_net.spec import CONV_WIDTH, DeltaNetSpec
from omnigrpo.core.layers.linear import ColumnLinear, RowLinear
from omnigrpo.core.layers.module import (
    Batch,
    Decode,
    Layer,
    LayerPart,
    Norm,
    Prefill,
    RowParams,
    cut_by_heads,
    new_parameter,
)
from omnigrpo.core.layers.state import DeltaState, DeltaWeights, LayerCache


class DeltaNetLayer(Layer, TransformerLayer):
    stack_field = "gdn_layer"
    norm_field = "input_layernorm"
    spec: DeltaNetSpec

    @staticmethod
    def megatron_submodules(spec: DeltaNetSpec, norm: type) -> Any:
        return TransformerLayerSubmodules(
            input_layernorm=norm,
            self_attention=ModuleSpec(DeltaNet, {"spec": spec}),
            self_attn_bda=get_bias_dropout_add,
            sharded_state_dict_keys_map={"input_layernorm.": spec.norm_key.removesuffix("weight")},
        )

    def infer(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        own, state = self.self_attention, DeltaState._make([*cache.tensors, cache.addresses])
        qkv, z, b, a = split_projection(own.in_proj.infer(x), self.spec)
        if isinstance(batch, Decode):
            out = delta_step(qkv, b, a, own.weights, self.spec, state, batch.cursors)
        else:
            assert isinstance(batch, Prefill)
            out, ends = delta_scan(qkv, b, a, own.weights, self.spec, batch.segments)
            batch.fork_states(state, ends, qkv)
        return own.out_proj.infer(own.gated(out, z))


class DeltaNet(LayerPart, MegatronModule):
    """The mixer. Megatron's own needs flash-linear-attention, and starts every sequence from a zero state."""

    def __init__(self, config: Any, spec: DeltaNetSpec, pg_collection: Any, **_: Any) -> None:
        super().__init__(config)
        self.tp_group, self.cp_group, tp = pg_collection.tp, pg_collection.cp, pg_collection.tp.size()
        common = {
            "config": config,
            "init_method": config.init_method,
            "bias": False,
            "tp_group": self.tp_group,
        }
        self.in_proj = ColumnLinear(spec.hidden, spec.key_heads * sum(spec.widths), **common)
        self.out_proj = RowLinear(
            spec.inner, spec.hidden, input_is_parallel=True, skip_bias_add=True, **common
        )
        self.conv_weight = new_parameter(config, spec.channels // tp, 1, CONV_WIDTH)
        self.A_log, self.dt_bias = (new_parameter(config, spec.value_heads // tp) for _ in range(2))
        for parameter in self.parameters(recurse=False):
            set_tensor_model_parallel_attributes(parameter, True, 0, 1)
        self.norm = Norm(config, spec.value_dim)  # never zero-centred, whatever the model's others are

    @property
    def weights(self) -> DeltaWeights:
        return DeltaWeights(self.conv_weight[:, 0], self.A_log, self.dt_bias)

    def forward(
        self, hidden: Tensor, *_: Any, packed_seq_params: RowParams, **__: Any
    ) -> tuple[Tensor, None]:
        fused, ranks = self.in_proj(hidden)[0].squeeze(1), self.cp_group.size()
        if ranks > 1:  # each rank trades its slice of the row for the whole row of some heads
            fused = all_to_all(self.cp_group, rearrange(fused, "t (r c) -> (r t) c", r=ranks))
        out = checkpoint(
            self._mix, fused, packed_seq_params.segments, use_reentrant=False, preserve_rng_state=False
        )
        if ranks > 1:
            out = rearrange(all_to_all(self.cp_group, out), "(r t) c -> t (r c)", r=ranks)
        return self.out_proj(out.unsqueeze(1))

    def gated(self, out: Tensor, z: Tensor) -> Tensor:
        return gated_rms_norm(out, z.view_as(out), self.norm.weight, self.norm.eps).flatten(1)

    def _mix(self, fused: Tensor, segments: Segments) -> Tensor:
        qkv, z, b, a = split_projection(fused, self.spec)
        own = DeltaWeights(*(it.chunk(self.cp_group.size())[self.cp_group.rank()] for it in self.weights))
        return self.gated(delta_scan(qkv, b, a, own, self.spec, segments)[0], z)

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> Any:
        cut = cut_by_heads(self, prefix, sharded_offsets, metadata)
        return super().sharded_state_dict(prefix, sharded_offsets, metadata) | cut
