"""Reads a row's options, from one column or several, and answers that are their indexes."""

import itertools
import re
from collections.abc import Iterable, Sequence
from string import ascii_uppercase

from omnigrpo.core.data.layouts.table_columns import cell, column_for, how_to_name
from omnigrpo.core.data.records import RawRecord
from omnigrpo.core.data.rows import Drop, Reason, answer_text, attempt, listed_in
from omnigrpo.core.recipes.data import ColumnSettings
from omnigrpo.core.rewards.options import listed_options
from omnigrpo.core.rewards.values import as_number

FIRST_INDEX = {"from_0": 0, "from_1": 1}
READINGS = {"from_0": "indexes from 0", "from_1": "indexes from 1", "values": "the options themselves"}
OPTION_COLUMN = re.compile(r"(?:(?:option|choice)_?([a-z]|\d\d?))|([a-z])")
_LABEL = re.compile(r"\(?([A-Za-z])[.):]\s*(.*)", re.DOTALL)


def row_options(record: RawRecord, settings: ColumnSettings) -> list[str]:
    """Return the texts of a row's options, without their letters."""
    if settings.options == "none":
        return []
    if column := column_for("options", record, settings):
        values = _listed(cell(record, column), column)
    elif settings.options:
        raise Drop(Reason.MALFORMED, how_to_name("options", record, settings))
    else:
        values = _in_own_columns(record, settings)
    texts = [it if isinstance(it := attempt(answer_text, value), str) else "" for value in values]
    while texts and not texts[-1]:  # another row has more
        texts.pop()
    if "" in texts or len(texts) > len(ascii_uppercase):
        raise Drop(Reason.MALFORMED, "an option is empty" if "" in texts else "it has more than 26 options")
    labelled = [_LABEL.fullmatch(text) for text in texts]
    if all(it and it[1].upper() == letter for it, letter in zip(labelled, ascii_uppercase, strict=False)):
        return [it[2] for it in labelled if it]
    return texts


def option_lines(options: Sequence[str], question: str) -> tuple[str, ...]:
    """Return the lettered lines that the question needs, which are none if it lists its options already."""
    listed = listed_options(question).values()
    if len(listed) == len(options) and all(it.partition("\n")[0] in question for it in options):
        return ()
    return tuple(f"{letter}. {text}" for letter, text in zip(ascii_uppercase, options, strict=False))


def reading_of_numbers(rows: Iterable[tuple[object, Sequence[str]]]) -> str:
    """Return how most of a table's whole-number answers fit their options: a key of READINGS."""
    fits, are_texts = dict.fromkeys(READINGS, 0), False
    for answer, options in rows:
        if options and (number := whole_number(answer)) is not None:
            are_texts |= isinstance(answer, str)
            fits["values"] += number in map(whole_number, options)
            for name, first in FIRST_INDEX.items():
                fits[name] += first <= number < first + len(options)
    order = ["values", *FIRST_INDEX] if are_texts or not any(fits.values()) else [*FIRST_INDEX, "values"]
    return max(order, key=fits.__getitem__)


def whole_number(answer: object) -> int | None:
    text = attempt(answer_text, answer) if isinstance(answer, int | float | str) else ""
    # pandas writes a column of indexes as 1.0 once one of its cells is empty.
    match = re.fullmatch(r"(-?[0-9]{1,9})(?:\.0)?", text) if isinstance(text, str) else None
    return int(match[1]) if match else None


def indexed_answers(number: int, options: Sequence[str], reading: str) -> tuple[str, ...]:
    """Return the letter that an index stands for, and its text unless that is a letter too."""
    if not 0 <= (index := number - FIRST_INDEX[reading]) < len(options):
        raise Drop(
            Reason.NO_ANSWER, f"{number} is no index, {reading.replace('_', ' ')}, of {len(options)} options"
        )
    letter, text = ascii_uppercase[index], options[index]
    return (letter,) if re.fullmatch(r"\(?[A-Za-z]\W?", text) else (letter, text)


def _listed(value: object, column: str) -> list[object]:
    match listed_in(value):
        case {"text": list(values)} | list(values):
            return [it.get("text") if isinstance(it, dict) else it for it in values]
        case dict(by_label):
            return [by_label[label] for label in sorted(by_label, key=lambda it: (len(str(it)), str(it)))]
        case str(text) if lettered := listed_options(text):
            return list(lettered.values())
        case str(text) if len(parts := re.split(r"\s*[|;\n]\s*", text.strip())) > 1:
            return list(parts)
        case other if isinstance(other, str) and other.strip():
            raise Drop(
                Reason.MALFORMED, f"{column} is no list; write it as JSON, or set data.columns.options"
            )
    return []


def _in_own_columns(record: RawRecord, settings: ColumnSettings) -> list[object]:
    """Return the cells of the columns A, B, C, or of `option_a` or `choice_1` and those after it."""
    found = {it[1] or it[2]: record[name] for name in record if (it := OPTION_COLUMN.fullmatch(name))}
    for labels in (ascii_uppercase.lower(), map(str, range(27)), map(str, range(1, 27))):
        run = list(itertools.takewhile(found.__contains__, labels))
        if len(run) > 1 and not _are_operands(run, record, settings):
            return [found[label] for label in run]
    return []


def _are_operands(names: Sequence[str], record: RawRecord, settings: ColumnSettings) -> bool:
    """Whether the columns a and b, or a, b and c, hold numbers of the problem and no letter answers it."""
    if len(names) > 3 or not all(as_number(str(record.get(name)).strip()) is not None for name in names):
        return False
    column = column_for("answer", record, settings)
    return not (column and str(cell(record, column)).strip(" ().").lower() in names)
