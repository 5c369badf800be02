"""Our checkpoint: a `torch_dist` folder, the source's config and tokenizer in hf/, and a list of tensors.

A LoRA checkpoint holds only adapters, and names the checkpoint whose weights they adapt.
"""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from omnigrpo.core.checkpoints.torch_dist_index import read_index
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.family import Family
from omnigrpo.core.families.registry import load_family, read_config
from omnigrpo.core.hub.folder import copy_metadata
from omnigrpo.core.hub.tensors import HubTensor, Shape
from omnigrpo.core.recipes.train import LoraSettings
from omnigrpo.core.results.files import damaged_files
from omnigrpo.core.results.manifest import MANIFEST, read_manifest

FORMAT_VERSION = 1
LORA_FORMAT_VERSION = 2
BASE_FOLDER = "base"  # inside a LoRA checkpoint that stands alone
LISTING = "checkpoint.json"  # written last
CHECKSUMS_FILE = "checksums.json"  # a save has this, where a stage's result has a manifest
OPTIMIZER_FOLDER = "optimizer"  # inside a save, which is a whole checkpoint without it


@dataclass(frozen=True)
class SourceTensor:
    """A hub tensor as the source had it. An export gives it back in this form."""

    shape: Shape
    dtype: str


class LoraListing(BaseModel):
    settings: LoraSettings
    base: str  # the folder of the adapted checkpoint, relative to this one, so that both can move
    model: str | None = None  # the `model.source` and `model.revision` that it was converted from
    revision: str | None = None


class Checkpoint:
    lora: LoraListing | None = None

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
        if version not in (FORMAT_VERSION, LORA_FORMAT_VERSION):
            raise UserError(f"{folder} has checkpoint format {version}, which is too new. Upgrade omnigrpo.")
        self.source_tensors = {
            name: SourceTensor(tuple(shape), dtype) for name, (shape, dtype) in listing["tensors"].items()
        }
        if version == LORA_FORMAT_VERSION:
            self.lora = LoraListing.model_validate(listing["lora"])

    @property
    def base(self) -> "Checkpoint":
        """The checkpoint that holds the weights: this one, unless it holds only adapters."""
        if not self.lora:
            return self
        if not (folder := (self.folder / self.lora.base).resolve()).is_dir():
            raise UserError(
                f"{self.folder} holds only LoRA adapters, and their base weights are not in {folder}. "
                "Put them back, or make them again: `omnigrpo train` does, with the recipe that trained it."
            )
        return Checkpoint(folder)

    @cached_property
    def family(self) -> Family:
        return load_family(self.metadata_folder)

    @cached_property
    def tensors(self) -> list[HubTensor]:
        return [self.family.locate(name, tensor.shape) for name, tensor in self.source_tensors.items()]

    @cached_property
    def is_rounded_on_export(self) -> bool:
        """Whether the weights were trained in fp32, and their source's dtype is bf16."""
        embedding = self.family.language_tensors[0]
        stored = read_index(self.base.folder).get(embedding.regions[0].key)
        listed = self.source_tensors.get(embedding.name)
        return bool(stored and listed and (stored.dtype, listed.dtype) == ("float32", "bfloat16"))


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
    folder: Path,
    metadata_folder: Path,
    tensors: Mapping[str, SourceTensor],
    family: Family | None = None,
    lora: LoraListing | None = None,
) -> None:
    """Turn a `torch_dist` folder into our checkpoint. It gets the config of `family`, if that is given."""
    copy_metadata(metadata_folder, folder / "hf")
    portable = (family or load_family(metadata_folder)).portable_config()
    if portable != read_config(metadata_folder):
        (folder / "hf" / "config.json").write_text(json.dumps(portable, indent=2))
    _write_listing(folder, tensors, lora)


def copy_base_into(copy: Path, original: Checkpoint) -> None:
    """Make the copy of a LoRA checkpoint stand alone, by giving it the weights that it adapts."""
    if original.lora:
        ignored = shutil.ignore_patterns(MANIFEST)
        shutil.copytree(original.base.folder, copy / BASE_FOLDER, ignore=ignored, dirs_exist_ok=True)
        _write_listing(copy, original.source_tensors, original.lora.model_copy(update={"base": BASE_FOLDER}))


def _write_listing(folder: Path, tensors: Mapping[str, SourceTensor], lora: LoraListing | None) -> None:
    listed = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    listing: dict[str, Any] = {"format_version": FORMAT_VERSION, "tensors": listed}
    if lora:
        listing |= {"format_version": LORA_FORMAT_VERSION, "lora": lora.model_dump(mode="json")}
    (folder / LISTING).write_text(json.dumps(listing))
