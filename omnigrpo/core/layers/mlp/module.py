"""Runs a dense MLP in training and decoding."""

from functools import partial
from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayerSubmodules
from torch import Tensor

from omnigrpo.core.layers.linear import ColumnLinear, RowLinear
from omnigrpo.core.layers.mlp.spec import MlpSpec
from omnigrpo.core.layers.module import Batch, Layer
from omnigrpo.core.layers.state import LayerCache

LINEARS = MLPSubmodules(linear_fc1=ColumnLinear, linear_fc2=RowLinear)


class MlpLayer(Layer, MLPLayer):
    stack_field = "mlp_layer"

    @staticmethod
    def megatron_submodules(spec: MlpSpec, norm: type) -> Any:
        return TransformerLayerSubmodules(
            pre_mlp_layernorm=norm,
            mlp=partial(MLP.as_mlp_submodule, submodules=LINEARS),
            mlp_bda=get_bias_dropout_add,
            sharded_state_dict_keys_map={"pre_mlp_layernorm.": spec.norm_key.removesuffix("weight")},
        )

    def infer(self, hidden: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        return infer_mlp(self.mlp, self.pre_mlp_layernorm.infer(hidden))


def infer_mlp(mlp: Any, x: Tensor) -> Tensor:
    """Run one of Megatron's MLPs, with the activation function that it trains with."""
    hidden = mlp.linear_fc1.infer(x)
    if not mlp.config.gated_linear_unit:
        return mlp.linear_fc2.infer(mlp.config.activation_func(hidden))
    gate, up = hidden.chunk(2, dim=1)
    return mlp.linear_fc2.infer(mlp.config.activation_func(gate) * up)
