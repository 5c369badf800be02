"""Checks images and stores them in Parquet shards, one to a row group, so that each is read alone."""

import hashlib
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from PIL.Image import DecompressionBombError, UnidentifiedImageError

from omnigrpo.core.data.rows import Drop, Reason, attempt
from omnigrpo.core.data.safe_paths import StoredFile
from omnigrpo.core.images import content_key, decode_image, pixel_count
from omnigrpo.core.recipes.data import LimitSettings
from omnigrpo.core.results.files import write_unless_intact, written_whole

_SCHEMA = pa.schema(
    [
        ("key", pa.string()),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("data", pa.binary()),
        ("reason", pa.string()),
        ("detail", pa.string()),
    ]
)


class ImageCheck(NamedTuple):
    """The result of decoding an image: its key and size, or the reason for dropping it."""

    key: str | None = None
    width: int | None = None
    height: int | None = None
    reason: str | None = None
    detail: str | None = None


@dataclass(frozen=True)
class ImageBatch:
    numbers: list[int]
    images: list[StoredFile | bytes]
    limits: LimitSettings
    folder: Path

    @property
    def shard(self) -> Path:
        """The shard's path. It hashes the inputs, so a later attempt reuses it only if they match."""
        digest = hashlib.sha256(self.limits.model_dump_json().encode())
        for image in self.images:
            digest.update(
                image
                if isinstance(image, bytes)
                else ascii((image.parts, image.name, image.size, image.version)).encode()
            )
        return self.folder / f"images-{digest.hexdigest()[:32]}.parquet"


def store_images(batch: ImageBatch) -> tuple[str, list[tuple[int, ImageCheck]]]:
    """Decode each image once and store its bytes unchanged. Return the shard's name and each result."""
    shard = batch.shard
    row_groups = (_row_group(image, batch.limits) for image in batch.images)
    write_unless_intact(shard, lambda file: _write(file, row_groups))
    table = pq.ParquetFile(shard).read(columns=list(ImageCheck._fields), use_threads=False)
    return shard.name, list(zip(batch.numbers, (ImageCheck(**row) for row in table.to_pylist()), strict=True))


def publish_shard(task: tuple[Path, Sequence[int], Path]) -> None:
    """Move a shard into place with only the given slots: the rest are faulty, unused or stored elsewhere."""
    shard, slots, target = task
    with pq.ParquetFile(shard) as file:
        if len(slots) < file.num_row_groups:
            _write(target, (file.read_row_group(slot, use_threads=False) for slot in slots))
        else:
            shard.replace(target)


def read_image(shard: pq.ParquetFile, slot: int) -> bytes:
    return shard.read_row_group(slot, columns=["data"], use_threads=False)["data"][0].as_py()


def _write(path: Path, row_groups: Iterable[pa.Table]) -> None:
    # Images are compressed already, and statistics would copy each one into the footer.
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    with written_whole(path) as partial, pq.ParquetWriter(partial, _SCHEMA, **options) as writer:
        for row_group in row_groups:
            writer.write_table(row_group)


def _row_group(image: StoredFile | bytes, limits: LimitSettings) -> pa.Table:
    row = attempt(inspect_image, image, limits)
    if isinstance(row, Drop):
        name = "" if isinstance(image, bytes) else f"{image.name}: "
        row = {"reason": row.reason.value, "detail": (name + row.detail).encode(errors="replace").decode()}
    return pa.Table.from_pylist([row], _SCHEMA)


def inspect_image(image: StoredFile | bytes, limits: LimitSettings) -> dict[str, Any]:
    """Return an image's key, width, height and bytes, or raise Drop."""
    data = _read(image, limits)
    too_large = f"over data.limits.megapixels ({limits.megapixels:g})"
    try:
        pixels = decode_image(data) if pixel_count(data) <= limits.megapixels * 1e6 else None
    except DecompressionBombError as error:
        raise Drop(Reason.IMAGE_TOO_LARGE, too_large) from error
    except UnidentifiedImageError as error:
        raise Drop(Reason.IMAGE_UNREADABLE, "not an image of a supported format") from error
    except MemoryError:
        raise
    except Exception as error:  # a damaged file can make a decoder raise anything
        raise Drop(Reason.IMAGE_UNREADABLE, str(error)) from error
    if pixels is None:
        raise Drop(Reason.IMAGE_TOO_LARGE, too_large)
    return {"key": content_key(pixels), "width": pixels.width, "height": pixels.height, "data": data}


def _read(image: StoredFile | bytes, limits: LimitSettings) -> bytes:
    if (len(image) if isinstance(image, bytes) else image.size) > limits.image_mib * 2**20:
        raise Drop(Reason.IMAGE_TOO_LARGE, f"over data.limits.image_mib ({limits.image_mib:g})")
    if isinstance(image, bytes):
        return image
    # Any other OSError is the disk's fault, not the image's: it fails the attempt and is never recorded.
    try:
        with image.open() as file:
            return file.read(image.size)
    except (zipfile.BadZipFile, zlib.error, EOFError, PermissionError) as error:
        raise Drop(Reason.IMAGE_UNREADABLE, str(error)) from error
