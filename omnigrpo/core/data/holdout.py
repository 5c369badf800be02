"""Which rows are held out. No image, judged by its pixels, is ever on both sides."""

import hashlib

from omnigrpo.core.data.row_index import Ledger
from omnigrpo.core.data.rows import TRAIN, Reason

_KEYS_IN = "SELECT key FROM kept JOIN shown USING (position) WHERE {}"
_ROWS_SHOWING = "SELECT position FROM shown WHERE key IN ({})"
_RESCUE_ATTEMPTS = 50


def draw(key: str) -> float:
    """A fixed number in [0, 1) for an image. It takes no seed, so new data never moves an image."""
    return int.from_bytes(hashlib.sha256(f"split {key}".encode()).digest()[:6]) / 2**48


def split_by_image(ledger: Ledger, source: int, name: str, share: float) -> list[str]:
    """Hold out, as the set `name`, the source's rows whose first image draws below `share`. Gives notes."""
    ledger.create_function("draw", 1, draw)
    ledger.execute(
        "UPDATE rows SET drawn = draw(coalesce("
        " (SELECT key FROM shown WHERE position = rows.position AND place = 0), question))"
        " WHERE source = ? AND reason IS NULL",
        (source,),
    )
    # The image with the highest draw always trains, so even the smallest source has training rows.
    highest = ledger.value("SELECT max(drawn) FROM kept WHERE source = ?", source)
    limit = min(share, highest or 0)
    for attempt in range(_RESCUE_ATTEMPTS):
        if _hold_out_below(ledger, source, name, limit):
            return [f"No image drew under data.held_out_share, so {name} has the nearest."] if attempt else []
        following = (
            "SELECT DISTINCT drawn FROM kept WHERE source = ? AND drawn >= ? ORDER BY 1 LIMIT 1 OFFSET 1"
        )
        if not (row := ledger.execute(following, (source, limit)).fetchone()):
            break
        limit = row[0]
    return [f"There are too few separate images to hold any out as {name}; name a set in data.held_out."]


def separate(ledger: Ledger) -> None:
    """A set that the data or the recipe names stays whole: training rows that show its images go."""
    _return_to_training(ledger)
    held_out_images = _KEYS_IN.format("split != :train")
    ledger.execute(
        f"UPDATE rows SET reason = :reason, detail = '' WHERE split = :train AND reason IS NULL"
        f" AND position IN ({_ROWS_SHOWING.format(held_out_images)})",
        {"train": TRAIN, "reason": Reason.HELD_OUT_IMAGE.value},
    )


def _hold_out_below(ledger: Ledger, source: int, name: str, limit: float) -> bool:
    ledger.execute(
        "UPDATE rows SET split = iif(drawn < ?, ?, ?) WHERE source = ? AND reason IS NULL",
        (limit, name, TRAIN, source),
    )
    _return_to_training(ledger)
    return ledger.value("SELECT EXISTS (SELECT 1 FROM kept WHERE source = ? AND split = ?)", source, name)


def _return_to_training(ledger: Ledger) -> None:
    """A drawn row that shares an image with a training row trains too, so no multi-image row is lost."""
    sharing = _ROWS_SHOWING.format(_KEYS_IN.format("split = :train"))
    update = (
        "UPDATE rows SET split = :train WHERE drawn IS NOT NULL AND split != :train"
        f" AND position IN ({sharing})"
    )
    while ledger.execute(update, {"train": TRAIN}).rowcount:
        pass
