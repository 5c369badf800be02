"""Runs attention in training, prefill and decoding."""

from functools import partial
from typing import Any

import torch
from einops import rearrange
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.tensor_parallel import all_to_all, set_tensor_model_parallel_attributes
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn
from torch.nn.functional import pad

from omnigrpo.core.kernels.segments import Segments
from omnigrpo.core.layers.attention.kernels import attend_to_cache, prepare_heads, shared_prompt_attention
from omnigrpo.core.layers.attention.spec import AttentionSpec
from omnigrpo.core.layers.decode_groups import DecodeGroups
from omnigrpo.core.layers.linear import ColumnLinear, RowLinear
from omnigrpo.core.layers.module import (
    Batch,
    Decode,
    Layer,
    LayerPart,
    Prefill,
    RowParams,
    cut_by_heads,
    new_parameter,
)
from omnigrpo.core.layers.state import KeyValues, LayerCache, Softmax


class AttentionLayer(Layer, TransformerLayer):
    stack_field = "attention_layer"
    norm_field = "input_layernorm"
    spec: AttentionSpec

    @staticmethod
    def megatron_submodules(spec: AttentionSpec, norm: type) -> Any:
        head_norm = norm if spec.qk_norm else None
        parts = SelfAttentionSubmodules(
            linear_qkv=ColumnLinear,
            core_attention=partial(CoreAttention, sinks=spec.heads * spec.sinks),
            linear_proj=_BiasedRowLinear if spec.out_bias else RowLinear,
            q_layernorm=head_norm,
            k_layernorm=head_norm,
        )
        return TransformerLayerSubmodules(
            input_layernorm=norm,
            self_attention=ModuleSpec(SelfAttention, {"attn_mask_type": AttnMaskType.causal}, parts),
            self_attn_bda=get_bias_dropout_add,
            sharded_state_dict_keys_map={"input_layernorm.": spec.norm_key.removesuffix("weight")},
        )

    def infer(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        own, spec, key_values = self.self_attention, self.spec, KeyValues(cache.tensors[0], cache.addresses)
        q, k, v, *gate = self._own_heads(own.linear_qkv.infer(x), batch.groups)
        norms = (own.q_layernorm.weights, own.k_layernorm.weights) if spec.qk_norm else None
        cos_sin = batch.rope.cos_sin(spec.rope, spec.head_dim) if spec.rope else None
        q, k, v = prepare_heads(q, k, v, norms, cos_sin)
        if isinstance(batch, Decode):
            attended = attend_to_cache(q, k, v, key_values, batch.cursors, own.core_attention.softmax)
        else:
            assert isinstance(batch, Prefill)
            key_values.pages[batch.cache_indices] = torch.stack([k, v], dim=1)
            attended = shared_prompt_attention(q, k, v, batch.segments, own.core_attention.softmax)
        if spec.output_gate:
            attended = (attended.view_as(gate[0]) * gate[0].float().sigmoid()).to(attended.dtype)
        return own.linear_proj.infer(attended.flatten(1))

    def _own_heads(self, fused: Tensor, groups: DecodeGroups) -> tuple[Tensor, ...]:
        """Return views of q, k, v and any gate, by KV head. Megatron keeps each KV head's as one."""
        spec, tp = self.spec, groups.tp
        queries, sharers = spec.heads // spec.kv_heads, max(1, tp.size() // spec.kv_heads)
        if sharers > 1:
            fused = groups.gather_columns(fused).chunk(spec.kv_heads, dim=1)[tp.rank() // sharers]
        heads = fused.unflatten(1, (-1, (1 + spec.output_gate) * queries + 2, spec.head_dim))
        parts = heads[:, :, :-2].split(queries, dim=2)
        q, *gate = (it.chunk(sharers, dim=2)[tp.rank() % sharers] for it in parts)
        return q, heads[:, :, -2], heads[:, :, -1], *gate


class _BiasedRowLinear(RowLinear):
    """Megatron has one switch for this bias and for those of every MLP."""

    def __init__(self, *sizes: int, **options: Any) -> None:
        super().__init__(*sizes, **options | {"bias": True})


class CoreAttention(LayerPart, nn.Module):
    """Training's attention between the projections, which Megatron would take from Transformer Engine."""

    def __init__(self, config: Any, pg_collection: Any, sinks: int, **_: Any) -> None:
        super().__init__()
        self.tp_group, self.cp_group = pg_collection.tp, pg_collection.cp
        self.softmax_offset = new_parameter(config, sinks // self.tp_group.size()) if sinks else None
        if sinks:
            set_tensor_model_parallel_attributes(self.softmax_offset, True, 0, 1)

    @property
    def softmax(self) -> Softmax:
        return Softmax(window=self.spec.window, sinks=self.softmax_offset)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *_: Any, packed_seq_params: RowParams, **__: Any
    ) -> Tensor:
        row = packed_seq_params
        # Megatron's own RoPE counts a packed row's positions from its lengths, which is wrong for a branch.
        q, k = row.rope(q, self.spec.rope), row.rope(k, self.spec.rope)
        return attend_across_ranks(q, k, v, row.segments, self.softmax, self.cp_group)

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> Any:
        return cut_by_heads(self, prefix, sharded_offsets, metadata)


def attend_across_ranks(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, softmax: Softmax, group: Any
) -> Tensor:
    """Trade each context-parallel rank's slice of the row for the whole row of a few heads.

    The work is then equal on every rank whatever the row holds, and no zig-zag order is needed.
    """
    ranks, heads = group.size(), q.shape[1]
    if ranks == 1:
        return shared_prompt_attention(q, k, v, segments, softmax)
    if softmax.sinks is not None:
        softmax = softmax._replace(sinks=pad(softmax.sinks, (0, -heads % ranks)).chunk(ranks)[group.rank()])
    if k.shape[1] % ranks:
        copies = ranks if heads % (k.shape[1] * ranks) == 0 else heads // k.shape[1]
        k, v = (tensor.repeat_interleave(copies, dim=1) for tensor in (k, v))
        q, k, v = (pad(tensor, (0, 0, 0, -heads % ranks)) for tensor in (q, k, v))
    q, k, v = (all_to_all(group, rearrange(x, "t (r h) d -> (r t) h d", r=ranks)) for x in (q, k, v))
    attended = all_to_all(group, shared_prompt_attention(q, k, v, segments, softmax))
    return rearrange(attended, "(r t) h d -> t (r h) d", r=ranks)[:, :heads]
