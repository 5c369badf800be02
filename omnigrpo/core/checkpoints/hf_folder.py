"""Reading and writing Hugging Face folders, one tensor at a time."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from omnigrpo.core.checkpoints.tensor_map import Shape
from omnigrpo.core.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

_INDEX = "model.safetensors.index.json"
_SHARD_BYTES = 2**30  # a shard is held in memory until it is written
# What a model needs beside its weights: config, tokenizer, chat template, processor and licence.
METADATA_PATTERNS = (
    "config.json",
    "generation_config.json",
    "*processor_config.json",
    "tokenizer*",
    "added_tokens.json",
    "special_tokens_map.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "LICENSE*",
)


def metadata_files(folder: Path) -> list[Path]:
    return sorted({path for pattern in METADATA_PATTERNS for path in folder.glob(pattern) if path.is_file()})


def copy_metadata(source: Path, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for path in metadata_files(source):
        shutil.copyfile(path, out / path.name)


def weight_files(folder: Path) -> list[Path]:
    if (folder / _INDEX).exists():
        try:
            names = set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values())
        except (ValueError, KeyError) as error:
            raise UserError(f"Cannot read {folder / _INDEX}: {error}. Download it again.") from None
    else:
        names = {"model.safetensors"}
    files = [folder / Path(name).name for name in sorted(names)]
    if missing := [path.name for path in files if not path.is_file()]:
        raise UserError(
            f"{folder} lacks {', '.join(missing)}. Download the whole model, or save it as safetensors."
        )
    return files


class HubWeights:
    def __init__(self, folder: Path) -> None:
        self.shapes: dict[str, Shape] = {}
        self._files: dict[str, Path] = {}
        for path in weight_files(folder):
            try:
                with safe_open(path, "numpy") as file:
                    shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise UserError(f"{path} is damaged ({error}). Download or save it again.") from None
            self.shapes |= shapes
            self._files |= dict.fromkeys(shapes, path)

    def read(self, name: str) -> Tensor:
        # Opened anew each time: a mapping that stays open keeps all that was read resident.
        with safe_open(self._files[name], "pt") as file:
            return file.get_tensor(name)


def write_weights(tensors: Iterable[tuple[str, Tensor]], out: Path) -> None:
    shards: list[list[str]] = []
    pending: dict[str, Tensor] = {}
    pending_bytes = total_bytes = 0
    for name, tensor in tensors:
        if pending and pending_bytes + tensor.nbytes > _SHARD_BYTES:
            shards.append(_flush(pending, out / f"shard-{len(shards)}"))
            pending_bytes = 0
        pending[name] = tensor.contiguous()
        pending_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    shards.append(_flush(pending, out / f"shard-{len(shards)}"))
    _name_shards(shards, total_bytes, out)


def _flush(pending: dict[str, Tensor], path: Path) -> list[str]:
    from safetensors.torch import save_file

    save_file(pending, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone
    names = list(pending)
    pending.clear()
    return names


def _name_shards(shards: list[list[str]], total_bytes: int, out: Path) -> None:
    if len(shards) == 1:
        (out / "shard-0").rename(out / "model.safetensors")
        return
    weight_map = {}
    for number, names in enumerate(shards):
        file_name = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        (out / f"shard-{number}").rename(out / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (out / _INDEX).write_text(json.dumps(index, indent=2))
