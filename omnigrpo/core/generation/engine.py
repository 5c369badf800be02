"""The seam between the GRPO loop or an evaluation, and whatever samples for it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from omnigrpo.core.groups import Group, Prompt

if TYPE_CHECKING:
    from torch import Tensor

type NamedTensors = Iterable[tuple[str, Tensor]]
type LogprobMode = Literal["raw", "processed"]


class RefitError(RuntimeError):
    """The engine does not hold the weights that it was sent."""


@dataclass(frozen=True)
class Sampling:
    samples: int  # completions per prompt
    max_new_tokens: int  # capped again by the context that a prompt leaves
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    ignore_stop: bool = False  # benchmarks fix their lengths with this


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    seed: int


class Engine(Protocol):
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Group]:
        """One group per request, in order. Fails if the engine saw other ids than the prompt's."""

    def refit(self, tensors: NamedTensors, version: int) -> None:
        """Take new weights under their hub names. Tensors left out keep their values."""

    def sleep(self) -> None:
        """Give device memory back to a colocated trainer."""

    def wake(self) -> None:
        """Take back the memory that a refit needs. Generating takes the rest."""
