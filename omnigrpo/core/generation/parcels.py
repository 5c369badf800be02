"""A bucket of tensors as one run of bytes, and the note that travels beside it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from omnigrpo.core.generation.buckets import Bucket
from omnigrpo.core.generation.engine import RefitError

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Parcel:
    names: list[str]
    dtypes: list[torch.dtype]
    shapes: list[list[int]]
    checksums: list[int]
    ipc_handle: dict[str, tuple[Any, ...]] | None = None  # by the GPU's UUID

    @property
    def sizes(self) -> list[int]:
        return [
            math.prod(shape) * kind.itemsize for shape, kind in zip(self.shapes, self.dtypes, strict=True)
        ]

    def unpack(self, data: Tensor) -> Bucket:
        pieces = zip(self.names, data.split(self.sizes), self.dtypes, self.shapes, strict=True)
        return [(name, piece.view(dtype).view(shape)) for name, piece, dtype, shape in pieces]

    def check(self, received: Bucket) -> None:
        """A transport that moves nothing, or moves it too late, leaves whatever the memory held."""
        found = dict(zip((name for name, _ in received), _checksums(received), strict=True))
        sent = zip(self.names, self.checksums, strict=True)
        if wrong := [name for name, checksum in sent if found.get(name) != checksum]:
            raise RefitError(
                f"{len(wrong)} tensors of a refit did not arrive as sent: {', '.join(wrong[:8])}"
            )


def pack(bucket: Bucket) -> tuple[Parcel, Tensor]:
    """Laid end to end, as vLLM's packed transfers expect. The widest types lead, so that all are aligned."""
    ordered = sorted(bucket, key=lambda named: -named[1].itemsize)
    tensors = [tensor.detach() for _, tensor in ordered]
    parcel = Parcel(
        [name for name, _ in ordered],
        [tensor.dtype for tensor in tensors],
        [list(tensor.shape) for tensor in tensors],
        _checksums(ordered),
    )
    return parcel, torch.cat([tensor.reshape(-1).view(torch.uint8) for tensor in tensors])


def _checksums(bucket: Sequence[tuple[str, Tensor]]) -> list[int]:
    """Sums of the bits, which wrap in their own width: a wider sum would first copy the tensor."""
    words = [tensor.detach().view(_INTEGERS[tensor.itemsize]) for _, tensor in bucket]
    return torch.stack([word.sum(dtype=word.dtype).long() for word in words]).tolist() if words else []
