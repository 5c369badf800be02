"""Decodes image files. Training, rollouts and evaluation all use this, so they see the same pixels."""

import hashlib
import io
import warnings
from collections.abc import Sequence

import numpy as np
from PIL import ExifTags, Image, ImageOps

from omnigrpo.core.example import ImageFile

# Pillow reads many more formats, but some of them by running other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def decode_image(data: bytes) -> Image.Image:
    """Decode to upright 8-bit RGB, with white for transparency. An animation gives its first frame."""
    image = _open(data)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    image = image.convert("RGB")
    image.info = {}  # so that no later reader applies an orientation or a transparent colour again
    return image


def png_file(image: Image.Image, key: str = "") -> ImageFile:
    image.save(encoded := io.BytesIO(), "PNG")
    return ImageFile(key, encoded.getvalue())


def from_normalised(tiles: np.ndarray, mean: Sequence[float], std: Sequence[float]) -> list[Image.Image]:
    """Turn an image processor's output, of shape [tiles, 3, height, width], back into images."""
    levels = (tiles.transpose(0, 2, 3, 1) * np.asarray(std) + np.asarray(mean)) * 255
    return [Image.fromarray(tile) for tile in np.rint(levels.clip(0, 255)).astype(np.uint8)]


def pixel_count(data: bytes) -> int:
    """Return width times height from the file's header, without decoding it."""
    width, height = _open(data).size
    return width * height


def upright_size(data: bytes) -> tuple[int, int]:
    """Return the width and height that `decode_image` gives, from the file's header."""
    image = _open(data)
    # Pillow would decode a whole PNG to look for an orientation after its pixels.
    is_turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if is_turned and image.format != "TIFF" else image.size


def content_key(image: Image.Image) -> str:
    """Hash the pixels, so that the same picture has the same key however it was saved."""
    digest = hashlib.sha256(f"{image.width}x{image.height}".encode())
    digest.update(image.tobytes())
    return digest.hexdigest()[:32]


def _open(data: bytes) -> Image.Image:
    # Preparation applies the recipe's own limit on pixels.
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(io.BytesIO(data), formats=FORMATS)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit or float grey to 8 bits. Pillow's own conversion clips at 255, giving white."""
    levels = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = (1 if levels.max() <= 1 else 255) if image.mode == "F" else 65535
    grey = Image.fromarray(np.rint(levels.clip(0, white) * (255 / white)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]).convert("L"))
    return grey
