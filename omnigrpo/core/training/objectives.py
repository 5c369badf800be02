"""Defines what the trainer minimises: GRPO, or cross-entropy for supervised data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from statistics import fmean, stdev
from typing import Protocol

import torch
from torch import Tensor

from omnigrpo.core.groups import Completion, RewardedGroup, rewards_differ
from omnigrpo.core.kernels.segments import to_device
from omnigrpo.core.model.rows import Targets
from omnigrpo.core.recipes.train import LossSettings, TrainSettings
from omnigrpo.core.training.guards import check_agreement

_STD_FLOOR = 1e-6
_MAX_LOG_RATIO = 20.0  # keeps every exponential, and its gradient, finite
_MAX_TOKEN_KL = 10.0
_CARRIED_OVER_CAP = 2.0  # on importance weights, unless the recipe sets its own

type RowLoss = tuple[Tensor, dict[str, Tensor]]  # a sum over the row, and other sums for the metrics


@dataclass(frozen=True)
class Sample:
    """A completion with what the objective has decided about it."""

    completion: Completion
    weight: float = 1.0  # in GRPO, its advantage
    in_loss: bool = True
    carried_over: bool = False


@dataclass(frozen=True)
class Logprobs:
    current: Tensor
    old: Tensor | None = None  # before this step's first update; None during it
    reference: Tensor | None = None  # by the starting model


class Objective(Protocol):
    """A loss, as the batch builder and the trainer see it. The defaults suit a plain mean over tokens."""

    needs_old_logprobs: bool = False
    needs_reference: bool = False

    def samples(self, rewarded: RewardedGroup) -> Sequence[Sample]:
        return [Sample(completion) for completion in rewarded.group.completions]

    def has_gradient(self, sample: Sample) -> bool:
        """Say whether a sample is worth packing. One that is not still counts in the normaliser."""
        return True

    def normaliser(self, sample: Sample) -> int:
        """Return the sample's part of the count by which an update's loss is divided."""
        return len(sample.completion.unmasked(sample.completion.token_ids))

    def loss(self, logprobs: Logprobs, targets: Targets) -> RowLoss:
        """Compute a row's loss. A sum named `dropped` is taken off the update's normaliser."""

    def assumed_logprobs(self, targets: Targets) -> Tensor | None:
        """Guess a row's logprobs, so that a token's gradient can be predicted before the others are known.

        None says that it cannot be, and the backward pass then computes the logits a second time.
        """
        return torch.zeros(len(targets.labels))

    def check(self, sums: Mapping[str, float], step: int) -> None:
        """Raise if the update with these sums must not be applied."""
        return

    def metrics(self, updates: Sequence[Mapping[str, float]]) -> dict[str, float]:
        """Return a step's metrics beyond its loss, from the sums of each of its updates."""
        return {}


class CrossEntropyObjective(Objective):
    """The mean negative logprob of the completions' unmasked tokens."""

    def loss(self, logprobs: Logprobs, targets: Targets) -> RowLoss:
        return -logprobs.current.sum(), {}


