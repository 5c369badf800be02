"""What each layer remembers, and the two passes that use it.

A berth holds one group: its prompt's keys and values once, and a slot for each of its completions.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor

from omnigrpo.core.errors import UserError
from omnigrpo.core.groups import Prompt
from omnigrpo.core.hardware import GIB
from omnigrpo.core.kernels.segments import ROOT, Cursors, Segments, index_tensor
from omnigrpo.core.layers.attention.decode_kernels import attend_to_cache
from omnigrpo.core.layers.attention.kernels import shared_prompt_attention
from omnigrpo.core.layers.mamba.decode_kernels import fork_prompt, mamba_step
from omnigrpo.core.layers.mamba.kernels import mamba_scan
from omnigrpo.core.layers.spec import ATTENTION, MAMBA
from omnigrpo.core.layers.state import KeyValues, MambaState, ScanWeights
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.rollouts.engines.megatron.sizes import WORKING_BYTES, CacheSizes


class Cache:
    """By the layer's place in `pattern`."""

    def __init__(self, sizes: CacheSizes, pattern: str, berths: int, like: Tensor) -> None:
        self.sizes, self.berths, self.device = sizes, berths, like.device
        slots = berths * sizes.samples
        self.key_values = {
            layer: KeyValues(
                like.new_zeros(berths, sizes.prompt_tokens, *sizes.key_value),
                like.new_zeros(slots, sizes.new_tokens, *sizes.key_value),
            )
            for layer, kind in enumerate(pattern)
            if kind == ATTENTION
        }
        self.mamba = {
            layer: MambaState(
                like.new_empty(slots, *sizes.window),
                like.new_empty(slots, *sizes.state, dtype=torch.float32),
                like.new_empty(slots, *sizes.recent),
            )
            for layer, kind in enumerate(pattern)
            if kind == MAMBA
        }

    def slots(self, berth: int) -> slice:
        return slice(berth * self.sizes.samples, (berth + 1) * self.sizes.samples)


class Pass(Protocol):
    """One trip through the layers."""

    @property
    def width(self) -> int:
        """The most tokens that any lane brings to it."""

    @property
    def positions(self) -> Tensor: ...

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor: ...
    def scan(self, layer: int, zxbcdt: Tensor, weights: ScanWeights) -> Tensor: ...


@dataclass(frozen=True)
class Prefill:
    """Whole prompts, end to end, through the trainer's own kernels."""

    cache: Cache
    prompts: Mapping[int, Prompt]  # by berth
    width: int

    @cached_property
    def segments(self) -> Segments:
        return Segments(tuple(len(p.token_ids) for p in self.prompts.values()), (ROOT,) * len(self.prompts))

    @cached_property
    def positions(self) -> Tensor:
        return self._on_device([torch.arange(length) for length in self.segments.lengths])

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.cache.key_values[layer].of_prompts[self._berths, self.positions] = torch.stack([k, v], dim=1)
        return shared_prompt_attention(q, k, v, self.segments)

    def scan(self, layer: int, zxbcdt: Tensor, weights: ScanWeights) -> Tensor:
        state = self.cache.mamba[layer]
        for berth, own in zip(self.prompts, zxbcdt.split(list(self.segments.lengths)), strict=True):
            fork_prompt(own, weights, state, self.cache.slots(berth))
        head_dim, state_dim = state.states.shape[2:]
        scan = partial(mamba_scan, groups=state.groups, head_dim=head_dim, state_dim=state_dim)
        dt_bias, a = weights.dt_bias.float(), -weights.a_log.float().exp()
        return scan(
            zxbcdt, weights.conv_weight, weights.conv_bias, dt_bias, a, weights.d, segments=self.segments
        )

    @cached_property
    def _berths(self) -> Tensor:
        return self._on_device([torch.full((len(p.token_ids),), berth) for berth, p in self.prompts.items()])

    def _on_device(self, by_prompt: Sequence[Tensor]) -> Tensor:
        return index_tensor(torch.cat(list(by_prompt)), self.cache.device)


@dataclass(frozen=True)
class Decode:
    """One more token of some slots."""

    cache: Cache
    cursors: Cursors

    @property
    def width(self) -> int:
        return len(self.cursors.slots)

    @property
    def positions(self) -> Tensor:
        return self.cursors.prompt_lengths + self.cursors.own_lengths

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend_to_cache(q, k, v, self.cache.key_values[layer], self.cursors)

    def scan(self, layer: int, zxbcdt: Tensor, weights: ScanWeights) -> Tensor:
        return mamba_step(zxbcdt, weights, self.cache.mamba[layer], self.cursors)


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
    """As much of it as can be had, by the cheapest means that is enough."""
    for release in (torch.cuda.empty_cache, make_room):
        if _free_bytes() < wanted:
            release()
    return min(wanted, _free_bytes())


def _free_bytes() -> int:
    return torch.cuda.mem_get_info()[0] - WORKING_BYTES
