"""Stores the state that a recipe's nightly runs share, such as the next row to train on."""

from datetime import datetime, timedelta
from pathlib import Path
from typing import Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import BaseModel, ValidationError

from omnigrpo.core.errors import UserError
from omnigrpo.core.results.files import write_whole
from omnigrpo.core.results.manifest import sealed, unsealed
from omnigrpo.infra.host.home import home

FORMAT_VERSION = 1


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


class StateFile(BaseModel):
    """A small file that is replaced whole, so that a kill or a power cut leaves the old one or the new."""

    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, file: Path) -> Self:
        if not file.exists():
            return cls()
        try:
            values = unsealed(file.read_bytes())
            if StateFile.model_validate(values).format_version > FORMAT_VERSION:
                raise UserError(f"{file} was written by a newer omnigrpo. Upgrade omnigrpo.")
            return cls.model_validate(values)
        except ValueError as error:
            cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
            raise UserError(
                f"{file} is damaged: {cause}. Remove it, or correct it and take out its `seal`."
            ) from None

    def write(self, file: Path) -> None:
        write_whole(file, sealed(self.model_dump(mode="json"), indent=2), durable=True)


class _Rows(StateFile):
    next_row: int = 0


def next_row(name: str) -> int:
    return _Rows.read(nights_folder(name) / "rows.json").next_row


def use_rows(name: str, up_to: int) -> None:
    """Mark the rows before `up_to` as used. Until then, every night resumes the same training."""
    _Rows(next_row=up_to).write(nights_folder(name) / "rows.json")
