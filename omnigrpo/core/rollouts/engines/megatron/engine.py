"""The Megatron engine, on the trainer's weights or on its own. Every rank must be given the same calls."""

from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from omnigrpo.core.checkpoints.convert import read_hub
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.groups import Group
from omnigrpo.core.hub.tensors import NamedTensors
from omnigrpo.core.kernels.dispatch import is_fast
from omnigrpo.core.layers.spec import GroupSizes
from omnigrpo.core.model.policy import Distribution, Policy
from omnigrpo.core.model.process_groups import arrange_ranks, join_world
from omnigrpo.core.model.shards import gather_objects
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.train import TrainSettings, weight_precision
from omnigrpo.core.rollouts.engine import Completions, RefitError, Request, Sampling, as_groups, token_limit
from omnigrpo.core.rollouts.engines.megatron.decoder import Decoder
from omnigrpo.core.rollouts.engines.megatron.graphs import EagerSteps, GraphedSteps
from omnigrpo.core.rollouts.engines.megatron.kv_cache import KvCache, max_groups_in_cache
from omnigrpo.core.rollouts.engines.megatron.route_log import RouteLog
from omnigrpo.core.rollouts.engines.megatron.sampler import Sampler
from omnigrpo.core.rollouts.engines.megatron.scheduler import QueuedRequest, Scheduler
from omnigrpo.core.rollouts.engines.megatron.sequences import Sequences
from omnigrpo.core.rollouts.engines.megatron.sizes import MOST_SEQUENCES, prefill_tokens
from omnigrpo.core.rollouts.weight_sync import Receiver, Rendezvous, Transport, torch_receiver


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
        """Sample this DP replica's share of the groups, dealt in turn. Only its first rank returns them."""
        ranks, context = self._decoder.groups, self.processor.context
        jobs = [
            QueuedRequest(n, request, token_limit(request.prompt, sampling, context))
            for n, request in enumerate(requests)
        ]
        if not jobs:
            return {}
        own = jobs[ranks.dp.rank() :: ranks.dp.size()]
        try:
            finished = self._scheduler(own or jobs[:1], sampling).run(deque(own))
        finally:
            self._steps.forget()
        return finished if ranks.replica.rank() == 0 else {}

    def refit(self, tensors: NamedTensors, version: int) -> None:
        """Only note the version: the weights are in place already."""
        self._version = version

    def sleep(self) -> None:
        """Do nothing: the engine holds no memory between calls."""

    def wake(self) -> None:
        """Do nothing: `generate` allocates what it needs."""

    def _scheduler(self, jobs: Sequence[QueuedRequest], sampling: Sampling) -> Scheduler:
        decoder, processor = self._decoder, self.processor
        longest_prompt = max(len(job.request.prompt.token_ids) for job in jobs)
        new_tokens = max(job.limit for job in jobs)
        sizes, layers = (
            GroupSizes(sampling.samples, longest_prompt, new_tokens),
            [it.spec for it in decoder.layers],
        )
        groups = self._groups_at_once(sizes, len(jobs))
        cache = KvCache(layers, sizes, groups, decoder.groups.tp.size(), decoder.like)
        stop_tokens = () if sampling.ignore_stop else processor.stop_token_ids
        sequences = Sequences(groups * sampling.samples, new_tokens, stop_tokens, cache.device)
        sampler = Sampler(sampling, self._settings.logprobs, processor.banned_token_ids, cache.device)
        language, routes = decoder.family.language, None
        if sampling.routed_experts and language.has_experts:
            routes = RouteLog(language, cache, new_tokens, decoder.groups)
        return Scheduler(decoder, cache, sequences, sampler, self._steps, self._prefill_tokens, routes)

    def _groups_at_once(self, sizes: GroupSizes, waiting: int) -> int:
        decoder, ranks = self._decoder, self._decoder.groups
        each = decoder.family.language.cache_bytes(
            sizes, decoder.like.itemsize, ranks.tp.size(), ranks.pp.rank(), ranks.pp.size()
        )
        wanted = min(waiting, max(1, MOST_SEQUENCES // sizes.samples))
        return ranks.replica_min(max_groups_in_cache(wanted, each, self._settings, self._make_room))


class StandaloneEngine(MegatronEngine):
    shares_weights = False

    def __init__(self, folder: Path, recipe: Recipe, load_weights: bool = True) -> None:
        """Without `load_weights` the folder needs none, and the first refit must bring every weight.

        The engine then also has the recipe's LoRA adapters, which are zero until a refit brings them.
        """
        processor, parallel = Processor(folder, recipe.model), recipe.generation.parallel
        processor.family.check_layout(parallel, join_world(), to="sample")
        arrange_ranks(parallel)
        # Nothing that a refit can change is frozen, so no stale features of an image are kept.
        precision, row_tokens = weight_precision(recipe.train.precision), recipe.train.row_tokens
        settings = TrainSettings(precision=precision, row_tokens=row_tokens, parallel=parallel, freeze=())
        settings = changed(settings, {"lora": None if load_weights else recipe.train.lora})
        policy = Policy(processor.family, settings, Distribution())
        super().__init__(policy, processor, recipe.generation)
        self._shards = policy.weight_shards, policy.adapter_shards
        self._shapes = {tensor.name: tensor.shape for tensor in processor.family.model_tensors}
        self._unwritten = set(self._shapes)
        self._shapes |= policy.adapters.shapes if policy.adapters else {}
        if load_weights:
            self.refit((named for named in read_hub(folder, processor.family) if named[0] in self._shapes), 0)

    def refit(self, tensors: NamedTensors, version: int) -> None:
        for named in tensors:
            self.load_bucket([named])
        self.finish_refit(version)

    def receiver(self, transport: Transport, rendezvous: Rendezvous | None) -> Receiver:
        assert transport == "torch" and rendezvous
        return torch_receiver(rendezvous)

    def load_bucket(self, bucket: Sequence[tuple[str, Tensor]]) -> None:
        """Take whole tensors under their hub names, and keep this rank's shards of them."""
        if strange := [name for name, tensor in bucket if self._shapes.get(name) != tensor.shape]:
            raise RefitError(
                f"The model has no place for {len(strange)} tensors of a refit: {', '.join(strange[:8])}"
            )
        for shards in self._shards:
            shards.load_hub_tensors(bucket)
        self._unwritten -= {name for name, _ in bucket}

    def finish_refit(self, version: int) -> None:
        if unwritten := sorted(self._unwritten):
            raise RefitError(
                f"{len(unwritten)} of the model's tensors were never sent: {', '.join(unwritten[:8])}"
            )
        self._version = version

    def close(self) -> None:
        del self._steps  # NCCL does not close while a graph that captured its collectives is alive
        dist.destroy_process_group()
