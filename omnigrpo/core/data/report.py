"""The page that shows what preparation kept and dropped."""

import math
from collections.abc import Sequence

from omnigrpo.core.data.example import Example
from omnigrpo.core.data.html import render
from omnigrpo.core.data.intake import Source
from omnigrpo.core.data.ledger import Ledger
from omnigrpo.core.data.prepared import PreparedData
from omnigrpo.core.data.rows import TRAIN

REPORT = "report.html"
_SAMPLES = 4  # of each set
_BARS = 12


def report_page(data: PreparedData, sources: list[Source], ledger: Ledger) -> str:
    sets = {TRAIN: data.train, **data.held_out}
    rows = {TRAIN: data.summary.train_rows, **data.summary.held_out_rows}
    drops = "SELECT id, detail FROM rows WHERE reason = ? LIMIT 3"
    return render(
        "data/templates/report.html",
        summary=data.summary,
        sources=[
            (source, ledger.value("SELECT count(*) FROM kept WHERE source = ?", source.number))
            for source in sources
        ],
        drops={reason: ledger.execute(drops, (reason,)).fetchall() for reason in data.summary.dropped},
        sets=[
            {
                "name": name,
                "rows": rows[name],
                "lengths": _lengths(ledger, name),
                "answers": _commonest(ledger, name, "answer"),
                "types": [bar for bar in _commonest(ledger, name, "question_type") if bar[0]],
                "samples": _spread(examples),
            }
            for name, examples in sets.items()
        ],
    )


def _lengths(ledger: Ledger, split: str) -> list[tuple[str, int]]:
    low, high = ledger.execute(
        "SELECT min(tokens), max(tokens) FROM kept WHERE split = ?", (split,)
    ).fetchone()
    width = math.ceil((high - low + 1) / _BARS)
    query = "SELECT (tokens - ?) / ?, count(*) FROM kept WHERE split = ? GROUP BY 1"
    counts = dict(ledger.execute(query, (low, width, split)))
    return [
        (f"{start}–{start + width - 1}" if width > 1 else str(start), counts.get(bar, 0))
        for bar, start in enumerate(range(low, high + 1, width))
    ]


def _commonest(ledger: Ledger, split: str, column: str) -> list[tuple[str, int]]:
    query = f"SELECT {column}, count(*) FROM kept WHERE split = ? GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT ?"
    return ledger.execute(query, (split, _BARS)).fetchall()


def _spread(examples: Sequence[Example]) -> list[Example]:
    return [examples[index] for index in sorted({len(examples) * n // _SAMPLES for n in range(_SAMPLES)})]
