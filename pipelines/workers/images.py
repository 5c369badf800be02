"""Puts an image's pixels into Ray's object store once, for the engine and every rank that trains on it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import ray
import torch
from torch import Tensor

from omnigrpo.core.groups import Media
from omnigrpo.core.recipes.train import Precision, weight_precision


class StoredPixels(Mapping[str, Tensor]):
    """Travels as a reference. A rank fetches it on first use, so never if it has the image's features."""

    def __init__(self, reference: Any) -> None:
        self._reference = reference

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return ray.get(self._reference)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredPixels, (self._reference,)

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def share_image(precision: Precision, image: Media) -> Media:
    """Store the pixels, in bf16 if the tower would round them to that anyway."""
    pixels = dict(image.pixels)
    if weight_precision(precision) == "bf16":
        pixels["pixel_values"] = pixels["pixel_values"].to(torch.bfloat16)
    return replace(image, pixels=StoredPixels(ray.put(pixels)))
