"""Reading and writing Hugging Face folders, one tensor at a time."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from omnigrpo.core.errors import UserError
from omnigrpo.core.hub.tensors import NamedTensors, Shape, in_buckets

if TYPE_CHECKING:
    from torch import Tensor

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_WHOLE_INDEX = "whole.safetensors.index.json"
INDEXES = (INDEX, _WHOLE_INDEX)
ADAPTER_FOLDER = "adapter"  # apart, or transformers would add the adapter to the merged weights
WEIGHTS_KEY = "transformers_weights"
QUANTISATION_KEY = "quantization_config"
_SHARD_BYTES = 2**30  # a shard is held in memory until it is written
_FP8_VALUES = ("F8_E4M3", "F8_E5M2")  # and not E8M0, in which scales may come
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


def read_json(file: Path) -> dict[str, Any]:
    """Read a file of a model as strictly as transformers does: UTF-8, with no byte order mark."""
    try:
        values = json.loads(file.read_text(encoding="utf-8"))
        if not isinstance(values, dict):
            raise ValueError("it is not a JSON object")
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read {file}: {error}. Download it again, or save it as plain UTF-8."
        ) from None
    return values


def weights_entry(folder: Path) -> str:
    """Name the file or index that transformers loads. An earlier save may have left the other behind."""
    config = read_json(file) if (file := folder / "config.json").exists() else {}
    if named := config.get(WEIGHTS_KEY):
        return Path(named).name
    return INDEX if (folder / INDEX).exists() and not (folder / SINGLE_FILE).exists() else SINGLE_FILE


def weight_names(folder: Path) -> list[str]:
    """The files that hold the weights."""
    if (entry := folder / weights_entry(folder)).suffix != ".json":
        return [entry.name]
    if not isinstance(files := read_json(entry).get("weight_map"), dict):
        raise UserError(f"{entry} has no weight_map. Download it again.")
    return sorted({Path(name).name for name in files.values()})


def has_stray_weights(folder: Path) -> bool:
    """Whether vLLM, which follows the usual index or else takes every file, would read other weights."""
    if weights_entry(folder) in INDEXES:
        return False
    return (folder / INDEX).exists() or [it.name for it in folder.glob("*.safetensors")] != [SINGLE_FILE]


def weight_files(folder: Path) -> list[Path]:
    files = [folder / name for name in weight_names(folder)]
    if missing := [path.name for path in files if not path.is_file()]:
        raise UserError(
            f"{folder} lacks {', '.join(missing)}. Download the whole model, or save it as safetensors."
        )
    return files


class HubWeights:
    def __init__(self, folder: Path) -> None:
        self.shapes: dict[str, Shape] = {}
        self.in_fp8: set[str] = set()
        self._files: dict[str, Path] = {}
        for path in weight_files(folder):
            try:
                with safe_open(path, "numpy") as file:
                    slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise UserError(f"{path} is damaged ({error}). Download or save it again.") from None
            self.shapes |= {name: tuple(it.get_shape()) for name, it in slices.items()}
            self.in_fp8 |= {name for name, it in slices.items() if it.get_dtype().startswith(_FP8_VALUES)}
            self._files |= dict.fromkeys(slices, path)

    def read(self, name: str, index: int | None = None) -> Tensor:
        """The tensor, or one entry of its first axis."""
        # Opened anew each time: a mapping that stays open keeps all that was read resident.
        with safe_open(self._files[name], "pt") as file:
            return file.get_tensor(name) if index is None else file.get_slice(name)[index]


def write_weights(tensors: NamedTensors, out: Path, aside: NamedTensors = ()) -> None:
    """Tensors `aside` go into shards that only a second index lists, which config.json names.

    transformers follows that name and loads them. vLLM reads the usual index, and never sees them.
    """
    shards, other_shards = _write_shards(tensors, out, "model"), _write_shards(aside, out, "aside")
    if len(shards) == 1 and not other_shards:
        next(iter(shards)).rename(out / SINGLE_FILE)
        return
    _write_index(shards, out / INDEX)
    if other_shards:
        _write_index(shards | other_shards, out / _WHOLE_INDEX)
        config = json.loads((out / "config.json").read_bytes()) | {WEIGHTS_KEY: _WHOLE_INDEX}
        (out / "config.json").write_text(json.dumps(config, indent=2))


def _write_shards(tensors: NamedTensors, out: Path, stem: str) -> dict[Path, list[str]]:
    from safetensors.torch import save_file

    names: list[list[str]] = []
    for bucket in in_buckets(tensors, _SHARD_BYTES):
        save_file(dict(bucket), path := out / f"{stem}-{len(names)}", metadata={"format": "pt"})
        path.chmod(out.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone
        names.append([name for name, _ in bucket])
        bucket.clear()  # before the next one fills
    return {
        (out / f"{stem}-{number}").rename(out / f"{stem}-{number + 1:05}-of-{len(names):05}.safetensors"): own
        for number, own in enumerate(names)
    }


def _write_index(shards: dict[Path, list[str]], path: Path) -> None:
    weight_map = {name: shard.name for shard, names in shards.items() for name in names}
    total_size = sum(shard.stat().st_size for shard in shards)
    path.write_text(json.dumps({"metadata": {"total_size": total_size}, "weight_map": weight_map}, indent=2))
