"""What the families share whose blocks are a Llama's: attention with RoPE, then a SwiGLU MLP."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Config, Family, require_settings
from omnigrpo.core.layers.attention.spec import AttentionSpec
from omnigrpo.core.layers.language import LanguageNames
from omnigrpo.core.layers.mlp.spec import MlpSpec
from omnigrpo.core.layers.spec import LayerSpec, RopeSpec, Yarn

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
    attention_options: ClassVar[Mapping[str, bool]] = {}  # fields of AttentionSpec
    required_settings: ClassVar[Mapping[str, Any]] = _SETTINGS
    takes_yarn: ClassVar[bool] = False

    def read_layers(self) -> Sequence[LayerSpec]:
        require_settings(self.text, self.required_settings)
        blocks = range(self.setting("num_hidden_layers"))
        return [layer for block in blocks for layer in (self.mixer(block), self.feed_forward(block))]

    def mixer(self, block: int) -> LayerSpec:
        return self.layer(AttentionSpec, rope=self.rope(), **self.attention_options)

    def feed_forward(self, block: int) -> LayerSpec:
        return self.layer(MlpSpec, activation="swiglu")

    def layer_order(self, layers: Sequence[LayerSpec]) -> Config:
        return {"num_hidden_layers": len(layers) // 2}

    def layer_type(self, block: int, default: str, supported: Sequence[str]) -> str:
        """Return a block's entry in `layer_types`, or the default if the config has no such list."""
        kind = types[block] if (types := self.text.get("layer_types")) else default
        if kind not in supported:
            raise UserError(
                f"The model's layer_types has {kind!r}. Only {' and '.join(supported)} are supported."
            )
        return kind

    def derive_head_dim(self) -> None:
        """Take the default that transformers' model has, where its config class has none."""
        if not self.text.get("head_dim"):
            self.text["head_dim"] = self.setting("hidden_size") // self.setting("num_attention_heads")

    def rope(self) -> RopeSpec:
        given = self.rope_settings()
        is_yarn = self.takes_yarn and "yarn" in (given.get("rope_type"), given.get("type"))
        kind = "yarn" if is_yarn else "default"
        require_settings(given, {"rope_type": kind, "type": kind, "partial_rotary_factor": 1})
        return RopeSpec(self.rope_theta(given), yarn=_yarn(given) if is_yarn else None)

    def rope_settings(self) -> Config:
        """Read them as transformers does, from today's `rope_parameters` or from the older keys."""
        return self.text | (self.text.get("rope_scaling") or self.text.get("rope_parameters") or {})

    def rope_theta(self, given: Config) -> float:
        return given.get("rope_theta") or self.config.get_text_config().rope_parameters["rope_theta"]


def yarn_gain(factor: float, share: float = 1) -> float:
    return 1 + 0.1 * share * math.log(max(factor, 1))


def _yarn(given: Config) -> Yarn:
    factor, own, of_all = given["factor"], given.get("mscale"), given.get("mscale_all_dim")
    gain = yarn_gain(factor, own) / yarn_gain(factor, of_all) if own and of_all else yarn_gain(factor)
    turns = given.get("beta_fast") or 32, given.get("beta_slow") or 1
    context = given["original_max_position_embeddings"]
    return Yarn(factor, context, *turns, given.get("truncate", True), given.get("attention_factor") or gain)
