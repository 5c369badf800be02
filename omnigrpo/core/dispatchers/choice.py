"""`train.dispatcher`, as a MoE layer is built and as it runs."""

from typing import Any

from torch import Tensor

from omnigrpo.core.dispatchers.alltoall import through_alltoall
from omnigrpo.core.dispatchers.flex import flex_config, through_flex
from omnigrpo.core.recipes.train import TrainSettings


def dispatcher_config(settings: TrainSettings) -> dict[str, Any]:
    """Fields for Megatron's TransformerConfig. With ep 1 no token travels, so nothing need be installed."""
    if settings.dispatcher == "alltoall" or settings.parallel.ep == 1:
        return {"moe_token_dispatcher_type": "alltoall"}
    return flex_config(settings.dispatcher)


def through_experts(layer: Any, x: Tensor, chosen: Tensor, probs: Tensor) -> Tensor:
    """The weighted sum of each token's experts, on whichever ranks the MoELayer `layer` has them."""
    if layer.ep_group.size() == 1:
        return layer.experts(x, chosen, probs)
    if layer.config.moe_token_dispatcher_type == "flex":
        return through_flex(x, chosen, probs, layer.experts, layer.token_dispatcher)
    return through_alltoall(x, chosen, probs, layer.experts, layer.num_local_experts, layer.ep_group)
