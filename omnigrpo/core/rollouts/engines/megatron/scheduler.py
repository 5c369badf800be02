"""One lane's work in one call: groups take free berths, and finished sequences leave the batch."""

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
from omnigrpo.core.rollouts.engines.megatron.kv_cache import Cache, Decode, Prefill
from omnigrpo.core.rollouts.engines.megatron.sampler import Sampler
from omnigrpo.core.rollouts.engines.megatron.sequences import Sequences


@dataclass(frozen=True)
class Job:
    index: int
    request: Request
    limit: int  # new tokens


@dataclass
class Schedule:
    decoder: Decoder
    cache: Cache
    sequences: Sequences
    sampler: Sampler
    steps: EagerSteps
    prefill_tokens: int  # in one pass, unless a prompt alone is longer

    def run(self, waiting: deque[Job]) -> Completions:
        held: dict[int, Job] = {}  # by berth
        finished: Completions = {}
        while True:
            left = self.sequences.left()
            for berth in [berth for berth in held if not any(left[self.cache.slots(berth)])]:
                finished[held.pop(berth).index] = self.sequences.completions(self.cache.slots(berth))
            admitted = self._admit(waiting, held)
            running = [slot for slot, tokens in enumerate(left) if tokens]
            prompt_tokens, rows, longest = self.decoder.peers.most_in_step(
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

    def _admit(self, waiting: deque[Job], held: dict[int, Job]) -> dict[int, Prompt]:
        admitted: dict[int, Prompt] = {}
        room = self.prefill_tokens
        for berth in [berth for berth in range(self.cache.berths) if berth not in held][: len(waiting)]:
            room -= len(waiting[0].request.prompt.token_ids)
            if admitted and room < 0:
                break
            job = held[berth] = waiting.popleft()
            self.sequences.begin(self.cache.slots(berth), job.request, job.limit)
            admitted[berth] = job.request.prompt
        return admitted

    def _prefill(self, prompts: Mapping[int, Prompt], width: int) -> None:
        """Each prompt once. Its last hidden state gives every completion a first token."""
        device, samples = self.cache.device, self.cache.sizes.samples
        trip = Prefill(self.cache, prompts, width)
        hidden = self.decoder.run(self.decoder.embed_prompts(list(prompts.values())), trip)
        lasts = [end - 1 for end in accumulate(trip.segments.lengths) for _ in range(samples)]
        slots = [berth * samples + sample for berth in prompts for sample in range(samples)]
        self.sequences.extend(
            index_tensor(slots, device), partial(self._choose, hidden[index_tensor(lasts, device)])
        )

    def _decode(self, slots: Tensor) -> None:
        cursors, tokens = self.sequences.cursors(slots)
        hidden = self.decoder.run(self.decoder.embed(tokens), Decode(self.cache, cursors))
        self.sequences.extend(cursors.slots, partial(self._choose, hidden))

    def _choose(self, hidden: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        if self.decoder.has_head:
            tokens, logprobs = self.sampler(self.decoder.logits(hidden), draws)
        else:
            tokens, logprobs = draws.new_empty(len(draws), dtype=torch.long), draws.new_empty(len(draws))
        self.decoder.peers.from_last_rank(tokens, logprobs)
        return tokens, logprobs
