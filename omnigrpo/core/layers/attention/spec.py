"""Describes grouped-query attention."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

from omnigrpo.core.layers.spec import (
    Activations,
    CacheLayout,
    CacheTensor,
    Count,
    Division,
    LayerSpec,
    RopeSpec,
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
    rope: RopeSpec | None = None  # None: no positional encoding
    qk_norm: bool = False  # an RMS norm on each head's queries and keys, before RoPE
    qkv_bias: bool = False
    output_gate: bool = False  # a sigmoid gate on each head's output, projected beside its query
    out_bias: bool = False
    window: Count = 0  # a token sees this many positions, with its own; 0: all
    sinks: bool = False  # each head learns a score that takes attention away from all keys

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        queries, keys, own = self.heads * self.head_dim, self.kv_heads * self.head_dim, "self_attention"
        rows = {"q": (queries,) * (1 + self.output_gate), "k": (keys,), "v": (keys,)}
        fused, biases = (
            {f"{of}_proj.{kind}": own for of, own in rows.items()} for kind in ("weight", "bias")
        )
        qkv, out = (self._fused_width, self.hidden), (self.hidden, queries)
        by_head: dict[str, Any] = {"groups": self.kv_heads, "alternating_rows": self.head_dim}
        label = "Attention's {}put projection".format
        linear = partial(Weight, role="linear", lora_target="attention")
        return (
            linear(f"{own}.linear_qkv.weight", qkv, fused, label=label("in"), **by_head),
            *[Weight(f"{own}.linear_qkv.bias", qkv[:1], biases, **by_head)] * self.qkv_bias,
            linear(f"{own}.linear_proj.weight", out, "o_proj.weight", shard_axis=1, label=label("out")),
            *[Weight(f"{own}.linear_proj.bias", out[:1], "o_proj.bias", shard_axis=None)] * self.out_bias,
            *[Weight(f"{own}.core_attention.softmax_offset", (self.heads,), "sinks")] * self.sinks,
            *(
                Weight(f"{own}.{of}_layernorm.weight", (self.head_dim,), f"{of}_norm.weight", shard_axis=None)
                for of in "qk" * self.qk_norm
            ),
        )

    @property
    def _fused_width(self) -> int:
        return ((1 + self.output_gate) * self.heads + 2 * self.kv_heads) * self.head_dim

    def megatron_config(self) -> dict[str, Any]:
        return {
            "num_attention_heads": self.heads,
            "num_query_groups": self.kv_heads,
            "kv_channels": self.head_dim,
            "qk_layernorm": self.qk_norm,
            "add_qkv_bias": self.qkv_bias,
            "attention_output_gate": self.output_gate,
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
        fused = self._fused_width * (parallel.tp if parallel.tp > self.kv_heads else 1)
        kept = fused + 2 * queries + 2 * self.heads + self.qk_norm * (queries + 2 * keys)
        kept += self.output_gate * 3 * queries  # the gate in fp32, and the gated output
        # Backward, for the pass over the prompt: two gradients, three selections, and flash attention's own
        # result, fp32 sum and keys and values for every query head.
        return Activations(kept, kept + 10 * queries)

    def shrunken(self, to: Shrinking) -> Self:
        return (
            self if to.keep_widths else replace(self, head_dim=32, rope=self.rope and self.rope.for_head(32))
        )

    @property
    def pair_flops(self) -> int:
        return 4 * self.heads * self.head_dim

    def pairs(self, tokens: int) -> int:
        return super().pairs(tokens) - (super().pairs(max(tokens - self.window, 0)) if self.window else 0)

    @property
    def vllm_gpu_attention(self) -> str | None:  # type: ignore[override]
        """FlashAttention has sinks only on Hopper and later."""
        return "TRITON_ATTN" if self.sinks else None

    def cache(self, layout: CacheLayout) -> tuple[CacheTensor, ...]:
        heads = max(self.kv_heads // layout.tp, 1)
        return (CacheTensor("page", (layout.page_tokens, 2, heads, self.head_dim)),)

    def vllm_cache_bytes(self, tp: int, value_bytes: int) -> tuple[int, float]:
        return 2 * max(self.kv_heads // tp, 1) * self.head_dim * value_bytes, 0
