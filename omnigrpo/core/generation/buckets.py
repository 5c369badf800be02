"""A stream of tensors in bounded batches, so that no process holds a model twice."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from omnigrpo.core.generation.engine import NamedTensors

if TYPE_CHECKING:
    from torch import Tensor


def in_buckets(tensors: NamedTensors, bucket_bytes: int = 2**27) -> Iterator[list[tuple[str, Tensor]]]:
    bucket: list[tuple[str, Tensor]] = []
    size = 0
    for name, tensor in tensors:
        bucket.append((name, tensor))
        size += tensor.nbytes
        if size >= bucket_bytes:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket
