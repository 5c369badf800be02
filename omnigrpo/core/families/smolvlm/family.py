"""SmolVLM's config, tensor names and capabilities."""

from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import Idefics3Config

from omnigrpo.core.families.family import Capabilities, Family, ImageProcessing, require_settings
from omnigrpo.core.families.vision import VisionEncoder
from omnigrpo.core.layers.flops import TowerShape
from omnigrpo.core.layers.language_names import LanguageNames
from omnigrpo.core.layers.spec import ATTENTION, MLP, LanguageShape
from omnigrpo.core.recipes.model import ModelSettings


class SmolVLM(Family):
    name = "SmolVLM"
    names = LanguageNames(
        embedding="model.text_model.embed_tokens.weight",
        final_norm="model.text_model.norm.weight",
        head="lm_head.weight",
        layers="model.text_model.layers",
        sublayers=(("input_layernorm", "self_attn"), ("post_attention_layernorm", "mlp")),
    )

    @cached_property
    def config(self) -> Any:
        return Idefics3Config.from_dict(deepcopy(self.source_config))

    @cached_property
    def language(self) -> LanguageShape:
        text = self.config.text_config
        require_settings(text, {"model_type": "llama"})
        rope = {"rope_type": "default", "rope_theta": text.rope_parameters["rope_theta"]}
        require_settings(
            text, {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "rope_parameters": rope}
        )
        return LanguageShape(
            pattern=(ATTENTION + MLP) * text.num_hidden_layers,
            hidden=text.hidden_size,
            vocab=text.vocab_size,
            heads=text.num_attention_heads,
            kv_heads=text.num_key_value_heads,
            head_dim=text.head_dim,
            mlp_width=text.intermediate_size,
            gated_mlp=True,
            norm_eps=text.rms_norm_eps,
            rope_theta=rope["rope_theta"],
            tied_head=self.config.tie_word_embeddings,
        )

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(images=True)

    def load_reference(self, folder: Path | None, dtype: torch.dtype, **options: Any) -> Any:
        from transformers import Idefics3ForConditionalGeneration

        return Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=dtype, **options)

    @property
    def tower(self) -> TowerShape:
        siglip = self.config.vision_config
        return TowerShape(
            layers=siglip.num_hidden_layers,
            width=siglip.hidden_size,
            mlp_width=siglip.intermediate_size,
            patch_inputs=siglip.num_channels * siglip.patch_size**2,
            patches_per_token=self.config.scale_factor**2,
            projector=(self.language.hidden,),
            tile_patches=(siglip.image_size // siglip.patch_size) ** 2,
        )

    def build_vision(self) -> VisionEncoder:
        from omnigrpo.core.families.smolvlm.vision import SiglipEncoder

        return SiglipEncoder(self.config)

    def image_processing(self, folder: Path, settings: ModelSettings) -> ImageProcessing:
        from omnigrpo.core.families.smolvlm.images import TiledImages

        return TiledImages(folder, settings.split_images)

    def processor_files(self) -> dict[str, dict[str, Any]]:
        vision = self.config.vision_config
        tile_tokens = (vision.image_size // vision.patch_size // self.config.scale_factor) ** 2
        return {
            "processor_config.json": {"processor_class": "Idefics3Processor", "image_seq_len": tile_tokens},
            "preprocessor_config.json": {
                "image_processor_type": "Idefics3ImageProcessor",
                "max_image_size": {"longest_edge": vision.image_size},
                "size": {"longest_edge": 2 * vision.image_size},
            },
        }

    def engine_options(self, settings: ModelSettings) -> dict[str, Any]:
        return {"mm_processor_kwargs": {"do_image_splitting": settings.split_images}}
