"""The output layer and log-softmax in one, a chunk of tokens at a time.

The logits are not kept, so whatever the gradients need of them is taken while a chunk exists. For the hidden
states that is exact. The weight's gradient also needs the loss's slope at each logprob: the caller may
predict it, and the backward pass then makes the logits again only where the prediction was wrong.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import ProcessGroup

from omnigrpo.core.kernels.dispatch import is_fast
from omnigrpo.core.kernels.gradients import add_product, gradient_sum
from omnigrpo.core.kernels.segments import index_tensor, to_device
from omnigrpo.core.kernels.sizes import CHUNK_LOGITS

type PredictGrad = Callable[[slice, Tensor], Tensor]  # from some tokens and their logprobs


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    temperature: float = 1.0,
    banned: Sequence[int] = (),
    group: ProcessGroup | None = None,
    predict_grad: PredictGrad | None = None,
) -> Tensor:
    """The fp32 logprob of each label, from hidden [N, H] and this rank's rows of the output layer [V/tp, H].

    Banned ids are left out of the normaliser. `hidden` is the same on every rank of `group`, and its
    gradient is this rank's partial sum, which the caller reduces. With `predict_grad`, a backward pass
    must follow.
    """
    first = 0 if group is None else group.rank() * len(weight)
    own_banned = [token - first for token in banned if 0 <= token - first < len(weight)]
    softmax = fast_softmax() if is_fast(hidden) else plain_softmax()
    head = _Head(weight, index_tensor(own_banned, hidden.device), temperature, group, softmax)
    if torch.is_grad_enabled():
        return _TokenLogprobs.apply(hidden, weight, labels - first, head, predict_grad)
    logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
    for rows in softmax.chunks(hidden, weight):
        logprobs[rows] = head.score(hidden[rows], labels[rows] - first)[0]
    return logprobs


@dataclass(frozen=True)
class Softmax:
    """What differs between the twins."""

    chunk_logits: int
    normalisers: Callable[[Tensor, float], Tensor]
    slopes: Callable[[Tensor, Tensor, Tensor, float], Tensor]

    def chunks(self, hidden: Tensor, weight: Tensor) -> list[slice]:
        count = -(-len(hidden) // max(1, self.chunk_logits // len(weight)))
        return [slice(len(hidden) * i // count, len(hidden) * (i + 1) // count) for i in range(count)]


def plain_softmax() -> Softmax:
    return Softmax(2**24, _normalisers, _slopes)


def fast_softmax() -> Softmax:
    from omnigrpo.core.kernels.cuda.softmax import fast_normalisers, fast_slopes

    return Softmax(CHUNK_LOGITS, fast_normalisers, fast_slopes)


@dataclass(frozen=True)
class _Head:
    weight: Tensor
    banned: Tensor
    temperature: float
    group: ProcessGroup | None
    softmax: Softmax

    def score(self, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One chunk's logprobs, logits and normalisers."""
        logits = hidden @ self.weight.T
        columns, is_own = _own_labels(labels, len(self.weight))
        chosen = (logits.gather(1, columns) * is_own)[:, 0] / self.temperature
        normalisers = self.softmax.normalisers(self.ban(logits), self.temperature)
        if self.group is not None and self.group.size() > 1:
            normalisers, chosen = _across_shards(normalisers, chosen, self.group)
        return chosen - normalisers, logits, normalisers

    def ban(self, logits: Tensor) -> Tensor:
        return logits.index_fill_(1, self.banned, -torch.inf)

    def slopes(self, logits: Tensor, labels: Tensor, normalisers: Tensor) -> Tensor:
        return self.softmax.slopes(logits, labels, normalisers, self.temperature)


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, head: _Head, predict: PredictGrad | None
    ) -> Tensor:
        logprobs, normalisers, predicted = (
            hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(3)
        )
        hidden_slopes = torch.empty_like(hidden)
        ctx.total, ctx.grad_weight = gradient_sum(weight) if weight.requires_grad else (None, None)
        for rows in head.softmax.chunks(hidden, weight):
            logprobs[rows], logits, normalisers[rows] = head.score(hidden[rows], labels[rows])
            slopes = head.slopes(logits, labels[rows], normalisers[rows])
            hidden_slopes[rows] = slopes @ weight
            if predict and weight.requires_grad:
                predicted[rows] = predict(rows, logprobs[rows])
                add_product(ctx.total, slopes.T, _scaled(hidden[rows], predicted[rows]))
            del logits, slopes
        ctx.save_for_backward(hidden, labels, normalisers, predicted, hidden_slopes)
        ctx.head = head
        return logprobs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, labels, normalisers, predicted, hidden_slopes = ctx.saved_tensors
        head, total, owed = ctx.head, ctx.total, grad - predicted

        def correct(wrong: Tensor) -> None:
            for rows in (wrong[chunk] for chunk in head.softmax.chunks(wrong, head.weight)):
                slopes = head.slopes(head.ban(hidden[rows] @ head.weight.T), labels[rows], normalisers[rows])
                add_product(total, slopes.T, _scaled(hidden[rows], owed[rows]))
                del slopes

        if ctx.grad_weight is not None:
            correct(owed.nonzero()[:, 0])
        elif total is not None:
            _after_backward(correct, owed)
        return _scaled(hidden_slopes, grad), ctx.grad_weight, None, None, None


def _after_backward(correct: Callable[[Tensor], None], owed: Tensor) -> None:
    """Call `correct` once the backward pass is queued. Reading `owed` now would leave the GPU idle."""
    on_host = owed.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream().record_event() if owed.is_cuda else None

    @torch.no_grad()
    def finish() -> None:
        if arrived is not None:
            arrived.synchronize()
        if len(wrong := on_host.nonzero()[:, 0]):
            correct(to_device(wrong, owed.device))

    torch.autograd.Variable._execution_engine.queue_callback(finish)


def _scaled(rows: Tensor, factors: Tensor) -> Tensor:
    return torch.mul(rows, factors[:, None], out=torch.empty_like(rows))


def _normalisers(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).logsumexp(dim=1)


def _slopes(logits: Tensor, labels: Tensor, normalisers: Tensor, temperature: float) -> Tensor:
    """Each logprob's slope along its logits, which it may overwrite."""
    columns, is_own = _own_labels(labels, logits.shape[1])
    probs = logits.float().div_(temperature).sub_(normalisers[:, None]).exp_()
    return probs.scatter_add_(1, columns, -is_own).div_(-temperature).to(logits.dtype)


def _own_labels(labels: Tensor, shard_size: int) -> tuple[Tensor, Tensor]:
    """A valid column for every label, and 1 where the label is really in this shard."""
    columns = labels.clamp(0, shard_size - 1)
    return columns[:, None], (columns == labels).float()[:, None]


def _across_shards(normalisers: Tensor, chosen: Tensor, group: ProcessGroup) -> tuple[Tensor, Tensor]:
    """Two small all-reduces stand in for gathering the logits."""
    largest = normalisers.clone()
    distributed.all_reduce(largest, distributed.ReduceOp.MAX, group)
    sums = torch.stack([(normalisers - largest).exp(), chosen])
    distributed.all_reduce(sums, group=group)
    return largest + sums[0].log(), sums[1]
