"""From the settled ledger to the prepared folder's shards."""

import itertools
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from omnigrpo.core.data.prepared import GROUP_ROWS, ROW_SCHEMA, SHARD_ROWS, image_shard, row_shard
from omnigrpo.core.data.row_index import Ledger
from omnigrpo.core.data.shards import publish_shard
from omnigrpo.core.parallel import ParallelMap


def write_images(ledger: Ledger, work: Path, out: Path, parallel_map: ParallelMap) -> int:
    """Keep the first copy of each picture that a kept row shows, and give how many there are."""
    ledger.execute(
        """CREATE TABLE stored AS SELECT key, shard AS work_shard, slot AS work_slot,
            dense_rank() OVER (ORDER BY number - slot) - 1 AS shard,
            row_number() OVER (PARTITION BY number - slot ORDER BY slot) - 1 AS slot
        FROM images WHERE number IN (SELECT min(number) FROM kept JOIN shown USING (position) GROUP BY key)"""
    )
    ledger.execute("CREATE UNIQUE INDEX stored_by_key ON stored (key)")
    image_shard(out, 0).parent.mkdir()
    places = ledger.execute("SELECT shard, work_shard, work_slot FROM stored ORDER BY shard, slot")
    tasks = (
        (work / name, [slot for *_, slot in slots], image_shard(out, shard))
        for (shard, name), slots in itertools.groupby(places, key=lambda place: place[:2])
    )
    deque(parallel_map(publish_shard, tasks), maxlen=0)
    return ledger.value("SELECT count(*) FROM stored")


def write_rows(ledger: Ledger, source: int, split: str, folder: Path) -> int:
    folder.mkdir(parents=True)
    count = 0
    groups = itertools.batched(_rows(ledger, source, split), GROUP_ROWS)
    for shard, numbered in itertools.groupby(enumerate(groups), lambda it: it[0] * GROUP_ROWS // SHARD_ROWS):
        with pq.ParquetWriter(row_shard(folder, shard), ROW_SCHEMA, compression="zstd") as writer:
            for _, group in numbered:
                writer.write_table(pa.Table.from_pylist(list(group), ROW_SCHEMA))
                count += len(group)
    return count


def _rows(ledger: Ledger, source: int, split: str) -> Iterator[dict[str, Any]]:
    found = ledger.execute(
        "SELECT position, id, question, answer, question_type, tokens, key, stored.shard, stored.slot"
        " FROM kept LEFT JOIN uses USING (position) LEFT JOIN images USING (number)"
        " LEFT JOIN stored USING (key) WHERE source = ? AND split = ? ORDER BY position, place",
        (source, split),
    )
    for (_, *fields), uses in itertools.groupby(found, key=lambda use: use[:6]):
        images = [{"key": key, "shard": shard, "slot": slot} for *_, key, shard, slot in uses if key]
        yield dict(zip(ROW_SCHEMA.names, (*fields, images), strict=True))
