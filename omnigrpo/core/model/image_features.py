"""A row's image embeddings. The ranks that share the row each encode some of its images."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Family
from omnigrpo.core.families.vision import VisionEncoder
from omnigrpo.core.groups import Media
from omnigrpo.core.parallel import share_out

_CACHE_BYTES = 2**30


class _SumOverRanks(torch.autograd.Function):
    """Every rank gets every image's features, and an image's encoder gets every rank's gradient."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _summed(features, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _summed(gradient, ctx.group), None


def _summed(tensor: Tensor, group: Any) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class ImageFeatures:
    def __init__(self, encoder: VisionEncoder, family: Family, group: Any) -> None:
        self._encoder, self._group = encoder, group
        self._hidden = (1 + family.language.deepstack_blocks) * family.language.hidden
        self._takes_tiles = bool(family.tower and family.tower.tile_patches)
        self._frozen_outputs: OrderedDict[str, Tensor] = OrderedDict()  # on the host, oldest use first
        self._cached_bytes = 0

    def __call__(self, media: Sequence[Media]) -> Tensor:
        """[image tokens, hidden] and then deepstack's, the same on every rank of the group."""
        self._check_sizes(media)
        if self._group.size() == 1:
            return self._encode(media)
        owners = share_out([image.token_count for image in media], self._group.size())
        own = [image for image, owner in zip(media, owners, strict=True) if owner == self._group.rank()]
        encoded = iter(self._encode(own).split([image.token_count for image in own]) if own else ())
        weight = next(self._encoder.parameters())
        features = torch.cat(
            [
                next(encoded)
                if owner == self._group.rank()
                else weight.new_zeros(image.token_count, self._hidden)
                for image, owner in zip(media, owners, strict=True)
            ]
        )
        if not own and any(parameter.requires_grad for parameter in self._encoder.parameters()):
            features.requires_grad_()  # a rank with no image must still join the backward sum
        return _SumOverRanks.apply(features, self._group)

    def _encode(self, media: Sequence[Media]) -> Tensor:
        weight = next(self._encoder.tower.parameters())
        if any(parameter.requires_grad for parameter in self._encoder.tower.parameters()):
            return self._encoder.project(self._encoder.run_tower([image.pixels for image in media]))
        return self._encoder.project([output.to(weight.device) for output in self._run_frozen_tower(media)])

    def _run_frozen_tower(self, media: Sequence[Media]) -> list[Tensor]:
        cache = self._frozen_outputs
        if new := {image.key: image.pixels for image in media if image.key not in cache}:
            for key, output in zip(new, self._encoder.run_tower(list(new.values())), strict=True):
                cache[key] = output.to("cpu", copy=True)
                self._cached_bytes += output.nbytes
        outputs = [cache[image.key] for image in media]
        for image in media:
            cache.move_to_end(image.key)
        while self._cached_bytes > _CACHE_BYTES:
            self._cached_bytes -= cache.popitem(last=False)[1].nbytes
        return outputs

    def _check_sizes(self, media: Sequence[Media]) -> None:
        if not self._takes_tiles:
            return
        if len(sizes := {tuple(image.pixels["pixel_values"].shape[-2:]) for image in media}) > 1:
            raise UserError(
                f"This model's tower takes one image size, and would encode padding for {sorted(sizes)}. "
                "Make the prompts with the model's own processor."
            )
