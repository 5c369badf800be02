"""The types for a prepared row, as training, evaluation and rewards receive it."""

from dataclasses import dataclass

IMAGE_PLACEHOLDER = "<image>"


@dataclass(frozen=True)
class ImageFile:
    key: str  # a hash of the content
    data: bytes  # encoded; `images.decode_image` is the one way to its pixels


@dataclass(frozen=True)
class Example:
    id: str
    question: str  # the whole user turn, with one IMAGE_PLACEHOLDER per image, in order
    answer: str
    images: tuple[ImageFile, ...] = ()
    question_type: str = ""
