"""How many groups the cache can hold at once."""

from collections.abc import Callable

import torch

from omnigrpo.core.errors import UserError
from omnigrpo.core.generation.megatron.sizes import WORKING_BYTES
from omnigrpo.core.hardware import GIB
from omnigrpo.core.recipes.generation import GenerationSettings


def berths_that_fit(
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
    """As much of it as can be had, by the cheapest means that is enough."""
    for release in (torch.cuda.empty_cache, make_room):
        if _free_bytes() < wanted:
            release()
    return min(wanted, _free_bytes())


def _free_bytes() -> int:
    return torch.cuda.mem_get_info()[0] - WORKING_BYTES
