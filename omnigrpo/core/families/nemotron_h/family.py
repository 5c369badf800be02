"""Nemotron-H's config and tensor names. Omni's language model is one of these."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from omnigrpo.core.families.family import TINY_TOKEN_IDS, TINY_VOCAB, Config, Family, require_settings
from omnigrpo.core.families.llama import ATTENTION_KEYS
from omnigrpo.core.hub.renames import EXPERT, Renames
from omnigrpo.core.hub.tensors import HubTensor
from omnigrpo.core.layers.attention.spec import AttentionSpec
from omnigrpo.core.layers.language import LanguageNames
from omnigrpo.core.layers.mamba.spec import CONV_WIDTH, MambaSpec
from omnigrpo.core.layers.mlp.spec import MlpSpec
from omnigrpo.core.layers.moe.spec import MoeSpec
from omnigrpo.core.layers.spec import LayerSpec

if TYPE_CHECKING:
    import torch

# Eight heads, Mamba groups and experts, so that it runs in every layout of the real one.
TINY = TINY_TOKEN_IDS | {
    "model_type": "nemotron_h",
    "architectures": ["NemotronHForCausalLM"],
    "dtype": "bfloat16",
    "hybrid_override_pattern": "ME*EME",
    "vocab_size": TINY_VOCAB,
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
# transformers' names for this family's layers. Other families mean other things by them.
_SYMBOLS = {
    "mamba": "M",
    "linear_attention": "M",
    "attention": "*",
    "full_attention": "*",
    "mlp": "-",
    "moe": "E",
}
_LAYER_SETTINGS = {"mlp_hidden_act": "relu2", "attention_bias": False, "mlp_bias": False}
_MAMBA_SETTINGS = {
    "mamba_hidden_act": "silu",
    "conv_kernel": CONV_WIDTH,
    "use_conv_bias": True,
    "use_bias": False,
    "layer_norm_epsilon": 1e-5,  # Megatron fixes it in the gated norm
}
_MOE_SETTINGS = {"n_group": 1, "n_shared_experts": 1, "norm_topk_prob": True, "moe_latent_size": None}


def hybrid_names(prefix: str) -> LanguageNames:
    return LanguageNames(
        embedding=f"{prefix}backbone.embeddings.weight",
        final_norm=f"{prefix}backbone.norm_f.weight",
        head=f"{prefix}lm_head.weight",
        layers=f"{prefix}backbone.layers",
        block=(("norm", "mixer"),),
        stored_prefix=prefix,
    )


class NemotronH(Family):
    name = "Nemotron-H"
    model_types: ClassVar[tuple[str, ...]] = ("nemotron_h",)
    names = hybrid_names("")
    reference_class, config_class = "NemotronHForCausalLM", "NemotronHConfig"
    random_configs = {"tiny-nemotron-h": TINY | {"hybrid_override_pattern": "M-*EM-"}}
    layer_keys = {
        AttentionSpec: ATTENTION_KEYS,
        MlpSpec: {"width": "intermediate_size"},
        MambaSpec: {
            "heads": "mamba_num_heads",
            "head_dim": "mamba_head_dim",
            "groups": "n_groups",
            "state_dim": "ssm_state_size",
        },
        MoeSpec: {
            "experts": "n_routed_experts",
            "top_k": "num_experts_per_tok",
            "width": "moe_intermediate_size",
            "shared_width": "moe_shared_expert_intermediate_size",
            "scale": "routed_scaling_factor",
        },
    }
    norm_eps_key = "layer_norm_epsilon"
    key_aliases = {
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
        "num_local_experts": "n_routed_experts",
        "layer_types": "layers_block_type",
    }
    optional_tensors = r"mtp\..*"

    def __init__(self, source_config: Mapping[str, Any]) -> None:
        super().__init__(source_config)
        self.text.setdefault(self.norm_eps_key, _MAMBA_SETTINGS[self.norm_eps_key])

    @property
    def mtp_forbids_cp(self) -> bool:
        return bool(self.text.get("num_nextn_predict_layers"))

    def read_layers(self) -> Sequence[LayerSpec]:
        require_settings(self.text, _LAYER_SETTINGS)
        kinds = self.text.get("layers_block_type")
        pattern = [_SYMBOLS[kind] for kind in kinds] if kinds else self.setting("hybrid_override_pattern")
        return [self._layer_of(symbol) for symbol in pattern]

    def layer_order(self, layers: Sequence[LayerSpec]) -> Config:
        has_wide_state = any(isinstance(it, MambaSpec) and it.state_dim > 16 for it in layers)
        pattern = "".join(layer.symbol for layer in layers)
        return {"hybrid_override_pattern": pattern, "chunk_size": 128 if has_wide_state else 32}

    def portable_config(self) -> Config:
        return _without_remote_code(super().portable_config())

    def load_reference(self, folder: Path | None, dtype: torch.dtype, **options: Any) -> Any:
        model = super().load_reference(
            folder, dtype, config=deepcopy(self.config), use_kernels=False, **options
        )
        for module in model.modules():
            # transformers floors Mamba's time step at time_step_min, which is only an initialisation
            # range. The checkpoint's own config, Megatron and vLLM all leave it free.
            if hasattr(module, "time_step_limit"):
                module.time_step_limit = (0.0, math.inf)
        return model

    def native_renames(self) -> Renames:
        return (
            (r"^(language_model\.)?model\.", r"\1backbone."),
            (r"\.experts\.(up_proj|down_proj)$", rf".experts.{EXPERT}.\1.weight"),
        )

    def bridge_tensors(self, stored_keys: set[str]) -> list[HubTensor]:
        return self.language.hub_tensors()

    def _layer_of(self, symbol: str) -> LayerSpec:
        match symbol:
            case AttentionSpec.symbol:
                return self.layer(AttentionSpec)
            case MlpSpec.symbol:
                return self.layer(MlpSpec, activation="squared_relu")
            case MambaSpec.symbol:
                require_settings(self.text, _MAMBA_SETTINGS)
                return self.layer(MambaSpec)
            case MoeSpec.symbol:
                require_settings(self.text, _MOE_SETTINGS)
                if not self.setting("moe_shared_expert_intermediate_size"):
                    raise ValueError("the shared expert has no width")
                return self.layer(MoeSpec, activation="squared_relu", scores="sigmoid")
        raise ValueError(f"{symbol!r} is no kind of layer")


def _without_remote_code(config: Mapping[str, Any]) -> Config:
    return {
        key: _without_remote_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != "auto_map"
    }
