"""Schedules one DP replica's groups: which start, which wait, and which leave the cache for the host.

Groups go by their keys. A sequence frees its slot and pages as soon as it ends, and the prompt's pages go
with its group's last. When pages run out, the group with the highest key is swapped out, so the lowest always
finishes.
"""

import heapq
from bisect import insort
from collections.abc import Mapping

from omnigrpo.core.rollouts.engine import Completions, Request
from omnigrpo.core.rollouts.engines.megatron.decoder import Decoder
from omnigrpo.core.rollouts.engines.megatron.kv_cache import KvCache
from omnigrpo.core.rollouts.engines.megatron.model_runner import ModelRunner
from omnigrpo.core.rollouts.engines.megatron.sequences import SequenceGroup, SequenceState


class Scheduler:
    def __init__(self, decoder: Decoder, cache: KvCache, samples: int, prefill_tokens: int) -> None:
        """`prefill_tokens` go through one pass, unless a prompt alone is longer."""
        self._decoder, self._cache = decoder, cache
        self._samples, self._prefill_tokens = samples, prefill_tokens
        self._running: list[SequenceGroup] = []  # in order
        self._waiting: list[SequenceGroup] = []  # a heap, of groups that are new or swapped out

    @property
    def unfinished(self) -> int:
        return sum(len(group.running) or self._samples for group in self._running + self._waiting)

    def add(self, requests: Mapping[int, Request]) -> None:
        for key, request in requests.items():
            heapq.heappush(self._waiting, SequenceGroup(key, request))

    def run(self, runner: ModelRunner, steps: int, version: int) -> Completions:
        """Take at least this many decoding steps, unless nothing is left, and return the finished groups."""
        finished: Completions = {}
        while steps > 0:
            self._give_pages(runner.steps.at_once)
            new = self._admit(runner.steps.at_once)
            left = [sequence.left for group in self._running for sequence in group.running]
            prompt_tokens, rows, longest = self._decoder.groups.lockstep_max(
                sum(len(group.request.prompt.token_ids) for group in new), len(left), max(left, default=0)
            )
            if new:
                runner.prefill(new, prompt_tokens, version)
            elif prompt_tokens:
                self._decoder.dummy_moe_forward(prompt_tokens, self._cache)
            elif rows:
                runner.decode(self._running, rows, min(longest, runner.steps.at_once), version)
                steps -= runner.steps.at_once
            else:
                break
            finished |= self._retire()
        return finished

    def swap_out_all(self) -> None:
        while self._running:
            self._swap_out(self._running.pop())

    def _give_pages(self, steps: int) -> None:
        """Give the running sequences the pages for these steps, swapping the last groups out if need be."""
        for group in self._running:  # which may lose its end meanwhile
            needed = sum(self._missing_pages(sequence, steps) for sequence in group.running)
            while needed > len(self._cache.free_pages):
                self._swap_out(last := self._running.pop())
                if last is group:
                    return
            if needed:
                self._grow(group, steps)

    def _admit(self, steps: int) -> list[SequenceGroup]:
        """Move waiting groups into the cache while they fit. Return those that need a prefill."""
        cache, new, room = self._cache, list[SequenceGroup](), self._prefill_tokens
        while self._waiting:
            group = self._waiting[0]
            if not group.sequences:
                group.start(self._samples, cache.costs.pages_for(len(group.request.prompt.token_ids)))
            prompt_tokens = 0 if group.sequences[0].token_ids else len(group.request.prompt.token_ids)
            pages = len(group.pages) + sum(self._missing_pages(it, steps) for it in group.running)
            fits = len(group.running) <= len(cache.free_slots) and pages <= len(cache.free_pages)
            if not fits or (new and prompt_tokens > room):
                break
            group.move_to(*cache.take(len(group.running), len(group.pages)))
            if prompt_tokens:
                new.append(group)
                room -= prompt_tokens
            else:
                cache.swap_in(group.slots, group.pages, group.swapped)
                group.swapped = []
            self._grow(group, steps)
            insort(self._running, heapq.heappop(self._waiting))
        return new

    def _missing_pages(self, sequence: SequenceState, steps: int) -> int:
        cached = min(max(len(sequence.token_ids), 1) + steps, len(sequence.draws)) - 1  # never the last token
        return self._cache.costs.pages_for(cached) - len(sequence.pages)

    def _grow(self, group: SequenceGroup, steps: int) -> None:
        for sequence in group.running:
            sequence.pages += self._cache.take(0, self._missing_pages(sequence, steps))[1]

    def _swap_out(self, group: SequenceGroup) -> None:
        group.swapped = self._cache.swap_out(group.slots, group.pages)
        heapq.heappush(self._waiting, group)

    def _retire(self) -> Completions:
        finished: Completions = {}
        for group in self._running:
            for sequence in group.running:
                if not sequence.left:
                    self._cache.give_back([sequence.slot], sequence.pages)
            group.running = [sequence for sequence in group.running if sequence.left]
            if not group.running:
                self._cache.give_back([], group.prompt_pages)
                finished[group.key] = group.completions()
        self._running = [group for group in self._running if group.running]
        return finished
