"""The smallest gain that a held-out set could show."""

import math
from collections import Counter, defaultdict

from omnigrpo.core.evaluation.compare import SetComparison

POWER = 0.8


def fewest_images(rate: float) -> int:
    """So many must change, all one way, before the exact test can pass."""
    return math.ceil(-math.log2(rate))


def smallest_detectable_gain(comparison: SetComparison, rate: float) -> float | None:
    """The true gain in accuracy that passes the test with the chance POWER. None if no possible gain would.

    The gain is taken to come on top of as much disagreement as these two models show, and to cluster by
    image as that does. This is the normal approximation of the sign-flip test, with a continuity correction.
    """
    from scipy import optimize, stats

    noise, step = _disagreement(comparison)
    needed = stats.norm.ppf(1 - rate) + stats.norm.ppf(POWER)

    def surplus(rows: float) -> float:
        return rows - step / 2 - needed * math.sqrt(noise + step * rows)

    room = comparison.n * (1 - comparison.before)
    return optimize.brentq(surplus, 0, room) / comparison.n if surplus(room) > 0 else None


def _disagreement(comparison: SetComparison) -> tuple[float, float]:
    """The variance of the changes that cancel out, and how many rows of an image change together."""
    changes: dict[str, float] = defaultdict(float)
    for before, after in comparison.pairs:
        changes[after.image] += after.accuracy - before.accuracy
    moved = sum(map(abs, changes.values()))
    if moved < 1e-9:  # nothing to learn from, so assume the worst: whole images
        sizes = Counter(after.image for _, after in comparison.pairs).values()
        return 0.0, sum(size**2 for size in sizes) / comparison.n
    step = sum(change**2 for change in changes.values()) / moved
    return step * max(moved - abs(sum(changes.values())), 0), step
