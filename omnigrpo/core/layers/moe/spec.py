"""Describes a mixture of experts."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

from omnigrpo.core.kernels import Activation
from omnigrpo.core.layers.mlp.spec import MlpSpec
from omnigrpo.core.layers.spec import (
    Activations,
    CacheLayout,
    CacheTensor,
    Count,
    Division,
    LayerSpec,
    Shrinking,
    Weight,
)
from omnigrpo.core.recipes.train import ParallelSettings


@dataclass(frozen=True, kw_only=True)
class MoeSpec(LayerSpec):
    symbol = "E"
    module = "omnigrpo.core.layers.moe.module:MoeLayer"
    norm_key = "pre_mlp_layernorm.weight"

    experts: int
    top_k: int
    width: int
    activation: Activation
    scores: Literal["sigmoid", "softmax"]  # a sigmoid router has a bias, which affects only its choice
    normalise: bool = True  # whether the chosen experts' weights add up to `scale`
    scale: float = 1.0
    shared_width: Count = 0  # of an expert that every token passes through
    shared_name: str = "shared_experts"  # on the hub
    gates_shared: bool = False  # a sigmoid of the token scales the shared expert's output
    groups: int = 1  # of experts; a token chooses within the `top_groups` whose two best scores are highest
    top_groups: int = 1
    biased: bool = False  # the router's logits and both of an expert's products have a bias
    router_name: str = "gate"  # on the hub

    def __post_init__(self) -> None:
        super().__post_init__()
        size, rest = divmod(self.experts, self.groups)
        if self.groups > 1 and (rest or size < 2 or size * min(self.top_groups, self.groups) < self.top_k):
            raise ValueError(f"{self.top_groups} of {self.groups} groups cannot give {self.top_k} experts")
        if self.shared_width and self.activation == "clamped_swiglu":
            raise ValueError("a shared expert has no clamped activation")

    @cached_property
    def expert(self) -> MlpSpec:
        return MlpSpec(hidden=self.hidden, width=self.width, activation=self.activation)

    @cached_property
    def shared(self) -> MlpSpec | None:
        return replace(self.expert, width=self.shared_width) if self.shared_width else None

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        name = self.router_name
        router = [Weight("mlp.router.weight", (self.experts, self.hidden), f"{name}.weight", "router", None)]
        router += [Weight("mlp.router.bias", (self.experts,), f"{name}.bias", "router", None)] * self.biased
        if self.scores == "sigmoid":
            bias = f"{name}.e_score_correction_bias"
            router.append(Weight("mlp.router.expert_bias", (self.experts,), bias, "router", None))
        shared = self.shared and self.shared.products(
            "mlp.shared_experts.", f"{self.shared_name}.", "The shared expert's", "shared_experts"
        )
        routed = [
            *self.expert.products("mlp.experts.experts.", "experts.{expert}.", "An expert's", "experts")
        ]
        routed += [_bias_of(weight) for weight in routed if self.biased]
        stacked = (replace(it, shard_axis=None, experts=self.experts, uses=self.top_k) for it in routed)
        gate = Weight(
            "mlp.shared_experts.gate_weight",
            (1, self.hidden),
            f"{self.shared_name}_gate.weight",
            shard_axis=None,
        )
        return (*router, *(shared or ()), *[gate] * self.gates_shared, *stacked)

    @cached_property
    def flops(self) -> int:
        return super().flops + self.gates_shared * 2 * self.hidden

    def megatron_config(self) -> dict[str, Any]:
        return {
            "num_moe_experts": self.experts,
            "moe_router_topk": self.top_k,
            "moe_ffn_hidden_size": self.width,
            "gated_linear_unit": self.expert.is_gated,
            "moe_shared_expert_intermediate_size": self.shared_width or None,
            "moe_shared_expert_gate": self.gates_shared,
            "moe_router_score_function": self.scores,
            "moe_router_pre_softmax": self.scores == "softmax",
            "moe_router_dtype": "fp32",
            "moe_router_enable_expert_bias": self.scores == "sigmoid",
            # Balancing and bias updates count tokens, and a shared prompt's tokens pass only once.
            "moe_router_load_balancing_type": "none",
            "moe_router_bias_update_rate": 0.0,
        }

    def divisions(self, parallel: ParallelSettings) -> list[Division]:
        return [
            ("tp", parallel.tp, "the shared expert's width", self.shared_width),
            ("ep", parallel.ep, "the experts", self.experts),
        ]

    def vllm_divisions(self, tp: int) -> dict[str, int]:
        return {"an expert's width": self.width}

    def activations(self, parallel: ParallelSettings) -> Activations:
        """It is assumed that every rank's experts get as many tokens as the rank sends."""
        copies, active, exchanged = self.top_k * self.hidden, self.top_k * self.width, parallel.ep > 1
        up = (1 + self.expert.is_gated) * active
        routing = 2 * self.experts + 12 * self.top_k  # fp32 scores; int64 choices and slots; weights
        routed = up + routing + exchanged * copies
        # Backward: each slot's gradient, up's gradient and the activation; and what the exchange brought.
        backward = copies + up + (1 + self.expert.is_gated) * active + exchanged * 2 * copies
        shared = self.shared.activations(parallel).kept if self.shared else 0
        return Activations(routed + shared, routed + backward + self.hidden)

    def cache(self, layout: CacheLayout) -> tuple[CacheTensor, ...]:
        """With FP8 experts: each of the two projections, and a scale for each of its outputs."""
        shapes = [
            (self.experts // layout.ep, *it.shape)
            for it in self.weights
            if it.experts and it.role == "linear"
        ]
        pairs = (
            (CacheTensor("rank", shape, "float8_e4m3fn"), CacheTensor("rank", shape[:2], "float32"))
            for shape in shapes
        )
        return tuple(tensor for pair in pairs for tensor in pair) if layout.fp8_experts else ()

    def shrunken(self, to: Shrinking) -> Self:
        top_k, experts = self.top_k if to.keep_widths else 2, math.lcm(8, to.ep)
        return replace(
            self,
            experts=experts * math.ceil(2 * top_k / experts),  # the router must have a choice
            top_k=top_k,
            groups=4 if self.groups > 1 else 1,
            top_groups=2 if self.groups > 1 else 1,
            width=to.width(self.width, 64),
            shared_width=self.shared_width and to.width(self.shared_width, 128),
        )


def _bias_of(weight: Weight) -> Weight:
    rows = {weight.hub: weight.shape[0]} if isinstance(weight.hub, str) else weight.hub
    hub = {name.replace(".weight", ".bias"): count for name, count in rows.items()}
    return Weight(weight.key.replace(".weight", ".bias"), weight.shape[:1], hub)
