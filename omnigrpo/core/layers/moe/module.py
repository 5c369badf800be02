"""Runs a mixture of experts in training and decoding."""

from functools import partial
from typing import Any

from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.transformer_layer import MoETransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from omnigrpo.core.kernels.streams import on_side_stream
from omnigrpo.core.layers.adapter import Adapter, ExpertAdapters
from omnigrpo.core.layers.mlp.module import LINEARS, Mlp
from omnigrpo.core.layers.module import Batch, Decode, Layer, LayerPart, RowParams, new_parameter
from omnigrpo.core.layers.moe.dispatchers import through_experts
from omnigrpo.core.layers.moe.kernels import (
    Choose,
    decode_experts,
    decode_route,
    route,
    routed_experts,
    weighted_biases,
)
from omnigrpo.core.layers.moe.quantised import quantised_experts
from omnigrpo.core.layers.moe.spec import MoeSpec
from omnigrpo.core.layers.state import Fp8Experts, LayerCache
from omnigrpo.core.precision.quantisers import to_fp8_rows

_EXPERTS_CAST_AT_ONCE = 16  # bounds the scratch memory
_MEGATRON_KEYS = {"up": "linear_fc1.weight", "down": "linear_fc2.weight"}
_MEGATRON_KEYS |= {"up_bias": "linear_fc1.bias", "down_bias": "linear_fc2.bias"}


