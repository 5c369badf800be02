"""What the families share whose MLPs are SwiGLU experts behind a softmax router."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from omnigrpo.core.families.family import Config
from omnigrpo.core.families.llama import LlamaLike
from omnigrpo.core.hub.renames import UNSTACK_EXPERTS, Renames
from omnigrpo.core.hub.tensors import HubTensor, Transpose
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


def stacked_and_transposed(tensors: Iterable[HubTensor]) -> Iterator[HubTensor]:
    """Join each layer's experts into `gate_up_proj` and `down_proj`, both [experts, inputs, outputs]."""

    def stack_of(tensor: HubTensor) -> str:
        if tensor.lora_target != "experts":
            return tensor.name
        return tensor.name.rsplit(".", 3)[0] + (
            ".down_proj" if ".down_proj" in tensor.name else ".gate_up_proj"
        )

    for name, (first, *rest) in groupby(tensors, stack_of):
        if name == first.name:
            yield first
            continue
        experts, outputs, inputs = first.regions[0].stored_shape
        regions = tuple(region for tensor in (first, *rest) for region in tensor.regions)
        yield replace(
            first, name=name, shape=(experts, inputs, outputs), regions=regions, transforms=(Transpose(),)
        )
