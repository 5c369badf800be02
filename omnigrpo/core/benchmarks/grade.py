"""Times grading one step's responses, all different: with a reward that waits, and with `math`."""

import os
import time
from typing import Any

from pydantic import PositiveInt

from omnigrpo.core.example import Example, ImageFile
from omnigrpo.core.recipes.rewards import RewardSettings
from omnigrpo.core.rewards.grader import Grader, Responses

_WAIT_S = 0.05
_GROUP_SIZE = 16


def waits(response: str, example: Example) -> float:
    time.sleep(_WAIT_S)
    return 1.0


def run(
    responses: PositiveInt = 8192, math_responses: PositiveInt = 2048, image_kib: PositiveInt = 200
) -> dict[str, Any]:
    """Measure the first batch, which includes starting the workers. Each row carries an image's bytes."""
    waiting, _ = _timed(f"{__name__}:waits", _groups(responses, image_kib))
    cores, by_cores, groups = sorted(os.sched_getaffinity(0)), {}, _groups(math_responses, image_kib)
    try:
        for count in sorted({len(cores), *(2**power for power in range(len(cores).bit_length()))}):
            os.sched_setaffinity(0, cores[:count])
            by_cores[count], right = _timed("math", groups)
    finally:
        os.sched_setaffinity(0, cores)
    return {
        "waiting_s": waiting,
        "math_s_by_cores": by_cores,
        "math_speedup": by_cores[1] / by_cores[len(cores)],
        "math_right": right,
    }


def _groups(responses: int, image_kib: int) -> list[Responses]:
    """Make groups in which every answer needs sympy, and exactly one is right."""
    return [
        Responses(
            [rf"\boxed{{\sqrt{{{4 * (row + 2) + wrong}}}}}" for wrong in range(_GROUP_SIZE)],
            Example(str(row), "?", rf"2\sqrt{{{row + 2}}}", (ImageFile("", os.urandom(image_kib * 1024)),)),
        )
        for row in range(responses // _GROUP_SIZE)
    ]


def _timed(reward: str, groups: list[Responses]) -> tuple[float, int]:
    with Grader(RewardSettings(weights={reward: 1}), False) as grader:
        grader.grade([r"\boxed{\sqrt{2}}"], Example("warm-up", "?", r"\sqrt{3}"))  # imports sympy
        start = time.perf_counter()
        grades = [grade for group in grader.grade_groups(groups) for grade in group]
        seconds = time.perf_counter() - start
    if failed := next((grade for grade in grades if grade.failed), None):
        raise RuntimeError(f"A reward failed, so its time means nothing: {failed.failure}")
    return seconds, sum(grade.correct for grade in grades)
