"""Runs latent attention in training, prefill and decoding."""

from collections.abc import Callable
from typing import Any

import torch
from einops import rearrange
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.tensor_parallel import all_to_all, gather_from_sequence_parallel_region
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor
from torch.nn.functional import pad

from omnigrpo.core.kernels.dispatch import is_fast
from omnigrpo.core.kernels.segments import Cursors, Segments
from omnigrpo.core.layers.attention.kernels import plain_attend_to_cache, shared_prompt_attention
from omnigrpo.core.layers.attention.module import attend_across_ranks
from omnigrpo.core.layers.latent_attention.spec import LatentAttentionSpec
from omnigrpo.core.layers.linear import ColumnLinear, RowLinear
from omnigrpo.core.layers.module import Batch, Decode, Layer, LayerPart, Norm, Prefill, RowParams
from omnigrpo.core.layers.rope import Rope
from omnigrpo.core.layers.state import KeyValues, LayerCache, Softmax


class LatentAttentionLayer(Layer, TransformerLayer):
    stack_field = "attention_layer"
    norm_field = "input_layernorm"
    spec: LatentAttentionSpec

    @staticmethod
    def megatron_submodules(spec: LatentAttentionSpec, norm: type) -> Any:
        return TransformerLayerSubmodules(
            input_layernorm=norm,
            self_attention=ModuleSpec(LatentAttention, {"spec": spec}),
            self_attn_bda=get_bias_dropout_add,
        )

    def infer(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        own, spec, latents = self.self_attention, self.spec, KeyValues(cache.tensors[0], cache.addresses)
        down = batch.groups.gather_columns(own.linear_qkv_down_proj.infer(x))
        q, latent, k_rope = down.split(spec.down_widths, dim=1)
        latent = own.kv_layernorm.infer(latent)
        q, k_rope = own.with_positions(
            own.linear_q_up_proj.infer(own.q_layernorm.infer(q)), k_rope, batch.rope
        )
        entry = torch.cat([latent[:, None], k_rope], dim=2)
        if isinstance(batch, Decode):
            attended = own.attend_to_latents(q, entry, latents, batch.cursors)
        else:
            assert isinstance(batch, Prefill)
            latents.pages[batch.cache_indices] = entry[:, None]
            expanded = own.linear_kv_up_proj.infer(latent)
            attended = own.attend(q, expanded, k_rope, batch.segments, shared_prompt_attention)
        return own.linear_proj.infer(attended.flatten(1))


class LatentAttention(LayerPart, MegatronModule):
    """The mixer. Megatron's own counts positions itself, which is wrong for a branch."""

    spec: LatentAttentionSpec

    def __init__(self, config: Any, spec: LatentAttentionSpec, pg_collection: Any, **_: Any) -> None:
        super().__init__(config)
        self.tp_group, self.cp_group = pg_collection.tp, pg_collection.cp
        common = {
            "config": config,
            "init_method": config.init_method,
            "bias": False,
            "tp_group": self.tp_group,
        }
        down, queries, expand, out = (it.shape[::-1] for it in spec.weights if it.role == "linear")
        self.linear_qkv_down_proj = ColumnLinear(*down, **common)
        self.q_layernorm, self.kv_layernorm = Norm(config, spec.q_lora_rank), Norm(config, spec.kv_lora_rank)
        self.linear_q_up_proj = ColumnLinear(*queries, **common)
        self.linear_kv_up_proj = ColumnLinear(*expand, **common)
        self.linear_proj = RowLinear(*out, input_is_parallel=True, skip_bias_add=True, **common)

    def forward(
        self, hidden: Tensor, *_: Any, packed_seq_params: RowParams, **__: Any
    ) -> tuple[Tensor, None]:
        row, down, ranks = packed_seq_params, self.linear_qkv_down_proj(hidden)[0], self.tp_group.size()
        if ranks > 1:  # a norm needs all of a token's channels, so each rank takes its own tokens again
            down = rearrange(all_to_all(self.tp_group, down), "(r t) b c -> t b (r c)", r=ranks)
        q, latent, k_rope = down.split(self.spec.down_widths, dim=2)
        if ranks > 1:
            k_rope = gather_from_sequence_parallel_region(k_rope.contiguous(), group=self.tp_group)
        q = self.linear_q_up_proj(self.q_layernorm(q))[0]
        q, k_rope = self.with_positions(q[:, 0], k_rope[:, 0], row.rope)
        expanded = self.linear_kv_up_proj(self.kv_layernorm(latent))[0][:, 0]
        attended = self.attend(q, expanded, k_rope, row.segments, self._attend_to_row)
        return self.linear_proj(attended.flatten(1)[:, None])

    def with_positions(self, q: Tensor, k_rope: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
        """Return the queries by head, and the keys' shared channels as one head. RoPE pairs neighbours."""

        def rotate(heads: Tensor) -> Tensor:
            return rope(rearrange(heads, "t h (d two) -> t h (two d)", two=2), self.spec.rope)

        q, split = q.unflatten(1, (-1, self.spec.key_dim)), self.spec.qk_nope_head_dim
        return torch.cat([q[..., :split], rotate(q[..., split:])], dim=2), rotate(k_rope[:, None])

    def attend(
        self, q: Tensor, expanded: Tensor, k_rope: Tensor, segments: Segments, kernel: Callable[..., Tensor]
    ) -> Tensor:
        spec, heads = self.spec, q.shape[1]
        k, v = expanded.unflatten(1, (heads, -1)).split([spec.qk_nope_head_dim, spec.v_head_dim], dim=2)
        k = torch.cat([k, k_rope.expand(-1, heads, -1)], dim=2)
        v = pad(v, (0, spec.key_dim - spec.v_head_dim))  # flash attention takes one width for both
        return kernel(q, k, v, segments, Softmax(spec.scale))[..., : spec.v_head_dim]

    def attend_to_latents(self, q: Tensor, entry: Tensor, cache: KeyValues, cursors: Cursors) -> Tensor:
        """Take the queries into the latent's space and the result out, so that no key or value is made."""
        spec, adapter = self.spec, self.linear_kv_up_proj.weight_adapter

        def by_head(weight: Tensor) -> tuple[Tensor, ...]:
            return weight.unflatten(0, (q.shape[1], -1)).split(
                [spec.qk_nope_head_dim, spec.v_head_dim], dim=1
            )

        (to_keys, to_values), plain = by_head(self.linear_kv_up_proj.weight), q[..., : spec.qk_nope_head_dim]
        inward = torch.einsum("rhd,hdl->rhl", plain, to_keys)
        if adapter:
            b_keys, b_values = by_head(adapter.b * adapter.scale)
            inward = inward + torch.einsum("rhd,hdk->rhk", plain, b_keys) @ adapter.a
        queries = torch.cat([inward, q[..., spec.qk_nope_head_dim :]], dim=2)
        if is_fast(q):
            from omnigrpo.core.layers.latent_attention.cuda.decode import fast_attend_to_latents

            mixed = fast_attend_to_latents(queries, entry, cache, cursors, spec.kv_lora_rank, spec.scale)
        else:
            mixed = plain_attend_to_cache(queries, entry, entry, cache, cursors, Softmax(spec.scale))
            mixed = mixed[..., : spec.kv_lora_rank]
        out = torch.einsum("rhl,hdl->rhd", mixed, to_values)
        return out + torch.einsum("rhk,hdk->rhd", adapter.shrink(mixed), b_values) if adapter else out

    def _attend_to_row(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments, softmax: Softmax) -> Tensor:
        return attend_across_ranks(q, k, v, segments, softmax, self.cp_group)
