"""Where each of a rank's tensors lies in the whole model: the basis of loading, saving and refit."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory, is_main_replica
from torch import Tensor

from omnigrpo.core.devices import compute_device
from omnigrpo.core.families.family import Family
from omnigrpo.core.families.vision import VisionEncoder
from omnigrpo.core.hub.tensors import BUCKET_BYTES, Box, NamedTensors, Region, StoredTensors, cut


@dataclass(frozen=True, eq=False)
class Shard:
    tensor: Tensor  # a parameter or buffer of this rank
    regions: tuple[Region, ...]
    is_main: bool  # of all the ranks that hold these regions, this one speaks for them

    def fill(self, target: Tensor, stored: StoredTensors) -> Tensor:
        """Read these regions into a tensor of the shard's shape."""
        for region, view in cut(target.detach(), self.regions):
            view.copy_(stored.read(region))
        return target


@dataclass(frozen=True)
class _Holder:
    rank: int
    box: Box
    dtype: torch.dtype


type Fetch = Callable[[str, _Holder, Box], Tensor]  # one broadcast, of part of a stored tensor


class ModelShards:
    """Building one, and `read`, are collective: every rank makes the same calls in the same order."""

    def __init__(self, family: Family, shards: Sequence[Shard]) -> None:
        self._family, self._device, self.shards = family, compute_device(), shards
        self._local: dict[str, dict[Box, tuple[Shard, int]]] = defaultdict(dict)
        for shard in self.shards:
            for index, region in enumerate(shard.regions):
                self._local[region.key][region.box] = (shard, index)
        self._holders = self._find_holders()

    def load(self, stored: StoredTensors) -> None:
        for shard in self.shards:
            shard.fill(shard.tensor, stored)

    def load_hub_tensors(self, tensors: NamedTensors) -> None:
        for name, tensor in tensors:
            for region, piece in self._family.locate(name, tuple(tensor.shape)).split(tensor):
                for box in self._local.get(region.key, ()):
                    if overlap := box.overlap(region.box):
                        self._view(region.key, box)[overlap.within(box)] = piece[overlap.within(region.box)]

    def read(self, region: Region) -> Tensor:
        """The region's present values, on every rank. It may be a view of the model's own tensor."""
        return self._assemble(region, self._fetch)

    def reading_ahead(self) -> StoredTensors:
        """Return a reader for one pass over unchanging weights, which fetches experts a bucket at a time."""
        return _ReadAhead(self._assemble, self._fetch)

    def _assemble(self, region: Region, fetch: Fetch) -> Tensor:
        holders = self._holders[region.key]
        parts = [(holder, overlap) for holder in holders if (overlap := holder.box.overlap(region.box))]
        if len(parts) == 1:
            return fetch(region.key, *parts[0])
        out = torch.empty(region.box.shape, dtype=holders[0].dtype, device=self._device)
        for holder, overlap in parts:
            out[overlap.within(region.box)] = fetch(region.key, holder, overlap)
        return out

    def _fetch(self, key: str, holder: _Holder, box: Box) -> Tensor:
        if holder.rank == dist.get_rank():
            part = self._view(key, holder.box)[box.within(holder.box)].contiguous()
        else:
            part = torch.empty(box.shape, dtype=holder.dtype, device=self._device)
        if dist.get_world_size() > 1:
            dist.broadcast(part, holder.rank)
        return part

    def _view(self, key: str, box: Box) -> Tensor:
        # Cut anew each time, because the data-parallel wrapper moves parameters into its own buffers.
        shard, index = self._local[key][box]
        return cut(shard.tensor.detach(), shard.regions)[index][1]

    def _find_holders(self) -> Mapping[str, list[_Holder]]:
        own = [
            (region.key, _Holder(dist.get_rank(), region.box, shard.tensor.dtype))
            for shard in self.shards
            if shard.is_main
            for region in shard.regions
        ]
        holders = defaultdict(list)
        for rank_holders in gather_objects(own):
            for key, holder in rank_holders:
                holders[key].append(holder)
        return dict(holders)


class _ReadAhead:
    """Reads stacked experts with a broadcast for each bucket, as one for each expert would be slow."""

    def __init__(self, assemble: Callable[[Region, Fetch], Tensor], fetch: Fetch) -> None:
        self._assemble, self._fetch = assemble, fetch
        self._held: dict[str, tuple[Box, Tensor]] = {}  # by key, oldest first

    def read(self, region: Region) -> Tensor:
        return self._assemble(region, self._from_bucket)

    def _from_bucket(self, key: str, holder: _Holder, box: Box) -> Tensor:
        if len(box.shape) != 3 or box.shape[0] != 1:  # no expert of a stack
            return self._fetch(key, holder, box)
        if key not in self._held or self._held[key][0].overlap(box) != box:
            (first, *corner), (experts, *matrix) = holder.box.offset, holder.box.shape
            fitting = max(BUCKET_BYTES // (math.prod(matrix) * holder.dtype.itemsize), 1)
            bucket = Box((box.offset[0], *corner), (min(fitting, first + experts - box.offset[0]), *matrix))
            self._held = dict([it for it in self._held.items() if it[0] != key][-1:])  # an adapter has two
            self._held[key] = bucket, self._fetch(key, holder, bucket)
        bucket, values = self._held[key]
        return values[box.within(bucket)].contiguous()


def gather_objects[T](own: T) -> list[T]:
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    return gathered


def language_shards(language: Any, prefix: str) -> Iterator[Shard]:
    """Megatron's own account of how it cut each tensor."""
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    described = language.sharded_state_dict(metadata=metadata)
    for name, tensor in language.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            entry = described[name]
            pieces = entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]
            yield Shard(tensor, _regions(pieces, prefix), is_main_replica(entry.replica_id))


def _regions(pieces: Iterable[Any], prefix: str) -> tuple[Region, ...]:
    return tuple(
        Region(
            prefix + piece.key, tuple(piece.global_shape), Box(piece.global_offset, tuple(piece.local_shape))
        )
        for piece in pieces
    )


def vision_shards(vision: VisionEncoder) -> Iterator[Shard]:
    for name, region in vision.regions().items():
        yield Shard(vision.get_parameter(name), (region,), dist.get_rank() == 0)
