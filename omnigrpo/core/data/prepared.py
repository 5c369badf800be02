"""Reads prepared data as examples, by random access, with only a few row groups in memory."""

import base64
import bisect
import contextlib
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, overload

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from omnigrpo.core.data.shards import read_image
from omnigrpo.core.errors import UserError
from omnigrpo.core.example import Columns, Example, ImageFile, Turn

FORMAT_VERSION = 2  # 1 has no history, answers or columns
INDEX = "prepared.json"
GROUP_ROWS = 256
_BYTES = "$base64"
SHARD_ROWS = 256 * GROUP_ROWS
ROW_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "question": pa.string(),
        "answer": pa.string(),
        "question_type": pa.string(),
        "history": pa.string(),  # these three are JSON
        "answers": pa.string(),
        "columns": pa.string(),
        "prompt_tokens": pa.int32(),
        "images": pa.list_(pa.struct({"key": pa.string(), "shard": pa.int32(), "slot": pa.int32()})),
    }
)


class RowSet(BaseModel):
    folder: str
    rows: int
    weight: float = 0.0  # its weight in the training mix


class PreparedSummary(BaseModel):
    """The contents of `prepared.json`, which lists a prepared folder's sets of rows."""

    format_version: int = FORMAT_VERSION
    train: list[RowSet]
    held_out: dict[str, RowSet]
    images: int
    dropped: dict[str, int]  # the count of rows for each reason
    notes: list[str]
    system: str | None = None  # the system message, if all training rows have the same

    @property
    def train_rows(self) -> int:
        return sum(rows.rows for rows in self.train)

    @property
    def held_out_rows(self) -> dict[str, int]:
        return {name: rows.rows for name, rows in self.held_out.items()}

    @property
    def kept(self) -> int:
        return self.train_rows + sum(self.held_out_rows.values())

    def metrics(self) -> dict[str, float]:
        counts = {"kept": self.kept, "dropped": sum(self.dropped.values()), "images": self.images}
        counts |= {"train_rows": self.train_rows}
        counts |= {f"held_out_rows/{name}": rows for name, rows in self.held_out_rows.items()}
        counts |= {f"dropped_as/{reason.replace(' ', '_')}": rows for reason, rows in self.dropped.items()}
        return {f"data/{name}": float(count) for name, count in counts.items()}


def as_json(value: object) -> str:
    """Encode a row's cells. Bytes survive; dates and other types that JSON lacks become text."""
    return json.dumps(
        value,
        default=lambda it: {_BYTES: base64.b64encode(it).decode()} if isinstance(it, bytes) else str(it),
    )


def read_columns(text: str) -> Columns:
    return Columns(
        json.loads(text, object_hook=lambda it: base64.b64decode(it[_BYTES]) if it.keys() == {_BYTES} else it)
    )


def image_shard(folder: Path, shard: int) -> Path:
    return folder / "images" / f"{shard:05d}.parquet"


def row_shard(folder: Path, shard: int) -> Path:
    return folder / f"{shard:05d}.parquet"


class _Examples(Sequence[Example]):
    def _at(self, index: int) -> Example:
        raise NotImplementedError

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...
    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        found = range(len(self))[index]
        return self._at(found) if isinstance(found, int) else [self._at(each) for each in found]


class _Stored(_Examples):
    def __init__(self, folder: Path, rows: RowSet) -> None:
        self._folder, self._rows = folder, rows
        self._open = lru_cache(maxsize=8)(pq.ParquetFile)
        self._group = lru_cache(maxsize=4)(self._read_group)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Stored, (self._folder, self._rows)

    def __len__(self) -> int:
        return self._rows.rows

    def _at(self, index: int) -> Example:
        group, offset = divmod(index, GROUP_ROWS)
        (row,) = self._group(group).slice(offset, 1).to_pylist()
        images = tuple(map(self._image, row["images"]))
        history = tuple(Turn(*turn) for turn in json.loads(row.get("history", "[]")))
        answers, columns = tuple(json.loads(row.get("answers", "[]"))), read_columns(row.get("columns", "{}"))
        return Example(
            row["id"], row["question"], row["answer"], images, row["question_type"], history, answers, columns
        )

    def _read_group(self, group: int) -> pa.Table:
        shard, within = divmod(group, SHARD_ROWS // GROUP_ROWS)
        file = self._open(row_shard(self._folder / self._rows.folder, shard))
        return file.read_row_group(within, use_threads=False)

    def _image(self, place: Mapping[str, Any]) -> ImageFile:
        shard = self._open(image_shard(self._folder, place["shard"]))
        return ImageFile(place["key"], read_image(shard, place["slot"]))


class _Mixture(_Examples):
    """Mixes sources so that each fills its weight's share of an epoch. Rows repeat; none is left out."""

    def __init__(self, sources: list[_Stored], weights: list[float]) -> None:
        self._sources = sources
        pairs = list(zip(sources, weights, strict=True))
        per_weight = max(len(source) / weight for source, weight in pairs)
        sizes = [max(len(source), math.floor(per_weight * weight + 0.5)) for source, weight in pairs]
        self._starts = [0, *itertools.accumulate(sizes)]

    def __len__(self) -> int:
        return self._starts[-1]

    def _at(self, index: int) -> Example:
        number = bisect.bisect_right(self._starts, index) - 1
        source = self._sources[number]
        return source[(index - self._starts[number]) % len(source)]


class PreparedData:
    def __init__(self, folder: Path) -> None:
        self.summary = _read_summary(folder)
        sources = [_Stored(folder, rows) for rows in self.summary.train]
        self.train: Sequence[Example] = _Mixture(sources, [rows.weight for rows in self.summary.train])
        self.held_out: Mapping[str, Sequence[Example]] = {
            name: _Stored(folder, rows) for name, rows in self.summary.held_out.items()
        }


def lacks_columns(folder: Path) -> bool:
    """Whether the folder holds prepared data of format 1."""
    with contextlib.suppress(UserError, ValueError, KeyError):
        return _read_summary(folder).format_version == 1
    return False


def _read_summary(folder: Path) -> PreparedSummary:
    if not (folder / INDEX).is_file():
        raise UserError(f"{folder} holds no prepared data. Make it with `omnigrpo prepare SOURCE --out DIR`.")
    index = json.loads((folder / INDEX).read_bytes())
    if index["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{folder} has prepared data of format {index['format_version']}, and this omnigrpo reads up to "
            f"{FORMAT_VERSION}. Upgrade omnigrpo, or prepare the data again."
        )
    return PreparedSummary.model_validate(index)
