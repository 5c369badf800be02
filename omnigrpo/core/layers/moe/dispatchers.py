"""Sends tokens to the ranks that hold their experts, and back, as `train.dispatcher` says.

Our own all-to-all runs anywhere. Megatron's flex dispatcher runs on DeepEP or HybridEP."""

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.transformer.moe import fused_a2a
from torch import Tensor, distributed
from torch.distributed import ProcessGroup
from torch.nn.functional import embedding

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.train import TrainSettings

# One rank's experts. From tokens [T, H], their choices among those experts [T, K] and the choices'
# weights [T, K], to each token's weighted sum [T, H].
type OwnExperts = Callable[[Tensor, Tensor, Tensor], Tensor]


def through_alltoall(
    x: Tensor, chosen: Tensor, probs: Tensor, experts: OwnExperts, per_rank: int, group: ProcessGroup
) -> Tensor:
    sorted_choices, order = chosen.flatten().sort(stable=True)
    edges = torch.arange(group.size() * per_rank + 1, device=x.device)
    sent = torch.searchsorted(sorted_choices, edges).diff()
    received = torch.empty_like(sent)
    distributed.all_to_all_single(received, sent, group=group)
    # The layer's one wait for the device: the exchange needs its sizes on the host.
    to_each, from_each = torch.stack([sent, received]).view(2, group.size(), -1).sum(dim=2).tolist()
    copies = _Exchange.apply(embedding(order // chosen.shape[1], x), to_each, from_each, group)
    weights = _Exchange.apply(probs.flatten()[order], to_each, from_each, group)
    own_choices = torch.repeat_interleave(received, output_size=len(copies)) % per_rank
    outputs = experts(copies, own_choices[:, None], weights[:, None])
    returned: Tensor = _Exchange.apply(outputs, from_each, to_each, group)
    return returned.index_select(0, order.argsort()).unflatten(0, chosen.shape).sum(dim=1)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, to_each: list[int], from_each: list[int], group: ProcessGroup
    ) -> Tensor:
        ctx.way_back = (from_each, to_each, group)
        received = rows.new_empty((sum(from_each), *rows.shape[1:]))
        distributed.all_to_all_single(received, rows.contiguous(), from_each, to_each, group)
        return received

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(grad, *ctx.way_back), None, None, None


def flex_config(backend: str) -> dict[str, Any]:
    """The fields of Megatron's TransformerConfig that make each MoE layer build this dispatcher."""
    if not (fused_a2a.HAVE_DEEP_EP if backend == "deepep" else fused_a2a.HAVE_HYBRIDEP):
        needed = "Buffer" if backend == "deepep" else "HybridEPBuffer"
        raise UserError(
            f"train.dispatcher is {backend}, but deep_ep.{needed} cannot be imported here. "
            "Use an image that was built with DeepEP (docs/clusters.md#dispatchers), "
            "or set train.dispatcher=alltoall."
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
