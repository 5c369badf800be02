"""Reads tables of image, question and answer: a user's own, and the hub's CoGenT and MMPR-Tiny Parquet."""

import json
import posixpath
import re
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path

from omnigrpo.core.data.layouts.mmpr import tiny_row
from omnigrpo.core.data.records import TABLE_SUFFIXES, RawRecord, column_name, is_json_array, read_records
from omnigrpo.core.data.rows import (
    Drop,
    NamedImage,
    RawRow,
    Reason,
    RowFile,
    RowWithId,
    answer_text,
    attempt,
    question_text,
    split_named_in,
)
from omnigrpo.core.recipes.data import DataSettings
from omnigrpo.core.rewards.extract import marked_answer

_USUAL_NAMES = {
    "image": (
        "image",
        "images",
        "image_path",
        "image_paths",
        "image_file",
        "image_filename",
        "img",
        "file_name",
        "filename",
    ),
    "question": ("question", "problem", "prompt", "query"),
    "answer": ("answer", "solution", "ground_truth", "answer_gt", "label"),
}
_NUMBERED_IMAGE = re.compile(r"image_?(\d+)")


def table_files(folder: Path) -> list[Path]:
    """Return the tables nearest the top of the folder. Plain JSON is often metadata, so it comes last."""
    for pattern in ("*.*", "*/*.*", "*/*/*.*"):
        found = [path for path in sorted(folder.glob(pattern)) if path.suffix.lower() in TABLE_SUFFIXES]
        shown = [path for path in found if path.is_file() and "/." not in f"/{path.relative_to(folder)}"]
        tables = [path for path in shown if path.suffix.lower() != ".json"]
        if tables := tables or list(filter(is_json_array, shown)):
            return tables
    return []


def table_parts(folder: Path, files: list[Path], settings: DataSettings) -> list[RowFile]:
    names = [file.relative_to(folder).as_posix() for file in files]
    return [RowFile(partial(_read, folder, name, settings), split_named_in(name)) for name in names]


def _read(folder: Path, name: str, settings: DataSettings) -> Iterator[RowWithId]:
    def is_header(columns: Collection[str]) -> bool:
        return all(_column(columns, role, settings) for role in ("question", "answer"))

    for number, record in read_records(folder / name, settings.limits.row_kib, is_header):
        if isinstance(record, Drop):
            yield f"{name}:{number}", record
        else:
            own_id = "" if record.get("id") in (None, "") else f"#{record['id']}"[:100]
            yield f"{name}:{number}{own_id}", attempt(_row, record, posixpath.dirname(name), settings)


def _row(record: RawRecord, beside: str, settings: DataSettings) -> RawRow:
    images = tuple(_image(value, beside) for value in _image_values(record, settings))
    if "reward_model" in record:
        return tiny_row(record, images)
    question = question_text(_value(record, "question", Reason.NO_QUESTION, settings))
    answer = answer_text(_value(record, "answer", Reason.NO_ANSWER, settings))
    if not images and not settings.text_only_rows:
        _value(record, "image", Reason.NO_IMAGE, settings)
        raise Drop(Reason.NO_IMAGE, "set data.text_only_rows to keep such rows")
    if (marked := marked_answer(answer)) is not None:  # the column holds a worked solution
        answer = answer_text(marked)
    kind = record.get("question_type") or record.get("category") or record.get("type") or ""
    split = split_named_in(str(record.get("split") or ""))
    return RawRow(question, answer, images, str(kind).strip(), split)


def _column(columns: Collection[str], role: str, settings: DataSettings) -> str | None:
    chosen = getattr(settings.columns, role)
    return next(
        (name for name in ([column_name(chosen)] if chosen else _USUAL_NAMES[role]) if name in columns), None
    )


def _value(record: RawRecord, role: str, if_absent: Reason, settings: DataSettings) -> object:
    if column := _column(record, role, settings):
        return record[column]
    if chosen := getattr(settings.columns, role):
        remedy = f"data.columns.{role} is {chosen!r}, which is no column"
    else:
        remedy = f"name the column in data.columns.{role}{' or set data.text_only_rows' * (role == 'image')}"
    raise Drop(if_absent, f"{remedy}; there are: {', '.join(record)}")


def _image_values(record: RawRecord, settings: DataSettings) -> list[object]:
    """Return a row's images, from one column of images or lists, or from `image_1`, `image_2` and so on."""
    if column := _column(record, "image", settings):
        value = record[column]
        if isinstance(value, str) and value.lstrip().startswith('["'):
            try:
                value = json.loads(value)
            except ValueError as error:
                raise Drop(Reason.MALFORMED, f"not a JSON list of images: {value}") from error
        values = value if isinstance(value, list) else [value]
    else:
        numbered = sorted(
            (int(match[1]), name) for name in record if (match := _NUMBERED_IMAGE.fullmatch(name))
        )
        values = [record[name] for _, name in numbered]
    return [value for value in values if value is not None and value != ""]


def _image(value: object, beside: str) -> NamedImage | bytes:
    match value:
        case bytes(data) | {"bytes": bytes(data)}:
            return data
        case str(path) | {"path": str(path)}:
            path = path.strip()
            folders = dict.fromkeys((beside, "", "images"))
            return NamedImage(tuple(posixpath.join(folder, path) for folder in folders))
    raise Drop(Reason.MALFORMED, f"an image must be a path or bytes, not {str(value)[:60]}")
