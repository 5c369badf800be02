"""Samples groups and grades them, in the same way for training and for evaluation."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from omnigrpo.core.example import Example
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.groups import Group
from omnigrpo.core.rewards.grader import Grade, Grader
from omnigrpo.core.rollouts.engine import Engine, Request, Sampling
from omnigrpo.core.tracking import PhaseTimer


@dataclass(frozen=True)
class GradedGroup:
    example: Example
    group: Group
    responses: list[str]  # the completions, decoded
    grades: list[Grade]

    @property
    def rewards(self) -> list[float]:
        return [grade.reward for grade in self.grades]


def sample_and_grade(
    engine: Engine,
    processor: Processor,
    grader: Grader,
    examples: Sequence[Example],
    requests: Sequence[Request],
    sampling: Sampling,
    timer: PhaseTimer | None = None,
) -> list[GradedGroup]:
    """Return a graded group for each example, sampled for the request at the same index."""

    def grade(example: Example, group: Group) -> GradedGroup:
        responses = [processor.decode(completion.token_ids) for completion in group.completions]
        return GradedGroup(example, group, responses, grader.grade(responses, example))

    timer = timer or PhaseTimer()
    with timer("generate"):
        groups = engine.generate(requests, sampling)
    with timer("reward"), ThreadPoolExecutor() as threads:
        return list(threads.map(grade, examples, groups))
