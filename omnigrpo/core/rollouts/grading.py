"""Grades sampled groups, in the same way for training and for evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass

from omnigrpo.core.example import Example
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.groups import Group, opens_thinking
from omnigrpo.core.rewards.grader import Grade, Grader, Responses


@dataclass(frozen=True)
class GradedGroup:
    example: Example
    group: Group
    responses: list[str]  # the completions, decoded
    grades: list[Grade]

    @property
    def rewards(self) -> list[float]:
        return [grade.reward for grade in self.grades]


def grade_groups(
    processor: Processor,
    grader: Grader,
    examples: Sequence[Example],
    groups: Sequence[Group],
    for_training: bool = False,
) -> list[GradedGroup]:
    """Decode and grade each example's group."""
    texts = [processor.decode_all([it.token_ids for it in group.completions]) for group in groups]
    # A system message can turn a model's thinking off, so each prompt is looked at.
    thinking = [opens_thinking(it.prompt.text) if it.prompt.text else None for it in groups]
    grades = grader.grade_groups(list(map(Responses, texts, examples, thinking)), for_training)
    return list(map(GradedGroup, examples, groups, texts, grades))
