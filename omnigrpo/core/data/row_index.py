"""Tracks every row and image during preparation, in SQLite to keep memory flat, then writes the shards."""

import itertools
import json
import sqlite3
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from omnigrpo.core.data.lengths import PromptLength, Sizes
from omnigrpo.core.data.prepared import GROUP_ROWS, ROW_SCHEMA, SHARD_ROWS, as_json, image_shard, row_shard
from omnigrpo.core.data.rows import TRAIN, Drop, RawRow, Reason
from omnigrpo.core.data.shards import ImageCheck, publish_shard
from omnigrpo.core.parallel import ParallelMap

_FIELDS = "question, answer, question_type, history, answers, columns"
_MOST_NOTES = 50  # a column with another unknown split in every row would give one for each
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA cache_size = -8192;
CREATE TABLE rows (
    position INTEGER PRIMARY KEY, source INTEGER, id TEXT, split TEXT, question TEXT, answer TEXT,
    question_type TEXT, history TEXT, answers TEXT, columns TEXT,
    deduplicate INTEGER, drawn REAL, tokens INTEGER, reason TEXT, detail TEXT);
CREATE TABLE images (
    number INTEGER PRIMARY KEY, name BLOB UNIQUE, shard TEXT, slot INTEGER,
    key TEXT, width INTEGER, height INTEGER, reason TEXT, detail TEXT);
CREATE TABLE uses (
    position INTEGER, place INTEGER, number INTEGER, PRIMARY KEY (position, place)) WITHOUT ROWID;
CREATE VIEW kept AS SELECT * FROM rows WHERE reason IS NULL;
CREATE VIEW shown AS SELECT * FROM uses JOIN images USING (number);
"""
_COPIES = """SELECT position, id, row_number() OVER same AS copy, first_value(id) OVER same AS first
    FROM kept WHERE {} WINDOW same AS (PARTITION BY source, history, question, answer,
        (SELECT group_concat(key) FROM shown WHERE position = kept.position) ORDER BY position)"""


class RowIndex:
    def __init__(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        self._db = sqlite3.connect(path)
        self._db.executescript(_SCHEMA)
        self.execute = self._db.execute
        self.create_function = self._db.create_function
        self.close = self._db.close
        self.notes: dict[str, None] = {}  # in the order of their first mention

    def add_notes(self, notes: Iterable[str]) -> None:
        for note in notes:
            if len(self.notes) < _MOST_NOTES:
                self.notes[note.encode(errors="replace").decode()] = None

    def value(self, query: str, *arguments: object) -> Any:
        return self.execute(query, arguments).fetchone()[0]

    def add_drop(self, source: int, row_id: str, drop: Drop) -> None:
        self.execute(
            "INSERT INTO rows (source, id, reason, detail) VALUES (?, ?, ?, ?)",
            (source, row_id, drop.reason.value, drop.detail),
        )

    def add_row(
        self, source: int, row_id: str, row: RawRow, images: Sequence[int], deduplicate: bool
    ) -> None:
        fields = (
            row.question,
            row.answer,
            row.question_type,
            *map(as_json, (row.history, row.answers, row.columns)),
        )
        position = self.execute(
            f"INSERT INTO rows (source, id, split, {_FIELDS}, deduplicate) VALUES (?{', ?' * 9})",
            (source, row_id, row.split, *fields, deduplicate),
        ).lastrowid
        self._db.executemany(
            "INSERT INTO uses VALUES (?, ?, ?)", [(position, *use) for use in enumerate(images)]
        )

    def number_image(self, name: bytes) -> tuple[int, bool]:
        """Return the image's number, and whether this is the first time that a row names it."""
        if known := self.execute("SELECT number FROM images WHERE name = ?", (name,)).fetchone():
            return known[0], False
        return self.value("INSERT INTO images (name) VALUES (?) RETURNING number", name), True

    def record_images(self, shard: str, results: Iterable[tuple[int, ImageCheck]]) -> None:
        self._db.executemany(
            "UPDATE images SET shard = ?, slot = ?, key = ?, width = ?, height = ?, reason = ?, detail = ?"
            " WHERE number = ?",
            [(shard, slot, *checked, number) for slot, (number, checked) in enumerate(results)],
        )

    def drop_rows_with_faulty_images(self) -> None:
        self.execute(
            "UPDATE rows SET reason = shown.reason, detail = shown.detail FROM shown"
            " WHERE shown.position = rows.position AND shown.reason IS NOT NULL"
        )

    def drop_duplicates(self) -> None:
        """Drop all but the first of the rows that have the same pixels, question and answer."""
        self.execute(
            "UPDATE rows SET reason = ?, detail = 'of ' || copies.first"
            f" FROM ({_COPIES.format('deduplicate')}) AS copies"
            " WHERE copies.position = rows.position AND copy > 1",
            (Reason.DUPLICATE.value,),
        )

    def note_repeats(self, source: int) -> None:
        """Note the rows that repeat an earlier one, as they do if a table is there in two formats."""
        query = (
            f"SELECT count(*), id, first, min(position) FROM ({_COPIES.format('source = ?')}) WHERE copy > 1"
        )
        count, row_id, first, _ = self.execute(query, (source,)).fetchone()
        if count:
            self.add_notes([f"{count} rows are duplicates, and are kept: {row_id} repeats {first}, for one."])

    def shared_system(self) -> str | None:
        """Return the system message, if every training row has the same one."""
        first = "iif(json_extract(history, '$[0][0]') = 'system', json_extract(history, '$[0][1]'), NULL)"
        found = self.execute(
            f"SELECT DISTINCT {first} FROM kept WHERE split = ? LIMIT 2", (TRAIN,)
        ).fetchall()
        return found[0][0] if len(found) == 1 else None

    def prompts(self) -> Iterator[tuple[int, str, Sizes, list[list[str]]]]:
        found = self.execute(
            "SELECT position, question, history, width, height FROM kept LEFT JOIN uses USING (position)"
            " LEFT JOIN images USING (number) ORDER BY position, place"
        )
        for (position, question, history), uses in itertools.groupby(found, key=lambda use: use[:3]):
            yield (
                position,
                question,
                [(width, height) for *_, width, height in uses if width],
                json.loads(history),
            )

    def kept_rows(self, source: int) -> int:
        return self.value("SELECT count(*) FROM kept WHERE source = ?", source)

    def splits(self, source: int) -> list[str]:
        """Return the splits in which a source has kept rows, with validation sets before test sets."""
        query = "SELECT DISTINCT split FROM kept WHERE source = ? ORDER BY instr(split, 'test') > 0, split"
        return [split for (split,) in self.execute(query, (source,))]

    def record_lengths(self, results: Iterable[tuple[int, PromptLength]]) -> None:
        self._db.executemany(
            "UPDATE rows SET tokens = ?, reason = ?, detail = ? WHERE position = ?",
            [(*measured, position) for position, measured in results],
        )


