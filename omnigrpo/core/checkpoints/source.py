"""Pins and checks what `model.source` names, in seconds, with no torch and no weights loaded."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Literal, Protocol

from omnigrpo.core.checkpoints.checkpoint import LISTING, Checkpoint
from omnigrpo.core.checkpoints.megatron_bridge import find_iteration, refuse_legacy
from omnigrpo.core.checkpoints.torch_dist_index import INDEX_FILE, read_index
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.processor_files import check_processor_files
from omnigrpo.core.families.registry import RANDOM_PREFIX, load_family, random_config, read_config
from omnigrpo.core.hub import client as hub_client
from omnigrpo.core.hub.folder import (
    INDEX,
    METADATA_PATTERNS,
    HubWeights,
    has_stray_weights,
    metadata_files,
    weight_files,
    weight_names,
    weights_entry,
)
from omnigrpo.core.recipes.model import ModelSettings

type Layout = Literal["hub", "bridge", "omnigrpo"]

_HASH_WHOLE_BYTES = 2**24


class _Location(Protocol):
    @property
    def address(self) -> str: ...

    @property
    def identity(self) -> str: ...

    def folder(self, with_weights: bool) -> Path: ...


@dataclass(frozen=True)
class ModelSource:
    layout: Layout
    _asked: ModelSettings
    _metadata: _Location
    _weights: _Location

    @property
    def name(self) -> str:
        return self._weights.path.name if isinstance(self._weights, _Folder) else self._asked.source

    @property
    def identity(self) -> str:
        """What results are keyed by. A published model has its manifest's, wherever its files are."""
        return self.fingerprint

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the model's files, as they were when this was first asked for."""
        if self.is_hugging_face:
            return self._weights.identity
        return _digest([self._weights.identity, self._metadata.identity])

    @property
    def is_hugging_face(self) -> bool:
        return self.layout == "hub"

    @property
    def is_servable(self) -> bool:
        """Whether both engines load the source rightly as it stands. If not, convert and export it first."""
        if not self.is_hugging_face:
            return False
        weights = self._weights
        if isinstance(weights, _Folder) and has_stray_weights(weights.path):
            return False
        names = HubWeights(weights.path).shapes if isinstance(weights, _Folder) else ()
        return load_family(self.metadata_folder()).suits_vllm(names)

    @property
    def settings(self) -> ModelSettings:
        """Settings that name this very model from any folder, and after its hub branch has moved."""
        pinned = {"source": self._weights.address}
        if self.layout == "bridge":
            pinned["hf_config"] = self._metadata.address
        if isinstance(self._metadata, _HubModel):
            pinned["revision"] = self._metadata.commit
        return self._asked.model_copy(update=pinned)

    @property
    def pin(self) -> "ModelPin | None":
        """What a job checks the files against. None for a hub commit or a random model: those are fixed."""
        return ModelPin(self.settings, self.fingerprint) if isinstance(self._weights, _Folder) else None

    def check_files(self) -> None:
        """Refuse a model whose tokenizer or processor is missing or unreadable."""
        if not isinstance(self._metadata, _Random):
            check_processor_files(self.metadata_folder(), load_family(self.metadata_folder()))

    def metadata_folder(self) -> Path:
        """A folder with the config, tokenizer and processor files."""
        return self._metadata.folder(with_weights=False)

    def weights_folder(self) -> Path:
        return self._weights.folder(with_weights=True)


@dataclass(frozen=True)
class ModelPin:
    """A local model as a run found it, for a job to check before and after it reads the files."""

    settings: ModelSettings
    fingerprint: str

    def check(self) -> None:
        if resolve_model(self.settings).fingerprint != self.fingerprint:
            raise UserError(
                f"The model in {self.settings.source} has changed since this run started. "
                "Run the command again to use it as it is now."
            )


