"""Runs a dense MLP in training and decoding."""

from functools import partial
from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules
from torch import Tensor

from omnigrpo.core.kernels.activations import mlp_activation
from omnigrpo.core.layers.linear import ColumnLinear, RowLinear
from omnigrpo.core.layers.mlp.spec import MlpSpec
from omnigrpo.core.layers.module import Batch, Layer
from omnigrpo.core.layers.state import LayerCache

LINEARS = MLPSubmodules(linear_fc1=ColumnLinear, linear_fc2=RowLinear)


class MlpLayer(Layer, MLPLayer):
    stack_field = "mlp_layer"
    norm_field = "pre_mlp_layernorm"

    @staticmethod
    def megatron_submodules(spec: MlpSpec, norm: type) -> Any:
        assert spec.activation != "clamped_swiglu", "only routed experts compute it"
        return TransformerLayerSubmodules(
            pre_mlp_layernorm=norm,
            mlp=partial(Mlp.as_mlp_submodule, submodules=LINEARS),
            mlp_bda=get_bias_dropout_add,
            sharded_state_dict_keys_map={"pre_mlp_layernorm.": spec.norm_key.removesuffix("weight")},
        )

    def infer(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        return self.mlp.infer(x)


class Mlp(MLP):
    """Megatron's weights, with an activation that takes one pass."""

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor | None]:
        return self.linear_fc2(
            mlp_activation(self.linear_fc1(hidden_states)[0], self.config.gated_linear_unit)
        )

    def infer(self, x: Tensor) -> Tensor:
        return self.linear_fc2.infer(mlp_activation(self.linear_fc1.infer(x), self.config.gated_linear_unit))
