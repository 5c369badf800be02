"""Defines what training and evaluation ask of whatever samples for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from omnigrpo.core.errors import UserError
from omnigrpo.core.groups import Completion, Group, Prompt

type Completions = dict[int, tuple[Completion, ...]]  # by the key of their request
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
    routed_experts: bool = False  # return each token's experts, for router replay


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    seed: int
    max_new_tokens: int | None = None  # in place of the sampling's


def token_limit(request: Request, sampling: Sampling, context: int) -> int:
    """Return the most tokens that a completion of this request may have."""
    prompt, length = request.prompt, len(request.prompt.token_ids)
    if length >= context:
        raise UserError(
            f"Prompt {prompt.id} has {length} tokens, which leaves nothing of a context of {context}. "
            "Raise model.context."
        )
    return min(request.max_new_tokens or sampling.max_new_tokens, context - length)


class Stream(Protocol):
    """Requests in flight on an engine. They are sampled only within `advance`, and outlive refits."""

    busy_seconds: float  # that the engine has worked on them so far

    def add(self, key: int, request: Request) -> None:
        """Queue a request. Lower keys start first."""

    def advance(self) -> dict[int, Group]:
        """Sample a few more tokens of each running sequence, and return the groups that have finished."""

    def pause(self) -> int:
        """Make the engine ready for a refit, for sleep or for another stream, until the next `advance`.

        Return the tokens that it has sampled since the last pause.
        """


class Engine[Weights](Protocol):
    """A sampler. `Weights` is what its trainer hands over: tensors, or a handle to those on its workers."""

    shares_weights: bool  # it reads the trainer's own, so a refit only tells it their version

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Group]:
        """Return one group per request, in order. Fail if the engine saw other ids than the prompt's."""

    def stream(self, sampling: Sampling) -> Stream: ...

    def refit(self, tensors: Weights, version: int) -> None:
        """Take new weights under their hub names. Tensors left out keep their values."""

    def sleep(self) -> None:
        """Give device memory back to a colocated trainer."""

    def wake(self) -> None:
        """Take back the memory that a refit needs. Generating takes the rest."""
