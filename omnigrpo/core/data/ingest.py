"""Checks each source's rows and adds them to the row index."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from omnigrpo.core.data.layouts.detect import DataLayout
from omnigrpo.core.data.row_index import RowIndex
from omnigrpo.core.data.rows import TRAIN, Drop, RawRow, Reason, RowFile, attempt, row_too_large
from omnigrpo.core.data.safe_paths import StoredFile
from omnigrpo.core.example import IMAGE_PLACEHOLDER
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rewards.formats import instruction

type ImageSource = StoredFile | bytes

_NUMBERED = re.compile(r"<image[_ ]?(\d{1,4})>")


@dataclass(frozen=True)
class DataSource:
    number: int
    given: str  # as the recipe names it
    layout: DataLayout
    weight: float = 0.0  # its weight in the training mix
    held_out_as: str = ""  # the set's name, if the source is only evaluated on

    @property
    def prefix(self) -> str:
        """The prefix that keeps this source's row ids and set names apart from the first source's."""
        return f"{self.held_out_as or f'mix{self.number}'}-" if self.number else ""

    def parts(self) -> list[RowFile]:
        """Return the files to read. A held-out source prefers the split of its name, then all but train."""
        parts = self.layout.parts
        if not self.held_out_as:
            return parts
        named = [part for part in parts if part.split == self.held_out_as]
        return named or [part for part in parts if part.split not in ("", TRAIN)] or parts

    def split_of(self, row: RawRow, part: RowFile) -> str:
        own = row.split or part.split or TRAIN
        return self.held_out_as or (TRAIN if own == TRAIN else self.prefix + own)


def ingest(source: DataSource, index: RowIndex, recipe: Recipe) -> Iterator[tuple[int, ImageSource]]:
    """Add every row to the index, as kept or dropped, and yield each image the first time it is named."""
    asked = instruction(recipe.rewards)
    for part in source.parts():
        for own_id, raw in part.read():
            row_id = (source.prefix + own_id).encode(errors="replace").decode()
            checked = raw if isinstance(raw, Drop) else attempt(_check, raw, source.layout, recipe)
            if isinstance(checked, Drop):
                index.add_drop(source.number, row_id, checked)
                continue
            row, images = checked
            numbered = [index.number_image(_name(image)) for image in images]
            row = replace(row, question=f"{row.question}\n{asked}", split=source.split_of(row, part))
            index.add_row(source.number, row_id, row, [number for number, _ in numbered], part.deduplicate)
            yield from ((number, image) for (number, new), image in zip(numbered, images, strict=True) if new)


def place_images[T](question: str, images: Sequence[T]) -> tuple[str, list[T]]:
    """Return the question with exactly one plain placeholder per image, and the images in that order.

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


def _check(row: RawRow, layout: DataLayout, recipe: Recipe) -> tuple[RawRow, list[ImageSource]]:
    try:
        size = len((row.question + row.answer + row.question_type).encode())
    except UnicodeError as error:
        raise Drop(Reason.MALFORMED, "its text is not valid Unicode") from error
    if size > (kib := recipe.data.limits.row_kib) * 1024:
        raise row_too_large(kib)
    if len(row.images) > (most := recipe.generation.max_images):
        raise Drop(Reason.TOO_MANY_IMAGES, f"{len(row.images)}; generation.max_images is {most}")
    question, named = place_images(row.question, row.images)
    images = [image if isinstance(image, bytes) else layout.folder.find_image(image) for image in named]
    return replace(row, question=question), images


def _name(image: ImageSource) -> bytes:
    if isinstance(image, bytes):
        return hashlib.sha256(image).digest()[:16]
    return hashlib.sha256(ascii((str(image.parts[0]), image.name)).encode()).digest()[:16]
