"""Reads and writes the small, sealed JSON files that hold state between runs."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from omnigrpo.core.errors import UserError
from omnigrpo.core.results.files import write_whole
from omnigrpo.core.results.manifest import sealed, unsealed

FORMAT_VERSION = 1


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
