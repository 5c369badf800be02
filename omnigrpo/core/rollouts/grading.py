"""Samples groups and grades them, in the same way for training and for evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass

from omnigrpo.core.example import Example
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.groups import Group, opens_thinking
from omnigrpo.core.rewards.grader import Grade, Grader, Responses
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
    for_training: bool = False,
) -> list[GradedGroup]:
    """Return a graded group for each example, sampled for the request at the same index."""
    timer = timer or PhaseTimer()
    with timer("generate"):
        groups = engine.generate(requests, sampling)
    with timer("reward"):
        texts = [[processor.decode(completion.token_ids) for completion in it.completions] for it in groups]
        # A system message can turn a model's thinking off, so each prompt is looked at.
        thinking = [opens_thinking(it.prompt.text) if it.prompt.text else None for it in groups]
        grades = grader.grade_groups(list(map(Responses, texts, examples, thinking)), for_training)
    return list(map(GradedGroup, examples, groups, texts, grades))
