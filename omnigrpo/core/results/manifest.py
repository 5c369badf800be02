"""Reads and writes `manifest.json`, which records a result's inputs and files, and other sealed JSON.

A folder without a manifest is unfinished. A seal is a checksum that a JSON object holds of its other values.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from omnigrpo.core.errors import UserError
from omnigrpo.core.results.files import checksums, file_names

MANIFEST = "manifest.json"
FORMAT_VERSION = 1
SEAL = "seal"  # checked before a format's version, so no later format may compute it otherwise


class DamagedManifestError(ValueError):
    pass


def digest(value: Any) -> str:
    """Return a short hash of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    format_version: int = FORMAT_VERSION
    stage: str
    key: str  # the digest of `stage` and `inputs`
    inputs: dict[str, Any]
    summary: dict[str, Any]
    files: dict[str, str]  # SHA-256 by name
    seal: str = ""  # the digest of all the above, so that damage to this file shows too

    @classmethod
    def of(cls, stage: str, inputs: dict[str, Any], summary: dict[str, Any], files: dict[str, str]) -> Self:
        unsealed = cls(
            stage=stage, key=result_key(stage, inputs), inputs=inputs, summary=summary, files=files
        )
        return unsealed.model_copy(update={"seal": unsealed._expected_seal()})

    @classmethod
    def parse(cls, text: bytes, location: Path | str) -> Self:
        try:
            values = json.loads(text)
            if values["format_version"] > FORMAT_VERSION:
                raise UserError(
                    f"{location} was written in format {values['format_version']} by a newer omnigrpo; "
                    f"this one reads format {FORMAT_VERSION}. Upgrade omnigrpo."
                )
            manifest = cls.model_validate(values)
        except (ValueError, KeyError, TypeError, ValidationError) as error:
            raise DamagedManifestError(f"its {MANIFEST} cannot be read") from error
        if manifest.seal != manifest._expected_seal():
            raise DamagedManifestError(f"its {MANIFEST} was changed")
        return manifest

    @property
    def content(self) -> str:
        """A hash of the files' bytes. `key`, in contrast, is a hash of what they were made from."""
        return digest(self.files)

    def to_bytes(self) -> bytes:
        return json.dumps(self.model_dump(), indent=2).encode() + b"\n"

    def _expected_seal(self) -> str:
        return digest(self.model_dump(exclude={"seal"}))


def result_key(stage: str, inputs: dict[str, Any]) -> str:
    return digest([stage, inputs])


def read_manifest(folder: Path) -> Manifest | None:
    file = folder / MANIFEST
    return Manifest.parse(file.read_bytes(), folder) if file.is_file() else None


def describe(folder: Path, stage: str, inputs: dict[str, Any], summary: dict[str, Any]) -> Manifest:
    names = [name for name in file_names(folder) if name != MANIFEST]
    return Manifest.of(stage, inputs, summary, checksums(folder, names))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    with (folder / MANIFEST).open("wb") as file:
        file.write(manifest.to_bytes())
        os.fsync(file.fileno())


def sealed(values: Mapping[str, Any], indent: int | None = None) -> str:
    """Return the values as JSON text, with their seal."""
    plain = json.loads(json.dumps(values))  # as a reader will see them: every key is a string
    return json.dumps(plain | {SEAL: digest(plain)}, indent=indent)


def unsealed(text: bytes | str) -> dict[str, Any]:
    """Parse sealed JSON, or raise ValueError. The first release wrote no seals, so none is required."""
    values = json.loads(text)
    if not isinstance(values, dict):
        raise ValueError("it is not a JSON object")
    if SEAL in values:
        is_intact = values.pop(SEAL) == digest(values)
    else:  # the damage may have hit the seal's own name
        is_intact = digest(dict(list(values.items())[:-1])) not in values.values()
    if not is_intact:
        raise ValueError("it was changed after it was written")
    return values
