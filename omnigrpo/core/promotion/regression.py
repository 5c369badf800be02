"""Whether a model now scores below an earlier evaluation."""

from omnigrpo.core.evaluation.compare import compare_set, same_rows
from omnigrpo.core.evaluation.result import SetResult
from omnigrpo.core.evaluation.statistics import gap_interval, share_interval
from omnigrpo.core.promotion.decision import Change


def regression(earlier: SetResult, now: SetResult, rate: float) -> str | None:
    """A loss that chance would give at most `rate` of the time, in words."""
    fall = f"from {earlier.accuracy:.1%} to {now.accuracy:.1%}"
    if same_rows(earlier, now):
        change = Change.of(compare_set(earlier, now))
        return f"{fall} on the same rows (p = {change.p_value:.2g})" if change.is_loss(rate) else None
    intervals = [
        share_interval([row.accuracy for row in it.rows], [row.image for row in it.rows], 1 - 2 * rate)
        for it in (now, earlier)
    ]
    _, highest = gap_interval(now.accuracy, intervals[0], earlier.accuracy, intervals[1])
    return f"{fall}, on rows that have changed since" if highest < 0 else None
