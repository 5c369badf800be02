"""The interface to the place where a model is published, and its implementation for a plain folder."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from filelock import FileLock

from omnigrpo.core.errors import UserError
from omnigrpo.core.results.files import damaged_files, file_names, inside
from omnigrpo.core.results.manifest import Manifest, read_manifest
from omnigrpo.core.results.slot import Result, Slot


class Location(Protocol):
    def check_writable(self) -> None: ...

    def read_manifest(self) -> Manifest | None:
        """Return the manifest, or None until the whole model is stored."""

    def holds(self, key: str) -> bool:
        """Return whether the model with this key is stored. Raise if it is damaged, or if another is."""

    def put(self, files: Mapping[str, Path], manifest: Manifest) -> None:
        """Store the files, read them back, and only then write the manifest.

        After a ConnectionError, or a kill, the same call continues where this one stopped.
        """

    def download(self, name: str, file: Path) -> None: ...


@dataclass(frozen=True)
class FolderLocation:
    folder: Path

    def check_writable(self) -> None:
        Slot(self.folder, "").check_writable()

    def read_manifest(self) -> Manifest | None:
        return read_manifest(self.folder)

    def holds(self, key: str) -> bool:
        return Slot(self.folder, key).find() is not None

    def put(self, files: Mapping[str, Path], manifest: Manifest) -> None:
        copy_verified(manifest, lambda name, file: shutil.copyfile(files[name], file), self.folder)

    def download(self, name: str, file: Path) -> None:
        try:
            shutil.copyfile(inside(self.folder, name), file)
        except FileNotFoundError:
            raise UserError(f"{self.folder} is damaged: {name} is missing. Publish it again.") from None


def copy_verified(manifest: Manifest, copy: Callable[[str, Path], object], folder: Path) -> Result:
    """Fill `folder` with a manifest's files, all or nothing. `copy` writes one name to one path."""
    slot = Slot(folder, manifest.key)
    if there := slot.find():
        return there
    slot.check_writable()
    with _staging(slot) as built:
        _copy_missing(manifest, copy, built)
        if damaged := damaged_files(built, manifest.files):
            raise UserError(
                f"The copy of {', '.join(damaged[:3])} does not match its checksum, so {folder} was not "
                "written. The source is damaged; publish the model again."
            )
        return slot.commit(built, manifest)


@contextmanager
def _staging(slot: Slot) -> Iterator[Path]:
    """Yield a folder to copy into. If a killed process left one behind, the copy continues there."""
    parent, prefix = slot.folder.parent, slot.staging.name
    parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as locks:
        left = (copy.parent for copy in parent.glob(f"{prefix}*/model"))
        staging = next((folder for folder in left if _adopt(folder, locks)), None)
        if staging is None:
            staging = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
            locks.enter_context(FileLock(staging / "lock"))
        try:
            yield staging / "model"
        finally:
            shutil.rmtree(staging / "model", ignore_errors=True)
            locks.close()
            shutil.rmtree(staging, ignore_errors=True)


def _adopt(staging: Path, locks: ExitStack) -> bool:
    try:
        locks.enter_context(FileLock(staging / "lock", blocking=False))
    except OSError:  # a live process holds it, or it is another user's
        return False
    return (staging / "model").exists()


def _copy_missing(manifest: Manifest, copy: Callable[[str, Path], object], built: Path) -> None:
    for stray in set(file_names(built)) - manifest.files.keys():
        (built / stray).unlink()
    for name in damaged_files(built, manifest.files):
        file = inside(built, name)
        file.parent.mkdir(parents=True, exist_ok=True)
        copy(name, file)
        with file.open("rb") as written:
            os.fsync(written.fileno())  # some file systems say only now that they are full
