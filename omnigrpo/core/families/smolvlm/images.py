"""SmolVLM sees an image as one square tile, or as a grid of them and an overview."""

from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from PIL.Image import Image
from torch import Tensor

from omnigrpo.core.families.family import as_parts
from omnigrpo.core.images import from_normalised


class TiledImages:
    template_preamble = ""
    message_content = staticmethod(as_parts)

    def __init__(self, processor_class: str, folder: Path, split: bool) -> None:
        self.settings: dict[str, Any] = {"do_image_splitting": split}
        self._processor = resolve_name(f"transformers:{processor_class}").from_pretrained(
            folder, **self.settings
        )
        self.image_token_id: int = self._processor.image_token_id
        self.reserved_tokens: tuple[str, ...] = (
            self._processor.image_token,
            self._processor.fake_image_token,
            "<global-img>",
        )

    def placeholder(self, width: int, height: int) -> str:
        _, rows, columns = self._processor.image_processor.get_number_of_image_patches(height, width)
        return self._processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)

    def is_resized_by_vllm(self, width: int, height: int, context: int) -> bool:
        return False

    def pixels(self, image: Image) -> dict[str, Tensor]:
        processed = self._processor.image_processor([[image]], return_tensors="pt")
        return {"pixel_values": processed["pixel_values"][0]}

    def pictures(self, pixels: Mapping[str, Tensor]) -> list[Image]:
        settings = self._processor.image_processor
        return from_normalised(
            pixels["pixel_values"].float().numpy(), settings.image_mean, settings.image_std
        )
