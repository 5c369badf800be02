"""Puts an image's pixels into Ray's object store once, for the engine and every rank that trains on it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import ray
import torch
from torch import Tensor

from omnigrpo.core.groups import Media
from omnigrpo.core.recipes.train import Precision, weight_precision
from omnigrpo.pipelines.workers.stored import Stored


class StoredPixels(Stored[dict[str, Tensor]], Mapping[str, Tensor]):
    """A rank fetches them on first use, so never if it has the image's features."""

    def __getitem__(self, name: str) -> Tensor:
        return self.value[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.value)

    def __len__(self) -> int:
        return len(self.value)


def share_image(precision: Precision, image: Media) -> Media:
    """Store the pixels, in bf16 if the tower would round them to that anyway."""
    pixels = dict(image.pixels)
    if weight_precision(precision) == "bf16":
        pixels["pixel_values"] = pixels["pixel_values"].to(torch.bfloat16)
    return replace(image, pixels=StoredPixels(ray.put(pixels)))
