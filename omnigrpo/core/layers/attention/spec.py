"""Describes grouped-query attention."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

from omnigrpo.core.layers.spec import (
    Activations,
    CacheLayout,
    CacheTensor,
    Division,
    LayerSpec,
    Shrinking,
    Weight,
)
from omnigrpo.core.recipes.train import ParallelSettings


@dataclass(frozen=True, kw_only=True)
class AttentionSpec(LayerSpec):
    symbol = "*"
    module = "omnigrpo.core.layers.attention.module:AttentionLayer"
    norm_key = "self_attention.linear_qkv.layer_norm_weight"

    heads: int
    kv_heads: int
    head_dim: int
    rope_theta: float | None = None  # None: no positional encoding
    qk_norm: bool = False  # an RMS norm on each head's queries and keys, before RoPE

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        queries, keys, own = self.heads * self.head_dim, self.kv_heads * self.head_dim, "self_attention"
        fused = {"q_proj.weight": queries, "k_proj.weight": keys, "v_proj.weight": keys}
        qkv, out = (queries + 2 * keys, self.hidden), (self.hidden, queries)
        label = "Attention's {}put projection".format
        linear = partial(Weight, role="linear", lora_target="attention")
        return (
            linear(f"{own}.linear_qkv.weight", qkv, fused, label=label("in"), groups=self.kv_heads),
            linear(f"{own}.linear_proj.weight", out, "o_proj.weight", shard_axis=1, label=label("out")),
            *(
                Weight(f"{own}.{of}_layernorm.weight", (self.head_dim,), f"{of}_norm.weight", shard_axis=None)
                for of in "qk" * self.qk_norm
            ),
        )

    def megatron_config(self) -> dict[str, Any]:
        return {
            "num_attention_heads": self.heads,
            "num_query_groups": self.kv_heads,
            "kv_channels": self.head_dim,
            "qk_layernorm": self.qk_norm,
        }

    def divisions(self, parallel: ParallelSettings) -> list[Division]:
        return [("tp", parallel.tp, "the attention heads", self.heads)]

    def layout_problems(self, parallel: ParallelSettings) -> list[str]:
        uneven = f"tp ({parallel.tp}) must divide the KV heads ({self.kv_heads}) or be a multiple of them"
        is_uneven = bool(self.kv_heads % parallel.tp and parallel.tp % self.kv_heads)
        return super().layout_problems(parallel) + [uneven] * is_uneven

    def vllm_divisions(self, tp: int) -> dict[str, int]:
        # Ranks that outnumber the KV heads each take a copy.
        return {
            "the attention heads": self.heads,
            "the KV heads": self.kv_heads if tp % self.kv_heads else tp,
        }

    def activations(self, parallel: ParallelSettings) -> Activations:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        # Keys and values are views of the fused projection, which is gathered if ranks outnumber KV heads.
        fused = (queries + 2 * keys) * (parallel.tp if parallel.tp > self.kv_heads else 1)
        kept = fused + 2 * queries + 2 * self.heads + self.qk_norm * (queries + 2 * keys)
        # Backward, for the pass over the prompt: two gradients, three selections, and flash attention's own
        # result, fp32 sum and keys and values for every query head.
        return Activations(kept, kept + 10 * queries)

    def shrunken(self, to: Shrinking) -> Self:
        return self if to.keep_widths else replace(self, head_dim=32)

    @property
    def pair_flops(self) -> int:
        return 4 * self.heads * self.head_dim

    def cache(self, layout: CacheLayout) -> tuple[CacheTensor, ...]:
        heads = max(self.kv_heads // layout.tp, 1)
        return (CacheTensor("page", (layout.page_tokens, 2, heads, self.head_dim)),)

    def vllm_cache_bytes(self, tp: int, value_bytes: int) -> tuple[int, float]:
        return 2 * max(self.kv_heads // tp, 1) * self.head_dim * value_bytes, 0
