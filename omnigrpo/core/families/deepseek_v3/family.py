"""DeepSeek-V3's config and tensor names."""

from collections.abc import Collection, Sequence

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import TINY_TOKEN_IDS, TINY_VOCAB, Config, require_settings
from omnigrpo.core.families.llama import LlamaLike, llama_names, yarn_gain
from omnigrpo.core.hub.renames import UNSTACK_EXPERTS, Renames
from omnigrpo.core.layers.language import LanguageSpec
from omnigrpo.core.layers.latent_attention.spec import LatentAttentionSpec
from omnigrpo.core.layers.mlp.spec import MlpSpec
from omnigrpo.core.layers.moe.spec import MoeSpec
from omnigrpo.core.layers.spec import LayerSpec

# transformers takes each of these for granted, whatever the config says, and vLLM does not.
_SETTINGS = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "rms_norm_eps": 1e-6}
_YARN = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32, "beta_slow": 1}
_TINY = (TINY_TOKEN_IDS | _SETTINGS) | {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": TINY_VOCAB,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    **{"num_attention_heads": 4, "num_key_value_heads": 4, "q_lora_rank": 80, "kv_lora_rank": 512},
    **{"qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 32},
    **{"n_routed_experts": 16, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "n_shared_experts": 2},
    **{"n_group": 4, "topk_group": 2, "norm_topk_prob": True, "routed_scaling_factor": 2.5},
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": _YARN | {"original_max_position_embeddings": 4096},
    "tie_word_embeddings": False,
}
_671B = _TINY | {
    **{"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61},
    **{"num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536, "v_head_dim": 128},
    **{"qk_nope_head_dim": 128, "first_k_dense_replace": 3, "n_routed_experts": 256, "n_shared_experts": 1},
    **{"num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_group": 8, "topk_group": 4},
}
_SLICE = _671B | {"num_hidden_layers": 3, "first_k_dense_replace": 1, "n_routed_experts": 16, "n_group": 4}
_SLICE |= {"topk_group": 3}


class DeepSeekV3(LlamaLike):
    name = "DeepSeek-V3"
    model_types = ("deepseek_v3",)
    names = llama_names("model.")
    reference_class, config_class = "DeepseekV3ForCausalLM", "DeepseekV3Config"
    random_configs = {"tiny-deepseek-v3": _TINY, "deepseek-v3-slice": _SLICE}
    released_configs = {"deepseek-ai/DeepSeek-V3": _671B}
    key_aliases = {"num_local_experts": "n_routed_experts"}
    takes_yarn = True
    layer_keys = {
        LatentAttentionSpec: {
            "heads": "num_attention_heads",
            **{key: key for key in ("q_lora_rank", "kv_lora_rank", "v_head_dim")},
            **{key: key for key in ("qk_nope_head_dim", "qk_rope_head_dim")},
        },
        MlpSpec: LlamaLike.layer_keys[MlpSpec],
        MoeSpec: {
            **{
                "experts": "n_routed_experts",
                "top_k": "num_experts_per_tok",
                "width": "moe_intermediate_size",
            },
            **{"groups": "n_group", "top_groups": "topk_group"},
            **{"normalise": "norm_topk_prob", "scale": "routed_scaling_factor"},
        },
    }

    @property
    def optional_tensors(self) -> str:  # type: ignore[override]
        """The MTP layer, which is stored as one more block."""
        return rf"model\.layers\.{self.setting('num_hidden_layers')}\..+"

    def mixer(self, block: int) -> LayerSpec:
        require_settings(self.text, _SETTINGS | {"rope_interleave": True})
        if self.setting("q_lora_rank") is None:
            raise UserError("The model's queries have no latent (q_lora_rank), which is not supported.")
        rope, share = self.rope(), self.rope_settings().get("mscale_all_dim")
        gain = yarn_gain(rope.yarn.factor, share) ** 2 if rope.yarn and share else 1
        return self.layer(LatentAttentionSpec, rope=rope, score_gain=gain)

    def feed_forward(self, block: int) -> LayerSpec:
        if block < self.setting("first_k_dense_replace"):
            return super().feed_forward(block)
        shared = self.setting("n_shared_experts") * self.setting("moe_intermediate_size")
        return self.layer(MoeSpec, activation="swiglu", scores="sigmoid", shared_width=shared)

    def layer_order(self, layers: Sequence[LayerSpec]) -> Config:
        dense = sum(isinstance(layer, MlpSpec) for layer in layers)
        return super().layer_order(layers) | {"first_k_dense_replace": dense}

    def shrunken_config(self, language: LanguageSpec, keep_widths: bool, engine_tp: int) -> Config:
        config = super().shrunken_config(language, keep_widths, engine_tp)
        config["num_key_value_heads"] = config["num_attention_heads"]
        for layer in (it for it in language.kinds if isinstance(it, MoeSpec)):
            config["n_shared_experts"] = max(layer.shared_width // layer.width, 1)
        return config

    def portable_config(self) -> Config:
        """vLLM reads these keys with other defaults than transformers', and neither needs remote code."""
        config = super().portable_config()
        config.pop("auto_map", None)
        return config | _SETTINGS

    def suits_vllm(self, tensor_names: Collection[str]) -> bool:
        return _SETTINGS.keys() <= self.source_config.keys() and super().suits_vllm(tensor_names)

    def native_renames(self) -> Renames:
        return UNSTACK_EXPERTS
