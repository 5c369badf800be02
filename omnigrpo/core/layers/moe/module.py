"""Runs a mixture of experts in training and decoding."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.transformer_layer import MoETransformerLayer, TransformerLayerSubmodules
from torch import Tensor, nn
from torch.nn.functional import pad

from omnigrpo.core.layers.mlp.module import LINEARS, infer_mlp
from omnigrpo.core.layers.module import Batch, Layer, LayerPart, new_parameter
from omnigrpo.core.layers.moe.dispatchers import through_experts
from omnigrpo.core.layers.moe.kernels import decode_experts, decode_route, route, routed_experts
from omnigrpo.core.layers.moe.quantised import quantised_experts
from omnigrpo.core.layers.moe.spec import MoeSpec


class MoeLayer(Layer, MoETransformerLayer):
    stack_field = "moe_layer"
    spec: MoeSpec

    @staticmethod
    def megatron_submodules(spec: MoeSpec, norm: type) -> Any:
        parts = MoESubmodules(experts=Experts, shared_experts=partial(SharedExpertMLP, submodules=LINEARS))
        return TransformerLayerSubmodules(
            pre_mlp_layernorm=norm, mlp=partial(Mixture, submodules=parts), mlp_bda=get_bias_dropout_add
        )

    def infer(self, hidden: Tensor, batch: Batch, cache: Sequence[Tensor]) -> Tensor:
        x, tp = self.pre_mlp_layernorm.infer(hidden), batch.groups.tp
        shared = infer_mlp(self.mlp.shared_experts, x) if self.spec.shared else None
        if tp.size() == batch.groups.ep.size():  # the experts' ranks have these tokens already
            return self._own_experts(x) if shared is None else shared + self._own_experts(x)
        out, share = x.new_zeros(x.shape) if shared is None else shared, -(-batch.width // tp.size())
        own = slice(tp.rank() * share, (tp.rank() + 1) * share)
        tokens = pad(x[own], (0, 0, 0, share - len(x[own])))
        out[own] += batch.dispatch(tokens, self._own_experts)[: len(x[own])]
        return out

    def _own_experts(self, x: Tensor) -> Tensor:
        router = self.mlp.router
        return self.mlp.experts.infer(x, *decode_route(x, router.weight, router.expert_bias, self.spec))


class Mixture(LayerPart, MoELayer):
    """Megatron's layer and weights, trained through our routing.

    Without Transformer Engine, its own dispatcher waits for the device several times, compiles as lengths
    change, and sums the experts' outputs with bf16 atomics.
    """

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        tokens = hidden.flatten(0, 1)
        chosen, probs = route(tokens, self.router.weight, self.router.expert_bias, self.spec)
        routed = through_experts(self, tokens, chosen, probs).view_as(hidden)
        return routed + self.shared_experts(hidden) if self.spec.shared else routed, None


class Experts(LayerPart, nn.Module):
    """This rank's routed experts, stacked, so that they run as one grouped product."""

    def __init__(self, count: int, config: Any, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self.groups, width = pg_collection, config.moe_ffn_hidden_size
        self.up = new_parameter(config, count, (1 + config.gated_linear_unit) * width, config.hidden_size)
        self.down = new_parameter(config, count, config.hidden_size, width)
        for weight in (self.up, self.down):
            # Their gradients are reduced over the ranks that hold the same experts, not over all replicas.
            vars(weight)["allreduce"] = False

    def forward(self, tokens: Tensor, chosen: Tensor, probs: Tensor) -> Tensor:
        inputs = (tokens, chosen, probs, self.up, self.down, self.spec.activation)
        if self.arithmetic is None:
            return routed_experts(*inputs)
        if self.arithmetic.has_grouped_products:
            from omnigrpo.core.layers.moe.cuda.fp8 import fp8_experts

            return fp8_experts(*inputs, self.arithmetic)
        return quantised_experts(*inputs, self.arithmetic)

    def infer(self, tokens: Tensor, chosen: Tensor, probs: Tensor) -> Tensor:
        first = self.groups.ep.rank() * len(self.up)
        return decode_experts(tokens, chosen - first, probs, self.up, self.down, self.spec.activation)

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: Any) -> Any:
        share = (0, self.groups.ep.rank(), self.groups.ep.size())
        replica = (0, 0, self.groups.expt_dp.rank())
        return {
            prefix + name: ShardedTensor.from_rank_offsets(
                f"{prefix}experts.{key}.weight", weight, share, replica_id=replica
            )
            for name, key, weight in (("up", "linear_fc1", self.up), ("down", "linear_fc2", self.down))
        }
