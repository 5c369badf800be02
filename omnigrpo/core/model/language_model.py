"""From a language model's shape to Megatron's HybridModel."""

from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.ssm.mamba_mixer import MambaMixer, MambaMixerSubmodules
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.transformer_layer import (
    MoETransformerLayer,
    TransformerLayer,
    TransformerLayerSubmodules,
)
from torch.nn import functional

from omnigrpo.core.kernels.activations import squared_relu
from omnigrpo.core.layers.modules import Attention, Experts, LigerNorm, Mixture, Norm, Scan
from omnigrpo.core.layers.moe.dispatchers import dispatcher_config
from omnigrpo.core.layers.quantised import quantise_layers
from omnigrpo.core.layers.spec import LanguageShape, MambaShape, MoeShape
from omnigrpo.core.recipes.train import TrainSettings


def build_language_model(shape: LanguageShape, settings: TrainSettings, dtype: torch.dtype) -> Any:
    """This rank's part of the model, with weights that are not yet set."""
    model = HybridModel(
        _transformer_config(shape, settings, dtype),
        _stack_spec(ColumnParallelLinear, RowParallelLinear, LigerNorm if settings.liger.rms_norm else Norm),
        vocab_size=shape.vocab,
        max_sequence_length=settings.row_tokens,
        hybrid_layer_pattern=_staged(shape.pattern, settings.parallel.pp),
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=shape.tied_head,
    )
    quantise_layers(model.decoder.layers, shape, settings)
    return model


def _staged(pattern: str, stages: int) -> str:
    cuts = [len(pattern) * stage // stages for stage in range(stages + 1)]
    return "|".join(pattern[cuts[stage] : cuts[stage + 1]] for stage in range(stages))


def _transformer_config(shape: LanguageShape, settings: TrainSettings, dtype: torch.dtype) -> Any:
    parallel = settings.parallel
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return TransformerConfig(
        num_layers=len(shape.pattern),
        hidden_size=shape.hidden,
        num_attention_heads=shape.heads,
        num_query_groups=shape.kv_heads,
        kv_channels=shape.head_dim,
        ffn_hidden_size=shape.mlp_width,
        gated_linear_unit=shape.gated_mlp,
        activation_func=functional.silu if shape.gated_mlp else squared_relu,
        normalization="RMSNorm",
        layernorm_epsilon=shape.norm_eps,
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
        **(_mamba_config(shape.mamba) if shape.mamba else {}),
        **(_moe_config(shape.moe) if shape.moe else {}),
        **(recompute if settings.recompute else {}),
    )


def _mamba_config(mamba: MambaShape) -> dict[str, Any]:
    return {
        "mamba_num_heads": mamba.heads,
        "mamba_head_dim": mamba.head_dim,
        "mamba_num_groups": mamba.groups,
        "mamba_state_dim": mamba.state_dim,
    }


def _moe_config(moe: MoeShape) -> dict[str, Any]:
    return {
        "num_moe_experts": moe.experts,
        "moe_router_topk": moe.top_k,
        "moe_ffn_hidden_size": moe.width,
        "moe_shared_expert_intermediate_size": moe.shared_width,
        "moe_router_topk_scaling_factor": moe.scale,
        "moe_router_score_function": "sigmoid",
        "moe_router_dtype": "fp32",
        "moe_router_enable_expert_bias": True,
        # Balancing and bias updates count tokens, and a shared prompt's tokens pass only once.
        "moe_router_load_balancing_type": "none",
        "moe_router_bias_update_rate": 0.0,
    }


def _stack_spec(column: type, row: type, norm: type) -> Any:
    """The key maps file each norm where Transformer Engine's fused layers do, as Megatron's tools expect."""
    mlp = MLPSubmodules(linear_fc1=column, linear_fc2=row)
    mamba = MambaLayerSubmodules(
        norm=norm,
        mixer=ModuleSpec(MambaMixer, submodules=MambaMixerSubmodules(column, row, Scan)),
        mamba_bda=get_bias_dropout_add,
        sharded_state_dict_keys_map={"norm.": "mixer.in_proj.layer_norm_"},
    )
    attention = TransformerLayerSubmodules(
        input_layernorm=norm,
        self_attention=ModuleSpec(
            SelfAttention,
            params={"attn_mask_type": AttnMaskType.causal},
            submodules=SelfAttentionSubmodules(linear_qkv=column, core_attention=Attention, linear_proj=row),
        ),
        self_attn_bda=get_bias_dropout_add,
        sharded_state_dict_keys_map={"input_layernorm.": "self_attention.linear_qkv.layer_norm_"},
    )
    dense = TransformerLayerSubmodules(
        pre_mlp_layernorm=norm,
        mlp=partial(MLP.as_mlp_submodule, submodules=mlp),
        mlp_bda=get_bias_dropout_add,
        sharded_state_dict_keys_map={"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"},
    )
    experts = MoESubmodules(experts=Experts, shared_experts=partial(SharedExpertMLP, submodules=mlp))
    moe = TransformerLayerSubmodules(
        pre_mlp_layernorm=norm, mlp=partial(Mixture, submodules=experts), mlp_bda=get_bias_dropout_add
    )
    layers = HybridStackSubmodules(
        mamba_layer=ModuleSpec(MambaLayer, submodules=mamba),
        attention_layer=ModuleSpec(TransformerLayer, submodules=attention),
        mlp_layer=ModuleSpec(MLPLayer, submodules=dense),
        moe_layer=ModuleSpec(MoETransformerLayer, submodules=moe),
        final_norm=norm,
    )
    return ModuleSpec(HybridStack, submodules=layers)
