"""Defines a packed row: the micro-batch that reaches every rank and pipeline stage of a DP replica."""

from dataclasses import dataclass

from torch import Tensor

from omnigrpo.core.groups import Media
from omnigrpo.core.kernels.segments import Segments


@dataclass(frozen=True, eq=False)
class Targets:
    """The tokens of a row that get a logprob. A token that its completion masks is not among them."""

    indices: Tensor  # [tokens] where in the row each is predicted, ascending
    labels: Tensor  # [tokens]
    sampler_logprobs: Tensor  # [tokens] NaN if no engine made the token
    sequence_ids: Tensor  # [tokens] the completion that each belongs to
    loss_weights: Tensor  # [completions] set by the objective
    loss_mask: Tensor  # [completions] False for one that is measured but left out of the loss
    carried_over: Tensor  # [completions] True for one whose sampler logprobs are of older weights


@dataclass(frozen=True, eq=False)
class Row:
    token_ids: Tensor
    positions: Tensor  # as `Rope` takes them: a prompt's own; its completions count on from its next
    segments: Segments
    media: tuple[Media, ...]
    image_indices: Tensor  # where the features of `media` go, in order; never inside a completion
    targets: Targets
    routed_experts: Tensor | None = None  # [tokens, MoE layers, top-k] to replay; -1 where none is known
