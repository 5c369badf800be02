"""The output layer and log-softmax in one, a chunk of tokens at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from omnigrpo.core.kernels.dispatch import is_fast
from omnigrpo.core.kernels.gradients import add_product, gradient_sum
from omnigrpo.core.kernels.segments import index_tensor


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
    own_banned = index_tensor(
        [token - first for token in banned if 0 <= token - first < len(weight)], hidden.device
    )
    softmax = fast_softmax() if is_fast(hidden) else plain_softmax()
    return _TokenLogprobs.apply(hidden, weight, labels - first, temperature, own_banned, group, softmax)


@dataclass(frozen=True)
class Softmax:
    """What differs between the twins."""

    chunk_logits: int
    normalisers: Callable[[Tensor, float], Tensor]
    slopes: Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]

    def chunks(self, hidden: Tensor, weight: Tensor) -> Iterator[slice]:
        size = max(1, self.chunk_logits // len(weight))
        return (slice(start, start + size) for start in range(0, len(hidden), size))


def plain_softmax() -> Softmax:
    return Softmax(2**24, _normalisers, _slopes)


def fast_softmax() -> Softmax:
    from omnigrpo.core.kernels.cuda.softmax import fast_normalisers, fast_slopes

    return Softmax(2**29, fast_normalisers, fast_slopes)


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        temperature: float,
        banned: Tensor,
        group: ProcessGroup | None,
        softmax: Softmax,
    ) -> Tensor:
        normalisers, chosen = hidden.new_zeros((2, len(hidden)), dtype=torch.float32)
        columns, is_own = _own_labels(labels, len(weight))
        for rows in softmax.chunks(hidden, weight):
            logits = hidden[rows] @ weight.T
            chosen[rows] = logits.gather(1, columns[rows, None])[:, 0]
            normalisers[rows] = softmax.normalisers(logits.index_fill_(1, banned, -torch.inf), temperature)
            del logits
        chosen = chosen * is_own / temperature
        if group is not None and group.size() > 1 and len(hidden):
            normalisers, chosen = _across_shards(normalisers, chosen, group)
        ctx.save_for_backward(hidden, labels, banned, normalisers)
        ctx.weight, ctx.temperature, ctx.softmax = weight, temperature, softmax
        return chosen - normalisers

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, labels, banned, normalisers = ctx.saved_tensors
        grad, grad_hidden = grad.contiguous(), torch.empty_like(hidden)
        total, grad_weight = gradient_sum(ctx.weight) if ctx.needs_input_grad[1] else (None, None)
        for rows in ctx.softmax.chunks(hidden, ctx.weight):
            logits = (hidden[rows] @ ctx.weight.T).index_fill_(1, banned, -torch.inf)
            logits = ctx.softmax.slopes(logits, labels[rows], normalisers[rows], grad[rows], ctx.temperature)
            grad_hidden[rows] = logits @ ctx.weight
            if total is not None:
                add_product(total, logits.T, hidden[rows])
            del logits
        return grad_hidden, grad_weight, None, None, None, None, None


def _normalisers(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).logsumexp(dim=1)


def _slopes(logits: Tensor, labels: Tensor, normalisers: Tensor, grad: Tensor, temperature: float) -> Tensor:
    """The gradient of the logits, which it may overwrite."""
    columns, is_own = _own_labels(labels, logits.shape[1])
    probs = logits.float().div_(temperature).sub_(normalisers[:, None]).exp_()
    probs.scatter_add_(1, columns[:, None], -is_own[:, None])
    return probs.mul_(grad[:, None] / -temperature).to(logits.dtype)


def _own_labels(labels: Tensor, shard_size: int) -> tuple[Tensor, Tensor]:
    """A valid column for every label, and 1 where the label is really in this shard."""
    columns = labels.clamp(0, shard_size - 1)
    return columns, (columns == labels).float()


def _across_shards(normalisers: Tensor, chosen: Tensor, group: ProcessGroup) -> tuple[Tensor, Tensor]:
    """Two small all-reduces stand in for gathering the logits."""
    largest = normalisers.clone()
    distributed.all_reduce(largest, distributed.ReduceOp.MAX, group)
    sums = torch.stack([(normalisers - largest).exp(), chosen])
    distributed.all_reduce(sums, group=group)
    return largest + sums[0].log(), sums[1]
