"""Qwen3's config and tensor names."""

from omnigrpo.core.families.family import TINY_TOKEN_IDS, TINY_VOCAB
from omnigrpo.core.families.llama import LlamaLike, llama_names

# Its heads together are wider than the model, as in the real ones. The small real ones tie the head too.
TINY = TINY_TOKEN_IDS | {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": TINY_VOCAB,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}


class Qwen3(LlamaLike):
    name = "Qwen3"
    model_types = ("qwen3",)
    names = llama_names("model.")
    reference_class, config_class = "Qwen3ForCausalLM", "Qwen3Config"
    random_configs = {"tiny-qwen3": TINY}
    attention_options = {"qk_norm": True}
