"""Grades a file of responses. No row is skipped, because grades are matched to rows by their order."""

import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from omnigrpo.core.data.layouts.image_cells import image_columns
from omnigrpo.core.data.layouts.table import Table
from omnigrpo.core.data.layouts.table_columns import column_for
from omnigrpo.core.data.prompts import PromptFormat
from omnigrpo.core.data.records import NoHeaderError, RawRecord, RawRecords, read_records
from omnigrpo.core.data.rows import Drop, NamedImage, Reason, attempt
from omnigrpo.core.data.safe_paths import DataFolder
from omnigrpo.core.data.sample import as_example
from omnigrpo.core.data.shards import inspect_image
from omnigrpo.core.errors import UserError
from omnigrpo.core.example import Example, ImageFile
from omnigrpo.core.families.gpt_oss.harmony import as_graded
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.rewards import RewardSettings
from omnigrpo.core.rewards.custom import custom_names, reward_snapshot
from omnigrpo.core.rewards.grader import Grade, Grader, Responses

logger = logging.getLogger(__name__)

_ROW_KIB = 4096


def grade_file(
    path: Path,
    settings: RewardSettings | None = None,
    recipe: Recipe | None = None,
    opens_thinking: bool = False,
) -> list[Grade]:
    """Grade each row of a table that has a `response` beside the columns that training's rows have."""
    recipe = recipe or Recipe(rewards=settings or RewardSettings())
    rows = list(_ResponseTable(path, recipe).rows())  # a bad row is refused before any is graded
    rewards, also = recipe.rewards, recipe.metric.reward
    with Grader(rewards, opens_thinking, reward_snapshot(rewards, also), also) as grader:
        groups = [Responses([as_graded(text)], example) for text, example in rows]
        return [grade for (grade,) in grader.grade_groups(groups)]


class _ResponseTable:
    def __init__(self, path: Path, recipe: Recipe) -> None:
        if not path.is_file():
            raise UserError(f"There is no file {path}. Give JSON Lines with `response` and `answer`.")
        self._path, self._recipe, self._format = path, recipe, PromptFormat.of(recipe)
        self._table = functools.cache(self._table_without)
        self._folder = DataFolder(path.parent, recipe.data.limits)
        self._image = functools.lru_cache(maxsize=64)(self._read_image)
        self._warn = functools.cache(functools.partial(logger.warning, "%s: %s", path.name))
        also = recipe.metric.reward
        self._needs_images = bool(custom_names(recipe.rewards, also)) or "iou" in recipe.rewards.used(also)

    def rows(self) -> Iterator[tuple[str, Example]]:
        number, path = 0, self._path
        for number, record in self._records():
            row = record if isinstance(record, Drop) else attempt(self._row, record, f"{path.name}:{number}")
            if isinstance(row, Drop):
                problem = ": ".join(filter(None, (row.reason, row.detail)))
                raise UserError(
                    f"{path}, line {number}: {problem}. Each row needs a `response` and an `answer`."
                )
            yield row
        if not number:
            raise UserError(f"{path} has no rows. Give JSON Lines with `response` and `answer`.")

    def _records(self) -> RawRecords:
        def is_header(columns: Sequence[str]) -> bool:
            data = self._recipe.data
            has_answer = "answer" in columns or column_for("answer", columns, data.columns)
            return "response" in columns and bool(has_answer or data.unanswered_rows)

        try:
            yield from read_records(self._path, max(_ROW_KIB, self._recipe.data.limits.row_kib), is_header)
        except NoHeaderError:
            raise UserError(
                f"{self._path} has no header line that names `response` and `answer`. Add one."
            ) from None

    def _table_without(self, roles: tuple[str, ...]) -> Table:
        """Return a reader that finds these roles by their usual names, as the file lacks the recipe's."""
        changes = {f"columns.{role}": None for role in roles} | {"text_only_rows": True}
        return Table(self._path.parent, self._path.name, changed(self._recipe.data, changes))

    def _row(self, record: RawRecord, row_id: str) -> tuple[str, Example]:
        response = record.get("response")
        if isinstance(response, bool | int | float):
            response = str(response)
        if not isinstance(response, str):
            raise Drop(Reason.MALFORMED, "its response is missing or not text")
        named = self._recipe.data.columns
        left_out = {"response", *(() if self._needs_images else image_columns(record, named))}
        record = {
            name: it for name, it in record.items() if name not in left_out and (it or name != "question")
        }
        lacking = (role for role, it in named if it and it != "none" and not column_for(role, record, named))
        row = self._table(tuple(lacking)).row(record)
        images = [image for it in row.images if (image := self._image(it))]
        if isinstance(prompt := attempt(self._format.apply, row, images), Drop):
            if prompt.reason == Reason.TEMPLATE:
                self._warn(f"rewards get the question without its template. {prompt.detail}")
            prompt = row.history, "\n".join([row.question or "", *row.options]), images
        history, question, images = prompt
        return response, as_example(row_id, replace(row, history=history, question=question), tuple(images))

    def _read_image(self, image: NamedImage | bytes) -> ImageFile | None:
        try:
            found = image if isinstance(image, bytes) else self._folder.find_image(image)
            inspected = inspect_image(found, self._recipe.data.limits)
        except Drop as drop:
            self._warn(f"some rows are graded without an image: {drop.reason}")
            return None
        return ImageFile(inspected["key"], inspected["data"])
