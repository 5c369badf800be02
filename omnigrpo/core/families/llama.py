"""What the families share whose blocks are a Llama's: attention with RoPE, then a SwiGLU MLP."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from omnigrpo.core.families.family import Config, Family, require_settings
from omnigrpo.core.layers.attention.spec import AttentionSpec
from omnigrpo.core.layers.language import LanguageNames
from omnigrpo.core.layers.mlp.spec import MlpSpec
from omnigrpo.core.layers.spec import LayerSpec

ATTENTION_KEYS = {"heads": "num_attention_heads", "kv_heads": "num_key_value_heads", "head_dim": "head_dim"}
_SETTINGS = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "use_sliding_window": False}


def llama_names(prefix: str) -> LanguageNames:
    return LanguageNames(
        embedding=f"{prefix}embed_tokens.weight",
        final_norm=f"{prefix}norm.weight",
        head="lm_head.weight",
        layers=f"{prefix}layers",
        block=(("input_layernorm", "self_attn"), ("post_attention_layernorm", "mlp")),
    )


class LlamaLike(Family):
    layer_keys: ClassVar[Mapping[type[LayerSpec], Mapping[str, str]]] = {
        AttentionSpec: ATTENTION_KEYS,
        MlpSpec: {"width": "intermediate_size"},
    }
    norm_eps_key = "rms_norm_eps"
    qk_norm = False

    def read_layers(self) -> Sequence[LayerSpec]:
        require_settings(self.text, _SETTINGS)
        attention = self.layer(AttentionSpec, rope_theta=self._rope_theta(), qk_norm=self.qk_norm)
        blocks = range(self.setting("num_hidden_layers"))
        return [layer for block in blocks for layer in (attention, self.feed_forward(block))]

    def feed_forward(self, block: int) -> LayerSpec:
        return self.layer(MlpSpec, activation="swiglu")

    def layer_order(self, layers: Sequence[LayerSpec]) -> Config:
        return {"num_hidden_layers": len(layers) // 2}

    def _rope_theta(self) -> float:
        """Read it as transformers does, from today's `rope_parameters` or from the older keys."""
        rope = self.text | (self.text.get("rope_scaling") or self.text.get("rope_parameters") or {})
        require_settings(rope, {"rope_type": "default", "type": "default", "partial_rotary_factor": 1})
        return rope.get("rope_theta") or self.config.get_text_config().rope_parameters["rope_theta"]
