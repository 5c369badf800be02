"""SmolVLM sees an image as one square tile, or as a grid of them and an overview."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL.Image import Image
from torch import Tensor
from transformers import Idefics3Processor

from omnigrpo.core.example import IMAGE_PLACEHOLDER
from omnigrpo.core.images import from_normalised


class TiledImages:
    template_preamble = ""

    def __init__(self, folder: Path, split: bool) -> None:
        self.settings: dict[str, Any] = {"do_image_splitting": split}
        self._processor = Idefics3Processor.from_pretrained(folder, **self.settings)
        self.image_token_id: int = self._processor.image_token_id
        self.reserved_tokens: tuple[str, ...] = (
            self._processor.image_token,
            self._processor.fake_image_token,
            self._processor.global_image_tag,
        )

    def message_content(self, question: str) -> Any:
        content: list[dict[str, str]] = []
        for text in question.split(IMAGE_PLACEHOLDER):
            content += [{"type": "image"}, {"type": "text", "text": text}]
        return [part for part in content[1:] if part.get("text") != ""]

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
