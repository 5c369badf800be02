"""From a question as the data has it to the user turn that the model sees."""

import re
from collections.abc import Sequence

from omnigrpo.core.data.rows import Drop, Reason
from omnigrpo.core.example import IMAGE_PLACEHOLDER

_NUMBERED = re.compile(r"<image[_ ]?(\d{1,4})>")


def place_images[T](question: str, images: Sequence[T]) -> tuple[str, list[T]]:
    """The question with exactly one plain placeholder per image, and the images in that order.

    Plain placeholders take the images in turn. `<image_2>` takes the second, wherever it stands; named
    again, it becomes the words "image 2". Images that the text does not place go first.
    """
    plain = question.count(IMAGE_PLACEHOLDER)
    numbers = [int(number) for number in _NUMBERED.findall(question)]
    first = 0 if 0 in numbers else 1
    if plain not in (0, len(images)) or any(number - first >= len(images) for number in numbers):
        raise Drop(Reason.PLACEHOLDERS, f"{plain + len(set(numbers))} placeholders, {len(images)} images")
    order = list(range(plain))

    def place(match: re.Match[str]) -> str:
        if (index := int(match[1]) - first) in order:
            return f"image {index + 1}"
        order.append(index)
        return IMAGE_PLACEHOLDER

    question = _NUMBERED.sub(place, question)
    unplaced = [index for index in range(len(images)) if index not in order]
    if not question.replace(IMAGE_PLACEHOLDER, "").strip():
        raise Drop(Reason.NO_QUESTION)
    return IMAGE_PLACEHOLDER * len(unplaced) + question, [images[index] for index in unplaced + order]