def write_images(index: RowIndex, work: Path, out: Path, parallel_map: ParallelMap) -> int:
    """Store one copy of each image that a kept row shows, and return how many there are."""
    index.execute(
        """CREATE TABLE stored AS SELECT key, shard AS work_shard, slot AS work_slot,
            dense_rank() OVER (ORDER BY number - slot) - 1 AS shard,
            row_number() OVER (PARTITION BY number - slot ORDER BY slot) - 1 AS slot
        FROM images WHERE number IN (SELECT min(number) FROM kept JOIN shown USING (position) GROUP BY key)"""
    )
    index.execute("CREATE UNIQUE INDEX stored_by_key ON stored (key)")
    image_shard(out, 0).parent.mkdir()
    places = index.execute("SELECT shard, work_shard, work_slot FROM stored ORDER BY shard, slot")
    tasks = (
        (work / name, [slot for *_, slot in slots], image_shard(out, shard))
        for (shard, name), slots in itertools.groupby(places, key=lambda place: place[:2])
    )
    deque(parallel_map(publish_shard, tasks), maxlen=0)
    return index.value("SELECT count(*) FROM stored")


def write_rows(index: RowIndex, source: int, split: str, folder: Path) -> int:
    folder.mkdir(parents=True)
    count = 0
    groups = itertools.batched(_rows(index, source, split), GROUP_ROWS)
    for shard, numbered in itertools.groupby(enumerate(groups), lambda it: it[0] * GROUP_ROWS // SHARD_ROWS):
        with pq.ParquetWriter(row_shard(folder, shard), ROW_SCHEMA, compression="zstd") as writer:
            for _, group in numbered:
                writer.write_table(pa.Table.from_pylist(list(group), ROW_SCHEMA))
                count += len(group)
    return count


def _rows(index: RowIndex, source: int, split: str) -> Iterator[dict[str, Any]]:
    found = index.execute(
        f"SELECT position, id, {_FIELDS}, tokens, key, stored.shard, stored.slot"
        " FROM kept LEFT JOIN uses USING (position) LEFT JOIN images USING (number)"
        " LEFT JOIN stored USING (key) WHERE source = ? AND split = ? ORDER BY position, place",
        (source, split),
    )
    for (_, *fields), uses in itertools.groupby(found, key=lambda use: use[:9]):
        images = [{"key": key, "shard": shard, "slot": slot} for *_, key, shard, slot in uses if key]
        yield dict(zip(ROW_SCHEMA.names, (*fields, images), strict=True))
