"""Our own exchange: a copy of each token for each of its experts, by all-to-all. It runs anywhere."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup
from torch.nn.functional import embedding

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
