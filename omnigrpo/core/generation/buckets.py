"""A stream of tensors in bounded batches, so that no process holds a model twice."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from omnigrpo.core.generation.engine import NamedTensors

if TYPE_CHECKING:
    from torch import Tensor

BUCKET_BYTES = 2**28

type Bucket = list[tuple[str, Tensor]]


def in_buckets(tensors: NamedTensors, bucket_bytes: int = BUCKET_BYTES) -> Iterator[Bucket]:
    """A tensor that is larger than a bucket travels alone."""
    bucket: Bucket = []
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > bucket_bytes:
            yield bucket
            bucket, size = [], 0
        bucket.append((name, tensor))
        size += tensor.nbytes
    if bucket:
        yield bucket
