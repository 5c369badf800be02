"""SmolVLM's config and tensor names."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import (
    SPECIAL_TOKENS,
    TINY_TOKEN_IDS,
    TINY_VOCAB,
    Config,
    ImageProcessing,
    require_settings,
)
from omnigrpo.core.families.llama import LlamaLike, llama_names
from omnigrpo.core.families.processor_files import (
    IMAGE_CONFIG,
    PROCESSOR_CONFIG,
    REMEDY,
    image_config,
    optional_json,
)
from omnigrpo.core.layers.language import LanguageSpec
from omnigrpo.core.layers.spec import LayerSpec
from omnigrpo.core.layers.tower import TowerSpec
from omnigrpo.core.recipes.model import ModelSettings

if TYPE_CHECKING:
    from omnigrpo.core.families.vision import VisionEncoder

_SPLIT_TILES = 17  # four by four, and an overview
_SIGLIP_DEFAULTS = {
    "num_hidden_layers": 12,
    "hidden_size": 1152,
    "num_attention_heads": 16,
    "intermediate_size": 3072,
    "image_size": 224,
    "patch_size": 32,
}
_TINY = {
    "model_type": "idefics3",
    "architectures": ["Idefics3ForConditionalGeneration"],
    "dtype": "bfloat16",
    "image_token_id": SPECIAL_TOKENS.index("<image>"),
    "pad_token_id": 0,
    "scale_factor": 2,
    "tie_word_embeddings": False,
    "text_config": TINY_TOKEN_IDS
    | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": TINY_VOCAB,
        "hidden_size": 144,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 32,
        "max_position_embeddings": 8192,
        "rope_theta": 100000,
        "rms_norm_eps": 1e-5,
    },
    "vision_config": {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 64,
        "patch_size": 16,
    },
}


class SmolVLM(LlamaLike):
    name = "SmolVLM"
    model_types = ("idefics3",)
    names = llama_names("model.text_model.")
    reference_class, config_class = "Idefics3ForConditionalGeneration", "Idefics3Config"
    random_configs = {"tiny-smolvlm": _TINY}
    class_prefix: ClassVar[str] = "Idefics3"  # of its other classes in transformers

    def read_layers(self) -> Sequence[LayerSpec]:
        if self.source_config.get("text_config"):
            require_settings(self.text, {"model_type": "llama"})
        return super().read_layers()

    @property
    def has_tied_head(self) -> bool:
        return bool(self.source_config.get("tie_word_embeddings"))

    @cached_property
    def tower(self) -> TowerSpec:
        siglip = _SIGLIP_DEFAULTS | (self.source_config.get("vision_config") or {})
        patches = (siglip["image_size"] // siglip["patch_size"]) ** 2
        merged = self.source_config.get("scale_factor", 2) ** 2
        return TowerSpec(
            layers=siglip["num_hidden_layers"],
            width=siglip["hidden_size"],
            heads=siglip["num_attention_heads"],
            mlp_width=siglip["intermediate_size"],
            patch_size=siglip["patch_size"],
            patches_per_token=merged,
            positions=patches,
            least_tokens=patches // merged,
            most_tokens=_SPLIT_TILES * patches // merged,
            projector=(self.language.hidden,),
            tile_patches=patches,
        )

    def shrunken_config(self, language: LanguageSpec, keep_widths: bool, engine_tp: int) -> Config:
        config, tower = super().shrunken_config(language, keep_widths, engine_tp), self.tower
        heads, width, mlp_width = 2 * engine_tp, 64 * engine_tp, 128 * engine_tp
        if keep_widths:
            heads, width, mlp_width = tower.heads, tower.width, tower.mlp_width
            side = tower.patch_size * math.isqrt(tower.positions)
            config["vision_config"] |= {"patch_size": tower.patch_size, "image_size": side}
            config["scale_factor"] = math.isqrt(tower.patches_per_token)
        config["vision_config"] |= {
            "num_attention_heads": heads,
            "hidden_size": width,
            "intermediate_size": mlp_width,
        }
        return config

    def build_vision(self) -> VisionEncoder:
        from omnigrpo.core.families.smolvlm.vision import SiglipEncoder

        return SiglipEncoder(self.config)

    def image_processing(self, folder: Path, settings: ModelSettings) -> ImageProcessing:
        from omnigrpo.core.families.smolvlm.images import TiledImages

        return TiledImages(f"{self.class_prefix}Processor", folder, settings.split_images)

    def processor_files(self) -> dict[str, Config]:
        side = self.config.vision_config.image_size
        return {
            PROCESSOR_CONFIG: {
                "processor_class": f"{self.class_prefix}Processor",
                "image_seq_len": self.tower.least_tokens,
            },
            IMAGE_CONFIG: {
                "image_processor_type": f"{self.class_prefix}ImageProcessor",
                "max_image_size": {"longest_edge": side},
                "size": {"longest_edge": 2 * side},
            },
        }

    def check_processor_files(self, folder: Path) -> None:
        """Refuse files that would leave transformers to its defaults, which fit another size of the model."""
        if image_config(folder) is None:
            raise UserError(f"{folder} lacks {IMAGE_CONFIG}. {REMEDY}")
        file, made = folder / PROCESSOR_CONFIG, self.tower.least_tokens
        if (stated := optional_json(file).get("image_seq_len", 169)) != made:
            if not file.exists():
                raise UserError(f"{folder} lacks {file.name}. {REMEDY}")
            raise UserError(f"{file} gives a tile {stated} tokens, but the model makes {made}. {REMEDY}")

    def engine_options(self, folder: Path, settings: ModelSettings) -> dict[str, Any]:
        return {"mm_processor_kwargs": {"do_image_splitting": settings.split_images}}


class SmolVLM2(SmolVLM):
    """The same layers under other names, with a processor that also takes video."""

    name = "SmolVLM2"
    model_types = ("smolvlm",)
    reference_class, config_class, class_prefix = (
        "SmolVLMForConditionalGeneration",
        "SmolVLMConfig",
        "SmolVLM",
    )
    random_configs = {"tiny-smolvlm2": _TINY | {"model_type": "smolvlm", "architectures": [reference_class]}}
