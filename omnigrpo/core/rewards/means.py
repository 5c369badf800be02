"""Averages each reward and each of its parts, over all responses and by question type."""

import re
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from omnigrpo.core.rewards.grader import Grade

MOST_TYPES = 50  # more are rather names of rows, and would flood the tracking server


def reward_means(typed_grades: Iterable[tuple[str, Grade]]) -> dict[str, float]:
    """Return `rewards/NAME` and `rewards_by_type/TYPE/NAME`. A part counts where it was returned."""
    overall, by_type = defaultdict(list), defaultdict[str, dict[str, list[float]]](lambda: defaultdict(list))
    for kind, grade in typed_grades:
        for name, score in grade.scores.items():
            overall[name].append(score)
            if kind:
                by_type[type_key(kind)][name].append(score)
    means = {f"rewards/{name}": fmean(scores) for name, scores in overall.items()}
    for kind, by_name in by_type.items() if len(by_type) <= MOST_TYPES else ():
        means |= {f"rewards_by_type/{kind}/{name}": fmean(scores) for name, scores in by_name.items()}
    return means


def type_key(question_type: str) -> str:
    return re.sub(r"[^\w-]+", "_", question_type)
