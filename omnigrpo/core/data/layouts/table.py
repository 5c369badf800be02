"""Reads a table's records as rows: a user's own columns, chats, verl's rows, and the hub's CoGenT."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from omnigrpo.core.data.layouts import choices
from omnigrpo.core.data.layouts.chats import Chat, earlier_turns, read_chat, reply_text
from omnigrpo.core.data.layouts.image_cells import (
    ImagePlaces,
    image_columns,
    image_values,
    is_an_image,
    without_pixels,
)
from omnigrpo.core.data.layouts.mmpr import bare_question
from omnigrpo.core.data.layouts.table_columns import (
    CHATS,
    USUAL_NAMES,
    cell,
    column_for,
    has_role,
    how_to_name,
    reply_columns,
)
from omnigrpo.core.data.records import NoHeaderError, RawRecord, RawRecords, read_records
from omnigrpo.core.data.rows import (
    Drop,
    RawRow,
    Reason,
    RowWithId,
    accepted_answers,
    attempt,
    commonest,
    listed_in,
    question_text,
    split_named_in,
)
from omnigrpo.core.example import IMAGE_PLACEHOLDER, Columns, column_name
from omnigrpo.core.recipes.data import DataSettings
from omnigrpo.core.rewards.options import listed_options

_VERL = "reward_model"
_ROWS_FOR_A_READING = 500


def table_records(path: Path, settings: DataSettings) -> RawRecords:
    """Yield a table's records. A CSV file's header is the first line with the roles that are needed most."""

    def has(roles: tuple[str, ...], columns: list[str]) -> bool:
        return all(has_role(role, columns, settings.columns) for role in roles)

    for roles in (needs := (("question", "answer"), ("answer",), ("question",), ("image",))):
        try:
            yield from read_records(path, settings.limits.row_kib, partial(has, roles))
            return
        except NoHeaderError:
            if roles == needs[-1]:
                raise


class Table:
    def __init__(self, folder: Path, name: str, settings: DataSettings) -> None:
        self._path, self._name = folder / name, name
        self._settings, self._columns = settings, settings.columns
        self._places = ImagePlaces(folder, name)

    def rows(self) -> Iterator[RowWithId]:
        for number, record in table_records(self._path, self._settings):
            if isinstance(record, Drop):
                yield f"{self._name}:{number}", record
            else:
                own_id = "" if record.get("id") in (None, "") else f"#{record['id']}"[:100]
                yield f"{self._name}:{number}{own_id}", attempt(self.row, record)

    def row(self, record: RawRecord) -> RawRow:
        notes: list[str] = []
        chat_column, chat = self._chat(record)
        shown = image_columns(record, self._columns)
        images = tuple(
            self._places.image(it, _VERL in record) for it in self._image_values(record, shown, chat)
        )
        question = self._question(record, chat, notes)
        options = choices.row_options(record, self._columns)
        answers = self._answers(record, chat, options, notes)
        self._check_images(record, shown, bool(images), question is not None, notes)
        columns = Columns(
            record | {it: without_pixels(record[it]) for it in (*shown, chat_column) if it in record}
        )
        row = RawRow(question, commonest(answers), images, self._kind(record), self._split(record, notes))
        history = chat.history if chat else ()
        has_system = any(turn.role == "system" for turn in history)
        in_columns = earlier_turns(None if has_system else record.get("system"), record.get("history"))
        return replace(
            row,
            history=in_columns + history,
            answers=answers if answers[1:] else (),
            options=choices.option_lines(options, question or ""),
            columns=columns,
            notes=tuple(notes),
        )

    def _chat(self, record: RawRecord) -> tuple[str, Chat | None]:
        for column in filter(None, (self._columns.question, *CHATS)):
            if chat := read_chat(cell(record, column)):
                return column_name(column), chat
        return "", None

    def _question(self, record: RawRecord, chat: Chat | None, notes: list[str]) -> str | None:
        """Return the question. One in a column of its own is preferred to a chat's turn that wraps it."""
        column = column_for("question", record, self._columns)
        if self._columns.question:
            if not column:
                raise Drop(Reason.NO_QUESTION, how_to_name("question", record, self._columns))
            own = read_chat(value := cell(record, column))
            return own.question if own else question_text(value)
        if _VERL in record and isinstance(bare := cell(record, "extra_info.question"), str) and bare.strip():
            column = "extra_info.question"
        value = cell(record, column) if column else None
        if chat and not (isinstance(value, str) and value.strip() and not read_chat(value)):
            value = chat.question
        elif chat and _words(chat.question) != _words(str(value)):
            has_turns = any(turn.role != "system" for turn in chat.history)  # the column may be any of them
            if has_turns or len(listed_options(chat.question)) > len(listed_options(str(value))):
                value = chat.question
            else:
                notes.append(
                    f"The question is read from {column}, and the chat's user turn has other text, which the "
                    "model does not see. To use that, name the chat's column in data.columns.question."
                )
        if not (chat or column):
            return None
        return bare_question(value) if _VERL in record else question_text(value)

    def _answer_cell(self, record: RawRecord, chat: Chat | None) -> object:
        if _VERL in record and not self._columns.answer:
            return cell(record, f"{_VERL}.ground_truth")
        if column := column_for("answer", record, self._columns):
            value = cell(record, column)
            # Only where it cannot have been stored as a list, or says that it is one.
            may_be_a_list = self._path.suffix.lower() in (".csv", ".tsv") or column_name(column) == "answers"
            parsed = listed_in(value) if may_be_a_list else value
            is_texts = (
                isinstance(parsed, list) and parsed and all(isinstance(it, str | dict) for it in parsed)
            )
            return parsed if is_texts else value
        if not self._columns.answer:
            if chat and chat.reply is not None:
                return chat.reply
            for name in reply_columns(self._columns):
                if (reply := cell(record, name)) is not None or name in record:
                    return reply_text(reply)
        otherwise = " or set data.unanswered_rows"
        raise Drop(Reason.NO_ANSWER, how_to_name("answer", record, self._columns, otherwise))

    def _answers(
        self, record: RawRecord, chat: Chat | None, options: list[str], notes: list[str]
    ) -> tuple[str, ...]:
        try:
            value = self._answer_cell(record, chat)
            if not options or (number := choices.whole_number(value)) is None:
                return accepted_answers(value)
        except Drop:
            if not self._settings.unanswered_rows:
                raise
            return ("",)
        if self._settings.numbered_answers == "auto":
            notes.append(
                f"The numbers that answer {self._name} are read as {choices.READINGS[self._reading]}. "
                "If that is wrong, set data.numbered_answers."
            )
        is_value = self._reading == "values"
        return (
            accepted_answers(value) if is_value else choices.indexed_answers(number, options, self._reading)
        )

    @cached_property
    def _reading(self) -> str:
        """Whether numbers are indexes. One row cannot tell, so the table's first rows decide together."""

        def answered(record: RawRecord) -> tuple[object, list[str]]:
            answer = self._answer_cell(record, self._chat(record)[1])
            return answer, choices.row_options(record, self._columns)

        if self._settings.numbered_answers != "auto":
            return self._settings.numbered_answers
        records = (it for _, it in table_records(self._path, self._settings) if not isinstance(it, Drop))
        found = (it for it in map(partial(attempt, answered), records) if not isinstance(it, Drop))
        numbered = (it for it in found if it[1] and choices.whole_number(it[0]) is not None)
        return choices.reading_of_numbers(itertools.islice(numbered, _ROWS_FOR_A_READING))

    @staticmethod
    def _image_values(record: RawRecord, columns: list[str], chat: Chat | None) -> list[object]:
        values, parts = image_values(record, columns), chat.images if chat else ()
        if len(values) == len(parts) or all(part is None for part in parts):
            return values  # where both name the images, the column has their bytes
        if len(values) != parts.count(None):
            raise Drop(Reason.PLACEHOLDERS, f"{len(parts)} image parts, and {len(values)} images in a column")
        return [values.pop(0) if part is None else part for part in parts]

    def _check_images(
        self, record: RawRecord, shown: list[str], has_images: bool, has_question: bool, notes: list[str]
    ) -> None:
        if any(listed_in(record.get(name)) for name in ("videos", "audios")):
            raise Drop(Reason.MALFORMED, "it has video or sound, which are not supported")
        unshown = [it for it in record if it not in shown and is_an_image(record[it])]
        if not (has_images or self._settings.text_only_rows or (_VERL in record and not unshown)):
            if not shown:
                also = "" if has_question else ", and the question's in data.columns.question"
                raise Drop(
                    Reason.NO_IMAGE,
                    how_to_name(
                        "image", record, self._columns, f" or set data.text_only_rows for text alone{also}"
                    ),
                )
            raise Drop(Reason.NO_IMAGE, "set data.text_only_rows to keep such rows")
        notes += (
            f"The images in the column {it} are not shown to the model. Name it image_2 if they should be."
            for it in unshown
            if it not in USUAL_NAMES["image"] or not has_images
        )

    def _kind(self, record: RawRecord) -> str:
        if chosen := self._columns.question_type:
            if not column_for("question_type", record, self._columns):
                raise Drop(Reason.MALFORMED, how_to_name("question_type", record, self._columns))
            return "" if (kind := cell(record, chosen)) is None else str(kind).strip()
        return str(next(filter(None, map(record.get, USUAL_NAMES["question_type"])), "")).strip()

    def _split(self, record: RawRecord, notes: list[str]) -> str:
        split = split_named_in(named := str(record.get("split") or "").strip())
        if named and not split:
            taken_as = split_named_in(self._name) or "train"
            notes.append(
                f"The split {named[:40]!r} is unknown, so its rows count as {taken_as}. "
                "Use train, val or test."
            )
        return split


def _words(text: str) -> list[str]:
    return text.replace(IMAGE_PLACEHOLDER, " ").split()
