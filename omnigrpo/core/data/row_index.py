"""The account of every row and image during preparation. It is SQLite on disk, so memory stays flat."""

import itertools
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from omnigrpo.core.data.lengths import Measured, Sizes
from omnigrpo.core.data.rows import Drop, RawRow, Reason
from omnigrpo.core.data.shards import Checked

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA cache_size = -8192;
CREATE TABLE rows (
    position INTEGER PRIMARY KEY, source INTEGER, id TEXT, split TEXT, question TEXT, answer TEXT,
    question_type TEXT, deduplicate INTEGER, drawn REAL, tokens INTEGER, reason TEXT, detail TEXT);
CREATE TABLE images (
    number INTEGER PRIMARY KEY, name BLOB UNIQUE, shard TEXT, slot INTEGER,
    key TEXT, width INTEGER, height INTEGER, reason TEXT, detail TEXT);
CREATE TABLE uses (
    position INTEGER, place INTEGER, number INTEGER, PRIMARY KEY (position, place)) WITHOUT ROWID;
CREATE VIEW kept AS SELECT * FROM rows WHERE reason IS NULL;
CREATE VIEW shown AS SELECT * FROM uses JOIN images USING (number);
"""


class Ledger:
    def __init__(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        self._db = sqlite3.connect(path)
        self._db.executescript(_SCHEMA)
        self.execute = self._db.execute
        self.create_function = self._db.create_function
        self.close = self._db.close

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
        position = self.execute(
            "INSERT INTO rows (source, id, split, question, answer, question_type, deduplicate)"
            " VALUES (?, ?, ?, ?, ?, ?, ?)",
            (source, row_id, row.split, row.question, row.answer, row.question_type, deduplicate),
        ).lastrowid
        self._db.executemany(
            "INSERT INTO uses VALUES (?, ?, ?)", [(position, *use) for use in enumerate(images)]
        )

    def number_image(self, name: bytes) -> tuple[int, bool]:
        """The image's number, and whether this is the first time that a row names it."""
        if known := self.execute("SELECT number FROM images WHERE name = ?", (name,)).fetchone():
            return known[0], False
        return self.value("INSERT INTO images (name) VALUES (?) RETURNING number", name), True

    def record_images(self, shard: str, results: Iterable[tuple[int, Checked]]) -> None:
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
        """Of rows with the same pixels, question and answer, the first stays."""
        self.execute(
            """UPDATE rows SET reason = ?, detail = 'of ' || copies.first FROM (
                SELECT position, row_number() OVER same AS copy, first_value(id) OVER same AS first
                FROM kept WHERE deduplicate WINDOW same AS (PARTITION BY source, question, answer,
                    (SELECT group_concat(key) FROM shown WHERE position = kept.position) ORDER BY position)
            ) AS copies WHERE copies.position = rows.position AND copy > 1""",
            (Reason.DUPLICATE.value,),
        )

    def prompts(self) -> Iterator[tuple[int, str, Sizes]]:
        found = self.execute(
            "SELECT position, question, width, height FROM kept LEFT JOIN uses USING (position)"
            " LEFT JOIN images USING (number) ORDER BY position, place"
        )
        for (position, question), uses in itertools.groupby(found, key=lambda use: use[:2]):
            yield position, question, [(width, height) for *_, width, height in uses if width]

    def record_lengths(self, results: Iterable[tuple[int, Measured]]) -> None:
        self._db.executemany(
            "UPDATE rows SET tokens = ?, reason = ?, detail = ? WHERE position = ?",
            [(*measured, position) for position, measured in results],
        )
