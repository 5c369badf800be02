"""Qwen3.5's config and tensor names."""

from collections.abc import Sequence
from dataclasses import replace

from omnigrpo.core.families.experts import MOE_KEYS, TINY_EXPERTS
from omnigrpo.core.families.family import TINY_TOKEN_IDS, TINY_VOCAB, Config, require_settings
from omnigrpo.core.families.llama import llama_names
from omnigrpo.core.families.qwen_vl.family import (
    LARGE_TOWER,
    SMALL_TOWER,
    TINY_TOWER,
    TINY_VISION_IDS,
    QwenVl,
)
from omnigrpo.core.hub.renames import UNSTACK_EXPERTS, Renames
from omnigrpo.core.layers.delta_net.spec import CONV_WIDTH, DeltaNetSpec
from omnigrpo.core.layers.moe.spec import MoeSpec
from omnigrpo.core.layers.spec import LayerSpec

_LINEAR, _FULL = "linear_attention", "full_attention"
_DELTA_KEYS = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
}
_ROPE = {
    "rope_type": "default",
    "rope_theta": 10000000,
    "mrope_interleaved": True,
    "partial_rotary_factor": 0.25,
}
_TINY_TEXT = TINY_TOKEN_IDS | {
    "vocab_size": TINY_VOCAB,
    "hidden_size": 96,
    "num_hidden_layers": 4,
    "layer_types": [_LINEAR, _LINEAR, _FULL, _LINEAR],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    **dict(zip(_DELTA_KEYS.values(), (4, 8, 32, 16), strict=True)),
    "max_position_embeddings": 262144,
    "rope_parameters": _ROPE | {"mrope_section": [3, 3, 2]},
    "rms_norm_eps": 1e-6,
}
_TINY = TINY_VISION_IDS | {
    "model_type": "qwen3_5",
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "dtype": "bfloat16",
    "tie_word_embeddings": True,
    "text_config": _TINY_TEXT | {"intermediate_size": 160, "tie_word_embeddings": True},
    "vision_config": TINY_TOWER | {"patch_size": 16, "num_position_embeddings": 25, "out_hidden_size": 96},
}
_TINY_MOE = _TINY | {
    "model_type": "qwen3_5_moe",
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "tie_word_embeddings": False,
    "text_config": _TINY_TEXT
    | TINY_EXPERTS
    | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 160},
}
_REAL_TEXT = _TINY_TEXT | {"vocab_size": 248320, "num_attention_heads": 16, "head_dim": 256}
_REAL_TEXT |= dict(zip(_DELTA_KEYS.values(), (16, 32, 128, 128), strict=True))
_REAL_TEXT |= {"rope_parameters": _ROPE | {"mrope_section": [11, 11, 10]}, "layer_types": None}
_4B = _TINY | {
    "text_config": _REAL_TEXT
    | {"hidden_size": 2560, "intermediate_size": 9216, "num_hidden_layers": 32, "num_key_value_heads": 4}
    | {"tie_word_embeddings": True},
    "vision_config": SMALL_TOWER | {"out_hidden_size": 2560},
}
_35B = _TINY_MOE | {
    "text_config": _REAL_TEXT
    | {"hidden_size": 2048, "num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    "vision_config": LARGE_TOWER | {"out_hidden_size": 2048},
}


class Qwen35(QwenVl):
    name = "Qwen3.5"
    model_types = ("qwen3_5",)
    names = replace(llama_names("model.language_model."), mixers=((DeltaNetSpec.symbol, "linear_attn"),))
    reference_class, config_class = "Qwen3_5ForConditionalGeneration", "Qwen3_5Config"
    tower_class = "Qwen3_5VisionModel"
    random_configs = {"tiny-qwen3.5": _TINY, "qwen3.5-4b": _4B}
    layer_keys = {**QwenVl.layer_keys, DeltaNetSpec: _DELTA_KEYS}
    default_rope = {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
    attention_options = {"qk_norm": True, "output_gate": True}
    zero_centred_norms = True
    optional_tensors = r"mtp\..+"

    def mixer(self, block: int) -> LayerSpec:
        require_settings(self.text, {"linear_conv_kernel_dim": CONV_WIDTH, "attn_output_gate": True})
        interval = self.text.get("full_attention_interval", 4)
        kind = self.layer_type(block, _LINEAR if (block + 1) % interval else _FULL, (_LINEAR, _FULL))
        return self.layer(DeltaNetSpec) if kind == _LINEAR else super().mixer(block)

    def layer_order(self, layers: Sequence[LayerSpec]) -> Config:
        types = [_LINEAR if isinstance(layer, DeltaNetSpec) else _FULL for layer in layers[::2]]
        return super().layer_order(layers) | {"layer_types": types}


class Qwen35Moe(Qwen35):
    name = "Qwen3.5-MoE"
    model_types = ("qwen3_5_moe",)
    reference_class, config_class = "Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeConfig"
    tower_class = "Qwen3_5MoeVisionModel"
    random_configs = {"tiny-qwen3.5-moe": _TINY_MOE}
    released_configs = {"Qwen/Qwen3.5-35B-A3B": _35B}
    layer_keys = {
        **Qwen35.layer_keys,
        MoeSpec: MOE_KEYS | {"shared_width": "shared_expert_intermediate_size"},
    }

    def feed_forward(self, block: int) -> LayerSpec:
        return self.layer(
            MoeSpec, activation="swiglu", scores="softmax", gates_shared=True, shared_name="shared_expert"
        )

    def native_renames(self) -> Renames:
        """The MTP head's experts stay as they are stored."""
        return tuple((rf"^(model\..+){pattern}", rf"\1{name}") for pattern, name in UNSTACK_EXPERTS)
