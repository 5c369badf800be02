"""The released import path of `Example`, which rewards receive."""

from omnigrpo.core.example import IMAGE_PLACEHOLDER, Example, ImageFile

__all__ = ["IMAGE_PLACEHOLDER", "Example", "ImageFile"]
