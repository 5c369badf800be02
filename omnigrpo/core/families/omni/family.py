"""Omni's config, tensor names and capabilities."""

from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import NemotronH_Omni_Reasoning_V3_Config

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Capabilities, ImageProcessing, require_settings
from omnigrpo.core.families.nemotron_h.family import NemotronH, hybrid_names
from omnigrpo.core.families.omni.bridge import bridge_layout
from omnigrpo.core.families.omni.config import portable_omni_config
from omnigrpo.core.families.vision import VisionEncoder
from omnigrpo.core.hub.renames import Renames
from omnigrpo.core.hub.tensors import HubTensor, whole_tensor
from omnigrpo.core.layers.flops import TowerShape
from omnigrpo.core.recipes.model import ModelSettings


class Omni(NemotronH):
    name = "Nemotron Omni"
    names = hybrid_names("language_model.")
    breaks_vllm = ("sound_",)  # it can build the sound tower only from the checkpoint's remote code
    optional_tensors = (
        r"vision_model\.radio_model\.(input_conditioner\.norm_(mean|std)|summary_idxs"
        r"|model\.patch_generator\.video_embedder\.weight|model\.blocks\.\d+\.layer_scale[12]\.lambda1)"
        r"|sound_encoder\.encoder\.feature_extractor\.featurizer\.(fb|window)"
    )

    @cached_property
    def config(self) -> Any:
        config = self._parsed_by(NemotronH_Omni_Reasoning_V3_Config)
        if config.text_config.num_nextn_predict_layers:
            raise UserError(
                "This Omni has multi-token prediction (MTP) heads, which cannot train on rows that the "
                "caller packs, with or without context parallelism. Use a checkpoint without MTP."
            )
        require_settings(config, {"downsample_ratio": 0.5})
        require_settings(config.vision_config, {"layerscale_value": 1.0, "use_swiglu_ffn": False})
        return config

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(images=True, mixed_image_sizes=True)

    def portable_config(self) -> dict[str, Any]:
        return portable_omni_config(super().portable_config())

    @property
    def tower(self) -> TowerShape:
        radio = self.config.vision_config
        return TowerShape(
            layers=radio.num_hidden_layers,
            width=radio.hidden_size,
            mlp_width=int(radio.hidden_size * radio.mlp_ratio),
            patch_inputs=radio.patch_dim,
            patches_per_token=round(self.config.downsample_ratio**-2),
            projector=(self.config.projector_hidden_size, self.language.hidden),
            prefix_tokens=radio.num_summary_tokens,
        )

    def build_vision(self) -> VisionEncoder:
        from omnigrpo.core.families.omni.vision import RadioEncoder

        return RadioEncoder(deepcopy(self.config))

    def image_processing(self, folder: Path, settings: ModelSettings) -> ImageProcessing:
        from omnigrpo.core.families.omni.images import DynamicImages

        return DynamicImages(self.config)

    def processor_files(self) -> dict[str, dict[str, Any]]:
        limits = {key: self.config.vision_config.args[key] for key in ("min_num_patches", "max_num_patches")}
        kind = {"image_processor_type": "NemotronH_Omni_Reasoning_V3ImageProcessor"}
        # The processor loads only with all three parts. No sound is used, and Parakeet's needs librosa.
        video = {"video_processor_type": "NemotronH_Omni_Reasoning_V3VideoProcessor"}
        sound = {"feature_extractor_type": "WhisperFeatureExtractor"}
        return {
            "processor_config.json": {
                "image_processor": kind | limits,
                "video_processor": video,
                "feature_extractor": sound,
            }
        }

    def native_renames(self) -> Renames:
        from omnigrpo.core.families.omni.vision import RadioEncoder

        return (
            *super().native_renames(),
            (r"^audio_tower\.", "sound_encoder.encoder."),
            (r"^embed_audio\.layer_norm", "sound_projection.norm"),
            (r"^embed_audio\.linear_", "sound_projection.linear"),
            (r"^vision_model\.(summary_idxs|input_conditioner)", r"vision_model.radio_model.\1"),
            (
                r"^vision_model\.embeddings\.video_patch_projection",
                "vision_model.radio_model.model.patch_generator.video_embedder",
            ),
            # The rest are the encoder's own parameters.
            (r"^vision_model\.(?!radio_model)", "tower."),
            (r"^multi_modal_projector\.", "projector."),
            *RadioEncoder.hub_renames,
        )

    def unused_tensors(self) -> list[HubTensor]:
        from omnigrpo.core.families.omni.sound import sound_shapes

        return [whole_tensor(name, shape, "unused") for name, shape in sound_shapes(self.config).items()]

    def check_optional_tensor(self, name: str, tensor: torch.Tensor) -> None:
        if name.endswith(".lambda1") and not (tensor == 1).all():
            raise UserError(
                f"{name} is not 1, but vLLM ignores RADIO's LayerScale and would sample from another model. "
                "Fold it into the projection before it, and save the checkpoint again."
            )

    def bridge_tensors(self, stored_keys: set[str]) -> list[HubTensor]:
        return bridge_layout(self.model_tensors + self.unused_tensors(), self.config, stored_keys)

    def _reference_class(self) -> Any:
        from transformers import NemotronH_Omni_Reasoning_V3

        return NemotronH_Omni_Reasoning_V3