class GrpoObjective(Objective):
    """PPO's clipped loss on group-relative advantages, without the completions whose TMPE is too high.

    TMPE, the token multiplicative probability error, is the mean of exp |trainer - sampler logprob|. That
    of a carried-over completion includes the policy's drift, so it is reported apart and masks nothing.
    """

    needs_old_logprobs = True

    def __init__(self, settings: TrainSettings) -> None:
        self._loss, self._mismatch, self._group_size = settings.loss, settings.mismatch, settings.group_size
        self._by_sequence = settings.loss.level == "sequence"
        self.needs_reference = bool(settings.loss.kl)

    def samples(self, rewarded: RewardedGroup) -> Sequence[Sample]:
        if rewarded.is_probe:
            return [Sample(it, 0.0, in_loss=False) for it in rewarded.group.completions]
        pairs = zip(rewarded.group.completions, advantages(rewarded.rewards, self._loss), strict=True)
        masks = self._loss.mask_truncated
        return [
            Sample(it, advantage, not (masks and it.finish_reason == "length"), rewarded.carried_over)
            for it, advantage in pairs
        ]

    def has_gradient(self, sample: Sample) -> bool:
        return sample.in_loss and bool(sample.weight or self._loss.kl)

    def normaliser(self, sample: Sample) -> int:
        return sample.in_loss * (1 if self._by_sequence else super().normaliser(sample))

    def loss(self, logprobs: Logprobs, targets: Targets) -> RowLoss:
        settings, by_sequence, current = self._loss, self._by_sequence, logprobs.current
        targets = Targets(*(to_device(getattr(targets, f.name), current.device) for f in fields(targets)))
        ids = targets.sequence_ids

        def sequence_sums(values: Tensor) -> Tensor:
            return values.new_zeros(len(targets.loss_weights)).index_add(0, ids, values)

        lengths = sequence_sums(torch.ones_like(targets.sampler_logprobs))
        old = current.detach() if logprobs.old is None else logprobs.old
        errors = _clamped((old - targets.sampler_logprobs).abs().nan_to_num(_MAX_LOG_RATIO)).exp()
        tmpe = sequence_sums(errors) / lengths
        # Drift does not explain a logprob that is not finite.
        stale = targets.carried_over & sequence_sums(targets.sampler_logprobs).isfinite()
        disagrees = tmpe > self._mismatch.limit
        mismatched = disagrees & ~stale
        mask = (targets.loss_mask & ~mismatched)[ids]

        def difference(first: Tensor, second: Tensor) -> Tensor:
            # `where`, not a product: zero times an overflow in a masked slot would be NaN.
            return _clamped(torch.where(mask, first - second, 0.0))

        weights = mask / lengths[ids] if by_sequence else mask.float()
        log_ratio = difference(current, old)
        ratio = ((sequence_sums(log_ratio) / lengths)[ids] if by_sequence else log_ratio).exp()
        losses, clipped = _clipped_loss(ratio, targets.loss_weights[ids], settings)
        gap = difference(old, targets.sampler_logprobs)
        if settings.importance_cap is None:
            gap = gap * stale[ids]
        elif by_sequence:  # over a long, stale completion the product would vanish
            gap = torch.where(stale[ids], gap, sequence_sums(gap)[ids])
        losses = losses * gap.exp().clamp(max=settings.importance_cap or _CARRIED_OVER_CAP)
        kl = torch.zeros_like(losses)
        if logprobs.reference is not None:
            kl = _kl(difference(logprobs.reference, current))
        dropped = targets.loss_mask & mismatched
        return ((losses + settings.kl * kl) * weights).sum(), {
            "kl": (kl.detach() * weights).sum(),
            "clipped": (clipped * weights).sum(),
            "dropped": (dropped if by_sequence else dropped * lengths).sum(),
            "errors": (errors * ~stale[ids]).sum(),
            "tokens": (lengths * ~stale).sum(),
            "completions": ((lengths > 0) & ~stale).sum(),
            "mismatched": mismatched.sum(),
            "worst_tmpe": torch.cat([tmpe * ~stale, tmpe.new_zeros(1)]).max(),
            "stale_errors": (errors * stale[ids]).sum(),
            "stale_tokens": (lengths * stale).sum(),
            "drifted": (disagrees & stale).sum(),
        }

    def assumed_logprobs(self, targets: Targets) -> Tensor | None:
        # At the sequence level, a token's gradient depends on every logprob of its completion.
        return None if self._by_sequence else targets.sampler_logprobs

    def check(self, sums: Mapping[str, float], step: int) -> None:
        check_agreement(sums, self._mismatch, step, self._group_size)

    def metrics(self, updates: Sequence[Mapping[str, float]]) -> dict[str, float]:
        def total(name: str) -> float:
            return sum(sums[name] for sums in updates)

        metrics = {
            "kl": fmean(sums["kl"] / sums["normaliser"] for sums in updates),
            "clipped_share": fmean(sums["clipped"] / sums["normaliser"] for sums in updates),
            "tmpe": total("errors") / total("tokens"),
            "worst_tmpe": max(sums["worst_tmpe"] for sums in updates),
            "mismatched_completions": total("mismatched"),
        }
        if tokens := total("stale_tokens"):
            metrics |= {"stale_tmpe": total("stale_errors") / tokens, "drifted_completions": total("drifted")}
        return metrics


def advantages(rewards: Sequence[float], settings: LossSettings) -> list[float]:
    """Return how much better each completion did than its group."""
    if not rewards_differ(rewards):
        return [0.0] * len(rewards)
    mean = fmean(rewards)
    # A reward less the mean of the n - 1 others is n / (n - 1) times the reward less the mean of all.
    scale = len(rewards) / (len(rewards) - 1) if settings.baseline == "leave_one_out" else 1.0
    if settings.scale_by_std:
        # Both baselines use the whole group's deviation. That of the others is zero, or only rounding,
        # for a lone outlier, whose advantage would then be thousands.
        scale /= stdev(rewards) + _STD_FLOOR
    return [(reward - mean) * scale for reward in rewards]


def _clamped(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def _clipped_loss(ratio: Tensor, advantages: Tensor, settings: LossSettings) -> tuple[Tensor, Tensor]:
    """Return PPO's pessimistic bound for each token, and whether clipping cut off its gradient."""
    gaining = ratio.clamp(max=1 + settings.clip_high)
    losing = ratio.clamp(min=1 - settings.clip_low, max=settings.dual_clip)
    bounded = torch.where(advantages > 0, gaining, losing)
    return -advantages * bounded, (bounded != ratio) & (advantages != 0)


def _kl(log_ratio: Tensor) -> Tensor:
    """Return the k3 estimate of KL(policy, reference), from log(reference / policy)."""
    # This equals 1, but its gradient accounts for the tokens having been drawn from the policy itself.
    drawn_from_policy = (log_ratio.detach() - log_ratio).exp()
    return ((log_ratio.exp() - 1 - log_ratio) * drawn_from_policy).clamp(max=_MAX_TOKEN_KL)
