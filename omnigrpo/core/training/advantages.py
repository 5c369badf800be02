"""How much better each completion did than its group."""

import statistics
from collections.abc import Sequence

from omnigrpo.core.recipes.train import LossSettings

_STD_FLOOR = 1e-6
_ROUNDING = 1e-9  # weighted rewards that should be equal differ by less


def rewards_differ(rewards: Sequence[float]) -> bool:
    return max(rewards) - min(rewards) > _ROUNDING


def advantages(rewards: Sequence[float], settings: LossSettings) -> list[float]:
    if not rewards_differ(rewards):
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    # A reward less the mean of the n - 1 others is n / (n - 1) times the reward less the mean of all.
    scale = len(rewards) / (len(rewards) - 1) if settings.baseline == "leave_one_out" else 1.0
    if settings.scale_by_std:
        # Of the whole group, under either baseline: the deviation of the others is zero, or only
        # rounding, for a lone outlier, whose advantage would then be thousands.
        scale /= statistics.stdev(rewards) + _STD_FLOOR
    return [(reward - mean) * scale for reward in rewards]
