"""Computes intervals and tests clustered by image, since questions on one image tend to fail together."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

CONFIDENCE = 0.95
_ROUNDING = 1e-12
_UNITS = 1000  # to which the sizes of all the changes add up

type Interval = tuple[float, float]


def share_interval(
    scores: Sequence[float], clusters: Sequence[str], confidence: float = CONFIDENCE
) -> Interval:
    """Return Wilson's interval for the mean of scores in [0, 1], at the clusters' effective sample size."""
    from scipy import stats

    mean, sizes = float(np.mean(scores)), np.array(list(Counter(clusters).values()))
    variance = _variance_of_mean(scores, clusters)
    # With no spread to learn from, assume the worst: all of an image's questions go the same way.
    worst = sizes.sum() ** 2 / (sizes**2).sum()
    size = min(mean * (1 - mean) / variance, len(scores)) if variance > 1e-18 else worst
    spread = stats.norm.ppf((1 + confidence) / 2) ** 2 / size
    half = math.sqrt(spread * mean * (1 - mean) + spread**2 / 4)
    low, high = ((mean + spread / 2 + sign * half) / (1 + spread) for sign in (-1, 1))
    return float(min(max(low, 0), mean)), float(max(min(high, 1), mean))


def mean_interval(
    scores: Sequence[float], clusters: Sequence[str], confidence: float = CONFIDENCE
) -> Interval:
    """Return Student's interval for a mean, with a cluster-robust error. Scores in [0, 1] keep it there."""
    low, high = min(0.0, *scores), max(1.0, *scores)
    half = _half_width(scores, clusters, span_of(scores), confidence)
    return max(float(np.mean(scores)) - half, low), min(float(np.mean(scores)) + half, high)


def difference_interval(differences: Sequence[float], clusters: Sequence[str], span: float = 1) -> Interval:
    """Return Student's interval for the mean of paired differences of scores that are within `span`."""
    mean, half = float(np.mean(differences)), _half_width(differences, clusters, span, CONFIDENCE)
    return max(mean - half, -span), min(mean + half, span)


def span_of(scores: Sequence[float]) -> float:
    """Return how far apart the scores are, or 1 if they are all the same."""
    return float(np.ptp(scores)) or 1.0


def standard_error(values: Sequence[float], clusters: Sequence[str]) -> float:
    return math.sqrt(_variance_of_mean(values, clusters))


def _half_width(values: Sequence[float], clusters: Sequence[str], span: float, confidence: float) -> float:
    from scipy import stats

    if (count := len(set(clusters))) < 2:
        return math.inf
    # Seeing no spread among n images does not rule out that about 1 in n differs.
    error = max(standard_error(values, clusters), span / count)
    return float(stats.t.ppf((1 + confidence) / 2, count - 1)) * error


def gap_interval(
    first: float, first_interval: Interval, second: float, second_interval: Interval
) -> Interval:
    """Return Newcombe's interval for the difference of two shares measured on different images."""
    below = math.hypot(first - first_interval[0], second_interval[1] - second)
    above = math.hypot(first_interval[1] - first, second - second_interval[0])
    return first - second - below, first - second + above


def sign_flip_p_value(changes: Sequence[int], clusters: Sequence[str]) -> float:
    """Return the exact two-sided chance of so large a total if each image's change had a random sign.

    With one question an image, this is McNemar's exact test.
    """
    from scipy import signal, stats

    totals = [int(total) for total in _cluster_sums(changes, clusters) if total]
    unit = math.gcd(*totals) or 1
    chances = np.ones(1)  # of each sum of the sizes that come out positive
    for size, count in Counter(abs(total) // unit for total in totals).items():
        term = np.zeros(size * count + 1)
        term[::size] = stats.binom.pmf(np.arange(count + 1), count, 0.5)
        chances = signal.convolve(chances, term).clip(min=0)
    lesser = min(sum(total for total in totals if total > 0), -sum(total for total in totals if total < 0))
    return float(min(2 * chances[: lesser // unit + 1].sum(), 1))


def continuous_p_value(changes: Sequence[float], clusters: Sequence[str]) -> float:
    """Return the two-sided p-value of a mean change in any score: the larger of two tests'.

    The sign-flip test is exact if the models are alike. If they only have the same mean, many small gains
    may hide a few large losses, so Student's test with Hall's correction for skew must agree.
    """
    from scipy import stats

    totals = _cluster_sums(changes, clusters)
    totals[abs(totals) < _ROUNDING] = 0
    if not (size := abs(totals).sum()):
        return 1.0
    # Rounding treats both signs alike, so the test of the rounded totals is exact too.
    units = np.rint(totals * max(_UNITS, 4 * len(totals)) / size).astype(int)
    if np.sign(units.sum()) != np.sign(totals.sum()):
        return 1.0
    flipped = sign_flip_p_value(units.tolist(), list(map(str, range(len(units)))))
    if (count := len(totals)) < 3 or (spread := totals.std(ddof=1)) < _ROUNDING:
        return flipped
    effect, skew = totals.mean() / spread, float(np.mean(((totals - totals.mean()) / spread) ** 3))
    corrected = effect + skew * effect**2 / 3 + skew**2 * effect**3 / 27 + skew / (6 * count)
    return float(min(max(flipped, 2 * stats.t.sf(np.sign(effect) * corrected * count**0.5, count - 1)), 1))


def pass_at(k: int, right: int, samples: int) -> float:
    """Return the chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def _variance_of_mean(values: Sequence[float], clusters: Sequence[str]) -> float:
    residuals = _cluster_sums(np.subtract(values, np.mean(values)).tolist(), clusters)
    count = len(residuals)
    return float(count / (count - 1) * (residuals**2).sum() / len(values) ** 2) if count > 1 else 0.0


def _cluster_sums(values: Sequence[float], clusters: Sequence[str]) -> np.ndarray:
    return np.bincount(np.unique(clusters, return_inverse=True)[1], weights=values)
