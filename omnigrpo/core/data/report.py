"""Reports what preparation kept and dropped, and refuses a source that loses too many rows."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from omnigrpo.core.data.html import render
from omnigrpo.core.data.ingest import DataSource
from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.data.row_index import RowIndex
from omnigrpo.core.data.rows import EXPECTED_REASONS, TRAIN
from omnigrpo.core.errors import UserError
from omnigrpo.core.example import Example

DROPPED = "dropped.jsonl"
REPORT = "report.html"
_SMALL_SOURCE = 100  # rows; in fewer, a handful of bad ones says little about the rest
_SAMPLES = 4  # rows shown from each set
_BARS = 12


def list_drops(index: RowIndex, out: Path) -> dict[str, int]:
    """Write a line to `dropped.jsonl` for every dropped row, and return the counts by reason."""
    with (out / DROPPED).open("w") as file:
        for row_id, reason, detail in index.execute(
            "SELECT id, reason, detail FROM rows WHERE reason NOTNULL"
        ):
            file.write(json.dumps({"id": row_id, "reason": reason, "detail": detail}) + "\n")
    counts = "SELECT reason, count(*) FROM rows WHERE reason NOTNULL GROUP BY 1 ORDER BY 2 DESC, 1"
    return dict(index.execute(counts))


def refuse_heavy_losses(index: RowIndex, source: DataSource, share: float | None, out: Path) -> None:
    reasons = index.execute(
        "SELECT reason, count(*), id, detail, min(position) FROM rows WHERE source = ? AND reason NOTNULL"
        " GROUP BY 1 ORDER BY 2 DESC",
        (source.number,),
    ).fetchall()
    kept = index.kept_rows(source.number)
    faulty = sum(count for reason, count, *_ in reasons if reason not in EXPECTED_REASONS)
    if share is None:
        share = 0.5 if kept + faulty < _SMALL_SOURCE else 0.1
    trains = index.value("SELECT count(*) FROM kept WHERE source = ? AND split = ?", source.number, TRAIN)
    if not kept and not reasons:
        raise UserError(f"{source.given} has no rows. Check that it is the right file or folder.")
    if not kept or not (trains or source.held_out_as):
        problem = f"No {'training ' if kept else ''}row of {source.given} is left. Fix the cause:"
    elif faulty > share * (kept + faulty):
        problem = (
            f"{faulty} of {kept + faulty} rows of {source.given} are faulty, over the limit of {share:.0%}. "
            "Fix the cause, or raise data.limits.faulty_share:"
        )
    else:
        return
    list_drops(index, out)
    lines = [
        f"  {count} × {reason}, such as {row_id}{detail and f' ({detail})'}"
        for reason, count, row_id, detail, _ in reasons
    ]
    raise UserError("\n".join([problem, *lines, *index.notes, f"They are all listed in {out / DROPPED}."]))


def report_page(data: PreparedData, sources: list[DataSource], index: RowIndex) -> str:
    sets = {TRAIN: data.train, **data.held_out}
    rows = {TRAIN: data.summary.train_rows, **data.summary.held_out_rows}
    drops = "SELECT id, detail FROM rows WHERE reason = ? LIMIT 3"
    return render(
        "data/templates/report.html",
        summary=data.summary,
        sources=[(source, index.kept_rows(source.number)) for source in sources],
        drops={reason: index.execute(drops, (reason,)).fetchall() for reason in data.summary.dropped},
        sets=[
            {
                "name": name,
                "rows": rows[name],
                "lengths": _lengths(index, name),
                "answers": _commonest(index, name, "answer"),
                "types": [bar for bar in _commonest(index, name, "question_type") if bar[0]],
                "samples": _spread(examples),
            }
            for name, examples in sets.items()
        ],
    )


def _lengths(index: RowIndex, split: str) -> list[tuple[str, int]]:
    low, high = index.execute(
        "SELECT min(tokens), max(tokens) FROM kept WHERE split = ?", (split,)
    ).fetchone()
    width = math.ceil((high - low + 1) / _BARS)
    query = "SELECT (tokens - ?) / ?, count(*) FROM kept WHERE split = ? GROUP BY 1"
    counts = dict(index.execute(query, (low, width, split)))
    return [
        (f"{start}–{start + width - 1}" if width > 1 else str(start), counts.get(bar, 0))
        for bar, start in enumerate(range(low, high + 1, width))
    ]


def _commonest(index: RowIndex, split: str, column: str) -> list[tuple[str, int]]:
    query = f"SELECT {column}, count(*) FROM kept WHERE split = ? GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT ?"
    return index.execute(query, (split, _BARS)).fetchall()


def _spread(examples: Sequence[Example]) -> list[Example]:
    return [examples[index] for index in sorted({len(examples) * n // _SAMPLES for n in range(_SAMPLES)})]
