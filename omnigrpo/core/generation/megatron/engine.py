"""The Engine. Every rank of its model must be given the same calls."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import torch

from omnigrpo.core.generation.engine import (
    Completions,
    NamedTensors,
    Request,
    Sampling,
    as_groups,
    token_limit,
)
from omnigrpo.core.generation.megatron.cache import Cache
from omnigrpo.core.generation.megatron.decoder import Decoder
from omnigrpo.core.generation.megatron.graphs import EagerSteps, GraphedSteps
from omnigrpo.core.generation.megatron.room import berths_that_fit
from omnigrpo.core.generation.megatron.sampler import Sampler
from omnigrpo.core.generation.megatron.schedule import Job, Schedule
from omnigrpo.core.generation.megatron.sequences import Sequences
from omnigrpo.core.generation.megatron.sizes import MOST_SEQUENCES, CacheSizes, prefill_tokens
from omnigrpo.core.groups import Group
from omnigrpo.core.kernels.dispatch import is_fast
from omnigrpo.core.models.megatron.policy import Policy
from omnigrpo.core.models.megatron.shards import gather_objects
from omnigrpo.core.models.processor import Processor
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.training.trainer import Trainer


class MegatronEngine:
    """Samples from a policy that somebody else keeps up to date. Between calls it holds no cache."""

    shares_weights = True

    def __init__(
        self,
        policy: Policy,
        processor: Processor,
        settings: GenerationSettings,
        make_room: Callable[[], None] = lambda: None,
    ) -> None:
        """`make_room` is called when the cache does not fit beside what else the GPU holds."""
        self.processor, self._settings, self._make_room = processor, settings, make_room
        self._decoder = Decoder(policy, settings.dispatcher)
        parallel = policy.settings.parallel
        self._prefill_tokens = prefill_tokens(policy.settings.row_tokens, parallel.tp, parallel.ep)
        self._steps = (GraphedSteps if is_fast(self._decoder.like) else EagerSteps)(policy.device)
        self._version = 0

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Group]:
        return as_groups(requests, gather_objects(self.own_completions(requests, sampling)), self._version)

    @torch.no_grad()
    def own_completions(self, requests: Sequence[Request], sampling: Sampling) -> Completions:
        """Groups are dealt out to the lanes in turn, and a lane's first rank tells what they drew."""
        peers, context = self._decoder.peers, self.processor.context
        jobs = [
            Job(n, request, token_limit(request.prompt, sampling, context))
            for n, request in enumerate(requests)
        ]
        if not jobs:
            return {}
        own = jobs[peers.lanes.rank() :: peers.lanes.size()]
        try:
            finished = self._schedule(own or jobs[:1], sampling).run(deque(own))
        finally:
            self._steps.forget()
        return finished if peers.lane.rank() == 0 else {}

    def refit(self, tensors: NamedTensors, version: int) -> None:
        """The weights are in place already."""
        self._version = version

    def sleep(self) -> None:
        """There is nothing to give back."""

    def wake(self) -> None:
        """Generating takes what it needs."""

    def _schedule(self, jobs: Sequence[Job], sampling: Sampling) -> Schedule:
        decoder, processor = self._decoder, self.processor
        longest_prompt = max(len(job.request.prompt.token_ids) for job in jobs)
        new_tokens = max(job.limit for job in jobs)
        sizes = CacheSizes(
            decoder.shape, decoder.peers.tp.size(), sampling.samples, longest_prompt, new_tokens
        )
        cache = Cache(sizes, decoder.pattern, self._berths(sizes, len(jobs)), decoder.like)
        stop_tokens = () if sampling.ignore_stop else processor.stop_token_ids
        sequences = Sequences(cache.berths * sampling.samples, new_tokens, stop_tokens, cache.device)
        sampler = Sampler(sampling, self._settings.logprobs, processor.banned_token_ids, cache.device)
        return Schedule(decoder, cache, sequences, sampler, self._steps, self._prefill_tokens)

    def _berths(self, sizes: CacheSizes, groups: int) -> int:
        wanted = min(groups, max(1, MOST_SEQUENCES // sizes.samples))
        each = sizes.group_bytes(self._decoder.pattern, self._decoder.like.itemsize)
        return self._decoder.peers.least_in_lane(
            berths_that_fit(wanted, each, self._settings, self._make_room)
        )


def engine_over(trainer: Trainer, processor: Processor, settings: GenerationSettings) -> MegatronEngine:
    """Samples from the very weights that are trained. The trainer's `restore` takes back any room it lent."""
    return MegatronEngine(trainer.policy, processor, settings, partial(trainer.offload, weights=False))
