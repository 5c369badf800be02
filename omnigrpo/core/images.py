"""The one way from an image file to pixels, so that trainer, rollout and evaluation see the same."""

import hashlib
import io
import warnings

import numpy as np
from PIL import Image, ImageOps

# Pillow knows many more, some by running other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def decode_image(data: bytes) -> Image.Image:
    """Upright 8-bit RGB, on white where the file is transparent. An animation gives its first frame."""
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


def pixel_count(data: bytes) -> int:
    """From the header alone."""
    width, height = _open(data).size
    return width * height


def content_key(image: Image.Image) -> str:
    """A hash of the pixels: the same picture has the same key, whichever way it was saved."""
    digest = hashlib.sha256(f"{image.width}x{image.height}".encode())
    digest.update(image.tobytes())
    return digest.hexdigest()[:32]


def _open(data: bytes) -> Image.Image:
    # Preparation applies the recipe's own limit on pixels.
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(io.BytesIO(data), formats=FORMATS)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    levels = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = (1 if levels.max() <= 1 else 255) if image.mode == "F" else 65535
    grey = Image.fromarray(np.rint(levels.clip(0, white) * (255 / white)).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]).convert("L"))
    return grey
