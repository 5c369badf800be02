"""Maps a hub tensor to its place among a Megatron checkpoint's stored tensors.

One description serves conversion, export and refit, in both directions: after its transforms, a hub tensor
is its regions, laid end to end. Regions alone fuse, split, stack and interleave whole rows.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, Literal, Protocol

from omnigrpo.core.errors import UserError
from omnigrpo.core.recipes.train import LoraTarget, Part

if TYPE_CHECKING:
    from torch import Tensor

BUCKET_BYTES = 2**28

type Shape = tuple[int, ...]
type NamedTensors = Iterable[tuple[str, Tensor]]
type Bucket = list[tuple[str, Tensor]]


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
        """Return the index of this box in a tensor that holds `outer`."""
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
        """Return the same region of one layer or expert, where `count` of them share a leading axis."""
        return Region(
            self.key, (count, *self.stored_shape), Box((index, *self.box.offset), (1, *self.box.shape))
        )


class StoredTensors(Protocol):
    """A checkpoint on disk, or a model spread over ranks."""

    def read(self, region: Region) -> Tensor: ...


@dataclass(frozen=True)
class Transpose:
    """The hub stores the last two axes the other way round."""

    def to_stored(self, tensor: Tensor) -> Tensor:
        return tensor.mT

    to_hub = to_stored

    def stored_shape(self, shape: Shape) -> Shape:
        return *shape[:-2], shape[-1], shape[-2]


@dataclass(frozen=True)
class Interleave:
    """Along `axis` the hub alternates the channels of `parts` tensors, which we lay end to end."""

    axis: int  # from the first
    parts: int = 2

    def to_stored(self, tensor: Tensor) -> Tensor:
        return self._swap(tensor, (-1, self.parts))

    def to_hub(self, tensor: Tensor) -> Tensor:
        return self._swap(tensor, (self.parts, -1))

    def stored_shape(self, shape: Shape) -> Shape:
        return shape

    def _swap(self, tensor: Tensor, sizes: Shape) -> Tensor:
        return tensor.unflatten(self.axis, sizes).transpose(self.axis, self.axis + 1).reshape(tensor.shape)


@dataclass(frozen=True)
class HubTensor:
    name: str
    shape: Shape
    regions: tuple[Region, ...]
    part: Part | Literal["unused"]
    transforms: tuple[Transpose | Interleave, ...] = ()  # in order, on the way from the hub
    lora_target: LoraTarget | None = None

    def split(self, tensor: Tensor) -> list[tuple[Region, Tensor]]:
        """Return what each region holds of this hub tensor. `assemble` undoes it."""
        for transform in self.transforms:
            tensor = transform.to_stored(tensor)
        return cut(tensor, self.regions)

    def assemble(self, stored: StoredTensors) -> Tensor:
        import torch

        shape, pieces = self.shape, [stored.read(region).reshape(-1) for region in self.regions]
        for transform in self.transforms:
            shape = transform.stored_shape(shape)
        tensor = (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).view(shape)
        for transform in reversed(self.transforms):
            tensor = transform.to_hub(tensor)
        return tensor.contiguous()


def cut(tensor: Tensor, regions: Sequence[Region]) -> list[tuple[Region, Tensor]]:
    """Return the views of a tensor that is these regions laid end to end."""
    pieces = tensor.reshape(-1).split([region.box.size for region in regions])
    return [(region, piece.view(region.box.shape)) for region, piece in zip(regions, pieces, strict=True)]


def whole_region(key: str, shape: Shape) -> Region:
    return Region(key, shape, Box.rows(0, shape))


def whole_tensor(name: str, shape: Shape, part: Part | Literal["unused"], key: str = "") -> HubTensor:
    return HubTensor(name, shape, (whole_region(key or name, shape),), part)


def interleaved_regions(key: str, rows: Sequence[int], groups: int, tail: Shape) -> list[tuple[Region, ...]]:
    """Return the regions of tensors that are fused group by group: a share of each, then the next share."""
    shares = [count // groups for count in rows]
    return [
        tuple(
            Region(key, (sum(rows), *tail), Box.rows(g * sum(shares) + sum(shares[:place]), (share, *tail)))
            for g in range(groups)
        )
        for place, share in enumerate(shares)
    ]


def in_turn(parts: Sequence[Sequence[Region]], rows: int) -> tuple[Region, ...]:
    """Lay parts end to end or, if `rows` is not 0, let them take turns every so many rows."""
    if not rows or len(parts) == 1:
        return tuple(region for part in parts for region in part)
    runs = (
        [
            replace(it, box=Box.rows(it.box.offset[0] + start, (rows, *it.box.shape[1:])))
            for it in part
            for start in range(0, it.box.shape[0], rows)
        ]
        for part in parts
    )
    return tuple(region for turn in zip(*runs, strict=True) for region in turn)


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


def in_buckets(tensors: NamedTensors, bucket_bytes: int = BUCKET_BYTES) -> Iterator[Bucket]:
    """Batch tensors, so that no process holds a model twice. One that is larger than a bucket goes alone."""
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
