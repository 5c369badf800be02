"""Stores the state that a recipe's nightly runs share, such as the next row to train on."""

from datetime import datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from omnigrpo.core.errors import UserError
from omnigrpo.infra.host.home import home
from omnigrpo.infra.storage.state_file import StateFile


def nights_folder(name: str) -> Path:
    folder = home() / "nights" / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def night_of(moment: datetime, timezone: str) -> str:
    """Return the date of the night around `moment`. A night runs from noon to noon, dated by its evening."""
    try:
        zone = ZoneInfo(timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise UserError(
            f"timezone: give an IANA name such as Europe/Berlin or UTC, not {timezone!r}"
        ) from None
    return (moment.astimezone(zone) - timedelta(hours=12)).date().isoformat()


class _Rows(StateFile):
    next_row: int = 0


def next_row(name: str) -> int:
    return _Rows.read(nights_folder(name) / "rows.json").next_row


def use_rows(name: str, up_to: int) -> None:
    """Mark the rows before `up_to` as used. Until then, every night resumes the same training."""
    _Rows(next_row=up_to).write(nights_folder(name) / "rows.json")
