"""A packed row: the micro-batch that reaches every rank and pipeline stage of a replica."""

from dataclasses import dataclass

from torch import Tensor

from omnigrpo.core.groups import Media
from omnigrpo.core.kernels.segments import Segments


@dataclass(frozen=True, eq=False)
class Targets:
    """The completion tokens of a row, and what the loss needs to know of them."""

    places: Tensor  # [tokens] where in the row each is predicted, ascending
    labels: Tensor  # [tokens]
    sampler_logprobs: Tensor  # [tokens]
    owners: Tensor  # [tokens] the completion that each belongs to
    advantages: Tensor  # [completions]
    counted: Tensor  # [completions] False for one that is measured but left out of the loss


@dataclass(frozen=True, eq=False)
class Row:
    token_ids: Tensor
    positions: Tensor  # a branch counts on from its prompt
    segments: Segments
    media: tuple[Media, ...]
    image_places: Tensor  # where the features of `media` go, in order; never inside a completion
    targets: Targets
