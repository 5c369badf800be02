"""Megatron's flex dispatcher, on DeepEP or HybridEP, between our router and our experts."""

from typing import Any

import torch
from megatron.core.transformer.moe import fused_a2a
from torch import Tensor

from omnigrpo.core.dispatchers.alltoall import OwnExperts
from omnigrpo.core.errors import UserError


def flex_config(backend: str) -> dict[str, Any]:
    """The fields of Megatron's TransformerConfig that make each MoE layer build this dispatcher."""
    if not (fused_a2a.HAVE_DEEP_EP if backend == "deepep" else fused_a2a.HAVE_HYBRIDEP):
        needed = "Buffer" if backend == "deepep" else "HybridEPBuffer"
        raise UserError(
            f"train.dispatcher is {backend}, but deep_ep.{needed} cannot be imported here. "
            "Use an image that was built with DeepEP (docs/hardware.md), or set train.dispatcher=alltoall."
        )
    return {
        "moe_token_dispatcher_type": "flex",
        "moe_flex_dispatcher_backend": backend,
        # Packed rows differ in length between ranks, and HybridEP takes only equal ones.
        "moe_hybridep_pad_uneven_dispatch_inputs": backend == "hybridep",
    }


def through_flex(x: Tensor, chosen: Tensor, probs: Tensor, experts: OwnExperts, dispatcher: Any) -> Tensor:
    """The dispatcher's six steps, in the order of Megatron's own MoELayer."""
    # Both backends take a mask over all experts. Only later builds of HybridEP take indices.
    wide = probs.new_zeros((len(x), dispatcher.config.num_moe_experts))
    mask = torch.zeros_like(wide, dtype=torch.bool).scatter(1, chosen, True)
    leaving = dispatcher.dispatch_preprocess(x.contiguous(), mask, wide.scatter(1, chosen, probs))
    copies, counts, weights = dispatcher.dispatch_postprocess(*dispatcher.token_dispatch(*leaving))
    # The copies arrive sorted by expert.
    own_choices = torch.repeat_interleave(counts.to(x.device), output_size=len(copies))
    outputs = experts(copies, own_choices[:, None], weights[:, None])
    return dispatcher.combine_postprocess(dispatcher.token_combine(dispatcher.combine_preprocess(outputs)))
