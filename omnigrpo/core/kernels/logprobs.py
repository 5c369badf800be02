"""The output layer and log-softmax in one, a chunk of tokens at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

CHUNK_LOGITS = 2**24


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    temperature: float = 1.0,
    banned: Sequence[int] = (),
    group: ProcessGroup | None = None,
) -> Tensor:
    """The fp32 logprob of each label, from hidden [N, H] and this rank's rows of the output layer [V/tp, H].

    Banned ids are left out of the normaliser. `hidden` is the same on every rank of `group`, and its
    gradient is this rank's partial sum, which the caller reduces.
    """
    first = 0 if group is None else group.rank() * len(weight)
    own_banned = [token - first for token in banned if 0 <= token - first < len(weight)]
    return _TokenLogprobs.apply(hidden, weight, labels - first, temperature, own_banned, group)


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        temperature: float,
        banned: list[int],
        group: ProcessGroup | None,
    ) -> Tensor:
        normaliser, chosen = hidden.new_zeros((2, len(hidden)), dtype=torch.float32)
        for rows in _chunks(hidden, weight):
            logits = (hidden[rows] @ weight.T).float().div_(temperature)
            columns, is_own = _own_labels(labels[rows], weight)
            chosen[rows] = (logits.gather(1, columns) * is_own)[:, 0]
            logits[:, banned] = -torch.inf
            normaliser[rows] = logits.logsumexp(dim=1)
        if group is not None and group.size() > 1 and len(hidden):
            normaliser, chosen = _across_shards(normaliser, chosen, group)
        ctx.save_for_backward(hidden, weight, labels, normaliser)
        ctx.temperature, ctx.banned = temperature, banned
        return chosen - normaliser

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, normaliser = ctx.saved_tensors
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows in _chunks(hidden, weight):
            logits = (hidden[rows] @ weight.T).float().div_(ctx.temperature)
            logits[:, ctx.banned] = -torch.inf
            columns, is_own = _own_labels(labels[rows], weight)
            slope = logits.sub_(normaliser[rows, None]).exp_().scatter_add_(1, columns, -is_own)
            slope = slope.mul_(grad[rows, None] / -ctx.temperature).to(hidden.dtype)
            grad_hidden[rows] = slope @ weight
            if grad_weight is not None:
                grad_weight += slope.T @ hidden[rows]
        return grad_hidden, grad_weight, None, None, None, None


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    size = max(1, CHUNK_LOGITS // len(weight))
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _own_labels(labels: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """A valid column for every label, and 1 where the label is really in this shard."""
    columns = labels.clamp(0, len(weight) - 1)
    return columns[:, None], (columns == labels).float()[:, None]


def _across_shards(normaliser: Tensor, chosen: Tensor, group: ProcessGroup) -> tuple[Tensor, Tensor]:
    """Two small all-reduces stand in for gathering the logits."""
    largest = normaliser.clone()
    distributed.all_reduce(largest, distributed.ReduceOp.MAX, group)
    sums = torch.stack([(normaliser - largest).exp(), chosen])
    distributed.all_reduce(sums, group=group)
    return largest + sums[0].log(), sums[1]
