"""Describes a Mamba2 mixer."""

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
SCAN_FLOPS = 7  # for each element of the state, as Megatron counts it
SCAN_CHUNK = 64  # tokens between the states that the scan's backward pass makes


@dataclass(frozen=True, kw_only=True)
class MambaSpec(LayerSpec):
    symbol = "M"
    module = "omnigrpo.core.layers.mamba.module:MambaLayer"
    norm_key = "mixer.in_proj.layer_norm_weight"

    heads: int
    head_dim: int
    groups: int
    state_dim: int

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """The convolution's, which covers x, B and C."""
        return self.inner + 2 * self.groups * self.state_dim

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        def weight(name: str, *shape: int, **more: Any) -> Weight:
            return Weight(f"mixer.{name}", shape, name, **more)

        xbc = {"x": self.inner} | dict.fromkeys("BC", self.groups * self.state_dim)
        rows = {"z": self.inner, **xbc, "dt": self.heads}
        into = weight("in_proj.weight", sum(rows.values()), self.hidden, sections=rows)
        out = weight("out_proj.weight", self.hidden, self.inner, shard_axis=1)
        return (
            replace(into, role="linear", label="Mamba's input projection", lora_target="mamba"),
            weight("conv1d.weight", self.channels, 1, CONV_WIDTH, sections=xbc),
            weight("conv1d.bias", self.channels, sections=xbc),
            *(weight(name, self.heads) for name in ("A_log", "D", "dt_bias")),
            weight("norm.weight", self.inner),
            replace(out, role="linear", label="Mamba's output projection", lora_target="mamba_out"),
        )

    def megatron_config(self) -> dict[str, Any]:
        return {
            "mamba_num_heads": self.heads,
            "mamba_head_dim": self.head_dim,
            "mamba_num_groups": self.groups,
            "mamba_state_dim": self.state_dim,
        }

    def divisions(self, parallel: ParallelSettings) -> list[Division]:
        return [
            ("tp", parallel.tp, "the Mamba groups", self.groups),
            ("tp x cp", parallel.tp * parallel.cp, "the Mamba heads", self.heads),
        ]

    def vllm_divisions(self, tp: int) -> dict[str, int]:
        return {"the Mamba heads": self.heads} | (
            {"the Mamba groups": self.groups} if self.groups > 1 else {}
        )

    def activations(self, parallel: ParallelSettings) -> Activations:
        in_scan = 2 * (self.inner + self.channels) + 5 * self.heads  # zxbcdt, xbc, y and the fp32 steps
        states = self.inner * self.state_dim / SCAN_CHUNK
        # The gated norm keeps its input and output. The scan's backward pass has a gradient for all it kept.
        return Activations(in_scan + 2 * self.inner, 2 * in_scan + self.inner + 2 * states)

    def shrunken(self, to: Shrinking) -> Self:
        return self if to.keep_widths else replace(self, head_dim=32, state_dim=16)

    @cached_property
    def flops(self) -> int:
        return super().flops + SCAN_FLOPS * self.inner * self.state_dim

    def cache(self, layout: CacheLayout) -> tuple[CacheTensor, ...]:
        channels, heads = self.channels // layout.tp, self.heads // layout.tp
        return recurrent_cache(CONV_WIDTH, channels, (heads, self.head_dim, self.state_dim))

    def vllm_cache_bytes(self, tp: int, value_bytes: int) -> tuple[int, float]:
        window = (self.inner + 2 * max(self.groups, tp) * self.state_dim) * (CONV_WIDTH - 1)
        return 0, (FP32 * self.inner * self.state_dim + value_bytes * window) / tp  # we ask for an fp32 state
