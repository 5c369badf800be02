"""Our checkpoint: a `torch_dist` folder, the source's config and tokenizer in hf/, and a list of tensors."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Family
from omnigrpo.core.families.registry import load_family, read_config
from omnigrpo.core.hub.folder import copy_metadata
from omnigrpo.core.hub.tensors import HubTensor, Shape
from omnigrpo.core.results.files import damaged_files
from omnigrpo.core.results.manifest import MANIFEST, read_manifest

FORMAT_VERSION = 1
LISTING = "checkpoint.json"  # written last
CHECKSUMS_FILE = "checksums.json"  # a save has this, where a stage's result has a manifest
OPTIMIZER_FOLDER = "optimizer"  # inside a save, which is a whole checkpoint without it


@dataclass(frozen=True)
class SourceTensor:
    """A hub tensor as the source had it. An export gives it back in this form."""

    shape: Shape
    dtype: str


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.metadata_folder = folder / "hf"
        try:
            listing = json.loads((folder / LISTING).read_bytes())
            version = listing["format_version"]
        except (OSError, ValueError, KeyError, TypeError):
            raise UserError(
                f"{folder} is not a whole omnigrpo checkpoint: it has no readable {LISTING}. "
                "Make one with `omnigrpo convert SOURCE --out DIR`."
            ) from None
        if version != FORMAT_VERSION:
            raise UserError(f"{folder} has checkpoint format {version}, which is too new. Upgrade omnigrpo.")
        self.source_tensors = {
            name: SourceTensor(tuple(shape), dtype) for name, (shape, dtype) in listing["tensors"].items()
        }

    @cached_property
    def family(self) -> Family:
        return load_family(self.metadata_folder)

    @cached_property
    def tensors(self) -> list[HubTensor]:
        return [self.family.locate(name, tensor.shape) for name, tensor in self.source_tensors.items()]


def damaged_small_files(folder: Path) -> list[str]:
    """Return the listed files that have changed. Tensors are left out: each is checked as it is read."""
    listing = _checksums_file(folder)
    try:
        if listing.name == CHECKSUMS_FILE:
            listed = json.loads(listing.read_bytes())
        else:
            listed = manifest.files if (manifest := read_manifest(folder)) else {}
    except ValueError:
        return [listing.name]
    return damaged_files(folder, {name: listed[name] for name in listed if not name.endswith(".distcp")})


def check_small_files(folder: Path) -> None:
    """Refuse a checkpoint whose index, listing, config or tokenizer has changed since it was written."""
    if damaged := [name for name in damaged_small_files(folder) if not name.startswith(OPTIMIZER_FOLDER)]:
        raise UserError(
            f"The checkpoint {folder} is damaged: {', '.join(damaged[:3])} changed or went missing. Make or "
            f"copy it again, or remove its {_checksums_file(folder).name} if you changed it on purpose."
        )


def _checksums_file(folder: Path) -> Path:
    return folder / (CHECKSUMS_FILE if (folder / CHECKSUMS_FILE).exists() else MANIFEST)


def finish_checkpoint(
    folder: Path, metadata_folder: Path, tensors: Mapping[str, SourceTensor], family: Family | None = None
) -> None:
    """Turn a `torch_dist` folder into our checkpoint. It gets the config of `family`, if that is given."""
    copy_metadata(metadata_folder, folder / "hf")
    portable = (family or load_family(metadata_folder)).portable_config()
    if portable != read_config(metadata_folder):
        (folder / "hf" / "config.json").write_text(json.dumps(portable, indent=2))
    listed = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    (folder / LISTING).write_text(json.dumps({"format_version": FORMAT_VERSION, "tensors": listed}))
