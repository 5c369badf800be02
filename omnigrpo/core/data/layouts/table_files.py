"""Finds the tables of rows in a folder, and names those that it passes over."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import IntEnum
from pathlib import Path

from omnigrpo.core.data.layouts.table import Table, table_records
from omnigrpo.core.data.layouts.table_columns import roles_in
from omnigrpo.core.data.prepared import INDEX
from omnigrpo.core.data.records import TABLE_SUFFIXES, NoHeaderError, is_json_array
from omnigrpo.core.data.rows import HINTS_AT_HELD_OUT, Drop, RowFile, split_named_in, splits_named_in
from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.data import DataSettings

_DEPTH = 4  # parts of a table's path
_PROBED = 20  # rows of a file, and files of a folder, after which the rest are taken to be alike
_NAMED = 50
_UNREAD_SUFFIXES = (".xlsx", ".xls", ".ods", ".feather", *(f"{it}.gz" for it in TABLE_SUFFIXES))
# Hidden files, and what `datasets` keeps beside its rows.
_NOT_DATA = re.compile(r"(?:\.|__MACOSX|~\$).*|(?:dataset_dict|dataset_infos?|state)\.json|cache-.*\.arrow")


class _Holds(IntEnum):
    NOTHING = 0
    DAMAGE = 1
    PART_ROWS = 2  # without a question or an answer, which a template or a judge may make up for
    ROWS = 3


def find_tables(folder: Path, settings: DataSettings) -> tuple[list[Path], list[Path]]:
    """Return the tables to read, and the others. A faulty one beside the best is read, so that it fails."""
    found: dict[Path, _Holds] = {}
    misses, with_rows = Counter[Path](), {folder}
    for path in _candidates(folder, _DEPTH):
        is_hopeless = misses[path.parent] >= _PROBED and path.parent not in with_rows
        found[path] = _Holds.NOTHING if is_hopeless else _contents(path, settings)
        if found[path] >= _Holds.PART_ROWS:
            with_rows.add(path.parent)
        else:
            misses[path.parent] += 1
    best = max([_Holds.PART_ROWS, *found.values()])
    top = min((len(path.parts) for path, holds in found.items() if holds == best), default=0)

    def is_read(path: Path) -> bool:
        is_metadata = path.suffix.lower() == ".json" and found[path] == _Holds.PART_ROWS
        return found[path] == best or (bool(found[path]) and len(path.parts) <= top and not is_metadata)

    return sorted(filter(is_read, found)), list(itertools.filterfalse(is_read, found))


def nearest_tables(files: Sequence[Path]) -> list[Path]:
    """Return the readable files nearest the top. Plain JSON is often metadata, so it must be an array."""
    readable = [it for it in files if it.suffix.lower() in TABLE_SUFFIXES]
    tables = [it for it in readable if it.suffix.lower() != ".json" or is_json_array(it)]
    top = min((len(it.parts) for it in tables), default=0)
    return [it for it in tables if len(it.parts) == top]


def table_parts(folder: Path, files: Sequence[Path], settings: DataSettings) -> list[RowFile]:
    names = [file.relative_to(folder).as_posix() for file in files]
    return [RowFile(Table(folder, name, settings).rows, split_named_in(name), name) for name in names]


def notes(folder: Path, parts: Sequence[RowFile], passed_over: Sequence[Path]) -> tuple[str, ...]:
    found = [
        f"{part.name} names several splits, and is read as {part.split}. Rename it if that is wrong."
        for part in parts
        if len(splits_named_in(Path(part.name).name)) > 1
    ]
    found += [
        f"{part.name} names no split. If it must not be trained on, put `val` in its name."
        for part in parts
        if len(parts) > 1 and not part.split and HINTS_AT_HELD_OUT.search(Path(part.name).name)
    ]
    names = []
    for parent, files in itertools.groupby(passed_over, lambda path: path.parent):
        own = [file.relative_to(folder).as_posix() for file in files]
        names += [f"{own[0]} and {len(own) - 1} more in {parent.name}"] if own[_PROBED:] else own
    if names:
        more = f" and {len(names) - _NAMED} more" if names[_NAMED:] else ""
        found.append(
            f"Passed over {', '.join(names[:_NAMED])}{more}. A table is read if it is JSON, CSV, Parquet or "
            "Arrow, and has a chat, or columns of questions and answers."
        )
    return tuple(found)


def _candidates(folder: Path, depth: int) -> Iterator[Path]:
    _, folders, files = next(os.walk(folder), (folder, [], []))  # it lists a million images with no `stat`
    tables = (name for name in files if name.lower().endswith((*TABLE_SUFFIXES, *_UNREAD_SUFFIXES)))
    yield from (folder / name for name in sorted(tables) if not _NOT_DATA.fullmatch(name))
    for name in sorted(folders) if depth > 1 else ():
        if not _NOT_DATA.fullmatch(name) and not (folder / name / INDEX).is_file():
            yield from _candidates(folder / name, depth - 1)


def _contents(path: Path, settings: DataSettings) -> _Holds:
    """Judge a file by its first records."""
    if path.suffix.lower() not in TABLE_SUFFIXES:
        return _Holds.NOTHING
    try:
        first = [record for _, record in itertools.islice(table_records(path, settings), _PROBED)]
    except NoHeaderError:
        return _Holds.NOTHING
    except UserError:
        return _Holds.DAMAGE
    roles = [roles_in(record, settings.columns) for record in first if not isinstance(record, Drop)]
    if any({"question", "answer"} <= it for it in roles):
        return _Holds.ROWS
    if any(len(it) > 1 for it in roles):
        return _Holds.PART_ROWS
    is_one_object = path.suffix.lower() == ".json"  # whose lines are no records
    return _Holds.DAMAGE if first and not roles and not is_one_object else _Holds.NOTHING
