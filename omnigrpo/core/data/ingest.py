"""Checks each source's rows and adds them to the row index."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from omnigrpo.core.data.layouts.detect import DataLayout
from omnigrpo.core.data.prompts import PromptFormat
from omnigrpo.core.data.row_index import RowIndex
from omnigrpo.core.data.rows import TRAIN, Drop, RawRow, Reason, RowFile, attempt, row_too_large
from omnigrpo.core.data.safe_paths import StoredFile
from omnigrpo.core.recipes.recipe import Recipe

type ImageSource = StoredFile | bytes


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

    def notes(self) -> list[str]:
        read = {part.name for part in self.parts()}
        names = ", ".join(part.name for part in self.layout.parts if part.name not in read)
        return [f"Passed over {names}: the set {self.held_out_as} takes only its own split."] if names else []

    def split_of(self, row: RawRow, part: RowFile) -> str:
        own = row.split or part.split or TRAIN
        return self.held_out_as or (TRAIN if own == TRAIN else self.prefix + own)


def ingest(source: DataSource, index: RowIndex, recipe: Recipe) -> Iterator[tuple[int, ImageSource]]:
    """Add every row to the index, as kept or dropped, and yield each image the first time it is named."""
    prompt_format = PromptFormat.of(recipe)
    index.add_notes([*source.layout.notes, *source.notes()])
    for part in source.parts():
        for own_id, raw in part.read():
            row_id = (source.prefix + own_id).encode(errors="replace").decode()
            checked = (
                raw
                if isinstance(raw, Drop)
                else attempt(check_row, raw, source.layout, recipe, prompt_format)
            )
            if isinstance(checked, Drop):
                index.add_drop(source.number, row_id, checked)
                continue
            row, images = checked
            index.add_notes(row.notes)
            if source.held_out_as and row.split == TRAIN:
                index.add_notes(
                    [f"{source.given} is held out as a whole, also the rows that it marks as train."]
                )
            numbered = [index.number_image(_name(image)) for image in images]
            row = replace(row, split=source.split_of(row, part))
            index.add_row(source.number, row_id, row, [number for number, _ in numbered], part.deduplicate)
            yield from ((number, image) for (number, new), image in zip(numbered, images, strict=True) if new)


def check_row(
    row: RawRow, layout: DataLayout, recipe: Recipe, prompt_format: PromptFormat
) -> tuple[RawRow, list[ImageSource]]:
    """Return a row with its whole prompt, and its images, found and in their order. Raise Drop if faulty."""
    if len(row.images) > (most := recipe.generation.max_images):
        raise Drop(Reason.TOO_MANY_IMAGES, f"{len(row.images)}; generation.max_images is {most}")
    history, question, named = prompt_format.apply(row, row.images)
    try:
        size = len(
            "".join(
                [question, row.answer, *row.answers, row.question_type, *(it.text for it in history)]
            ).encode()
        )
    except UnicodeError as error:
        raise Drop(Reason.MALFORMED, "its text is not valid Unicode") from error
    if size > (kib := recipe.data.limits.row_kib) * 1024:
        raise row_too_large(kib)
    images = [image if isinstance(image, bytes) else layout.folder.find_image(image) for image in named]
    return replace(row, question=question, history=history), images


def _name(image: ImageSource) -> bytes:
    if isinstance(image, bytes):
        return hashlib.sha256(image).digest()[:16]
    return hashlib.sha256(ascii((str(image.parts[0]), image.name)).encode()).digest()[:16]
