"""The GRPO objective of one row, as a sum. The caller divides by the whole update's normaliser."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from omnigrpo.core.kernels.segments import to_device
from omnigrpo.core.model.rows import Targets
from omnigrpo.core.recipes.train import LossSettings

_MAX_LOG_RATIO = 20.0  # keeps every exponential, and its gradient, finite
_MAX_TOKEN_KL = 10.0


@dataclass(frozen=True)
class Logprobs:
    current: Tensor
    old: Tensor | None = None  # before this step's first update; None during it
    reference: Tensor | None = None


def row_loss(
    logprobs: Logprobs, targets: Targets, settings: LossSettings, mismatch_limit: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and figures that add up over rows (`worst_tmpe` is a maximum)."""
    targets = Targets(
        *(to_device(getattr(targets, f.name), logprobs.current.device) for f in fields(targets))
    )
    completions = _Completions(targets)
    old = logprobs.current.detach() if logprobs.old is None else logprobs.old
    errors = _clamped((old - targets.sampler_logprobs).abs().nan_to_num(_MAX_LOG_RATIO)).exp()
    tmpe = completions.mean(errors)
    mismatched = tmpe > mismatch_limit
    counted = (targets.counted & ~mismatched)[targets.owners]

    def difference(first: Tensor, second: Tensor) -> Tensor:
        # Selected, not multiplied, away: zero times an overflow in a masked slot would be NaN.
        return _clamped(torch.where(counted, first - second, 0.0))

    by_sequence = settings.level == "sequence"
    weights = counted / completions.lengths[targets.owners] if by_sequence else counted.float()
    log_ratio = difference(logprobs.current, old)
    ratio = (completions.mean(log_ratio)[targets.owners] if by_sequence else log_ratio).exp()
    losses, clipped = _clipped_objective(ratio, targets.advantages[targets.owners], settings)
    if settings.importance_cap is not None:
        gap = difference(old, targets.sampler_logprobs)
        gap = completions.sum(gap)[targets.owners] if by_sequence else gap
        losses = losses * gap.exp().clamp(max=settings.importance_cap)
    kl = torch.zeros_like(losses)
    if logprobs.reference is not None:
        kl = _kl(difference(logprobs.reference, logprobs.current))
    loss = ((losses + settings.kl * kl) * weights).sum()
    lost = targets.counted & mismatched
    return loss, {
        "loss": loss.detach(),
        "kl": (kl.detach() * weights).sum(),
        "clipped": (clipped * weights).sum(),
        "uncounted": (lost if by_sequence else lost * completions.lengths).sum(),
        "errors": errors.sum(),
        "tokens": completions.lengths.sum(),
        "completions": (completions.lengths > 0).sum(),
        "mismatched": mismatched.sum(),
        "worst_tmpe": torch.cat([tmpe, tmpe.new_zeros(1)]).max(),
    }


class _Completions:
    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self.lengths = self.sum(torch.ones_like(targets.sampler_logprobs))

    def sum(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self._targets.advantages)).index_add(0, self._targets.owners, values)

    def mean(self, values: Tensor) -> Tensor:
        return self.sum(values) / self.lengths


def _clamped(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def _clipped_objective(ratio: Tensor, advantages: Tensor, settings: LossSettings) -> tuple[Tensor, Tensor]:
    """PPO's pessimistic bound, and where it cut the gradient off."""
    gaining = ratio.clamp(max=1 + settings.clip_high)
    losing = ratio.clamp(min=1 - settings.clip_low, max=settings.dual_clip)
    bounded = torch.where(advantages > 0, gaining, losing)
    return -advantages * bounded, (bounded != ratio) & (advantages != 0)


def _kl(log_ratio: Tensor) -> Tensor:
    """The k3 estimate of KL(policy, reference), from log(reference / policy)."""
    # Worth 1, but its gradient accounts for the tokens having been drawn from the policy itself.
    drawn_from_policy = (log_ratio.detach() - log_ratio).exp()
    return ((log_ratio.exp() - 1 - log_ratio) * drawn_from_policy).clamp(max=_MAX_TOKEN_KL)
