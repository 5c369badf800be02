"""Finds a stored result and checks it, or commits a new one atomically."""

import errno
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omnigrpo.core.errors import UserError
from omnigrpo.core.results.files import damaged_files
from omnigrpo.core.results.manifest import (
    DamagedManifestError,
    Manifest,
    digest,
    read_manifest,
    write_manifest,
)


@dataclass(frozen=True)
class Result:
    folder: Path
    manifest: Manifest
    reused: bool = False

    @property
    def summary(self) -> dict[str, Any]:
        return self.manifest.summary


class DamagedResultError(UserError):
    pass


@dataclass(frozen=True)
class Slot:
    folder: Path
    key: str

    @property
    def staging(self) -> Path:
        """The folder to build the result in. It is beside `folder`, so that committing is one rename."""
        return self.folder.with_name(f".{self.key}.{digest(self.folder.name)[:6]}.partial")

    def find(self) -> Result | None:
        """Return the result after checking its files' hashes, or None if the slot is empty."""
        if not self.folder.exists() or (self.folder.is_dir() and not any(self.folder.iterdir())):
            return None
        try:
            manifest = read_manifest(self.folder) if self.folder.is_dir() else None
        except DamagedManifestError:
            manifest = None
        if manifest is None or manifest.key != self.key:
            raise DamagedResultError(
                f"{self.folder} holds something else, and is never overwritten. Remove it, or name another."
            )
        if damaged := damaged_files(self.folder, manifest.files):
            raise DamagedResultError(
                f"{self.folder} is damaged: {', '.join(damaged[:3])} changed or went missing. "
                "Remove that folder, and it will be made again."
            )
        return Result(self.folder, manifest, reused=True)

    def check_writable(self) -> None:
        existing = next(parent for parent in self.folder.parents if parent.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UserError(f"Cannot create {self.folder}: {existing} is not a folder that you can write to.")
        if self.folder.is_mount():
            raise UserError(f"{self.folder} is a mount point, which cannot be replaced. Name a folder in it.")

    def commit(self, built: Path, manifest: Manifest) -> Result:
        """Write the manifest into `built` and move it into place. Nothing is ever overwritten."""
        write_manifest(built, manifest)
        try:
            built.rename(self.folder)
        except OSError as error:
            is_taken = error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR)
            if not is_taken or not (first := self.find()):
                raise
            shutil.rmtree(built)
            return first
        return Result(self.folder, manifest)
