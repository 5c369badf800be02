"""The `rewards` section: how responses are graded, and the answer format that the prompt asks for."""

import difflib
from typing import Literal, Self

from pydantic import NonNegativeFloat, model_validator

from omnigrpo.core.recipes.section import Section, convergence

type AnswerFormat = Literal["bare", "tags", "boxed"]

ANSWER_CHECKS = ("exact", "choice", "math")
BUILT_IN = ("format", *ANSWER_CHECKS)


class RewardSettings(Section):
    answer_format: AnswerFormat = convergence(
        "tags", "The format that the prompt asks for and the `format` reward checks."
    )
    think: bool = convergence(False, "Also ask for, and check, reasoning in think tags before the answer.")
    weights: dict[str, NonNegativeFloat] = convergence(
        {"format": 0.1, "math": 0.9},
        "Each reward's weight, scaled to sum to 1: `format`, `exact`, `choice`, `math` or `module:function`.",
    )
    accuracy: str | None = convergence(
        None,
        "The reward whose full score counts as correct. Unset is the built-in answer check with most weight.",
    )
    timeout_s: float = convergence(
        2.0, "The time limit of a symbolic comparison or a custom reward's call.", gt=0
    )

    @model_validator(mode="after")
    def _rewards_exist(self) -> Self:
        if not any(self.weights.values()):
            raise ValueError("weights needs at least one reward with a weight above 0")
        for name in (*self.weights, self.accuracy_reward):
            if name not in BUILT_IN and ":" not in name:
                close = difflib.get_close_matches(name, BUILT_IN, n=1)
                hint = f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(BUILT_IN)}."
                raise ValueError(f"there is no reward {name!r}; {hint} Write your own as module:function")
        return self

    @property
    def accuracy_reward(self) -> str:
        return self.accuracy or max(ANSWER_CHECKS, key=lambda name: self.weights.get(name, 0))
