"""Listing dropped rows, and refusing a source that loses too many."""

import json
from pathlib import Path

from omnigrpo.core.data.intake import Source
from omnigrpo.core.data.ledger import Ledger
from omnigrpo.core.data.rows import EXPECTED_REASONS, TRAIN
from omnigrpo.core.errors import UserError

DROPPED = "dropped.jsonl"
_SMALL_SOURCE = 100  # rows; in fewer, a handful of bad ones says little about the rest


def list_drops(ledger: Ledger, out: Path) -> dict[str, int]:
    """Write a line for every dropped row, and give the counts by reason."""
    with (out / DROPPED).open("w") as file:
        for row_id, reason, detail in ledger.execute(
            "SELECT id, reason, detail FROM rows WHERE reason NOTNULL"
        ):
            file.write(json.dumps({"id": row_id, "reason": reason, "detail": detail}) + "\n")
    counts = "SELECT reason, count(*) FROM rows WHERE reason NOTNULL GROUP BY 1 ORDER BY 2 DESC, 1"
    return dict(ledger.execute(counts))


def refuse_heavy_losses(ledger: Ledger, source: Source, share: float | None, out: Path) -> None:
    reasons = ledger.execute(
        "SELECT reason, count(*), id, detail, min(position) FROM rows WHERE source = ? AND reason NOTNULL"
        " GROUP BY 1 ORDER BY 2 DESC",
        (source.number,),
    ).fetchall()
    kept = ledger.value("SELECT count(*) FROM kept WHERE source = ?", source.number)
    faulty = sum(count for reason, count, *_ in reasons if reason not in EXPECTED_REASONS)
    if share is None:
        share = 0.5 if kept + faulty < _SMALL_SOURCE else 0.1
    trains = ledger.value("SELECT count(*) FROM kept WHERE source = ? AND split = ?", source.number, TRAIN)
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
    list_drops(ledger, out)
    lines = [
        f"  {count} × {reason}, such as {row_id} {detail}".rstrip()
        for reason, count, row_id, detail, _ in reasons
    ]
    raise UserError("\n".join([problem, *lines, f"They are all listed in {out / DROPPED}."]))
