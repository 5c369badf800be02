"""The completions under way, kept on the device so that many steps can run before the host looks."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from omnigrpo.core.groups import Completion
from omnigrpo.core.kernels.segments import IDLE, Cursors, index_tensor, to_device
from omnigrpo.core.rollouts.engine import Request
from omnigrpo.core.rollouts.engines.megatron.sampler import DRAWS, uniform_draws


class Sequences:
    """Holds completions by slot. One slot is spare at the end, which the idle rows' index of -1 reaches."""

    def __init__(self, slots: int, new_tokens: int, stop_tokens: Sequence[int], device: torch.device) -> None:
        self._stop_tokens, self._stops = frozenset(stop_tokens), index_tensor(stop_tokens, device)
        counters = torch.zeros(4, slots + 1, dtype=torch.long, device=device)
        self._prompt_lengths, self._first_positions, self._counts, self._left = counters
        self._tokens = torch.zeros(slots + 1, new_tokens, dtype=torch.long, device=device)
        self._logprobs = torch.zeros(slots + 1, new_tokens, device=device)
        self._draws = torch.zeros(slots + 1, new_tokens, DRAWS, device=device)

    def begin(self, slots: slice, request: Request, limit: int) -> None:
        """Start a group in these slots. Sample i is seeded `seed + i`, as in vLLM."""
        draws = np.stack([uniform_draws(request.seed + i, limit) for i in range(slots.stop - slots.start)])
        self._draws[slots, :limit] = to_device(torch.from_numpy(draws), self._draws.device)
        self._prompt_lengths[slots] = len(request.prompt.token_ids)
        self._first_positions[slots] = request.prompt.next_position
        self._counts[slots], self._left[slots] = 0, limit

    def last_tokens(self, slots: Tensor) -> tuple[Tensor, Tensor, Cursors]:
        """Return these slots' last tokens, their positions and cursors. A finished one is an idle row."""
        slots = slots.where(self._left[slots] > 0, IDLE)
        last = self._counts[slots] - 1
        cursors = Cursors(slots, self._prompt_lengths[slots], last)
        return self._tokens[slots, last], self._first_positions[slots] + last, cursors

    def extend(self, slots: Tensor, choose: Callable[[Tensor], tuple[Tensor, Tensor]]) -> None:
        """Add a token to each slot. `choose` turns each row's draws into a token and its logprob."""
        counts, is_live = self._counts[slots], slots != IDLE
        tokens, logprobs = choose(self._draws[slots, counts])
        self._tokens[slots, counts], self._logprobs[slots, counts] = tokens, logprobs
        self._counts[slots] = counts + is_live
        self._left[slots] = (self._left[slots] - 1) * (is_live & (tokens[:, None] != self._stops).all(dim=1))

    def left(self) -> list[int]:
        """Return the most tokens that each slot may still take. This waits for the device."""
        return self._left[:-1].tolist()

    def completions(self, slots: slice) -> tuple[Completion, ...]:
        counts = self._counts[slots].tolist()
        tokens, logprobs = (part[slots, : max(counts)].tolist() for part in (self._tokens, self._logprobs))
        return tuple(
            Completion(
                tuple(ids[:n]), tuple(own[:n]), "stop" if ids[n - 1] in self._stop_tokens else "length"
            )
            for ids, own, n in zip(tokens, logprobs, counts, strict=True)
        )
