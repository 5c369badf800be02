"""Defines the unit of work: a prompt and its completions, which always travel together."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from numpy import ndarray
    from PIL.Image import Image
    from torch import Tensor

type Positions = tuple[int, ...] | tuple[tuple[int, int, int], ...]  # M-RoPE has a time, a row and a column

_REWARD_ROUNDING = 1e-9  # weighted rewards that should be equal differ by less


@dataclass(frozen=True, eq=False)
class Media:
    """One image, decoded and processed once."""

    key: str  # a hash of the content
    image: Image | None  # upright RGB, for engines that process images themselves
    pixels: Mapping[str, Tensor]  # what the family's vision tower takes
    token_count: int  # the placeholders that its features fill


@dataclass(frozen=True, eq=False)
class Prompt:
    id: str
    token_ids: tuple[int, ...]  # with one placeholder per image feature
    media: tuple[Media, ...] = ()
    text: str = ""  # after the chat template, with one placeholder per image
    positions: Positions = ()  # one per token; 0, 1, 2, ... if left out

    def __post_init__(self) -> None:
        if not self.positions:
            object.__setattr__(self, "positions", tuple(range(len(self.token_ids))))
        if (count := len(self.positions)) != len(self.token_ids):
            raise ValueError(f"Prompt {self.id} has {count} positions for {len(self.token_ids)} tokens.")

    @cached_property
    def next_position(self) -> int:
        """The position of a completion's first token."""
        return max(it if isinstance(it, int) else max(it) for it in self.positions) + 1


class PerToken(array):
    """A number for each token, in four bytes: a step can have tens of millions. It equals their tuple."""

    def __eq__(self, other: object) -> bool:
        return tuple(self) == other if isinstance(other, tuple) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))


@dataclass(frozen=True)
class Completion:
    """A response to a prompt. All but `finish_reason` and `prompt_experts` have one entry per token."""

    token_ids: Sequence[int]  # with the stop token, if one was sampled
    logprobs: Sequence[float]  # the sampler's; empty if no engine made the tokens
    finish_reason: Literal["stop", "length"]
    loss_mask: tuple[bool, ...] | None = None  # False where a token was given, not sampled; None is all True
    policy_versions: Sequence[int] | None = None  # the training steps behind the weights that sampled it
    # [tokens, MoE layers, top-k], chosen in the forward pass that predicted each token. From Ray's
    # workers it is a reference, which `numpy.asarray` fetches.
    routed_experts: ndarray | None = field(default=None, compare=False)
    # The same for all of the prompt's tokens but its last. A group's completions share one array.
    prompt_experts: ndarray | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        for name, kind in (("token_ids", "i"), ("logprobs", "f"), ("policy_versions", "i")):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, PerToken(kind, given))
        for values in (self.logprobs or None, self.loss_mask, self.policy_versions, self.routed_experts):
            if values is not None and len(values) != len(self.token_ids):
                raise ValueError(f"A completion has {len(values)} values for {len(self.token_ids)} tokens.")
        if self.loss_mask is not None and not any(self.loss_mask):
            raise ValueError("A completion's loss mask hides all of its tokens. Leave the completion out.")

    def unmasked[T](self, values: Sequence[T]) -> Sequence[T]:
        """Given one value per token, return those of the tokens that the loss mask keeps."""
        return values if self.loss_mask is None else tuple(compress(values, self.loss_mask))


@dataclass(frozen=True, eq=False)
class Group:
    prompt: Prompt
    completions: tuple[Completion, ...]


@dataclass(frozen=True)
class RewardedGroup:
    group: Group
    rewards: Sequence[float] = ()  # one per completion; supervised data has none
    carried_over: bool = False  # begun under older weights than the engine now has
    is_probe: bool = False  # only for measuring TMPE, with no rewards and no gradient


def opens_thinking(prompt_text: str) -> bool:
    """Whether the chat template has begun a think block, which the response must close."""
    return prompt_text.rstrip().endswith("<think>")


def rewards_differ(rewards: Sequence[float]) -> bool:
    return max(rewards) - min(rewards) > _REWARD_ROUNDING
