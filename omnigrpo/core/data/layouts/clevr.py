"""Reads CLEVR v1.0, CoGenT and their relatives: questions in large JSON files, with images beside them."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from omnigrpo.core.data.records import RawRecord, has_json_keys, json_array_records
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
from omnigrpo.core.example import Columns

# The CLEVR paper's question types, by the prefix of the last function in a question's program.
_QUESTION_TYPES = {
    "count": "count",
    "exist": "exist",
    "equal_integer": "compare number",
    "less_than": "compare number",
    "greater_than": "compare number",
    "equal": "compare attribute",
    "query": "query attribute",
}


def is_question_file(path: Path) -> bool:
    return has_json_keys(path, "questions", "image_filename")


def question_files(folder: Path) -> list[Path]:
    return sorted(filter(is_question_file, [*folder.glob("questions/*.*"), *folder.glob("*.*")]))


def clevr_parts(files: list[Path]) -> list[RowFile]:
    return [RowFile(partial(_read, file), split_named_in(file.stem), file.name) for file in files]


def _read(path: Path) -> Iterator[RowWithId]:
    split = split_named_in(path.stem)
    with path.open("rb") as file:
        for number, record in json_array_records(file, path.name, "questions.item"):
            yield (
                f"{path.name}:{number}",
                record if isinstance(record, Drop) else attempt(_row, record, split),
            )


def _row(record: RawRecord, split: str) -> RawRow:
    # The official test splits come without answers.
    answer = answer_text(record.get("answer"), Reason.UNCHECKABLE if "test" in split else Reason.NO_ANSWER)
    if not isinstance(name := record.get("image_filename"), str):
        raise Drop(Reason.NO_IMAGE, "it has no image_filename")
    folders = [str(folder) for folder in (record.get("split"), split) if folder]
    paths = (*(f"images/{folder}/{name}" for folder in folders), f"images/{name}", name)
    if name.startswith("/"):
        paths = (name,)
    question = question_text(record.get("question"))
    return RawRow(question, answer, (NamedImage(paths),), _question_type(record), columns=Columns(record))


def _question_type(record: RawRecord) -> str:
    match record.get("program"):
        case [*_, {"function": str(function)} | {"type": str(function)}]:
            return next(
                (kind for start, kind in _QUESTION_TYPES.items() if function.startswith(start)), function
            )
    return ""
