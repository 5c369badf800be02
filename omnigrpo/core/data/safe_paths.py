"""Resolves the paths that rows name, on disk or in archives, and refuses any that leave the data folder."""

import functools
import hashlib
import os
import posixpath
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from omnigrpo.core.data.archives import archive_parts, find_member, list_members, open_member
from omnigrpo.core.data.rows import Drop, NamedImage, Reason
from omnigrpo.core.recipes.data import LimitSettings


@dataclass(frozen=True)
class StoredFile:
    """The location of a file on disk or in an archive. It is small enough to send to a worker."""

    name: str
    size: int
    version: int  # its modification time or checksum
    parts: tuple[Path, ...]  # the file itself, or the archive that holds it
    member: zipfile.ZipInfo | None = None

    def open(self) -> IO[bytes]:
        return open_member(self.parts, self.member) if self.member else self.parts[0].open("rb")

    def content_hash(self) -> str:
        if self.member:  # the archive's own checksum saves reading it
            return f"{self.size}:{self.version}"
        with self.parts[0].open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


class DataFolder:
    def __init__(self, folder: Path, limits: LimitSettings) -> None:
        self.path = folder.resolve()
        self.limits = limits
        self._boundary = _hub_cache_of(self.path) or self.path
        self._archive = functools.cache(self._list_archive)
        self.find = functools.lru_cache(maxsize=256)(self._find)

    def find_image(self, image: NamedImage) -> StoredFile:
        for path in image.paths:
            if file := self.find(path):
                return file
        hint = "URLs are not fetched" if "://" in image.paths[0] else "a path starts at the data's folder"
        raise Drop(Reason.IMAGE_MISSING, f"{image.paths[0]} ({hint})")

    def _find(self, named: str) -> StoredFile | None:
        """Return the file at this path, or in the archive that is named like the path's first folder."""
        name = posixpath.normpath(named.replace("\\", "/"))
        try:
            path = Path(os.path.realpath(self.path / name))
            if name.split("/")[0] == ".." or (name.startswith("/") and not path.is_relative_to(self.path)):
                raise Drop(Reason.OUTSIDE_FOLDER, named)
            if not path.is_relative_to(self._boundary):
                raise Drop(Reason.OUTSIDE_FOLDER, f"{named}, by a link; move or mount its target here")
            if path.is_file():
                status = path.stat()
                return StoredFile(name, status.st_size, status.st_mtime_ns, (path,))
            stem, _, below = name.partition("/")
            parts, members = self._archive(stem) if below else ((), {})
        except (OSError, ValueError):  # not a possible file name
            return None
        member = find_member(members, name)
        return StoredFile(name, member.file_size, member.CRC, parts, member) if member else None

    def _list_archive(self, stem: str) -> tuple[tuple[Path, ...], dict[str, zipfile.ZipInfo]]:
        parts = archive_parts(self.path, stem)
        return parts, list_members(parts, self.limits) if parts else {}


def _hub_cache_of(folder: Path) -> Path | None:
    """Return the hub cache that holds `folder`, if any. A snapshot's files link to blobs in it."""
    for parent in folder.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("datasets--"):
            return parent.parent.parent
    return None
