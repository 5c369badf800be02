"""Decides which rows are held out. No image, judged by its pixels, is both trained on and held out."""

import hashlib

from omnigrpo.core.data.ingest import DataSource
from omnigrpo.core.data.row_index import RowIndex
from omnigrpo.core.data.rows import TRAIN, Reason
from omnigrpo.core.recipes.data import DataSettings

_KEYS_IN = "SELECT key FROM kept JOIN shown USING (position) WHERE {}"
_ROWS_SHOWING = "SELECT position FROM shown WHERE key IN ({})"
_TEXT_ONLY = "position NOT IN (SELECT position FROM uses)"
_SPLIT_ATTEMPTS = 50  # each raises the threshold by one image, until some row is held out


def draw(key: str) -> float:
    """Hash an image's key to a number in [0, 1). There is no seed, so new data never moves an image."""
    return int.from_bytes(hashlib.sha256(f"split {key}".encode()).digest()[:6]) / 2**48


def assign_splits(source: DataSource, index: RowIndex, settings: DataSettings) -> list[str]:
    """Hold out some of a source's rows, unless it or the recipe names a held-out set. Return notes."""
    splits = index.splits(source.number)
    if source.held_out_as or (TRAIN in splits and len(splits) > 1) or not splits:
        return []
    notes = []
    if TRAIN not in splits:
        notes.append(f"{source.given} has no training split, so {' and '.join(splits)} is trained on.")
        index.execute("UPDATE rows SET split = ? WHERE source = ?", (TRAIN, source.number))
    if not settings.held_out:
        notes += _split_by_image(index, source.number, f"{source.prefix}val", settings.held_out_share)
    return notes


def remove_leaks(index: RowIndex) -> None:
    """Drop the training rows that have a held-out image or text-only question, so named sets stay whole."""
    _return_to_training(index)
    questions = f"SELECT question FROM kept WHERE split != :train AND {_TEXT_ONLY}"
    leaks = {
        Reason.HELD_OUT_IMAGE: f"position IN ({_ROWS_SHOWING.format(_KEYS_IN.format('split != :train'))})",
        Reason.HELD_OUT_QUESTION: f"{_TEXT_ONLY} AND question IN ({questions})",
    }
    for reason, leak in leaks.items():
        index.execute(
            f"UPDATE rows SET reason = :reason, detail = ''"
            f" WHERE split = :train AND reason IS NULL AND {leak}",
            {"train": TRAIN, "reason": reason.value},
        )


def _split_by_image(index: RowIndex, source: int, name: str, share: float) -> list[str]:
    """Hold out, as the set `name`, the rows whose first image draws below `share`. Return notes."""
    index.create_function("draw", 1, draw)
    index.execute(
        "UPDATE rows SET drawn = draw(coalesce("
        " (SELECT key FROM shown WHERE position = rows.position AND place = 0), question))"
        " WHERE source = ? AND reason IS NULL",
        (source,),
    )
    # The image with the highest draw always trains, so even the smallest source has training rows.
    highest = index.value("SELECT max(drawn) FROM kept WHERE source = ?", source)
    limit = min(share, highest or 0)
    for attempt in range(_SPLIT_ATTEMPTS):
        if _hold_out_below(index, source, name, limit):
            return [f"No image drew under data.held_out_share, so {name} has the nearest."] if attempt else []
        following = (
            "SELECT DISTINCT drawn FROM kept WHERE source = ? AND drawn >= ? ORDER BY 1 LIMIT 1 OFFSET 1"
        )
        if not (row := index.execute(following, (source, limit)).fetchone()):
            break
        limit = row[0]
    return [f"There are too few separate images to hold any out as {name}; name a set in data.held_out."]


def _hold_out_below(index: RowIndex, source: int, name: str, limit: float) -> bool:
    index.execute(
        "UPDATE rows SET split = iif(drawn < ?, ?, ?) WHERE source = ? AND reason IS NULL",
        (limit, name, TRAIN, source),
    )
    _return_to_training(index)
    return index.value("SELECT EXISTS (SELECT 1 FROM kept WHERE source = ? AND split = ?)", source, name)


def _return_to_training(index: RowIndex) -> None:
    """Move drawn rows that share an image with a training row to training, so that none is dropped."""
    sharing = _ROWS_SHOWING.format(_KEYS_IN.format("split = :train"))
    update = (
        "UPDATE rows SET split = :train WHERE drawn IS NOT NULL AND split != :train"
        f" AND position IN ({sharing})"
    )
    while index.execute(update, {"train": TRAIN}).rowcount:
        pass
