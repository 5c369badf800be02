"""Keeps the experts that each token was routed to, on the device, until its group has finished."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from omnigrpo.core.groups import Completion, Prompt
from omnigrpo.core.kernels.segments import Cursors
from omnigrpo.core.layers.decode_groups import DecodeGroups
from omnigrpo.core.layers.language import LanguageSpec
from omnigrpo.core.layers.moe.spec import MoeSpec
from omnigrpo.core.rollouts.engines.megatron.kv_cache import KvCache


class RouteLog:
    """A rank keeps the choices that it made, and zeros for other layers and tokens. Sampling never waits."""

    def __init__(self, language: LanguageSpec, cache: KvCache, new_tokens: int, ranks: DecodeGroups) -> None:
        moe = next(layer for layer in language.kinds if isinstance(layer, MoeSpec))
        slots = cache.groups * cache.samples + 1  # idle rows write to the last
        dtype = torch.uint8 if moe.experts <= 256 else torch.int32  # NCCL has nothing between
        shape = slots, new_tokens, len(language.moe_layers), moe.top_k
        self._of_slots = torch.zeros(shape, dtype=dtype, device=cache.device)
        self._of_prompts: dict[int, Tensor] = {}  # by group slot
        self._cache, self._ranks = cache, ranks

    def blank(self, tokens: int) -> Tensor:
        """Return the zeros that one pass fills in."""
        return self._of_slots.new_zeros(tokens, *self._of_slots.shape[2:])

    def add_prefill(self, prompts: Mapping[int, Prompt], routes: Tensor) -> None:
        lengths = [len(prompt.token_ids) for prompt in prompts.values()]
        for group, own in zip(prompts, routes.split(lengths), strict=True):
            # The prompt's last token predicts each completion's first.
            self._of_prompts[group], self._of_slots[self._cache.slots(group), 0] = own[:-1], own[-1]

    def add_step(self, cursors: Cursors, routes: Tensor) -> None:
        self._of_slots[cursors.slots, cursors.own_lengths + 1] = routes

    def attached(self, group: int, completions: Sequence[Completion]) -> tuple[Completion, ...]:
        """Return a finished group's completions with their experts. The replica's ranks all call this."""
        lengths = [len(completion.token_ids) for completion in completions]
        slots = self._of_slots[self._cache.slots(group)]
        parts = [self._of_prompts.pop(group), *(slot[:n] for slot, n in zip(slots, lengths, strict=True))]
        whole = self._ranks.replica_max(torch.cat(parts)).cpu().numpy()
        of_prompt, *own = np.split(whole, np.cumsum([len(part) for part in parts[:-1]]))
        return tuple(
            replace(completion, routed_experts=routes, prompt_experts=of_prompt)
            for completion, routes in zip(completions, own, strict=True)
        )
