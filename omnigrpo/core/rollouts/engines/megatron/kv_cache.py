"""The paged cache: every layer's keys and values by page, and its states by slot."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from omnigrpo.core.errors import UserError
from omnigrpo.core.hardware import GIB
from omnigrpo.core.kernels.segments import index_tensor
from omnigrpo.core.layers.spec import CacheLayout, LayerSpec
from omnigrpo.core.layers.state import LayerCache
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.rollouts.engines.megatron.sizes import WORKING_BYTES, CacheCosts, Capacity, GroupSizes

# Pinning host memory is slow, and PyTorch reuses it only for the same size, so it is taken in equal pieces.
_SWAP_BYTES = 2**22


class KvCache:
    """Holds memory only between `allocate` and `release`. Its tables of addresses never move."""

    def __init__(self, layers: Sequence[LayerSpec], layout: CacheLayout, like: Tensor) -> None:
        self.costs, self.device = CacheCosts.of(layers, layout, like.itemsize), like.device
        self._like, self._specs = like, [layer.cache(layout) for layer in layers]
        self._addresses = [like.new_zeros(len(own), dtype=torch.long) for own in self._specs]
        self.by_layer: list[LayerCache] = []
        self.release()

    def allocate(self, capacity: Capacity) -> None:
        counts = {"page": (capacity.pages,), "slot": (capacity.slots,), "rank": ()}
        for specs, addresses in zip(self._specs, self._addresses, strict=True):
            tensors = [
                self._like.new_zeros(*counts[it.per], *it.shape, dtype=it.dtype and getattr(torch, it.dtype))
                for it in specs
            ]
            addresses.copy_(index_tensor([tensor.data_ptr() for tensor in tensors], self.device))
            self.by_layer.append(LayerCache(tensors, addresses))
        self.capacity = capacity
        self.free_slots, self.free_pages = (list(range(n))[::-1] for n in (capacity.slots, capacity.pages))

    def release(self) -> None:
        size = sum(tensor.nbytes for layer in self.by_layer for tensor in layer.tensors if tensor.is_cuda)
        self.capacity, self.by_layer = Capacity(0, 0), []
        if size and _free_bytes() < size:
            torch.cuda.empty_cache()  # else the trainer would have to fit its tensors into the cache's blocks

    def take(self, slots: int, pages: int) -> tuple[list[int], list[int]]:
        return [self.free_slots.pop() for _ in range(slots)], [self.free_pages.pop() for _ in range(pages)]

    def give_back(self, slots: Sequence[int], pages: Sequence[int]) -> None:
        self.free_slots += slots
        self.free_pages += pages

    def swap_out(self, slots: Sequence[int], pages: Sequence[int]) -> list[Tensor]:
        """Copy these slots and pages to the host, and free them.

        A state's remainder stays behind, which halves the copy. It only keeps roundings from adding up.
        """
        self.give_back(slots, pages)
        kept = (
            tensor[own, 0] if halved else tensor[own] for tensor, own, halved in self._indexed(slots, pages)
        )
        return [piece.to("cpu", non_blocking=True) for values in kept for piece in _pieces(values)]

    def swap_in(self, slots: Sequence[int], pages: Sequence[int], copies: Sequence[Tensor]) -> None:
        remaining = iter(copies)
        for tensor, own, halved in self._indexed(slots, pages):
            if halved:
                tensor, remainder = tensor.unbind(1)
                remainder.index_fill_(0, own, 0)
            values = tensor.new_empty(len(own), *tensor.shape[1:])
            for piece in _pieces(values):
                piece.copy_(next(remaining), non_blocking=True)
            tensor[own] = values
        assert next(remaining, None) is None

    def _indexed(self, slots: Sequence[int], pages: Sequence[int]) -> Iterator[tuple[Tensor, Tensor, bool]]:
        indices = {"slot": index_tensor(slots, self.device), "page": index_tensor(pages, self.device)}
        for specs, layer in zip(self._specs, self.by_layer, strict=True):
            pairs = zip(specs, layer.tensors, strict=True)
            yield from (
                (tensor, indices[it.per], it.has_remainder) for it, tensor in pairs if it.per != "rank"
            )


def _pieces(values: Tensor) -> tuple[Tensor, ...]:
    return values.view(-1).split(_SWAP_BYTES // values.itemsize)


def fitting_capacity(
    costs: CacheCosts,
    group: GroupSizes,
    count: int,
    settings: GenerationSettings,
    make_room: Callable[[], None],
) -> Capacity:
    """Return the capacity for `count` groups, or as much of it as this rank has room for."""
    if torch.cuda.is_available():
        share = costs.fixed + settings.gpu_memory_fraction * torch.cuda.mem_get_info()[1]
        room = _free_up(min(share, costs.size(costs.for_groups(group, count))), make_room)
        remedy = "Raise generation.gpu_memory_fraction, spread the model over more GPUs"
    else:
        room, remedy = costs.fixed + settings.cpu_cache_gib * GIB, "Raise generation.cpu_cache_gib"
    if room < (least := costs.size(costs.for_groups(group))):
        copies = f", with {costs.fixed / GIB:.3g} for generation.precision's experts" * bool(costs.fixed)
        raise UserError(
            f"One group needs {least / GIB:.3g} GiB of cache{copies}, and there is room for "
            f"{max(room, 0) / GIB:.3g}. {remedy}, or lower generation.max_new_tokens."
        )
    return costs.divide(room, group, count)


def _free_up(wanted: float, make_room: Callable[[], None]) -> float:
    """Free as many of these bytes as can be had, by the cheapest means that is enough."""
    for release in (torch.cuda.empty_cache, make_room):
        if _free_bytes() < wanted:
            release()
    return min(wanted, _free_bytes())


def _free_bytes() -> int:
    return torch.cuda.mem_get_info()[0] - WORKING_BYTES
