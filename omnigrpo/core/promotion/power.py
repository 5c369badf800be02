"""The smallest gain that a held-out set could show."""

import math
from collections import Counter, defaultdict
from statistics import NormalDist

from omnigrpo.core.evaluation.compare import SetComparison

POWER = 0.8


def smallest_detectable_gain(comparison: SetComparison, rate: float) -> float | None:
    """The true gain in accuracy that passes the test with the chance POWER. None if no possible gain would.

    The gain is taken to come on top of as much disagreement as these two models show, and to cluster by
    image as that does. This is the normal approximation of the sign-flip test, with a continuity correction.
    """
    from scipy import optimize

    noise, step = _disagreement(comparison)
    needed = NormalDist().inv_cdf(1 - rate) + NormalDist().inv_cdf(POWER)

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
    squares = sum(change**2 for change in changes.values())
    # Chance alone gives a net change whose square is about `squares`. Only the rest is a real difference.
    real = math.sqrt(max(sum(changes.values()) ** 2 - squares, 0))
    return squares * (1 - real / moved), squares / moved
