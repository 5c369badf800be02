"""Omni's config and tensor names."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Config, ImageProcessing, require_settings
from omnigrpo.core.families.nemotron_h.family import NemotronH, hybrid_names
from omnigrpo.core.families.omni import sizes
from omnigrpo.core.families.omni.bridge import bridge_layout
from omnigrpo.core.hub.folder import QUANTISATION_KEY, WEIGHTS_KEY
from omnigrpo.core.hub.renames import Renames
from omnigrpo.core.hub.tensors import HubTensor, whole_tensor
from omnigrpo.core.layers.language import LanguageSpec
from omnigrpo.core.layers.spec import LayerSpec
from omnigrpo.core.layers.tower import TowerSpec
from omnigrpo.core.recipes.model import ModelSettings

if TYPE_CHECKING:
    import torch

    from omnigrpo.core.families.vision import VisionEncoder

_PATCHES_PER_TOKEN = 4


class Omni(NemotronH):
    name = "Nemotron Omni"
    model_types = ("nemotron_h_omni", "NemotronH_Nano_Omni_Reasoning_V3", "NemotronH_Nano_VL_V2")
    reference_class, config_class = "NemotronH_Omni_Reasoning_V3", "NemotronH_Omni_Reasoning_V3_Config"
    random_configs = {"tiny-omni": sizes.TINY, "omni-slice": sizes.SLICE, "omni-30b": sizes.FULL}
    released_configs = {"nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16": sizes.RELEASED}
    prompt_version = 2
    names = hybrid_names("language_model.")
    breaks_vllm = ("sound_",)  # it can build the sound tower only from the checkpoint's remote code
    optional_tensors = (
        r"vision_model\.radio_model\.(input_conditioner\.norm_(mean|std)|summary_idxs"
        r"|model\.patch_generator\.video_embedder\.weight|model\.blocks\.\d+\.layer_scale[12]\.lambda1)"
        r"|sound_encoder\.encoder\.feature_extractor\.featurizer\.(fb|window)"
    )

    def read_layers(self) -> Sequence[LayerSpec]:
        layers = super().read_layers()
        if self.source_config["model_type"] == "NemotronH_Nano_VL_V2" and not any(
            it.has_experts for it in layers
        ):
            raise UserError(
                "This NemotronH_Nano_VL_V2 checkpoint has no experts, so it is the older, dense Nano VL, "
                "which is not supported. Use Nemotron 3 Nano Omni."
            )
        if self.text.get("num_nextn_predict_layers"):
            raise UserError(
                "This Omni has multi-token prediction (MTP) heads, which cannot train on rows that the "
                "caller packs, with or without context parallelism. Use a checkpoint without MTP."
            )
        return layers

    @cached_property
    def tower(self) -> TowerSpec:
        radio: Config = sizes.RADIO_DEFAULTS | (self.source_config.get("vision_config") or {})
        require_settings(self.source_config, {"downsample_ratio": 0.5})
        require_settings(radio, {"layerscale_value": 1.0, "use_swiglu_ffn": False})
        limits = sizes.PATCH_LIMITS | radio.get("args", {})
        projector = self.source_config.get("projector_hidden_size") or self.config.projector_hidden_size
        return TowerSpec(
            layers=radio["num_hidden_layers"],
            width=radio["hidden_size"],
            heads=radio["num_attention_heads"],
            mlp_width=int(radio["hidden_size"] * radio["mlp_ratio"]),
            patch_size=radio["patch_size"],
            patches_per_token=_PATCHES_PER_TOKEN,
            positions=(radio["max_img_size"] // radio["patch_size"]) ** 2,
            least_tokens=limits["min_num_patches"] // _PATCHES_PER_TOKEN,
            most_tokens=limits["max_num_patches"] // _PATCHES_PER_TOKEN,
            projector=(projector, self.language.hidden),
            prefix_tokens=radio["num_cls_tokens"] + radio["num_registers"],
        )

    @property
    def unused_parameters(self) -> int:
        """The sound tower's: two MLPs and eight more matrices a layer, its subsampling and its projector."""
        if not (sound := self.source_config.get("sound_config") or self.source_config.get("audio_config")):
            return 0
        width, projector = sound["hidden_size"], sound.get("projection_hidden_size", 4096)
        layers = sound["num_hidden_layers"] * width * (4 * sound["intermediate_size"] + 8 * width)
        return layers + 4096 * width + projector * (width + self.language.hidden)

    def portable_config(self) -> Config:
        from omnigrpo.core.families.omni.config import portable_omni_config

        return portable_omni_config(super().portable_config())

    def shrunken_config(self, language: LanguageSpec, keep_widths: bool, engine_tp: int) -> Config:
        config, tower = super().shrunken_config(language, keep_widths, engine_tp), self.tower
        radio = {"hidden_size": tower.width, "num_attention_heads": tower.heads, "num_hidden_layers": 2}
        real = {
            "vision_config": radio | {"mlp_ratio": tower.mlp_width / tower.width},
            "vision_hidden_size": tower.width,
            "projector_hidden_size": tower.projector[0],
        }
        return config | real if keep_widths else config

    def suits_vllm(self, tensor_names: Collection[str]) -> bool:
        """Whether the config is in our portable form, and no tensor has a name that vLLM would skip."""
        config = self.source_config
        unreadable = ("multi_modal_projector.", *(() if WEIGHTS_KEY in config else self.breaks_vllm))
        unreadable += (self.names.head,) * self.has_tied_head
        is_portable = "attribute_map" in config and QUANTISATION_KEY not in config
        return is_portable and not any(name.startswith(unreadable) for name in tensor_names)

    def build_vision(self) -> VisionEncoder:
        from omnigrpo.core.families.omni.vision import RadioEncoder

        return RadioEncoder(deepcopy(self.config))

    def image_processing(self, folder: Path, settings: ModelSettings) -> ImageProcessing:
        from omnigrpo.core.families.omni.images import DynamicImages

        return DynamicImages(self.config)

    def processor_files(self) -> dict[str, Config]:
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
