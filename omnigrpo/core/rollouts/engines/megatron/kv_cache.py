"""The cache of every layer's keys, values and states, and how many groups fit in it.

A group slot holds one group: its prompt's keys and values once, and a slot for each of its completions.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from omnigrpo.core.errors import UserError
from omnigrpo.core.hardware import GIB
from omnigrpo.core.layers.spec import CacheTensor, GroupSizes, LayerSpec
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.rollouts.engines.megatron.sizes import WORKING_BYTES


class KvCache:
    def __init__(
        self, layers: Iterable[LayerSpec], sizes: GroupSizes, groups: int, tp: int, like: Tensor
    ) -> None:
        self.samples, self.groups, self.device = sizes.samples, groups, like.device

        def allocate(one: CacheTensor) -> Tensor:
            dtype = torch.float32 if one.is_fp32 else like.dtype
            return like.new_zeros(groups * one.shape[0], *one.shape[1:], dtype=dtype)

        self.by_layer = [[allocate(tensor) for tensor in layer.cache(tp, sizes)] for layer in layers]

    def slots(self, group: int) -> slice:
        return slice(group * self.samples, (group + 1) * self.samples)


def max_groups_in_cache(
    wanted: int, group_bytes: int, settings: GenerationSettings, make_room: Callable[[], None]
) -> int:
    if torch.cuda.is_available():
        share = settings.gpu_memory_fraction * torch.cuda.mem_get_info()[1]
        room = _free_up(min(share, wanted * group_bytes), make_room)
        remedy = "Raise generation.gpu_memory_fraction, spread the model over more GPUs"
    else:
        room, remedy = settings.cpu_cache_gib * GIB, "Raise generation.cpu_cache_gib"
    if room < group_bytes:
        raise UserError(
            f"One group needs {group_bytes / GIB:.3g} GiB of cache, and there is room for "
            f"{max(room, 0) / GIB:.3g}. {remedy}, or lower generation.max_new_tokens."
        )
    return min(wanted, int(room // group_bytes)) if group_bytes else wanted


def _free_up(wanted: float, make_room: Callable[[], None]) -> float:
    """Free as many of these bytes as can be had, by the cheapest means that is enough."""
    for release in (torch.cuda.empty_cache, make_room):
        if _free_bytes() < wanted:
            release()
    return min(wanted, _free_bytes())


def _free_bytes() -> int:
    return torch.cuda.mem_get_info()[0] - WORKING_BYTES
