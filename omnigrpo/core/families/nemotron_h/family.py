"""Nemotron-H's config, tensor names and capabilities. Omni's language model is one of these."""

import math
from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import NemotronHConfig

from omnigrpo.core.families.family import Capabilities, Family, require_settings
from omnigrpo.core.hub.folder import WEIGHTS_KEY
from omnigrpo.core.hub.renames import EXPERT, Renames
from omnigrpo.core.hub.tensors import HubTensor
from omnigrpo.core.layers.language_names import LanguageNames, language_tensors
from omnigrpo.core.layers.spec import MAMBA, MOE, LanguageShape, MambaShape, MoeShape
from omnigrpo.core.recipes.model import ModelSettings

_LAYER_SETTINGS = {"mlp_hidden_act": "relu2", "attention_bias": False, "mlp_bias": False}
_MAMBA_SETTINGS = {
    "mamba_hidden_act": "silu",
    "conv_kernel": 4,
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
        sublayers=(("norm", "mixer"),),
        stored_prefix=prefix,
    )


def _without_file_names(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without the keys that point to the source's remote code or weight index, which stay behind."""
    return {
        key: _without_file_names(value) if isinstance(value, dict) else deepcopy(value)
        for key, value in config.items()
        if key not in ("auto_map", WEIGHTS_KEY)
    }


class NemotronH(Family):
    name = "Nemotron-H"
    names = hybrid_names("")
    optional_tensors = r"mtp\..*"

    @cached_property
    def config(self) -> Any:
        return self._parsed_by(NemotronHConfig)

    @cached_property
    def language(self) -> LanguageShape:
        text = self.config.get_text_config()
        pattern = text.hybrid_override_pattern
        require_settings(text, _LAYER_SETTINGS)
        return LanguageShape(
            pattern=pattern,
            hidden=text.hidden_size,
            vocab=text.vocab_size,
            heads=text.num_attention_heads,
            kv_heads=text.num_key_value_heads,
            head_dim=text.head_dim,
            mlp_width=text.intermediate_size,
            gated_mlp=False,
            norm_eps=text.layer_norm_epsilon,
            tied_head=text.tie_word_embeddings,
            mamba=_mamba_shape(text) if MAMBA in pattern else None,
            moe=_moe_shape(text) if MOE in pattern else None,
            mtp_layers=text.num_nextn_predict_layers,
        )

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(context_parallel=not self.language.mtp_layers)

    def portable_config(self) -> dict[str, Any]:
        return _without_file_names(self.source_config)

    def load_reference(self, folder: Path | None, dtype: torch.dtype, **options: Any) -> Any:
        model = self._reference_class().from_pretrained(
            folder, config=deepcopy(self.config), dtype=dtype, use_kernels=False, **options
        )
        for module in model.modules():
            # transformers floors Mamba's time step at time_step_min, which is only an initialisation
            # range. The checkpoint's own config, Megatron and vLLM all leave it free.
            if hasattr(module, "time_step_limit"):
                module.time_step_limit = (0.0, math.inf)
        return model

    def engine_options(self, settings: ModelSettings) -> dict[str, Any]:
        # The default is the model's dtype for some architecture labels, and a bf16 state drifts.
        return {"mamba_ssm_cache_dtype": "float32", "enable_prefix_caching": False}

    def native_renames(self) -> Renames:
        return (
            (r"^(language_model\.)?model\.", r"\1backbone."),
            (r"\.experts\.(up_proj|down_proj)$", rf".experts.{EXPERT}.\1.weight"),
        )

    def bridge_tensors(self, stored_keys: set[str]) -> list[HubTensor]:
        return language_tensors(self.language, self.names)

    def _parsed_by(self, config_class: Any) -> Any:
        # transformers writes infinity as {"__float__": "Infinity"}, and undoes that only in reading a file.
        return config_class.from_dict(config_class._decode_special_floats(self.portable_config()))

    def _reference_class(self) -> Any:
        from transformers import NemotronHForCausalLM

        return NemotronHForCausalLM


def _mamba_shape(text: Any) -> MambaShape:
    require_settings(text, _MAMBA_SETTINGS)
    return MambaShape(text.mamba_num_heads, text.mamba_head_dim, text.n_groups, text.ssm_state_size)


def _moe_shape(text: Any) -> MoeShape:
    require_settings(text, _MOE_SETTINGS)
    return MoeShape(
        experts=text.n_routed_experts,
        top_k=text.num_experts_per_tok,
        width=text.moe_intermediate_size,
        shared_width=text.moe_shared_expert_intermediate_size,
        scale=text.routed_scaling_factor,
    )
