"""Qwen3-MoE's config and tensor names."""

from omnigrpo.core.families.experts import MOE_KEYS, TINY_EXPERTS, WithExperts
from omnigrpo.core.families.qwen3.family import TINY, Qwen3
from omnigrpo.core.layers.moe.spec import MoeSpec

_TINY = TINY | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    **TINY_EXPERTS,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}


class Qwen3Moe(WithExperts, Qwen3):
    name = "Qwen3-MoE"
    model_types = ("qwen3_moe",)
    reference_class, config_class = "Qwen3MoeForCausalLM", "Qwen3MoeConfig"
    random_configs = {"tiny-qwen3-moe": _TINY}
    layer_keys = {**Qwen3.layer_keys, MoeSpec: MOE_KEYS | {"normalise": "norm_topk_prob"}}
