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
_30B = _TINY | {
    **{"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48, "max_position_embeddings": 40960},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
_235B = _30B | {"hidden_size": 4096, "num_hidden_layers": 94, "num_attention_heads": 64}
_235B |= {"moe_intermediate_size": 1536}


class Qwen3Moe(WithExperts, Qwen3):
    name = "Qwen3-MoE"
    model_types = ("qwen3_moe",)
    reference_class, config_class = "Qwen3MoeForCausalLM", "Qwen3MoeConfig"
    random_configs = {"tiny-qwen3-moe": _TINY, "qwen3-moe-slice": _30B | {"num_hidden_layers": 6}}
    released_configs = {"Qwen/Qwen3-30B-A3B": _30B, "Qwen/Qwen3-235B-A22B": _235B}
    layer_keys = {**Qwen3.layer_keys, MoeSpec: MOE_KEYS | {"normalise": "norm_topk_prob"}}
