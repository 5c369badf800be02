"""Builds Megatron's HybridModel from a language model's spec."""

from pkgutil import resolve_name
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.transformer import ModuleSpec, TransformerConfig

from omnigrpo.core.errors import UserError
from omnigrpo.core.layers.coverage import precision_problems, quantised_layers
from omnigrpo.core.layers.language import LanguageSpec
from omnigrpo.core.layers.module import LayerPart, LigerNorm, Norm
from omnigrpo.core.layers.moe.dispatchers import dispatcher_config
from omnigrpo.core.model.deepstack import add_deepstack_hooks
from omnigrpo.core.precision.choice import choose_arithmetic
from omnigrpo.core.recipes.train import TrainSettings


def build_language_model(language: LanguageSpec, settings: TrainSettings, dtype: torch.dtype) -> Any:
    """Return this rank's part of the model, with weights that are not yet set."""
    if problems := precision_problems(language, settings):
        raise UserError(f"{'; '.join(problems)}. Change train.precision.")
    arithmetic, stages = choose_arithmetic(settings), settings.parallel.pp
    symbols = ("".join(it.symbol for it in language.stage_layers(stage, stages)) for stage in range(stages))
    model = HybridModel(
        _transformer_config(language, settings, dtype),
        _stack_spec(language, LigerNorm if settings.liger.rms_norm else Norm),
        vocab_size=language.vocab,
        max_sequence_length=settings.row_tokens,
        hybrid_layer_pattern="|".join(symbols),
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=language.tied_head,
    )
    for layer in model.decoder.layers:
        index = layer.layer_number - 1
        for part in (module for module in layer.modules() if isinstance(module, LayerPart)):
            part.spec = language.layers[index]
            part.arithmetic = arithmetic if index in quantised_layers(language) else None
        if layer.spec.has_experts:
            layer.moe_index = language.moe_layers.index(index)
    add_deepstack_hooks(model.decoder.layers, language)
    return model


def _stack_spec(language: LanguageSpec, norm: type) -> Any:
    layers: dict[str, Any] = {}
    for spec in language.kinds:
        module = resolve_name(spec.module)
        own = ModuleSpec(module, submodules=module.megatron_submodules(spec, norm))
        assert layers.get(module.stack_field, own).module is module, f"two kinds take {module.stack_field}"
        layers[module.stack_field] = own
    return ModuleSpec(HybridStack, submodules=HybridStackSubmodules(**layers, final_norm=norm))


def _layer_config(language: LanguageSpec, tp: int) -> dict[str, Any]:
    """Merge the layers' fields. Megatron has one config for all layers, so they must agree."""
    merged: dict[str, Any] = {}
    for name, value in (item for layer in language.kinds for item in layer.megatron_config().items()):
        if merged.setdefault(name, value) != value:
            raise ValueError(f"The model's layers disagree on Megatron's {name}")
    # Megatron asks for heads even where no layer has any.
    return {"num_attention_heads": tp} | merged


def _transformer_config(language: LanguageSpec, settings: TrainSettings, dtype: torch.dtype) -> Any:
    parallel = settings.parallel
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return TransformerConfig(
        num_layers=len(language.layers),
        hidden_size=language.hidden,
        normalization="RMSNorm",
        layernorm_epsilon=language.norm_eps,
        layernorm_zero_centered_gamma=language.zero_centred_norms,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        is_hybrid_model=True,
        cuda_graph_modules=[],
        perform_initialization=False,
        gradient_accumulation_fusion=True,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        # Megatron then adds gradients up and divides by nothing; the loss carries its own normaliser.
        calculate_per_token_loss=True,
        tensor_model_parallel_size=parallel.tp,
        sequence_parallel=parallel.tp > 1,
        pipeline_model_parallel_size=parallel.pp,
        variable_seq_lengths=True,
        batch_p2p_comm=torch.cuda.is_available(),
        context_parallel_size=parallel.cp,
        linear_cp_layout="contiguous",
        attention_cp_layout="contiguous",
        expert_model_parallel_size=parallel.ep,
        expert_tensor_parallel_size=1,
        **dispatcher_config(settings),
        **_layer_config(language, parallel.tp),
        **(recompute if settings.recompute else {}),
    )
