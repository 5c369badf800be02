"""Writes scores for people: accuracy as a percentage, and any other metric as a plain number."""

from omnigrpo.core.recipes.rewards import ACCURACY


def score_text(score: float, metric: str) -> str:
    return f"{score:.1%}" if metric == ACCURACY else f"{score:.3f}"


def change_text(change: float, metric: str, sign: str = "+") -> str:
    return f"{100 * change:{sign}.1f} points" if metric == ACCURACY else f"{change:{sign}.3f} in {metric}"
