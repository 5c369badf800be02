"""Omni sees an image at its own aspect ratio, as a grid of patches."""

import re
from collections.abc import Mapping
from typing import Any

from einops import rearrange
from PIL.Image import Image
from torch import Tensor
from transformers.models.nemotron_h_omni.image_processing_nemotron_h_omni import (
    NemotronH_Omni_Reasoning_V3ImageProcessor,
    get_patch_grid_size,
)

from omnigrpo.core.errors import UserError
from omnigrpo.core.example import IMAGE_PLACEHOLDER
from omnigrpo.core.images import from_normalised

MERGE = 2  # each MERGE x MERGE block of patches becomes one token
_VLLM_RESERVE = 4  # tokens of the context that vLLM keeps from an image, whatever text the prompt has
_IMAGES_ON_OWN_LINES = """\
{#- Each image goes on a line of its own, as in training. -#}
{%- set joined = namespace(messages=[], lines=[]) -%}
{%- for message in messages -%}
  {%- if message.content and message.content is not string
        and not message.content | rejectattr('type', 'in', ['image', 'image_url', 'text']) | list -%}
    {%- set joined.lines = [] -%}
    {%- for part in message.content -%}
      {%- set joined.lines = joined.lines + [part.text | trim if part.type == 'text' else '<image>'] -%}
    {%- endfor -%}
    {%- set content = joined.lines | select | join('\\n') -%}
    {%- set joined.messages = joined.messages + [dict(message, content=content)] -%}
  {%- else -%}
    {%- set joined.messages = joined.messages + [message] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = joined.messages %}
"""


class DynamicImages:
    template_preamble = _IMAGES_ON_OWN_LINES
    reserved_tokens: tuple[str, ...] = (
        "<image>",
        "<img>",
        "</img>",
        "<so_embedding>",
        "<so_start>",
        "<so_end>",
    )

    def __init__(self, config: Any) -> None:
        self.image_token_id: int = config.image_token_id
        # From config.json, where vLLM takes them too, and not from the processor's own file.
        limits = config.vision_config.args
        self.settings: dict[str, Any] = {
            "patch_size": config.patch_size,
            "image_mean": list(config.norm_mean),
            "image_std": list(config.norm_std),
            "min_num_patches": limits["min_num_patches"],
            "max_num_patches": limits["max_num_patches"],
        }
        self._processor = NemotronH_Omni_Reasoning_V3ImageProcessor(**self.settings)

    def message_content(self, question: str) -> Any:
        """Put each image on a line of its own, as NeMo-RL's recipes for this model do."""
        parts = (part.strip() for part in re.split(f"({IMAGE_PLACEHOLDER})", question))
        return "\n".join(filter(None, parts))

    def placeholder(self, width: int, height: int) -> str:
        rows, columns = self._grid(width, height, most := self._processor.max_num_patches)
        if not 0 < rows * columns <= most:
            raise UserError(f"A {width}x{height} image is too thin for this model. Pad or crop it.")
        return f"<img>{'<image>' * (rows * columns // MERGE**2)}</img>"

    def is_resized_by_vllm(self, width: int, height: int, context: int) -> bool:
        least, most = self._processor.min_num_patches, self._processor.max_num_patches
        budget = max(min((context - _VLLM_RESERVE) * MERGE**2, most), least)
        return self._grid(width, height, budget) != self._grid(width, height, most)

    def pixels(self, image: Image) -> dict[str, Tensor]:
        return dict(self._processor([image], return_tensors="pt"))

    def pictures(self, pixels: Mapping[str, Tensor]) -> list[Image]:
        rows, side = int(pixels["image_grid_hw"][0, 0]), self.settings["patch_size"]
        whole = rearrange(pixels["pixel_values"], "(h w) (c p q) -> 1 c (h p) (w q)", h=rows, p=side, q=side)
        return from_normalised(whole.float().numpy(), self.settings["image_mean"], self.settings["image_std"])

    def _grid(self, width: int, height: int, most_patches: int) -> tuple[int, int]:
        settings = self._processor
        try:
            return get_patch_grid_size(
                height, width, settings.patch_size, MERGE, settings.min_num_patches, most_patches
            )
        except ZeroDivisionError:
            return 0, 0
