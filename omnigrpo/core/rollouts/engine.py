"""Defines what training and evaluation ask of whatever samples for them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

from omnigrpo.core.errors import UserError
from omnigrpo.core.groups import Completion, Group, Prompt

type Completions = dict[int, tuple[Completion, ...]]  # by the index of their request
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


def token_limit(prompt: Prompt, sampling: Sampling, context: int) -> int:
    """Return the most tokens that a completion of this prompt may have."""
    length = len(prompt.token_ids)
    if length >= context:
        raise UserError(
            f"Prompt {prompt.id} has {length} tokens, which leaves nothing of a context of {context}. "
            "Raise model.context."
        )
    return min(sampling.max_new_tokens, context - length)


def as_groups(requests: Sequence[Request], by_rank: Iterable[Completions], version: int) -> list[Group]:
    """Join the ranks' completions into groups. Tokens that have no policy version yet are given `version`."""

    def versioned(it: Completion) -> Completion:
        return it if it.policy_versions else replace(it, policy_versions=(version,) * len(it.token_ids))

    found = {index: tuple(map(versioned, own)) for rank in by_rank for index, own in rank.items()}
    return [Group(request.prompt, found[index]) for index, request in enumerate(requests)]


class Engine[Weights](Protocol):
    """A sampler. `Weights` is what its trainer hands over: tensors, or a handle to those on its workers."""

    shares_weights: bool  # it reads the trainer's own, so a refit only tells it their version

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Group]:
        """Return one group per request, in order. Fail if the engine saw other ids than the prompt's."""

    def refit(self, tensors: Weights, version: int) -> None:
        """Take new weights under their hub names. Tensors left out keep their values."""

    def sleep(self) -> None:
        """Give device memory back to a colocated trainer."""

    def wake(self) -> None:
        """Take back the memory that a refit needs. Generating takes the rest."""
