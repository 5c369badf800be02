"""The configs of the `random:` models: real architectures, for rehearsals, tests and benchmarks."""

from copy import deepcopy
from typing import Any

from omnigrpo.core.errors import UserError

RANDOM_PREFIX = "random:"
SPECIAL_TOKENS = (
    *("<pad>", "<s>", "</s>", "<image>", "<img>", "</img>", "<video>"),
    *("<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
)
_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_IMAGE_TOKEN_ID = SPECIAL_TOKENS.index("<image>")
_TINY_VOCAB = 288  # the special tokens and 256 bytes, rounded up so that 8 or 3 ranks can share it

# Eight heads, Mamba groups and experts, so that it runs in every layout of the real one.
_TINY_HYBRID = _TOKEN_IDS | {
    "model_type": "nemotron_h",
    "architectures": ["NemotronHForCausalLM"],
    "dtype": "bfloat16",
    "hybrid_override_pattern": "ME*EME",
    "vocab_size": _TINY_VOCAB,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "n_groups": 8,
    "ssm_state_size": 16,
    "chunk_size": 32,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 128,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 262144,
}
# Omni's real widths and vocabulary, with its first 14 layers and a quarter of its experts.
_SLICE_HYBRID = _TINY_HYBRID | {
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


def _omni(
    text: dict[str, Any], radio: dict[str, Any], projector_width: int, image_size: int
) -> dict[str, Any]:
    return {
        "model_type": "nemotron_h_omni",
        "architectures": ["NemotronH_Omni_Reasoning_V3"],
        "dtype": "bfloat16",
        "text_config": text,
        "vision_config": radio,
        "vision_hidden_size": radio["hidden_size"],
        "projector_hidden_size": projector_width,
        "force_image_size": image_size,
        "image_token_id": _IMAGE_TOKEN_ID,
    }


_TINY_SMOLVLM = {
    "model_type": "idefics3",
    "architectures": ["Idefics3ForConditionalGeneration"],
    "dtype": "bfloat16",
    "image_token_id": _IMAGE_TOKEN_ID,
    "pad_token_id": 0,
    "scale_factor": 2,
    "tie_word_embeddings": False,
    "text_config": _TOKEN_IDS
    | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": _TINY_VOCAB,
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

_CONFIGS: dict[str, dict[str, Any]] = {
    "tiny-omni": _omni(_TINY_HYBRID, _TINY_RADIO, projector_width=128, image_size=128),
    "tiny-nemotron-h": _TINY_HYBRID | {"hybrid_override_pattern": "M-*EM-"},
    "tiny-smolvlm": _TINY_SMOLVLM,
    "omni-slice": _omni(_SLICE_HYBRID, {"hidden_size": 1280}, projector_width=20480, image_size=512),
}


def random_config(name: str) -> dict[str, Any]:
    if name not in _CONFIGS:
        known = ", ".join(RANDOM_PREFIX + known for known in _CONFIGS)
        raise UserError(f"There is no {RANDOM_PREFIX}{name}. Choose one of {known}.")
    return deepcopy(_CONFIGS[name])
