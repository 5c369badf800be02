"""Describes a vision transformer and the projector after it, with no torch."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, Self

from omnigrpo.core.layers.spec import Activations, Count, require_sizes


@dataclass(frozen=True)
class TowerSpec:
    layers: int
    width: int
    heads: int
    mlp_width: int
    patch_size: int
    patches_per_token: int
    positions: Count  # rows of the position table
    least_tokens: int  # of one image
    most_tokens: int
    projector: tuple[int, ...]  # the output width of each linear layer
    prefix_tokens: Count = 0
    tile_patches: int | None = None  # attention stays within a tile; None: within an image of any size
    is_gated: bool = False  # its MLPs are SwiGLU
    frames: int = 1  # copies of a still image that the patch embedding takes
    windowed_layers: Count = 0  # these attend only within windows of `window_patches`
    window_patches: Count = 0
    projectors: int = 1  # deepstack has one more for each block that it taps

    def __post_init__(self) -> None:
        require_sizes(self)

    def batch_tokens(self, row_tokens: int) -> int:
        """Count the image tokens that fit in a row's memory. A patch takes about twice a token's."""
        return row_tokens // (2 * self.patches_per_token)

    @property
    def parameters(self) -> int:
        width = self.width
        small = (7 if self.is_gated else 9) * width + (1 + self.is_gated) * self.mlp_width  # biases and norms
        layer = width * (4 * width + self._mlp_widths) + small
        return self.layers * layer + width * (self._patch_inputs + self.positions + self.prefix_tokens)

    @property
    def projector_parameters(self) -> int:
        widths = pairwise((self.width * self.patches_per_token, *self.projector))
        return self.projectors * sum(a * b for a, b in widths)

    def adapter_parameters(self, rank: int) -> dict[Literal["tower", "projector"], int]:
        """Count LoRA's parameters. A patch embedding is left out, as in some towers it is a convolution."""
        widths = pairwise((self.width * self.patches_per_token, *self.projector))
        layer = (10 + self.is_gated) * self.width + self._mlp_widths  # with an A for each of q, k and v
        return {
            "tower": rank * self.layers * layer,
            "projector": rank * self.projectors * sum(map(sum, widths)),
        }

    def within(self, least_pixels: int | None, most_pixels: int | None) -> Self:
        """Return the tower under a recipe's limits on an image's pixels."""
        area = self.patches_per_token * self.patch_size**2
        least = max(least_pixels // area, 1) if least_pixels else self.least_tokens
        most = max(most_pixels // area, 1) if most_pixels else self.most_tokens
        return replace(self, least_tokens=min(least, most), most_tokens=most)

    def tokens_of(self, side: int, split: bool) -> int:
        """Return about how many tokens a square image becomes."""
        if self.tile_patches:
            return self.most_tokens if split else self.least_tokens
        tokens = side**2 // self.patch_size**2 // self.patches_per_token
        return min(max(tokens, self.least_tokens), self.most_tokens)

    def flops(self, image_tokens: int) -> int:
        """Return the cost of one image's forward pass, without the projector."""
        patches = image_tokens * self.patches_per_token
        tile = self.tile_patches or patches
        tokens = tile + self.prefix_tokens
        seen = self.layers * tokens - self.windowed_layers * max(tokens - self.window_patches, 0)
        layers = tokens * self.width * (self.layers * (8 * self.width + 2 * self._mlp_widths) + 4 * seen)
        return patches // tile * layers + 2 * patches * self._patch_inputs * self.width

    def activations(self, image_tokens: int, frozen: Collection[str], recompute: bool) -> Activations:
        """Return the values that training holds for one image."""
        patches = image_tokens * self.patches_per_token + self.prefix_tokens
        # A layer keeps both norms' inputs and outputs, q, k, v and their result, and the MLP's two.
        layer = patches * (8 * self.width + (2 + 2 * self.is_gated) * self.mlp_width)
        scratch = patches * (self.width + self.mlp_width)
        # The projector's norm keeps two fp32 tensors, and each linear layer its input.
        projector = (
            self.projectors
            * image_tokens
            * (5 * self.width * self.patches_per_token + 2 * sum(self.projector[:-1]))
        )
        if "tower" in frozen:
            return Activations(projector * ("projector" not in frozen), layer)
        kept = self.layers * (patches * self.width if recompute else layer) + projector
        return Activations(kept, kept + recompute * layer + scratch)

    @property
    def _patch_inputs(self) -> int:
        return 3 * self.frames * self.patch_size**2

    @property
    def _mlp_widths(self) -> int:
        return (2 + self.is_gated) * self.mlp_width