def resolve_model(settings: ModelSettings) -> ModelSource:
    path = Path(settings.source).expanduser().absolute()
    if (path / LISTING).exists():
        return ModelSource(
            "omnigrpo", settings, _hf_folder(Checkpoint(path).metadata_folder), _torch_dist(path)
        )
    if path.is_dir() and (iteration := find_iteration(path)):
        return _resolve_bridge(iteration, settings)
    location = _locate(settings.source, settings.revision, with_weights=True)
    return ModelSource("hub", settings, location, location)


def _resolve_bridge(iteration: Path, settings: ModelSettings) -> ModelSource:
    refuse_legacy(iteration, settings.hf_config)
    if not settings.hf_config:
        raise UserError(
            f"{iteration} is a Megatron checkpoint, which holds no tokenizer or Hugging Face config. "
            "Name the hub id or folder that has them, with --hf-config or model.hf_config."
        )
    metadata = _locate(settings.hf_config, settings.revision, with_weights=False)
    return ModelSource("bridge", settings, metadata, _torch_dist(iteration))


def _locate(source: str, revision: str | None, with_weights: bool) -> _Location:
    path = Path(source).expanduser()
    if source.startswith(RANDOM_PREFIX):
        return _Random(source)
    if path.is_dir():
        return _hf_folder(path, with_weights)
    if path.exists() or path.is_absolute() or source.startswith(".") or source.count("/") != 1:
        raise UserError(f"{source} is not a model folder or a hub id (owner/name). Check the path.")
    return _pin_hub_model(source, revision)


def _hf_folder(path: Path, with_weights: bool = False) -> "_Folder":
    read_config(path)
    return _Folder(path, metadata_files(path) + (weight_files(path) if with_weights else []))


def _torch_dist(folder: Path) -> "_Folder":
    read_index(folder)
    return _Folder(folder, [folder / INDEX_FILE, *sorted(folder.glob("*.distcp"))])


@dataclass(frozen=True)
class _Folder:
    path: Path
    files: Sequence[Path]

    @property
    def address(self) -> str:
        return str(self.path.resolve())

    @property
    def identity(self) -> str:
        return _digest(f"{file.name} {_fingerprint(file)}" for file in self.files)

    def folder(self, with_weights: bool) -> Path:
        return self.path


@dataclass(frozen=True)
class _HubModel:
    address: str
    commit: str

    @property
    def identity(self) -> str:
        return f"{self.address}@{self.commit}"

    def folder(self, with_weights: bool) -> Path:
        download = partial(hub_client.download, self.address, self.commit, "model")
        if not with_weights:
            return download(METADATA_PATTERNS)
        entry = weights_entry(download(METADATA_PATTERNS))
        if not ((folder := download([entry])) / entry).exists() or entry.endswith(".json"):
            download([INDEX])  # never beside a single file: vLLM would follow one that is out of date
        return download(weight_names(folder))


@dataclass(frozen=True)
class _Random:
    address: str

    @property
    def name(self) -> str:
        return self.address.removeprefix(RANDOM_PREFIX)

    @property
    def identity(self) -> str:
        return f"{self.address}@{_digest([json.dumps(random_config(self.name))])[:16]}"

    def folder(self, with_weights: bool) -> Path:
        from omnigrpo.core.checkpoints.random_models import cached_random_model

        return cached_random_model(self.name, self.identity.rpartition("@")[2], with_weights)


def _pin_hub_model(repo: str, revision: str | None) -> _HubModel:
    try:
        config = hub_client.download_file(repo, "config.json", revision)
    except (OSError, ValueError) as error:
        cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise UserError(
            f"{repo} is no local folder, and its config.json cannot be fetched from the hub ({cause}). "
            "Check the name, the revision and HF_TOKEN."
        ) from None
    read_config(config.parent)
    return _HubModel(repo, commit=config.parent.name)


def _fingerprint(file: Path) -> str:
    """Hash a small file whole, and a large one's start, size and time: hashing a model takes minutes."""
    with file.open("rb") as opened:
        start = hashlib.sha256(opened.read(_HASH_WHOLE_BYTES)).hexdigest()
    stat = file.stat()
    return start if stat.st_size <= _HASH_WHOLE_BYTES else f"{start} {stat.st_size} {stat.st_mtime_ns}"


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()
