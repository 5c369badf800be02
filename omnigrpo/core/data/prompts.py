"""Makes a row's turns under the recipe's `prompt`. Preparation, `preview`, `grade` and `ask` all use this."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from jinja2 import StrictUndefined, Template, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from omnigrpo.core.data.layouts.choices import OPTION_COLUMN
from omnigrpo.core.data.layouts.table_columns import USUAL_NAMES, how_to_name
from omnigrpo.core.data.rows import Drop, RawRow, Reason
from omnigrpo.core.example import IMAGE_PLACEHOLDER, Turn, column_name
from omnigrpo.core.recipes.data import ColumnSettings
from omnigrpo.core.recipes.prompt import AUTOMATIC
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.rewards.formats import instruction

QUESTION_VARIABLES = ("question", "content")  # the second is EasyR1's
_NUMBERED = re.compile(r"<image[_ ]?(\d{1,4})>")
_BETWEEN_TURNS = "\ud800"  # no valid text holds it
_JINJA = ImmutableSandboxedEnvironment(
    undefined=StrictUndefined, finalize=lambda it: "" if it is None else it
)


@dataclass(frozen=True)
class PromptFormat:
    instruction: str = ""
    system: str | None = None
    template: str | None = None

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        own = recipe.prompt.instruction or ""
        return cls(
            instruction(recipe.rewards) if own == AUTOMATIC else own,
            recipe.prompt.system,
            recipe.prompt.template,
        )

    @cached_property
    def variables(self) -> list[str]:
        return sorted(meta.find_undeclared_variables(_JINJA.parse(self.template or "")))

    def apply[T](self, row: RawRow, images: Sequence[T]) -> tuple[tuple[Turn, ...], str, list[T]]:
        """Return the turns before the question, the question, and the images in the order that they show."""
        own = [turn for turn in row.history if turn.role == "system"]
        system = [Turn("system", "\n".join(turn.text for turn in own))] if own else []
        system = system or ([Turn("system", self.system.strip())] if self.system else [])
        turns = [*(turn for turn in row.history if turn.role != "system"), Turn("user", self._question(row))]
        try:
            "".join(turn.text for turn in (*system, *turns)).encode()
        except UnicodeError as error:
            raise Drop(Reason.MALFORMED, "its text is not valid Unicode") from error
        if system and IMAGE_PLACEHOLDER in system[0].text:
            raise Drop(Reason.RESERVED_TOKEN, f"{IMAGE_PLACEHOLDER} in the system message")
        joined, ordered = place_images(_BETWEEN_TURNS.join(turn.text for turn in turns), images)
        if not (joined.replace(IMAGE_PLACEHOLDER, "").strip() or (system and images)):
            raise Drop(Reason.NO_QUESTION)
        *texts, question = joined.split(_BETWEEN_TURNS)
        history = (*system, *(Turn(turn.role, text) for turn, text in zip(turns, texts, strict=False)))
        return history, f"{question}\n{self.instruction}" if self.instruction else question, ordered

    @cached_property
    def _template(self) -> Template:
        return _JINJA.from_string(self.template or "")

    def _question(self, row: RawRow) -> str:
        if not self.template:
            if row.question is None:
                raise Drop(Reason.NO_QUESTION, how_to_name("question", row.columns, ColumnSettings()))
            return "\n".join([row.question, *row.options])
        values = {name: row.columns[name] for name in self.variables if name in row.columns}
        if row.question is not None:
            shows_options = any(_holds_options(column_name(name)) for name in values)
            question = "\n".join([row.question, *(() if shows_options else row.options)])
            values = {"content": question} | values | {"question": question}
        try:
            return self._template.render(values).strip()
        except Exception as error:  # a template's expressions can raise anything
            there_are = ", ".join(row.columns) or "none"
            raise Drop(
                Reason.TEMPLATE, f"prompt.template: {error}; the row's columns are: {there_are}"
            ) from error


def _holds_options(column: str) -> bool:
    return column in USUAL_NAMES["options"] or bool(OPTION_COLUMN.fullmatch(column))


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
    return IMAGE_PLACEHOLDER * len(unplaced) + question, [images[index] for index in unplaced + order]
