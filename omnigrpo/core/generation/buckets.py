"""A stream of tensors in bounded batches, so that no process holds a model twice."""

from collections.abc import Iterator

from torch import Tensor

from omnigrpo.core.generation.engine import NamedTensors

BUCKET_BYTES = 2**27


def in_buckets(tensors: NamedTensors) -> Iterator[list[tuple[str, Tensor]]]:
    bucket: list[tuple[str, Tensor]] = []
    size = 0
    for name, tensor in tensors:
        bucket.append((name, tensor))
        size += tensor.nbytes
        if size >= BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket
