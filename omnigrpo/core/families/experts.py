"""What the families share whose MLPs are SwiGLU experts behind a softmax router."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from omnigrpo.core.families.family import Config
from omnigrpo.core.families.llama import LlamaLike
from omnigrpo.core.hub.renames import UNSTACK_EXPERTS, Renames
from omnigrpo.core.hub.tensors import HubTensor, Interleave, Transpose
from omnigrpo.core.layers.moe.spec import MoeSpec
from omnigrpo.core.layers.spec import LayerSpec

MOE_KEYS = {"experts": "num_experts", "top_k": "num_experts_per_tok", "width": "moe_intermediate_size"}
TINY_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96}


class WithExperts(LlamaLike):
    layer_keys = {**LlamaLike.layer_keys, MoeSpec: MOE_KEYS}
    key_aliases = {"num_local_experts": "num_experts"}

    def read_layers(self) -> Sequence[LayerSpec]:
        self.derive_head_dim()
        return super().read_layers()

    def feed_forward(self, block: int) -> LayerSpec:
        dense, sparse_step = self.text.get("mlp_only_layers") or (), self.text.get("decoder_sparse_step", 1)
        if block in dense or (block + 1) % sparse_step:
            return super().feed_forward(block)
        return self.layer(MoeSpec, activation="swiglu", scores="softmax")

    def layer_order(self, layers: Sequence[LayerSpec]) -> Config:
        dense = [block for block, layer in enumerate(layers[1::2]) if not layer.has_experts]
        return super().layer_order(layers) | {"mlp_only_layers": dense}

    def native_renames(self) -> Renames:
        return UNSTACK_EXPERTS


def stacked_and_transposed(tensors: Iterable[HubTensor], interleaved: bool = False) -> Iterator[HubTensor]:
    """Join each layer's experts into `gate_up_proj` and `down_proj`, both [experts, inputs, outputs].

    Any biases are stacked beside them. With `interleaved`, the channels of gate and up alternate.
    """
    for name, (first, *rest) in groupby(tensors, _stacked_name):
        if name == first.name:
            yield first
            continue
        shape, is_bias = first.regions[0].stored_shape, name.endswith("_bias")
        turn = () if is_bias else (Transpose(),)
        alternate = (Interleave(axis=1),) if interleaved and "gate_up" in name else ()
        yield replace(
            first,
            name=name,
            shape=shape if is_bias else Transpose().stored_shape(shape),
            regions=tuple(region for tensor in (first, *rest) for region in tensor.regions),
            transforms=(*turn, *alternate),
        )


def _stacked_name(tensor: HubTensor) -> str:
    if ".experts." not in tensor.name:
        return tensor.name
    experts, _, projection, kind = tensor.name.rsplit(".", 3)
    stack = "down_proj" if projection == "down_proj" else "gate_up_proj"
    return f"{experts}.{stack}_bias" if kind == "bias" else f"{experts}.{stack}"
