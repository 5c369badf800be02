"""Deepstack: further features of an image are added at its tokens after each of the first blocks.

A recomputed layer cannot send a gradient to anything but its input. So those features are added outside
autograd, and their gradients wait until the backward pass reaches the embedding, and go back from there.
"""

from typing import Any

import torch
from torch import Tensor, nn

from omnigrpo.core.layers.language import LanguageSpec


class Deepstack:
    """One row's further features, for the tokens that this rank holds."""

    def __init__(self, places: Tensor) -> None:
        self.places = places
        self.features: list[Tensor] = []
        self.gradients: dict[int, Tensor] = {}

    def take(self, features: Tensor, hidden: int) -> Tensor:
        """Keep all of [tokens, 1, levels x hidden] but the first level, and return that."""
        return _Take.apply(features, self, hidden)


def add_deepstack_hooks(layers: nn.ModuleList, language: LanguageSpec) -> None:
    def add(layer: Any, _args: Any, kwargs: dict[str, Any], output: tuple[Tensor, None]) -> Any:
        if (stack := kwargs["packed_seq_params"].deepstack) is None:
            return output
        return _Add.apply(output[0], stack, language.deepstack_layers.index(layer.layer_number - 1)), None

    for layer in layers:
        if layer.layer_number - 1 in language.deepstack_layers:  # type: ignore[operator]
            layer.register_forward_hook(add, with_kwargs=True)


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, stack: Deepstack, hidden: int) -> Tensor:
        first, *stack.features = features.detach().split(hidden, dim=-1)
        ctx.stack = stack
        return first.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        waiting = (ctx.stack.gradients.pop(level) for level in range(len(ctx.stack.features)))
        return torch.cat([gradient, *waiting], dim=-1), None, None


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, stack: Deepstack, level: int) -> Tensor:
        ctx.stack, ctx.level = stack, level
        return hidden.index_add(0, stack.places, stack.features[level])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ctx.stack.gradients[ctx.level] = gradient.index_select(0, ctx.stack.places)
        return gradient, None, None
