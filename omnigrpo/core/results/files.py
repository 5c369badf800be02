"""Lists and checksums a folder's files, and writes files atomically."""

import hashlib
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from omnigrpo.core.errors import UserError


def inside(folder: Path, name: str) -> Path:
    """Join a name from a listing or a manifest to `folder`, and refuse one that would leave it."""
    relative = PurePosixPath(name)
    if relative.is_absolute() or ".." in relative.parts or not relative.parts:
        raise UserError(f"The file name {name!r} leads out of its folder. Remove or rename that file.")
    return folder / relative


def file_names(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Return each file's SHA-256, or an empty string for a file that is missing."""
    files = {name: inside(folder, name) for name in names}
    with ThreadPoolExecutor() as pool:
        return dict(zip(files, pool.map(_sha256, files.values()), strict=True))


def damaged_files(folder: Path, expected: Mapping[str, str]) -> list[str]:
    return [name for name, found in checksums(folder, expected).items() if found != expected[name]]


@contextmanager
def written_whole(file: Path) -> Iterator[Path]:
    """Yield a temporary path, then rename it to `file`. Readers see the old content or all of the new."""
    partial = file.with_name(f".{file.name}.{secrets.token_hex(8)}.partial")
    try:
        yield partial
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def write_whole(file: Path, text: str, *, durable: bool = False) -> None:
    """Replace a file's text atomically. `durable` calls fsync, so that this holds after a power cut."""
    with written_whole(file) as partial, partial.open("w", encoding="utf-8") as stream:
        stream.write(text)
        if durable:
            stream.flush()
            os.fsync(stream.fileno())


def write_unless_intact(file: Path, write: Callable[[Path], object], note: Path | None = None) -> None:
    """Call `write(file)`, unless the file has the checksum that an earlier call left in `note`."""
    note = note or file.with_name(f"{file.name}.sha256")
    if file.is_file() and note.is_file() and note.read_bytes() == _sha256(file).encode():
        return
    write(file)
    note.parent.mkdir(parents=True, exist_ok=True)
    note.write_text(_sha256(file))


def _sha256(file: Path) -> str:
    if not file.is_file():
        return ""
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
