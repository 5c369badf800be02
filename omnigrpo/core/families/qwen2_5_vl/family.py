"""Qwen2.5-VL's config and tensor names."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from omnigrpo.core.families.family import TINY_TOKEN_IDS, TINY_VOCAB, Config, require_settings
from omnigrpo.core.families.llama import llama_names
from omnigrpo.core.families.qwen_vl.family import TINY_TOWER, TINY_VISION_IDS, QwenVl
from omnigrpo.core.hub.renames import Renames
from omnigrpo.core.layers.attention.spec import AttentionSpec
from omnigrpo.core.layers.language import LanguageSpec
from omnigrpo.core.layers.spec import LayerSpec
from omnigrpo.core.layers.tower import TowerSpec
from omnigrpo.core.recipes.model import ModelSettings

# As in the releases, the language model's keys are at the top.
_TINY = (TINY_TOKEN_IDS | TINY_VISION_IDS) | {
    "model_type": "qwen2_5_vl",
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "dtype": "bfloat16",
    "vocab_size": TINY_VOCAB,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "rope_theta": 1000000,
    "rope_scaling": {"type": "mrope", "mrope_section": [3, 6, 7]},
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "vision_config": TINY_TOWER
    | {"patch_size": 14, "window_size": 56, "fullatt_block_indexes": [1], "out_hidden_size": 128},
}


class Qwen25Vl(QwenVl):
    name = "Qwen2.5-VL"
    model_types = ("qwen2_5_vl",)
    names, vision_prefix = llama_names("model."), "visual."
    reference_class, config_class = "Qwen2_5_VLForConditionalGeneration", "Qwen2_5_VLConfig"
    tower_class = "Qwen2_5_VisionTransformerPretrainedModel"
    processor_class, video_processor_class = "Qwen2_5_VLProcessor", "Qwen2VLVideoProcessor"
    random_configs = {"tiny-qwen2.5-vl": _TINY}
    default_rope, interleaves_positions = {"mrope_section": [16, 24, 24]}, False
    box_scale = "pixels"  # of the resized image
    attention_options = {"qkv_bias": True}

    def read_layers(self) -> Sequence[LayerSpec]:
        self.text.pop("head_dim", None)  # transformers does not read it
        self.derive_head_dim()
        return super().read_layers()

    @property
    def has_tied_head(self) -> bool:
        return super().has_tied_head or bool(self.text.get("tie_word_embeddings"))

    @cached_property
    def tower(self) -> TowerSpec:
        require_settings(self.source_config.get("vision_config") or {}, {"hidden_act": "silu"})
        window = (self.vision_setting("window_size") // self.vision_setting("patch_size")) ** 2
        windowed = self.vision_setting("depth") - len(self.vision_setting("fullatt_block_indexes"))
        return self.tower_with(positions=0, is_gated=True, window_patches=window, windowed_layers=windowed)

    def shrunken_config(self, language: LanguageSpec, keep_widths: bool, engine_tp: int) -> Config:
        attention = next(layer for layer in language.kinds if isinstance(layer, AttentionSpec))
        # Its config has no key for the size of a head.
        as_wide = replace(language, hidden=attention.heads * attention.head_dim)
        return super().shrunken_config(as_wide, keep_widths, engine_tp)

    def box_coordinates(self, folder: Path, settings: ModelSettings) -> dict[str, Any]:
        return super().box_coordinates(folder, settings) | {"resized": self.resizing(folder, settings)}

    def native_renames(self) -> Renames:
        return (r"^model\.visual\.", "visual."), (r"^model\.language_model\.", "model.")
