"""GPT-OSS's config, tensor names and channels."""

from collections.abc import Sequence
from functools import cached_property

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.experts import stacked_and_transposed
from omnigrpo.core.families.family import TINY_TOKEN_IDS, TINY_VOCAB, Config
from omnigrpo.core.families.gpt_oss import harmony
from omnigrpo.core.families.llama import ATTENTION_KEYS, LlamaLike, llama_names
from omnigrpo.core.hub.tensors import HubTensor
from omnigrpo.core.kernels import CLAMP, GATE_SLOPE
from omnigrpo.core.layers.attention.spec import AttentionSpec
from omnigrpo.core.layers.moe.spec import MoeSpec
from omnigrpo.core.layers.spec import LayerSpec

_SLIDING, _FULL = "sliding_attention", "full_attention"
_YARN = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
_YARN |= {"original_max_position_embeddings": 4096}
_TINY = TINY_TOKEN_IDS | {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": TINY_VOCAB,
    "hidden_size": 96,
    "num_hidden_layers": 3,
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32, "sliding_window": 7},
    **{"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 64, "swiglu_limit": CLAMP},
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": _YARN,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
_120B = _TINY | {
    **{"vocab_size": 201088, "hidden_size": 2880, "num_hidden_layers": 36, "intermediate_size": 2880},
    **{"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128},
    **{"num_local_experts": 128, "num_experts_per_tok": 4},
}
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}"
    "{{ '<|channel|>final' if message.role == 'assistant' else '' }}<|message|>{{ message.content }}"
    "{{ '<|return|>' if message.role == 'assistant' and loop.last else '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)


class GptOss(LlamaLike):
    name = "GPT-OSS"
    model_types = ("gpt_oss",)
    names = llama_names("model.")
    reference_class, config_class = "GptOssForCausalLM", "GptOssConfig"
    random_configs = {
        "tiny-gpt-oss": _TINY,
        "gpt-oss-slice": _120B | {"num_hidden_layers": 4, "num_local_experts": 32},
    }
    released_configs = {"openai/gpt-oss-120b": _120B}
    key_aliases = {"num_experts": "num_local_experts"}
    takes_yarn = True
    layer_keys = {
        AttentionSpec: ATTENTION_KEYS,
        MoeSpec: {
            "experts": "num_local_experts",
            "top_k": "num_experts_per_tok",
            "width": "intermediate_size",
        },
    }
    required_settings = {"attention_bias": True, "swiglu_limit": CLAMP, "swiglu_alpha": GATE_SLOPE}
    special_tokens = (
        *("<|endoftext|>", "<|startoftext|>", "<|return|>", "<|start|>", "<|end|>", "<|message|>"),
        *("<|channel|>", "<|constrain|>", "<|call|>", "<|reserved|>"),
    )
    chat_template = _CHAT_TEMPLATE
    read_response, response_parts = staticmethod(harmony.from_channels), staticmethod(harmony.to_channels)

    def mixer(self, block: int) -> LayerSpec:
        kind = (_SLIDING, _FULL)[block % 2]
        if self.layer_type(block, kind, (_SLIDING, _FULL)) != kind:
            raise UserError(
                f"The model's layer_types must alternate from {_SLIDING}, as vLLM assumes that they do."
            )
        window = self.setting("sliding_window") if kind == _SLIDING else 0
        return self.layer(
            AttentionSpec, rope=self.rope(), window=window, sinks=True, qkv_bias=True, out_bias=True
        )

    def feed_forward(self, block: int) -> LayerSpec:
        return self.layer(
            MoeSpec, activation="clamped_swiglu", scores="softmax", biased=True, router_name="router"
        )

    def rope_settings(self) -> Config:
        given = self.text.get("rope_scaling") or self.text.get("rope_parameters")
        return super().rope_settings() | ({} if given else _YARN)

    def layer_order(self, layers: Sequence[LayerSpec]) -> Config:
        windows = [layer.window for layer in layers if isinstance(layer, AttentionSpec)]
        own = {
            "layer_types": [_SLIDING if it else _FULL for it in windows],
            "sliding_window": max(windows) or 1,
        }
        return super().layer_order(layers) | own

    @cached_property
    def language_tensors(self) -> list[HubTensor]:
        return list(stacked_and_transposed(self.language.hub_tensors(), interleaved=True))
