"""Opens the files that rows name, on disk or inside zip archives, and refuses any outside the data folder.

An archive is read in place, whether it is one file or split into parts.
"""

import bisect
import functools
import hashlib
import io
import itertools
import os
import posixpath
import struct
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

from omnigrpo.core.data.rows import Drop, NamedImage, Reason
from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.data import LimitSettings

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_LOCAL_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and of the extra field
_HARMLESS_BYTES = 64 * 2**20  # below this, a high ratio is just compressible text


@dataclass(frozen=True)
class StoredFile:
    """The location of a file on disk or in an archive. It is small enough to send to a worker."""

    name: str
    size: int
    version: int  # its modification time or checksum
    parts: tuple[Path, ...]  # the file itself, or the archive that holds it
    member: zipfile.ZipInfo | None = None

    def open(self) -> IO[bytes]:
        return _open_member(self.parts, self.member) if self.member else self.parts[0].open("rb")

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
        found = [file for path in image.guesses if (file := self.find(path))]
        if len(found) == 1:
            return found[0]
        if found:
            raise Drop(
                Reason.IMAGE_MISSING, f"it may be {found[0].name} or {found[1].name}; give its folder too"
            )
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
        member = _find_member(members, name)
        return StoredFile(name, member.file_size, member.CRC, parts, member) if member else None

    def _list_archive(self, stem: str) -> tuple[tuple[Path, ...], dict[str, zipfile.ZipInfo]]:
        parts = _archive_parts(self.path, stem)
        return parts, _list_members(parts, self.limits) if parts else {}


def _hub_cache_of(folder: Path) -> Path | None:
    """Return the hub cache that holds `folder`, if any. A snapshot's files link to blobs in it."""
    for parent in folder.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("datasets--"):
            return parent.parent.parent
    return None


class _JoinedFile(io.RawIOBase):
    """Reads several files as their concatenation."""

    def __init__(self, parts: Sequence[Path]) -> None:
        self._parts = parts
        self._starts = [0, *itertools.accumulate(part.stat().st_size for part in parts)]
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._starts[-1])[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        index = bisect.bisect_right(self._starts, self._position) - 1
        if index == len(self._parts):
            return 0
        with self._parts[index].open("rb", buffering=0) as part:
            part.seek(self._position - self._starts[index])
            count = part.readinto(buffer)
        self._position += count
        return count


def _archive_parts(folder: Path, stem: str) -> tuple[Path, ...]:
    """Return `stem.zip`, or else its parts, from `stem.zip_aa` or `stem.zip.001` onwards, in order."""
    if (whole := folder / f"{stem}.zip").is_file():
        return (whole,)
    cut = [*folder.glob("*.zip_[a-z][a-z]"), *folder.glob("*.zip.[0-9][0-9]*")]
    return tuple(sorted(part for part in cut if part.name.startswith(f"{stem}.zip")))


def _list_members(parts: Sequence[Path], limits: LimitSettings) -> dict[str, zipfile.ZipInfo]:
    names = ", ".join(part.name for part in parts)
    try:
        with zipfile.ZipFile(io.BufferedReader(_JoinedFile(parts))) as archive:
            members = [info for info in archive.infolist() if not info.is_dir()]
        if any(info.header_offset < 0 for info in members):
            raise zipfile.BadZipFile("it is shorter than its directory says")
    except (zipfile.BadZipFile, OSError) as error:
        raise UserError(
            f"{names} in {parts[0].parent} is not a whole zip archive ({error}). "
            "A part is missing or cut short; download it again."
        ) from error
    _check_expansion(names, sum(part.stat().st_size for part in parts), members, limits)
    return {info.filename: info for info in members}


def _find_member(members: dict[str, zipfile.ZipInfo], path: str) -> zipfile.ZipInfo | None:
    """Find a member by its path as given, without its first folder, or under the archive's top folder."""
    top = next(iter(members), "").partition("/")[0]
    return members.get(path) or members.get(path.partition("/")[2]) or members.get(f"{top}/{path}")


def _open_member(parts: Sequence[Path], info: zipfile.ZipInfo) -> IO[bytes]:
    """Open a member by its offset, so that workers never load the directory of a huge archive."""
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        # Python cannot bound what the other methods expand to.
        raise UserError(f"{parts[0].name} is not compressed with deflate; zip it again, or unpack it.")
    file = io.BufferedReader(_JoinedFile(parts), 2**17)
    file.seek(info.header_offset)
    file.seek(sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))), io.SEEK_CUR)
    return zipfile.ZipExtFile(file, "r", info, close_fileobj=True)  # type: ignore[return-value]


def _check_expansion(names: str, size: int, members: list[zipfile.ZipInfo], limits: LimitSettings) -> None:
    # A member is never read past its declared size, so the directory's sizes are a safe bound.
    expanded = sum(info.file_size for info in members)
    if expanded > limits.archive_gib * 2**30:
        raise UserError(
            f"{names} expands to {expanded / 2**30:.1f} GiB, over the limit of {limits.archive_gib:g}. "
            "If you trust it, raise data.limits.archive_gib."
        )
    if expanded > max(limits.archive_ratio * size, _HARMLESS_BYTES):
        raise UserError(
            f"{names} expands to {expanded / size:.0f} times its size, over the limit of "
            f"{limits.archive_ratio:g}. If you trust it, raise data.limits.archive_ratio."
        )
