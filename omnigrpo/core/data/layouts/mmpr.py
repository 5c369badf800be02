"""Reads MMPR v1.2, an index of JSON Lines files of preference pairs."""

import re
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import json5

from omnigrpo.core.data.records import RawRecord, as_text, has_json_keys, json_line_records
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
)
from omnigrpo.core.data.safe_paths import DataFolder, StoredFile
from omnigrpo.core.errors import UserError
from omnigrpo.core.example import Columns

_LONGEST_CHECKABLE_ANSWER = 200  # characters; past that it is a caption or an essay
# MMPR's questions ask for answer formats of their own, which would contradict the one that is rewarded.
_OWN_INSTRUCTIONS = re.compile(
    r"Your task is to answer the question below\.[^\n]{0,200}?Final answer:[ .…\"”']*(?:\s*Question:)?"
    r"|Answer the preceding [\w -]{0,20}question\. The last line of your response[^\n]*"
    r"|Answer the question using a single word or phrase\."
    r"|Answer with the option's letter from the given choices directly\."
    r"|Please (?:reason step by step, and )?put your final answer within \\boxed\{\}\."
)


def is_index(path: Path) -> bool:
    return has_json_keys(path, "root", "annotation")


def mmpr_parts(folder: DataFolder, index: Path) -> list[RowFile]:
    try:
        with index.open("rb") as file, as_text(file, index.name) as text:
            subsets = json5.load(text)
        listed = [(name, str(subset["root"]), str(subset["annotation"])) for name, subset in subsets.items()]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{index} is not an MMPR index ({error!r}). Each of its entries needs `root` and `annotation`."
        ) from error
    return [
        RowFile(
            partial(_read, folder, name, images, _annotation(folder, index, annotation)), deduplicate=True
        )
        for name, images, annotation in listed
    ]


def _annotation(folder: DataFolder, index: Path, path: str) -> StoredFile:
    found = attempt(folder.find_image, mmpr_image(path))
    if isinstance(found, Drop):
        where = "outside" if found.reason == Reason.OUTSIDE_FOLDER else "not in"
        raise UserError(
            f"{index.name} lists {path}, which is {where} {folder.path} and its annotations.zip. "
            "Put it there, or remove that entry."
        )
    return found


def _read(folder: DataFolder, subset: str, images: str, annotation: StoredFile) -> Iterator[RowWithId]:
    try:
        with annotation.open() as file:
            for number, record in json_line_records(file, annotation.name, folder.limits.row_kib):
                row = record if isinstance(record, Drop) else attempt(_pair_row, record, images)
                yield f"{subset}:{number}", row
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(f"{annotation.parts[0]} is damaged ({error}); download it again.") from error


def _pair_row(record: RawRecord, folder: str) -> RawRow:
    answer = answer_text(record.get("answer_gt"), Reason.UNCHECKABLE)
    if len(answer) > _LONGEST_CHECKABLE_ANSWER:
        raise Drop(Reason.UNCHECKABLE, f"{len(answer)} characters long")
    named = record.get("image") or []
    paths = (f"{folder}/{name}" for name in (named if isinstance(named, list) else [named]))
    question = bare_question(record.get("question"))
    return RawRow(question, answer, tuple(map(mmpr_image, paths)), Path(folder).name, columns=Columns(record))


def mmpr_image(path: str) -> NamedImage:
    """List where an image may be. MMPR's paths start with the data set's name, above the download."""
    return NamedImage((re.sub(r"^(?:\./)?(?:[\w-]+/)?MMPR[^/]*/", "", path), path, f"images/{path}"))


def bare_question(value: object) -> str:
    """Return a question without the instructions that MMPR and its relatives put into it."""
    return question_text(re.sub(r"\n{2,}", "\n", _OWN_INSTRUCTIONS.sub("", question_text(value))))
