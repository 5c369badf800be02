"""Writes one config.json that transformers and vLLM both read, from the released form or a native save.

Under the native model type, transformers renames some released keys and drops the old names, which
vLLM reads; and a native save lacks keys that only vLLM reads. Keys that are present are never changed.
"""

from typing import Any

from transformers import RadioConfig

from omnigrpo.core.families.omni.sizes import PATCH_LIMITS

_VLLM_DEFAULTS = {
    "template": "n5h_5p5_nanov2",
    "ps_version": "v2",
    "image_tag_type": "internvl",
    "use_thumbnail": True,
    "force_image_size": 512,
}
_VIDEO_FRAMES_PER_PATCH = 2


def portable_omni_config(source: dict[str, Any]) -> dict[str, Any]:
    text = source.get("llm_config") or source.get("text_config") or {}
    text.setdefault("architectures", ["NemotronHForCausalLM"])
    if not (text.get("dtype") or text.get("torch_dtype")):
        text["dtype"] = source.get("dtype") or source.get("torch_dtype") or "bfloat16"
    vision = source.setdefault("vision_config", {})
    if vision.get("video_temporal_patch_size") is None:
        vision["video_temporal_patch_size"] = source.get("video_temporal_patch_size", _VIDEO_FRAMES_PER_PATCH)
    radio = RadioConfig.from_dict(dict(vision))
    vision.setdefault("args", _radio_args(radio))
    defaults = {"patch_size": radio.patch_size, "norm_mean": radio.norm_mean, "norm_std": radio.norm_std}
    config = source | {
        key: value for key, value in (_VLLM_DEFAULTS | defaults).items() if not source.get(key)
    }
    aliases = {"vit_hidden_size": "vision_hidden_size"}
    return config | {"model_type": "nemotron_h_omni", "attribute_map": aliases}


def _radio_args(radio: Any) -> dict[str, Any]:
    """Return the tower's shape as vLLM reads it. Size keys override the named model's."""
    return {
        "model": "vit_huge_patch16_224",
        "hidden_size": radio.hidden_size,
        "num_hidden_layers": radio.num_hidden_layers,
        "num_attention_heads": radio.num_attention_heads,
        "intermediate_size": int(radio.hidden_size * radio.mlp_ratio),
        "cpe_max_size": radio.max_img_size,
        "cls_token_per_teacher": True,
        "teachers": [{"name": f"teacher{index}"} for index in range(radio.num_cls_tokens)],
        "register_multiple": radio.num_summary_tokens,
        **PATCH_LIMITS,
    }
