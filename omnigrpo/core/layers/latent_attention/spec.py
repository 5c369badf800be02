"""Describes latent attention."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from omnigrpo.core.layers.spec import (
    Activations,
    CacheLayout,
    CacheTensor,
    Division,
    LayerSpec,
    RopeSpec,
    Shrinking,
    Weight,
)
from omnigrpo.core.recipes.train import ParallelSettings


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(LayerSpec):
    # Megatron's symbol for MLA would refuse contiguous context parallelism, so it takes attention's place.
    symbol = "*"
    module = "omnigrpo.core.layers.latent_attention.module:LatentAttentionLayer"
    norm_key = "input_layernorm.weight"
    vllm_gpu_attention = "TRITON_MLA"
    vllm_takes_fp32 = False

    heads: int
    q_lora_rank: int
    kv_lora_rank: int  # the width from which keys and values are made
    qk_nope_head_dim: int  # of a query's or key's channels that have no position
    qk_rope_head_dim: int  # the others, which all heads' keys share
    v_head_dim: int
    rope: RopeSpec
    score_gain: float = 1  # YaRN's, on all of a score

    @property
    def key_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def scale(self) -> float:
        return self.score_gain * self.key_dim**-0.5

    @property
    def down_widths(self) -> tuple[int, int, int]:
        return self.q_lora_rank, self.kv_lora_rank, self.qk_rope_head_dim

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        def linear(name: str, shape: tuple[int, int], hub: Any, what: str, axis: int = 0) -> Weight:
            label = f"Attention's {what} projection"
            return Weight(
                f"self_attention.linear_{name}.weight", shape, hub, "linear", axis, label, "attention"
            )

        def norm(of: str, width: int) -> Weight:
            key, hub = f"self_attention.{of}_layernorm.weight", f"{of}_a_layernorm.weight"
            return Weight(key, (width,), hub, shard_axis=None)

        down = {
            "q_a_proj.weight": self.q_lora_rank,
            "kv_a_proj_with_mqa.weight": self.kv_lora_rank + self.qk_rope_head_dim,
        }
        keys_and_values = self.heads * (self.qk_nope_head_dim + self.v_head_dim)
        return (
            linear("qkv_down_proj", (sum(self.down_widths), self.hidden), down, "input"),
            norm("q", self.q_lora_rank),
            norm("kv", self.kv_lora_rank),
            linear("q_up_proj", (self.heads * self.key_dim, self.q_lora_rank), "q_b_proj.weight", "query"),
            linear("kv_up_proj", (keys_and_values, self.kv_lora_rank), "kv_b_proj.weight", "key and value"),
            linear("proj", (self.hidden, self.heads * self.v_head_dim), "o_proj.weight", "output", axis=1),
        )

    def megatron_config(self) -> dict[str, Any]:
        return {"num_attention_heads": self.heads, "kv_channels": self.v_head_dim}

    def divisions(self, parallel: ParallelSettings) -> list[Division]:
        return [
            ("tp", parallel.tp, "the attention heads", self.heads),
            ("tp", parallel.tp, "the width of attention's latents", sum(self.down_widths)),
        ]

    def vllm_divisions(self, tp: int) -> dict[str, int]:
        return {"the attention heads": self.heads}

    def activations(self, parallel: ParallelSettings) -> Activations:
        """Values and the result are padded to the width of a key. Backward is as in plain attention."""
        padded = self.heads * self.key_dim
        kept = 3 * sum(self.down_widths) + 4 * padded + self.heads * (self.v_head_dim + 2)
        return Activations(kept, kept + 10 * padded)

    def shrunken(self, to: Shrinking) -> Self:
        """The latent keeps its width, as vLLM's kernels take no other."""
        return self if to.keep_widths else replace(self, q_lora_rank=64, qk_nope_head_dim=64, v_head_dim=32)

    @property
    def pair_flops(self) -> int:
        return 2 * self.heads * (self.key_dim + self.v_head_dim)

    def cache(self, layout: CacheLayout) -> tuple[CacheTensor, ...]:
        """It is that of one KV head whose key is also its value, and every rank has all of it."""
        return (CacheTensor("page", (layout.page_tokens, 1, 1, self.kv_lora_rank + self.qk_rope_head_dim)),)

    def vllm_cache_bytes(self, tp: int, value_bytes: int) -> tuple[int, float]:
        return (self.kv_lora_rank + self.qk_rope_head_dim) * value_bytes, 0
