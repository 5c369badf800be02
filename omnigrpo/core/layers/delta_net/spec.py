"""Describes a gated delta net."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from omnigrpo.core.layers.spec import (
    FP32,
    Activations,
    CacheLayout,
    CacheTensor,
    Division,
    LayerSpec,
    Shrinking,
    Weight,
    recurrent_cache,
)
from omnigrpo.core.recipes.train import ParallelSettings

CONV_WIDTH = 4
CHUNK = 64
NORM_EPS = 1e-6  # of the queries' and keys' lengths
STATE_FLOPS = 8  # for each element of the state: its decay, its update, and reads for the key and the query


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(LayerSpec):
    """Its tensors are laid out by key head, each with its value heads, so a rank gets whole heads."""

    symbol = "G"
    module = "omnigrpo.core.layers.delta_net.module:DeltaNetLayer"
    norm_key = "self_attention.in_proj.layer_norm_weight"
    vllm_takes_fp32 = False

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @property
    def widths(self) -> tuple[int, ...]:
        """One key head's channels of the input projection: the convolved q, k and v, then z, b and a."""
        repeats = self.value_heads // self.key_heads
        keys, values = self.key_dim, repeats * self.value_dim
        return keys, keys, values, values, repeats, repeats

    @property
    def channels(self) -> int:
        return self.key_heads * sum(self.widths[:3])

    @property
    def inner(self) -> int:
        return self.value_heads * self.value_dim

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        def weight(name: str, *shape: int, hub: Any = None, **more: Any) -> Weight:
            return Weight(f"self_attention.{name}", shape, hub or name, **more)

        *qkv, z, b, a = (self.key_heads * width for width in self.widths)
        fused = {
            f"in_proj_{name}.weight": rows
            for name, rows in (("qkv", tuple(qkv)), ("z", z), ("b", b), ("a", a))
        }
        by_head, label = {"groups": self.key_heads}, "The delta net's {}put projection".format
        into = weight("in_proj.weight", self.key_heads * sum(self.widths), self.hidden, hub=fused, **by_head)
        out = weight("out_proj.weight", self.hidden, self.inner, shard_axis=1)
        return (
            replace(into, role="linear", label=label("in"), lora_target="attention"),
            weight("conv_weight", self.channels, 1, CONV_WIDTH, hub={"conv1d.weight": tuple(qkv)}, **by_head),
            *(weight(name, self.value_heads) for name in ("A_log", "dt_bias")),
            weight("norm.weight", self.value_dim, shard_axis=None),
            replace(out, role="linear", label=label("out"), lora_target="attention"),
        )

    def megatron_config(self) -> dict[str, Any]:
        return {
            "linear_num_key_heads": self.key_heads,
            "linear_num_value_heads": self.value_heads,
            "linear_key_head_dim": self.key_dim,
            "linear_value_head_dim": self.value_dim,
        }

    def divisions(self, parallel: ParallelSettings) -> list[Division]:
        return [
            ("tp x cp", parallel.tp * parallel.cp, "the delta net's key heads", self.key_heads),
            ("the delta net's key heads", self.key_heads, "its value heads", self.value_heads),
        ]

    def vllm_divisions(self, tp: int) -> dict[str, int]:
        return {"the delta net's key heads": self.key_heads}

    def activations(self, parallel: ParallelSettings) -> Activations:
        """The delta rule keeps only its input, and runs again in fp32 for the backward pass."""
        kept = self.key_heads * sum(self.widths) + 4 * self.inner
        by_head = (
            8 * self.key_dim + 8 * self.value_dim + 6 * CHUNK + 3 * self.key_dim * self.value_dim / CHUNK
        )
        return Activations(kept, 2 * kept + 2 * (7 * self.channels + self.value_heads * by_head))

    def shrunken(self, to: Shrinking) -> Self:
        return self if to.keep_widths else replace(self, key_dim=16, value_dim=16)

    @cached_property
    def flops(self) -> int:
        return super().flops + STATE_FLOPS * self.inner * self.key_dim

    def cache(self, layout: CacheLayout) -> tuple[CacheTensor, ...]:
        channels, heads = self.channels // layout.tp, self.value_heads // layout.tp
        return recurrent_cache(CONV_WIDTH, channels, (heads, self.key_dim, self.value_dim))

    def vllm_cache_bytes(self, tp: int, value_bytes: int) -> tuple[int, float]:
        return 0, (FP32 * self.inner * self.key_dim + value_bytes * self.channels * (CONV_WIDTH - 1)) / tp
