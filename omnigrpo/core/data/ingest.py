"""Reading sources into the ledger, row by row, and naming each image for decoding exactly once."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from omnigrpo.core.data.layouts.detect import Layout
from omnigrpo.core.data.prompts import place_images
from omnigrpo.core.data.row_index import Ledger
from omnigrpo.core.data.rows import TRAIN, Drop, Part, RawRow, Reason, attempt
from omnigrpo.core.data.safe_paths import StoredFile
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rewards.formats import instruction

type Image = StoredFile | bytes


@dataclass(frozen=True)
class Source:
    number: int
    given: str  # as the recipe names it
    layout: Layout
    weight: float = 0.0  # in training
    held_out_as: str = ""  # for a source that is only evaluated on

    @property
    def prefix(self) -> str:
        """Keeps its rows' ids and its own sets' names apart from those of the first source."""
        return f"{self.held_out_as or f'mix{self.number}'}-" if self.number else ""

    def parts(self) -> list[Part]:
        """A held-out source gives its split of that name, or else all but its training split."""
        parts = self.layout.parts
        if not self.held_out_as:
            return parts
        named = [part for part in parts if part.split == self.held_out_as]
        return named or [part for part in parts if part.split not in ("", TRAIN)] or parts

    def split_of(self, row: RawRow, part: Part) -> str:
        own = row.split or part.split or TRAIN
        return self.held_out_as or (TRAIN if own == TRAIN else self.prefix + own)


def take_in(source: Source, ledger: Ledger, recipe: Recipe) -> Iterator[tuple[int, Image]]:
    """Enter every row, sound or not, and yield each image that no earlier row named."""
    asked = instruction(recipe.rewards)
    for part in source.parts():
        for own_id, raw in part.read():
            row_id = (source.prefix + own_id).encode(errors="replace").decode()
            checked = raw if isinstance(raw, Drop) else attempt(_check, raw, source.layout, recipe)
            if isinstance(checked, Drop):
                ledger.add_drop(source.number, row_id, checked)
                continue
            row, images = checked
            numbered = [ledger.number_image(_name(image)) for image in images]
            row = replace(row, question=f"{row.question}\n{asked}", split=source.split_of(row, part))
            ledger.add_row(source.number, row_id, row, [number for number, _ in numbered], part.deduplicate)
            yield from ((number, image) for (number, new), image in zip(numbered, images, strict=True) if new)


def _check(row: RawRow, layout: Layout, recipe: Recipe) -> tuple[RawRow, list[Image]]:
    try:
        size = len((row.question + row.answer + row.question_type).encode())
    except UnicodeError as error:
        raise Drop(Reason.MALFORMED, "its text is not valid Unicode") from error
    if size > (kib := recipe.data.limits.row_kib) * 1024:
        raise Drop(Reason.ROW_TOO_LARGE, f"over data.limits.row_kib ({kib})")
    if len(row.images) > (most := recipe.generation.max_images):
        raise Drop(Reason.TOO_MANY_IMAGES, f"{len(row.images)}; generation.max_images is {most}")
    question, named = place_images(row.question, row.images)
    images = [image if isinstance(image, bytes) else layout.root.find_image(image) for image in named]
    return replace(row, question=question), images


def _name(image: Image) -> bytes:
    if isinstance(image, bytes):
        return hashlib.sha256(image).digest()[:16]
    return hashlib.sha256(ascii((str(image.parts[0]), image.name)).encode()).digest()[:16]
