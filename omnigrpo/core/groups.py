"""The unit of work: a prompt and its completions, which always travel together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Media:
    """One image, decoded and processed once."""

    key: str  # a hash of the content
    image: Image | None  # upright RGB, for engines that process images themselves
    pixels: dict[str, Tensor]  # what the family's vision tower takes
    token_count: int  # the placeholders that its features fill


@dataclass(frozen=True, eq=False)
class Prompt:
    id: str
    token_ids: tuple[int, ...]  # with one placeholder per image feature
    media: tuple[Media, ...] = ()
    text: str = ""  # after the chat template, with one placeholder per image


@dataclass(frozen=True)
class Completion:
    token_ids: tuple[int, ...]  # with the stop token, if one was sampled
    logprobs: tuple[float, ...]  # the sampler's, one per token
    finish_reason: Literal["stop", "length"]


@dataclass(frozen=True, eq=False)
class Group:
    prompt: Prompt
    completions: tuple[Completion, ...]
    policy_version: int = 0  # the training steps behind the weights that sampled it
