"""Chooses the text that the supervised warm-up teaches for a row: its response, or else its answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from omnigrpo.core.data.layouts.chats import is_chat, last_reply
from omnigrpo.core.data.layouts.table_columns import CHATS, REPLIES, cell, column_for, how_to_name
from omnigrpo.core.data.rows import Drop, RawRow, Reason, answer_text, attempt
from omnigrpo.core.example import Columns, Example
from omnigrpo.core.families.gpt_oss.harmony import as_graded
from omnigrpo.core.groups import Completion, Group, opens_thinking
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.data import NO_COLUMN, ColumnSettings
from omnigrpo.core.recipes.prompt import AUTOMATIC
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.rewards import RewardSettings
from omnigrpo.core.recipes.section import keyed_values
from omnigrpo.core.rewards.formats import is_formatted, right_response

if TYPE_CHECKING:
    from omnigrpo.core.families.processor import Processor

_OPEN, _CLOSE = "<think>", "</think>"


@dataclass(frozen=True)
class Target:
    text: str  # what follows the prompt, without the stop token
    from_answer: bool  # it was written from the row's answer, as the row has no response
    formatted: bool  # it earns the format reward


@dataclass(frozen=True)
class TargetFormat:
    columns: ColumnSettings
    rewards: RewardSettings
    asks_for_format: bool  # the prompt's instruction asks for `rewards.answer_format`

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        return cls(recipe.data.columns, recipe.rewards, recipe.prompt.instruction == AUTOMATIC)

    @property
    def identity(self) -> dict[str, Any]:
        """What the targets depend on beside the prepared data, for a result's key."""
        rewards = self.rewards
        boxes = {"iou": keyed_values(rewards.iou, "rewards.iou")} if "iou" in rewards.used() else {}
        asked = {"answer_format": rewards.answer_format, "think": rewards.think}
        return asked | boxes | {"asks_for_format": self.asks_for_format}

    def target(self, example: Example, opens_thinking: bool) -> Target:
        """Return a row's target, after a prompt that may have begun a think block. Raise Drop if none."""
        if (response := self.response(example)) is not None:
            text = _with_whole_think_block(as_graded(response), opens_thinking)
        else:
            answer = right_response(example, changed(self.rewards, {"think": False}))
            thinks = self.rewards.think or opens_thinking
            text = _with_whole_think_block(f"{_CLOSE}\n" * thinks + answer, opens_thinking)
        try:
            text.encode()
        except UnicodeError as error:
            raise Drop(Reason.MALFORMED, "its response is not valid Unicode") from error
        return Target(text, response is None, is_formatted(text, self.rewards, opens_thinking))

    def encode(self, example: Example, processor: Processor) -> tuple[Group, Target]:
        """Return a row's prompt with its target as the one completion. Raise Drop if that does not fit."""
        self.response(example)  # first, so that no image is decoded for a row without a target
        prompt = processor.encode(example)
        target = self.target(example, opens_thinking(prompt.text))
        token_ids = processor.encode_response(prompt, target.text)
        if processor.has_stray_controls(target.text, token_ids):
            raise Drop(Reason.MALFORMED, "its response would be read as an image or as the end of the turn")
        if (length := len(prompt.token_ids) + len(token_ids)) > processor.context:
            detail = f"{length} tokens with its prompt; model.context is {processor.context}"
            raise Drop(Reason.RESPONSE_TOO_LONG, detail)
        return Group(prompt, (Completion(token_ids, (), "stop"),)), target

    def response(self, row: Example | RawRow) -> str | None:
        """Return a row's own response, or None if its answer stands in. Raise Drop if neither is usable."""
        if (named := self.columns.response) and named != NO_COLUMN:
            if not column_for("response", row.columns, self.columns):
                raise Drop(Reason.NO_RESPONSE, how_to_name("response", row.columns, self.columns))
            if not (text := _text_in(cell(row.columns, named))):
                raise Drop(Reason.NO_RESPONSE, f"the column {named} is empty; check data.columns.response")
            return text
        text = "" if named else self._usual_response(row.columns)
        # A reply that is only the answer would teach the model to ignore the instruction.
        is_only_the_answer = text == row.answer and self.asks_for_format
        if text and not is_only_the_answer:
            return text
        if not row.answer:
            raise Drop(Reason.NO_RESPONSE, "it has no answer either; name a column in data.columns.response")
        return None

    def _usual_response(self, columns: Columns) -> str:
        chats = (cell(columns, name) for name in (self.columns.question, *CHATS) if name)
        cells = [next(filter(is_chat, chats), None), *map(columns.get, REPLIES)]
        return next(filter(None, map(_text_in, cells)), "")


def _text_in(value: object) -> str:
    """Return a cell's text or its chat's last reply, or "" if it has none."""
    text = attempt(answer_text, last_reply(value) if is_chat(value) else value)
    return "" if isinstance(text, Drop) else text


def _with_whole_think_block(response: str, opens_thinking: bool) -> str:
    """Open and close the think block once between them, whichever tags the prompt and the response have."""
    thought, closed, _ = response.partition(_CLOSE)
    if not opens_thinking:
        return _OPEN + response if closed and _OPEN not in thought else response
    if response.startswith(_OPEN):
        return response.removeprefix(_OPEN).lstrip()
    return response if closed else f"{_CLOSE}\n{response}"
