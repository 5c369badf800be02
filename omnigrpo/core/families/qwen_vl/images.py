"""Qwen sees an image at its own aspect ratio, resized to whole tokens within a range of pixels."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from einops import rearrange
from PIL.Image import Image
from torch import Tensor
from transformers import Qwen2VLImageProcessor

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import as_parts
from omnigrpo.core.images import from_normalised
from omnigrpo.core.recipes.rewards import Resizing

_IMAGE = "<|image_pad|>"
_THINNEST = 200  # the ratio of an image's sides beyond which the processor refuses it


class GridImages:
    template_preamble = ""
    reserved_tokens: tuple[str, ...] = (
        _IMAGE,
        "<|vision_start|>",
        "<|vision_end|>",
        "<|video_pad|>",
        "<|vision_pad|>",
    )
    message_content = staticmethod(as_parts)

    def __init__(self, folder: Path, image_token_id: int, resizing: Resizing) -> None:
        self.image_token_id, self._resizing = image_token_id, resizing
        least, most = resizing.min_pixels, resizing.max_pixels
        # The older keys override `size`, where a file has them.
        self.settings: dict[str, Any] = {"min_pixels": least, "max_pixels": most}
        self.settings["size"] = {"shortest_edge": least, "longest_edge": most}
        self._processor = Qwen2VLImageProcessor.from_pretrained(folder, **self.settings)

    def placeholder(self, width: int, height: int) -> str:
        if max(width, height) > _THINNEST * min(width, height):
            raise UserError(f"A {width}x{height} image is too thin for this model. Pad or crop it.")
        columns, rows = (side // self._resizing.multiple for side in self._resizing.of(width, height))
        return _IMAGE * (rows * columns)

    def is_resized_by_vllm(self, width: int, height: int, context: int) -> bool:
        return False

    def pixels(self, image: Image) -> dict[str, Tensor]:
        return dict(self._processor([image], return_tensors="pt"))

    def pictures(self, pixels: Mapping[str, Tensor]) -> list[Image]:
        settings, rows = self._processor, int(pixels["image_grid_thw"][0, 1])
        merge, side = settings.merge_size, settings.patch_size
        sizes = {"h": rows // merge, "a": merge, "b": merge, "c": 3, "p": side, "q": side}
        frames = rearrange(pixels["pixel_values"], "(h w a b) (c t p q) -> t c (h a p) (w b q)", **sizes)
        return from_normalised(frames[:1].float().numpy(), settings.image_mean, settings.image_std)
