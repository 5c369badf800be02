"""Qwen3-MoE's config and tensor names."""

from collections.abc import Sequence

from omnigrpo.core.families.family import Config
from omnigrpo.core.families.qwen3.family import TINY, Qwen3
from omnigrpo.core.hub.renames import EXPERT, Renames
from omnigrpo.core.layers.moe.spec import MoeSpec
from omnigrpo.core.layers.spec import LayerSpec

_TINY = TINY | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}
_MOE_KEYS = {
    "experts": "num_experts",
    "top_k": "num_experts_per_tok",
    "width": "moe_intermediate_size",
    "normalise": "norm_topk_prob",
}


class Qwen3Moe(Qwen3):
    name = "Qwen3-MoE"
    model_types = ("qwen3_moe",)
    reference_class, config_class = "Qwen3MoeForCausalLM", "Qwen3MoeConfig"
    random_configs = {"tiny-qwen3-moe": _TINY}
    layer_keys = {**Qwen3.layer_keys, MoeSpec: _MOE_KEYS}
    key_aliases = {"num_local_experts": "num_experts"}

    def read_layers(self) -> Sequence[LayerSpec]:
        # transformers' model has this default, though its config class has none.
        self.text.setdefault("head_dim", self.setting("hidden_size") // self.setting("num_attention_heads"))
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
        return (
            (r"\.experts\.gate_up_proj$", f".experts.{EXPERT}.<gate|up>_proj.weight"),
            (r"\.experts\.down_proj$", f".experts.{EXPERT}.down_proj.weight"),
        )
