"""Omni's configs in three sizes: tiny, a slice of the real widths, and full. The release adds sound."""

from omnigrpo.core.families.family import SPECIAL_TOKENS, Config
from omnigrpo.core.families.nemotron_h.family import TINY as TINY_HYBRID

# The released config names its tower, and gives none of these.
RADIO_DEFAULTS = {
    "num_hidden_layers": 32,
    "hidden_size": 1280,
    "num_attention_heads": 16,
    "mlp_ratio": 4,
    "patch_size": 16,
    "max_img_size": 2048,
    "num_cls_tokens": 3,
    "num_registers": 7,
}
PATCH_LIMITS = {"min_num_patches": 1024, "max_num_patches": 13312}
# Omni's real widths and vocabulary, with its first 14 layers and a quarter of its experts.
_SLICE_HYBRID = TINY_HYBRID | {
    "hybrid_override_pattern": "MEMEM*EMEMEM*E",
    "vocab_size": 131072,
    "hidden_size": 2688,
    "intermediate_size": 1856,
    "num_attention_heads": 32,
    "head_dim": 128,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "chunk_size": 128,
    "n_routed_experts": 32,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
_TINY_RADIO_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_TINY_RADIO = _TINY_RADIO_SIZES | {
    "max_img_size": 256,
    "args": _TINY_RADIO_SIZES
    | {
        "model": "vit_small_patch16_224",
        "intermediate_size": 256,
        "cpe_max_size": 256,
        "cls_token_per_teacher": True,
        "teachers": [{"name": name} for name in "abc"],
        "register_multiple": 10,
        "min_num_patches": 16,
        "max_num_patches": 64,
    },
}


def _omni(text: Config, radio: Config, projector_width: int, image_size: int) -> Config:
    return {
        "model_type": "nemotron_h_omni",
        "architectures": ["NemotronH_Omni_Reasoning_V3"],
        "dtype": "bfloat16",
        "text_config": text,
        "vision_config": radio,
        "vision_hidden_size": radio["hidden_size"],
        "projector_hidden_size": projector_width,
        "force_image_size": image_size,
        "image_token_id": SPECIAL_TOKENS.index("<image>"),
    }


TINY = _omni(TINY_HYBRID, _TINY_RADIO, projector_width=128, image_size=128)
SLICE = _omni(_SLICE_HYBRID, {"hidden_size": 1280}, projector_width=20480, image_size=512)
_PATTERN = "MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4
FULL = SLICE | {"text_config": _SLICE_HYBRID | {"hybrid_override_pattern": _PATTERN, "n_routed_experts": 128}}
RELEASED = FULL | {"sound_config": {"hidden_size": 1024, "num_hidden_layers": 24, "intermediate_size": 4096}}