class MoeLayer(Layer, MoETransformerLayer):
    stack_field = "moe_layer"
    norm_field = "pre_mlp_layernorm"
    spec: MoeSpec
    moe_index: int  # among the whole model's layers that have experts

    @staticmethod
    def megatron_submodules(spec: MoeSpec, norm: type) -> Any:
        experts, shared = partial(Experts, biased=spec.biased), partial(SharedExpert, submodules=LINEARS)
        parts = MoESubmodules(experts=experts, shared_experts=shared)
        mixture = partial(Mixture, submodules=parts, biased=spec.biased)
        return TransformerLayerSubmodules(pre_mlp_layernorm=norm, mlp=mixture, mlp_bda=get_bias_dropout_add)

    def forward(self, hidden_states: Tensor, packed_seq_params: RowParams, **_: Any) -> tuple[Tensor, None]:
        """Add the experts' output to the residual. Megatron's forward would not pass replayed routes on."""
        replay = packed_seq_params.replay
        choose = replay and partial(replay.choose, self.moe_index)
        return hidden_states + self.mlp(self.pre_mlp_layernorm(hidden_states), choose), None

    def infer(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        tp, ep = batch.groups.tp, batch.groups.ep
        record = None if batch.routed_experts is None else batch.routed_experts[:, self.moe_index]
        fp8 = Fp8Experts._make([*cache.tensors, cache.addresses]) if cache.tensors else None
        # A prefill's products fill the GPU, and a second stream would keep memory of its own for them.
        start = on_side_stream if isinstance(batch, Decode) else partial
        shared = start(self._shared_expert, x) if self.spec.shared else None
        if tp.size() == ep.size():  # the experts' ranks have these tokens already
            routed = self._own_experts(fp8, record, 0, x)
            return shared() + routed if shared else routed
        share = -(-batch.width // tp.size())
        own = slice(tp.rank() * share, (tp.rank() + 1) * share)
        tokens = pad(x[own], (0, 0, 0, share - len(x[own])))
        experts = partial(self._own_experts, fp8, None if record is None else record[own], ep.rank() * share)
        routed, out = batch.dispatch(tokens, experts), shared() if shared else x.new_zeros(x.shape)
        out[own] += routed[: len(x[own])]
        return out

    def cache_weights(self, cache: LayerCache) -> None:
        experts = self.mlp.experts
        copies = zip((experts.up, experts.down), cache.tensors[::2], cache.tensors[1::2], strict=False)
        for weight, values, scales in copies:
            for first in range(0, len(weight), _EXPERTS_CAST_AT_ONCE):
                quantised = to_fp8_rows(weight[own := slice(first, first + _EXPERTS_CAST_AT_ONCE)])
                assert quantised.scale is not None
                values[own], scales[own] = quantised.values, quantised.scale[..., 0]

    def _shared_expert(self, x: Tensor) -> Tensor:
        out = (expert := self.mlp.shared_experts).infer(x)
        return out * linear(x, expert.gate_weight).sigmoid() if self.spec.gates_shared else out

    def _own_experts(self, fp8: Fp8Experts | None, record: Tensor | None, first: int, x: Tensor) -> Tensor:
        """Run this rank's experts. `record` takes the choices of x's tokens from `first` on."""
        weight, bias = self.mlp.router_weights
        chosen, probs = decode_route(x, weight, bias, self.spec)
        if record is not None:
            record.copy_(chosen[first : first + len(record)])
        return self.mlp.experts.infer(x, chosen, probs, fp8)


class Mixture(LayerPart, MoELayer):
    """Megatron's layer and weights, trained through our routing.

    Without Transformer Engine, its own dispatcher waits for the device several times, compiles as lengths
    change, and sums the experts' outputs with bf16 atomics.
    """

    def __init__(self, *args: Any, biased: bool, **options: Any) -> None:
        super().__init__(*args, **options)
        if biased:  # Megatron has one switch for this bias and for those of every MLP
            self.router.bias = new_parameter(self.config, self.config.num_moe_experts)
            vars(self.router.bias)["sequence_parallel"] = self.config.sequence_parallel

    @property
    def router_weights(self) -> tuple[Tensor, Tensor | None]:
        return self.router.weight, self.router.bias if self.spec.biased else self.router.expert_bias

    def forward(self, hidden: Tensor, choose: Choose | None) -> Tensor:
        tokens = hidden.flatten(0, 1)
        chosen, probs = route(tokens, *self.router_weights, self.spec, choose)
        routed = through_experts(self, tokens, chosen, probs).view_as(hidden)
        return routed + self.shared_experts(hidden) if self.spec.shared else routed


class SharedExpert(SharedExpertMLP, Mlp):
    """Megatron's gate around our MLP."""


class Experts(LayerPart, nn.Module):
    """This rank's routed experts, stacked, so that they run as one grouped product."""

    def __init__(self, count: int, config: Any, pg_collection: Any, biased: bool, **_: Any) -> None:
        super().__init__()
        self.groups, width = pg_collection, config.moe_ffn_hidden_size
        self.up = new_parameter(config, count, (1 + config.gated_linear_unit) * width, config.hidden_size)
        self.down = new_parameter(config, count, config.hidden_size, width)
        self.up_bias, self.down_bias = (
            new_parameter(config, *weight.shape[:2]) if biased else None for weight in (self.up, self.down)
        )
        for weight in self.parameters():
            # Their gradients are reduced over the ranks that hold the same experts, not over all replicas.
            vars(weight)["allreduce"] = False
        self.up_adapter: Adapter | None = None
        self.down_adapter: Adapter | None = None

    @property
    def _adapters(self) -> ExpertAdapters:
        up, down = self.up_adapter, self.down_adapter
        return (up.factors, down.factors) if up and down else None

    def forward(self, tokens: Tensor, chosen: Tensor, probs: Tensor) -> Tensor:
        return self._with_biases(self._products(tokens, chosen, probs), chosen, probs)

    def _with_biases(self, out: Tensor, chosen: Tensor, probs: Tensor) -> Tensor:
        return out if self.down_bias is None else out + weighted_biases(chosen, probs, self.down_bias)

    def _products(self, tokens: Tensor, chosen: Tensor, probs: Tensor) -> Tensor:
        inputs = (tokens, chosen, probs, self.up, self.down, self.spec.activation)
        if self.arithmetic is None:
            return routed_experts(*inputs, self._adapters, self.up_bias)
        # The fused FP8 path never holds the bf16 activations that adapters take, and has no bias or clamp.
        is_plain = not (self._adapters or self.spec.biased or self.spec.activation == "clamped_swiglu")
        if self.arithmetic.has_grouped_products and is_plain:
            from omnigrpo.core.layers.moe.cuda.fp8 import fp8_experts

            return fp8_experts(*inputs, self.arithmetic)
        return quantised_experts(*inputs, self.arithmetic, self._adapters, self.up_bias)

    def infer(self, tokens: Tensor, chosen: Tensor, probs: Tensor, fp8: Fp8Experts | None) -> Tensor:
        own = chosen - self.groups.ep.rank() * len(self.up)
        weights = (self.up, self.down, self.spec.activation, self._adapters, fp8, self.up_bias)
        return self._with_biases(decode_experts(tokens, own, probs, *weights), own, probs)

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> Any:
        share = (0, self.groups.ep.rank(), self.groups.ep.size())
        replica = (0, 0, self.groups.expt_dp.rank())
        return {
            prefix + name: ShardedTensor.from_rank_offsets(
                f"{prefix}experts.{_MEGATRON_KEYS[name]}", weight, share, replica_id=replica
            )
            for name, weight in self.named_parameters(recurse=False)
        }
