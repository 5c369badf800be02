"""Schedules one DP replica's work: groups take free slots, and finished sequences leave the batch."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from omnigrpo.core.groups import Prompt
from omnigrpo.core.kernels.segments import index_tensor
from omnigrpo.core.rollouts.engine import Completions, Request
from omnigrpo.core.rollouts.engines.megatron.decoder import Decoder
from omnigrpo.core.rollouts.engines.megatron.graphs import EagerSteps
from omnigrpo.core.rollouts.engines.megatron.kv_cache import KvCache
from omnigrpo.core.rollouts.engines.megatron.route_log import RouteLog
from omnigrpo.core.rollouts.engines.megatron.sampler import Sampler
from omnigrpo.core.rollouts.engines.megatron.sequences import Sequences


@dataclass(frozen=True)
class QueuedRequest:
    index: int
    request: Request
    limit: int  # new tokens


@dataclass
class Scheduler:
    decoder: Decoder
    cache: KvCache
    sequences: Sequences
    sampler: Sampler
    steps: EagerSteps
    prefill_tokens: int  # in one pass, unless a prompt alone is longer
    routes: RouteLog | None = None

    def run(self, waiting: deque[QueuedRequest]) -> Completions:
        held: dict[int, QueuedRequest] = {}  # by group slot
        finished: Completions = {}
        while True:
            left = self.sequences.left()
            for group in [group for group in held if not any(left[self.cache.slots(group)])]:
                own = self.sequences.completions(self.cache.slots(group))
                finished[held.pop(group).index] = self.routes.attached(group, own) if self.routes else own
            admitted = self._admit(waiting, held)
            running = [slot for slot, tokens in enumerate(left) if tokens]
            prompt_tokens, rows, longest = self.decoder.groups.lockstep_max(
                sum(len(prompt.token_ids) for prompt in admitted.values()), len(running), max(left)
            )
            if admitted:
                self._prefill(admitted, prompt_tokens)
            elif prompt_tokens:
                self.decoder.dummy_moe_forward(prompt_tokens)
            elif rows:
                self.steps.run(self._decode, running, rows, min(longest, self.steps.at_once))
            else:
                return finished

    def _admit(self, waiting: deque[QueuedRequest], held: dict[int, QueuedRequest]) -> dict[int, Prompt]:
        admitted: dict[int, Prompt] = {}
        room = self.prefill_tokens
        for group in [group for group in range(self.cache.groups) if group not in held][: len(waiting)]:
            room -= len(waiting[0].request.prompt.token_ids)
            if admitted and room < 0:
                break
            job = held[group] = waiting.popleft()
            self.sequences.begin(self.cache.slots(group), job.request, job.limit)
            admitted[group] = job.request.prompt
        return admitted

    def _prefill(self, prompts: Mapping[int, Prompt], width: int) -> None:
        """Run each prompt once. Its last hidden state gives every completion a first token."""
        device, samples = self.cache.device, self.cache.samples
        ends = list(accumulate(len(prompt.token_ids) for prompt in prompts.values()))
        routes = self.routes.blank(ends[-1]) if self.routes else None
        hidden = self.decoder.prefill(prompts, width, self.cache, routes)
        if self.routes and routes is not None:
            self.routes.add_prefill(prompts, routes)
        lasts = [end - 1 for end in ends for _ in range(samples)]
        slots = [group * samples + sample for group in prompts for sample in range(samples)]
        self.sequences.extend(
            index_tensor(slots, device), partial(self._choose, hidden[index_tensor(lasts, device)])
        )

    def _decode(self, slots: Tensor) -> None:
        tokens, positions, cursors = self.sequences.last_tokens(slots)
        routes = self.routes.blank(len(slots)) if self.routes else None
        hidden = self.decoder.decode(tokens, positions, cursors, self.cache, routes)
        if self.routes and routes is not None:
            self.routes.add_step(cursors, routes)
        self.sequences.extend(cursors.slots, partial(self._choose, hidden))

    def _choose(self, hidden: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        if self.decoder.has_head:
            tokens, logprobs = self.sampler(self.decoder.logits(hidden), draws)
        else:
            tokens, logprobs = draws.new_empty(len(draws), dtype=torch.long), draws.new_empty(len(draws))
        self.decoder.groups.broadcast_from_last(tokens, logprobs)
        return tokens, logprobs
