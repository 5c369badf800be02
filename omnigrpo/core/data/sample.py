"""Reads the first few rows of a source as preparation would, for `plan` and `preview`."""

import itertools
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from omnigrpo.core.data.ingest import check_row
from omnigrpo.core.data.layouts.detect import DataLayout
from omnigrpo.core.data.prepared import as_json, read_columns
from omnigrpo.core.data.prompts import PromptFormat
from omnigrpo.core.data.rows import EXPECTED_REASONS, TRAIN, Drop, RawRow, attempt
from omnigrpo.core.data.shards import inspect_image
from omnigrpo.core.data.source import Remote, open_source
from omnigrpo.core.example import Example, ImageFile
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.data import DataSettings
from omnigrpo.core.recipes.recipe import Recipe

_MOST_DROPS = 200  # after which the search for sound rows ends


@dataclass
class Sample:
    examples: list[Example] = field(default_factory=list)
    drops: list[tuple[str, Drop]] = field(default_factory=list)  # the faulty rows among them, by id
    notes: list[str] = field(default_factory=list)
    passed_over: Drop | None = None  # why the first row that lacked what was required was not taken

    def drop_lines(self) -> list[str]:
        """Describe the first row that was dropped for each reason."""
        first = {drop.reason: (row_id, drop) for row_id, drop in reversed(self.drops)}
        return [
            f"{row_id}: {drop.reason}{drop.detail and f' ({drop.detail})'}" for row_id, drop in first.values()
        ]


def first_rows(
    source: str,
    recipe: Recipe,
    count: int,
    remote: Remote | None = None,
    require: Callable[[RawRow], object] = lambda row: None,
) -> Sample:
    """Return the first `count` sound rows for which `require` raises no Drop."""
    settings = changed(recipe.data, {"synthetic.images": min(count, recipe.data.synthetic.images)})
    with tempfile.TemporaryDirectory() as scratch:
        layout = open_source(source, settings, remote, Path(scratch))
        sample, prompt_format = Sample(notes=list(layout.notes)), PromptFormat.of(recipe)
        parts = sorted(layout.parts, key=lambda part: not part.split.startswith(TRAIN))
        for row_id, row in itertools.chain.from_iterable(part.read() for part in parts):
            if not isinstance(row, Drop) and isinstance(lack := attempt(require, row), Drop):
                sample.passed_over = sample.passed_over or lack
                continue
            found = (
                row
                if isinstance(row, Drop)
                else attempt(_example, row_id, row, layout, recipe, prompt_format)
            )
            if isinstance(found, Example):
                sample.examples.append(found)
            elif found.reason not in EXPECTED_REASONS:
                sample.drops.append((row_id, found))
            sample.notes += (
                [] if isinstance(row, Drop) else [it for it in row.notes if it not in sample.notes]
            )
            if len(sample.examples) >= count or len(sample.drops) >= _MOST_DROPS:
                break
    return sample


def count_training_rows(settings: DataSettings, seconds: float) -> int | None:
    """Count about how many rows of a local source are for training, or return None if that takes too long."""
    deadline, splits = time.monotonic() + seconds, Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        for part in open_source(settings.source, settings, None, Path(scratch)).parts:
            for _, row in part.read():
                if time.monotonic() > deadline:
                    return None
                if not isinstance(row, Drop):
                    splits[row.split or part.split or TRAIN] += 1
    if TRAIN in splits and len(splits) > 1:
        return splits[TRAIN]
    return round(splits.total() * (1 if settings.held_out else 1 - settings.held_out_share))


def _example(
    row_id: str, raw: RawRow, layout: DataLayout, recipe: Recipe, prompt_format: PromptFormat
) -> Example:
    row, sources = check_row(raw, layout, recipe, prompt_format)
    inspected = (inspect_image(source, recipe.data.limits) for source in sources)
    return as_example(row_id, row, tuple(ImageFile(it["key"], it["data"]) for it in inspected))


def as_example(row_id: str, row: RawRow, images: tuple[ImageFile, ...]) -> Example:
    """Return a row that has its whole prompt as a reward would get it from prepared data."""
    columns = read_columns(as_json(row.columns))
    return Example(
        row_id, row.question or "", row.answer, images, row.question_type, row.history, row.answers, columns
    )
