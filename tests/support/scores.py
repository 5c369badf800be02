"""Evaluations made from tables of right and wrong."""

import functools

from omnigrpo.core.evaluation.compare import compare
from omnigrpo.core.evaluation.result import Evaluation, Response, ScoredRow, SetResult
from omnigrpo.core.promotion.decision import decide
from omnigrpo.core.recipes.release import GateSettings
from omnigrpo.core.rewards.grader import Grade

RESPONSES = {right: (Response("", 1, False, Grade(float(right), right, True)),) for right in (False, True)}


def scored(rights, per_image=1, first=0):
    return SetResult([_row(first + row, per_image, bool(right)) for row, right in enumerate(rights)])


def rewarded(rewards, per_image=1):
    """No answer is right, and the metric is the reward."""
    responses = ((Response("", 1, False, Grade(float(reward), False, True)),) for reward in rewards)
    rows = [
        ScoredRow(row, str(row), str(row // per_image), "?", "a", "", it) for row, it in enumerate(responses)
    ]
    return SetResult(rows, "reward")


@functools.cache
def _row(row, per_image, right):
    return ScoredRow(row, str(row), str(row // per_image), "?", "a", "", RESPONSES[right])


def changed(fixed, broken, rows=200, per_image=1):
    """Before and after. Half of the other rows are right both times."""
    rest = [row % 2 for row in range(rows - fixed - broken)]
    before, after = [0] * fixed + [1] * broken + rest, [1] * fixed + [0] * broken + rest
    return scored(before, per_image), scored(after, per_image)


def decided(main, settings=None, version=2, against=1, trial="", **guards):
    sets = {"val": main, **guards}
    before, after = (Evaluation({name: pair[side] for name, pair in sets.items()}) for side in (0, 1))
    return decide(compare(before, after), GateSettings(**settings or {}), version, against, trial)
