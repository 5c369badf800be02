"""Qwen3-VL's config and tensor names."""

from functools import cached_property

from omnigrpo.core.families.experts import TINY_EXPERTS, WithExperts, stacked_and_transposed
from omnigrpo.core.families.family import TINY_TOKEN_IDS, TINY_VOCAB, Config, require_settings
from omnigrpo.core.families.llama import llama_names
from omnigrpo.core.families.qwen_vl.family import (
    LARGE_TOWER,
    SMALL_TOWER,
    TINY_TOWER,
    TINY_VISION_IDS,
    QwenVl,
)
from omnigrpo.core.hub.renames import Renames
from omnigrpo.core.hub.tensors import HubTensor
from omnigrpo.core.layers.language import LanguageSpec
from omnigrpo.core.layers.spec import LayerSpec

_ROPE = {"rope_type": "default", "rope_theta": 5000000, "mrope_interleaved": True}
_TINY_TEXT = TINY_TOKEN_IDS | {
    "vocab_size": TINY_VOCAB,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 262144,
    "rope_parameters": _ROPE | {"mrope_section": [7, 5, 4]},
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
_TINY = TINY_VISION_IDS | {
    "model_type": "qwen3_vl",
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "dtype": "bfloat16",
    "tie_word_embeddings": False,
    "text_config": _TINY_TEXT,
    "vision_config": TINY_TOWER
    | {
        "patch_size": 16,
        "num_position_embeddings": 25,
        "deepstack_visual_indexes": [0, 1],
        "out_hidden_size": 128,
    },
}
_TINY_MOE = _TINY | {
    "model_type": "qwen3_vl_moe",
    "architectures": ["Qwen3VLMoeForConditionalGeneration"],
    "text_config": _TINY_TEXT | TINY_EXPERTS | {"norm_topk_prob": True},
}
_REAL_TEXT = _TINY_TEXT | {"vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128}
_REAL_TEXT |= {"rope_parameters": _ROPE | {"mrope_section": [24, 20, 20]}}
_2B = _TINY | {
    "tie_word_embeddings": True,
    "text_config": _REAL_TEXT
    | {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16}
    | {"tie_word_embeddings": True},
    "vision_config": SMALL_TOWER | {"deepstack_visual_indexes": [5, 11, 17], "out_hidden_size": 2048},
}
_8B = _TINY | {
    "text_config": _REAL_TEXT
    | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
    "vision_config": LARGE_TOWER | {"deepstack_visual_indexes": [8, 16, 24], "out_hidden_size": 4096},
}


class Qwen3Vl(QwenVl):
    name = "Qwen3-VL"
    model_types = ("qwen3_vl",)
    names = llama_names("model.language_model.")
    reference_class, config_class = "Qwen3VLForConditionalGeneration", "Qwen3VLConfig"
    tower_class = "Qwen3VLVisionModel"
    random_configs = {"tiny-qwen3-vl": _TINY, "qwen3-vl-2b": _2B}
    released_configs = {"Qwen/Qwen3-VL-8B-Instruct": _8B}
    default_rope = {"mrope_section": [24, 20, 20]}
    attention_options = {"qk_norm": True}

    @property
    def deepstack_blocks(self) -> int:
        return len(self.vision_setting("deepstack_visual_indexes"))

    def shrunken_config(self, language: LanguageSpec, keep_widths: bool, engine_tp: int) -> Config:
        config, taps = super().shrunken_config(language, keep_widths, engine_tp), language.deepstack_blocks
        config["vision_config"] |= {"deepstack_visual_indexes": list(range(taps)), "depth": taps + 1}
        return config


class Qwen3VlMoe(WithExperts, Qwen3Vl):
    name = "Qwen3-VL-MoE"
    model_types = ("qwen3_vl_moe",)
    reference_class, config_class = "Qwen3VLMoeForConditionalGeneration", "Qwen3VLMoeConfig"
    tower_class = "Qwen3VLMoeVisionModel"
    random_configs = {"tiny-qwen3-vl-moe": _TINY_MOE}
    released_configs = {}

    def feed_forward(self, block: int) -> LayerSpec:
        # transformers always normalises the scores, and vLLM only where the config says so.
        require_settings(self.text, {"norm_topk_prob": True})
        return super().feed_forward(block)

    def native_renames(self) -> Renames:
        return ()

    @cached_property
    def language_tensors(self) -> list[HubTensor]:
        """transformers loads this family's experts only stacked."""
        return list(stacked_and_transposed(self.language.hub_tensors()))
