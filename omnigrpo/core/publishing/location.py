"""Where a published model lies, and the location that is a plain folder."""

import shutil
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from omnigrpo.core.errors import UserError
from omnigrpo.core.results.files import damaged_files, inside
from omnigrpo.core.results.manifest import Manifest, read_manifest
from omnigrpo.core.results.slot import Result, Slot


class Location(Protocol):
    def check_writable(self) -> None: ...

    def read_manifest(self) -> Manifest | None:
        """None until a model is wholly there."""

    def holds(self, key: str) -> bool:
        """Whether the model with this key is there. Refuses a damaged one, or another one."""

    def put(self, files: Mapping[str, Path], manifest: Manifest) -> None:
        """Store the files, read them back, and only then show the manifest."""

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
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=slot.staging.name, dir=folder.parent) as staging:
        built = Path(staging) / "model"
        for name in manifest.files:
            file = inside(built, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            copy(name, file)
        if damaged := damaged_files(built, manifest.files):
            raise UserError(
                f"The copy of {', '.join(damaged[:3])} does not match its checksum, so {folder} was not "
                "written. The source is damaged; publish the model again."
            )
        return slot.commit(built, manifest)
