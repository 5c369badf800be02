"""Where a hub tensor lies among a Megatron checkpoint's stored tensors.

Every difference between the two (fused, interleaved, split or stacked) only moves whole rows. So one
description serves conversion, export and refit: a hub tensor is its regions, laid end to end.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Literal, Protocol

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.train import Part

if TYPE_CHECKING:
    from torch import Tensor

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class Box:
    offset: Shape
    shape: Shape

    @staticmethod
    def rows(start: int, shape: Shape) -> Box:
        return Box((start, *[0] * (len(shape) - 1))[: len(shape)], shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def overlap(self, other: Box) -> Box | None:
        starts = tuple(map(max, self.offset, other.offset))
        ends = map(min, self._ends(), other._ends())
        shape = tuple(end - start for start, end in zip(starts, ends, strict=True))
        return Box(starts, shape) if all(extent > 0 for extent in shape) else None

    def within(self, outer: Box) -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        return tuple(
            slice(start - origin, end - origin)
            for start, end, origin in zip(self.offset, self._ends(), outer.offset, strict=True)
        )

    def _ends(self) -> list[int]:
        return [start + extent for start, extent in zip(self.offset, self.shape, strict=True)]


@dataclass(frozen=True)
class Region:
    key: str
    stored_shape: Shape
    box: Box

    def stacked(self, index: int, count: int) -> Region:
        """The same region of one layer or expert, where `count` of them share a leading axis."""
        return Region(
            self.key, (count, *self.stored_shape), Box((index, *self.box.offset), (1, *self.box.shape))
        )


class StoredTensors(Protocol):
    """A checkpoint on disk, or a model spread over ranks."""

    def read(self, region: Region) -> Tensor: ...


@dataclass(frozen=True)
class HubTensor:
    name: str
    shape: Shape
    regions: tuple[Region, ...]
    part: Part | Literal["unused"]

    def assemble(self, stored: StoredTensors) -> Tensor:
        import torch

        pieces = [stored.read(region).reshape(-1) for region in self.regions]
        return (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).view(self.shape)


def cut(tensor: Tensor, regions: Sequence[Region]) -> list[tuple[Region, Tensor]]:
    """Views of a tensor that is these regions laid end to end."""
    pieces = tensor.reshape(-1).split([region.box.size for region in regions])
    return [(region, piece.view(region.box.shape)) for region, piece in zip(regions, pieces, strict=True)]


def whole_region(key: str, shape: Shape) -> Region:
    return Region(key, shape, Box.rows(0, shape))


def whole_tensor(name: str, shape: Shape, part: Part | Literal["unused"], key: str = "") -> HubTensor:
    return HubTensor(name, shape, (whole_region(key or name, shape),), part)


def interleaved_regions(key: str, rows: Sequence[int], groups: int, tail: Shape) -> list[tuple[Region, ...]]:
    """The regions of tensors that are fused group by group: a share of each, then the next share."""
    shares = [count // groups for count in rows]
    return [
        tuple(
            Region(key, (sum(rows), *tail), Box.rows(g * sum(shares) + sum(shares[:place]), (share, *tail)))
            for g in range(groups)
        )
        for place, share in enumerate(shares)
    ]


def require_tensors(expected: Mapping[str, Shape], found: Mapping[str, Shape], where: object) -> None:
    """Refuse a checkpoint with a missing, extra or misshapen tensor, naming it."""
    problems = [f"{name} is missing" for name in expected if name not in found]
    problems += [f"{name} is not part of this model" for name in found if name not in expected]
    problems += [
        f"{name} has shape {list(found[name])}, not {list(shape)}"
        for name, shape in expected.items()
        if found.get(name, shape) != shape
    ]
    if problems:
        more = f"; and {len(problems) - 8} more" if len(problems) > 8 else ""
        raise UserError(
            f"The tensors in {where} do not match the model's config: {'; '.join(problems[:8])}{more}. "
            "Download or save the checkpoint again, with its own config.json."
        )


if TYPE_CHECKING:
    from torch import Tensor

BUCKET_BYTES = 2**28

type NamedTensors = Iterable[tuple[str, Tensor]]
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
