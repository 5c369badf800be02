"""Megatron's `torch_dist` format, one region at a time.

Megatron's own saver and loader want the whole state at once, and the loader unpickles freely. These
stream, so memory follows the largest tensor, and they read in any layout what was written in another.
"""

import io
import json
import os
import pickle
import stat
import sys
import zipfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from omnigrpo.core.checkpoints.torch_dist_index import INDEX_FILE, Chunk, StoredTensor, read_index
from omnigrpo.core.errors import UserError
from omnigrpo.core.hub.tensors import Region

type Index = dict[str, StoredTensor]

_VERIFYING_THREADS = 4  # each holds a chunk twice
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


class DamagedChunkError(UserError):
    """A chunk that the index lists cannot be read, or fails its checksum."""


class TorchDistReader:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.index = read_index(folder)
        # Neighbouring regions often lie in one chunk, as when another saver stacked layers or experts.
        self._last: tuple[Chunk, Tensor] | None = None

    def read(self, region: Region) -> Tensor:
        stored = self.index.get(region.key)
        if stored is None or stored.shape != region.stored_shape:
            raise self._damaged(f"it has no {region.key} of shape {list(region.stored_shape)}")
        out = torch.empty(region.box.shape, dtype=getattr(torch, stored.dtype))
        filled = 0
        for chunk in stored.chunks:
            if chunk.box == region.box:
                return self._load(chunk)
            if overlap := chunk.box.overlap(region.box):
                last = self._last  # another thread may replace it
                if last is None or last[0] != chunk:
                    last = self._last = (chunk, self._load(chunk))
                out[overlap.within(region.box)] = last[1][overlap.within(chunk.box)]
                filled += overlap.size
        if filled != region.box.size:
            raise self._damaged(f"a part of {region.key} is missing")
        return out

    def verify(self) -> None:
        """Read every chunk, and refuse the checkpoint if one fails its checksum."""
        chunks = [chunk for stored in self.index.values() for chunk in stored.chunks]
        with ThreadPoolExecutor(_VERIFYING_THREADS) as pool:
            list(pool.map(lambda chunk: self._load(chunk).shape, chunks))

    def _load(self, chunk: Chunk) -> Tensor:
        try:
            with (self.folder / chunk.file).open("rb") as file:
                if not 0 <= chunk.length <= os.fstat(file.fileno()).st_size - chunk.start:
                    raise ValueError("it does not hold a chunk that the index lists")
                file.seek(chunk.start)
                archive = io.BytesIO(file.read(chunk.length))
            _check_records(zipfile.ZipFile(archive))
            archive.seek(0)
            return torch.load(archive, map_location="cpu", weights_only=True).reshape(chunk.box.shape)
        except MemoryError:
            raise
        except Exception as error:  # a damaged header can fail in any way
            raise self._damaged(f"cannot read {chunk.file}: {error}", DamagedChunkError) from None

    def _damaged(self, cause: str, kind: type[UserError] = UserError) -> UserError:
        return kind(f"The checkpoint {self.folder} is damaged: {cause}. Convert or copy it again.")


def _check_records(archive: zipfile.ZipFile) -> None:
    """Check each record against its CRC, which torch.save writes and torch.load never looks at."""
    if damaged := archive.testzip():
        raise ValueError(f"{damaged} fails its checksum")
    # No checksum covers this flag, and torch.load gives such a record's tensor uninitialised memory.
    if any(record.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY for record in archive.infolist()):
        raise ValueError("a record is marked as a directory")


def data_file(rank: int) -> str:
    return f"__{rank}_0.distcp"


def write_regions(regions: Iterable[tuple[Region, Tensor]], folder: Path, rank: int = 0) -> Index:
    """Write one rank's file. The folder is a checkpoint once `write_index` has every rank's result."""
    folder.mkdir(parents=True, exist_ok=True)
    name = data_file(rank)
    index: Index = {}
    with (folder / name).open("wb") as file:
        for region, tensor in regions:
            start = file.tell()
            torch.save(_alone(tensor).view(region.box.shape), file)
            dtype = str(tensor.dtype).removeprefix("torch.")
            stored = index.setdefault(region.key, StoredTensor(region.stored_shape, dtype, []))
            _require_one_dtype(region.key, stored.dtype, dtype)
            stored.chunks.append(Chunk(region.box, name, start, file.tell() - start))
        file.flush()
        os.fsync(file.fileno())
    return index


def write_index(indexes: Iterable[Index], folder: Path) -> None:
    tensors: dict[str, dcp.STORAGE_TYPES] = {}
    places = {}
    for index in indexes:
        for key, stored in index.items():
            properties = dcp.TensorProperties(getattr(torch, stored.dtype))
            entry = tensors.setdefault(
                sys.intern(key), dcp.TensorStorageMetadata(properties, torch.Size(stored.shape), [])
            )
            assert isinstance(entry, dcp.TensorStorageMetadata)
            _require_one_dtype(key, entry.properties.dtype, properties.dtype)
            for chunk in stored.chunks:
                offset = torch.Size(chunk.box.offset)
                entry.chunks.append(dcp.ChunkStorageMetadata(offset, torch.Size(chunk.box.shape)))
                # A pickle's bytes depend on which equal strings are one object.
                place = _StorageInfo(sys.intern(chunk.file), chunk.start, chunk.length)
                places[dcp.MetadataIndex(sys.intern(key), offset)] = place
    torch.save({}, folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps(_BACKENDS))
    (folder / INDEX_FILE).write_bytes(pickle.dumps(dcp.Metadata(tensors, storage_data=places)))


def _require_one_dtype[T](key: str, first: T, second: T) -> None:
    if first != second:
        raise UserError(f"The tensors fused into {key} differ in dtype. Save them in one.")


def _alone(tensor: Tensor) -> Tensor:
    """The tensor on the host with a storage of its own; torch.save writes a view's whole storage."""
    tensor = tensor.detach().cpu().contiguous()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()
