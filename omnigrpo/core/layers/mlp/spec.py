"""Describes a dense MLP, whose two products an expert has too."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from omnigrpo.core.kernels import Activation
from omnigrpo.core.layers.spec import Activations, Division, LayerSpec, Shrinking, Weight
from omnigrpo.core.recipes.train import LoraTarget, ParallelSettings


@dataclass(frozen=True, kw_only=True)
class MlpSpec(LayerSpec):
    symbol = "-"
    module = "omnigrpo.core.layers.mlp.module:MlpLayer"
    norm_key = "mlp.linear_fc1.layer_norm_weight"

    width: int
    activation: Activation

    @property
    def is_gated(self) -> bool:
        return {"squared_relu": False, "swiglu": True, "clamped_swiglu": True}[self.activation]

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        return self.products("mlp.", "", "The MLP's", "mlp")

    def products(self, key: str, hub: str, owner: str, target: LoraTarget) -> tuple[Weight, Weight]:
        """Return the two weights under these prefixes. The first holds the gate's rows, then `up`'s."""
        fused = {f"{hub}{name}_proj.weight": self.width for name in ["gate"] * self.is_gated + ["up"]}
        up, down = (len(fused) * self.width, self.hidden), (self.hidden, self.width)
        label = f"{owner} {{}}put projection".format
        return (
            Weight(f"{key}linear_fc1.weight", up, fused, "linear", 0, label("in"), target),
            Weight(
                f"{key}linear_fc2.weight", down, f"{hub}down_proj.weight", "linear", 1, label("out"), target
            ),
        )

    def megatron_config(self) -> dict[str, Any]:
        return {"ffn_hidden_size": self.width, "gated_linear_unit": self.is_gated}

    def divisions(self, parallel: ParallelSettings) -> list[Division]:
        return [("tp", parallel.tp, "the MLP's width", self.width)]

    def vllm_divisions(self, tp: int) -> dict[str, int]:
        return {"the MLP's width": self.width}

    def activations(self, parallel: ParallelSettings) -> Activations:
        kept = (2 + self.is_gated) * self.width
        return Activations(kept, 2 * kept)

    def shrunken(self, to: Shrinking) -> Self:
        return replace(self, width=to.width(self.width, 128))
