"""A model's lineage: every training run behind it, and a hash of every image in their data.

A lineage includes those of the model's ancestors, so it stays complete when they are deleted.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import pyarrow.parquet as pq
from pydantic import BaseModel

from omnigrpo.core.data.prepared import PreparedData, RowSet
from omnigrpo.core.errors import UserError
from omnigrpo.core.results.manifest import sealed, unsealed
from omnigrpo.core.rewards.custom import without_folders

FORMAT_VERSION = 1
_RUNS = "runs.json"
_SEEN = "seen.txt"


class DamagedLineageError(UserError):
    pass


class TrainingRun(BaseModel):
    started_from: str  # the identity of the starting weights
    data: str  # a hash of the sources' content
    seed: int
    first_row: int
    next_row: int
    results: dict[str, dict[str, Any]]  # by stage: its manifest's `key`, `inputs` and `content`
    reward_code: dict[str, str] = {}  # the text of the users' rewards and their imports, by file name
    system: str | None = None  # the system message, if all its training rows had the same


@dataclass(frozen=True)
class Lineage:
    base: str  # the name of the first model, whose own training is unknown
    runs: tuple[TrainingRun, ...] = ()  # oldest first
    seen: frozenset[str] = frozenset()  # hashes of the images and questions in their training splits

    @property
    def next_row(self) -> int:
        """The first row of the data order that GRPO has not used."""
        return self.runs[-1].next_row if self.runs else 0

    @property
    def methods(self) -> str:
        """How the model was trained, in words."""
        names = {"sft": "supervised fine-tuning", "train": "GRPO"}
        used = [name for stage, name in names.items() if any(stage in run.results for run in self.runs)]
        return " and ".join(used) or names["train"]

    def after(self, run: TrainingRun, prepared: Path) -> Self:
        runs = [it.model_copy(update={"results": without_folders(it.results)}) for it in (*self.runs, run)]
        return replace(self.having_seen(prepared), runs=tuple(runs))

    def having_seen(self, prepared: Path) -> Self:
        """Add the whole training split to `seen`, whichever of its rows a run draws."""
        splits = PreparedData(prepared).summary.train
        seen = {key for rows in splits for _, keys in _row_hashes(prepared, rows) for key in keys}
        return replace(self, seen=self.seen | seen)

    def leaks(self, prepared: Path) -> dict[str, list[str]]:
        """Return, by held-out set, the ids of rows with an image that this model may have trained on."""
        sets = PreparedData(prepared).summary.held_out if self.seen else {}
        found = {
            name: [row for row, keys in _row_hashes(prepared, rows) if not self.seen.isdisjoint(keys)]
            for name, rows in sets.items()
        }
        return {name: rows for name, rows in found.items() if rows}

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        runs = [run.model_dump() for run in self.runs]
        record = {"format_version": FORMAT_VERSION, "base": self.base, "runs": runs}
        seen = "".join(f"{key}\n" for key in sorted(self.seen)).encode("ascii")
        record["seen_sha256"] = hashlib.sha256(seen).hexdigest()
        (folder / _RUNS).write_text(sealed(record, indent=1), encoding="utf-8")
        (folder / _SEEN).write_bytes(seen)

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            record = unsealed((folder / _RUNS).read_bytes())
            if record["format_version"] <= FORMAT_VERSION:
                text = (folder / _SEEN).read_bytes()
                if record.get("seen_sha256") not in (None, hashlib.sha256(text).hexdigest()):
                    raise ValueError(f"{_SEEN} was changed after it was written")
                seen = frozenset(text.decode("ascii").split())
                return cls(record["base"], tuple(map(TrainingRun.model_validate, record["runs"])), seen)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedLineageError(
                f"Cannot read the lineage in {folder}: {error}. Fetch the model again, "
                "or repeat the `omnigrpo train` or `run` that made it."
            ) from None
        raise UserError(f"The lineage in {folder} was written by a newer omnigrpo. Upgrade omnigrpo.")


def describe_leaks(model: str, leaks: Mapping[str, Sequence[str]]) -> str:
    sets = " and ".join(f"{len(rows)} of {name} (such as {rows[0]!r})" for name, rows in leaks.items())
    return f"Held-out rows are in the training lineage of {model}: {sets}."


def _row_hashes(prepared: Path, rows: RowSet) -> Iterator[tuple[str, list[str]]]:
    """Yield each row's id and the hashes of its images' pixels, or of its question if it has no image."""
    for shard in sorted((prepared / rows.folder).glob("*.parquet")):
        for batch in pq.ParquetFile(shard).iter_batches(columns=["id", "question", "images"]):
            for row in batch.to_pylist():
                yield row["id"], [image["key"] for image in row["images"]] or [_text_hash(row["question"])]


def _text_hash(question: str) -> str:
    return hashlib.sha256(question.encode()).hexdigest()[:32]
