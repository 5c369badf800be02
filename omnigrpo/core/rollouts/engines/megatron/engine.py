"""The Megatron engine, on the trainer's weights or on its own. Every rank must be given the same calls."""

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from omnigrpo.core.checkpoints.convert import read_hub
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.hub.tensors import NamedTensors
from omnigrpo.core.kernels.dispatch import is_fast
from omnigrpo.core.layers.spec import CacheLayout
from omnigrpo.core.model.policy import Distribution, Policy
from omnigrpo.core.model.process_groups import arrange_ranks, join_world
from omnigrpo.core.model.shards import gather_objects
from omnigrpo.core.recipes.changes import changed
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.recipes.recipe import Recipe
from omnigrpo.core.recipes.train import TrainSettings, weight_precision
from omnigrpo.core.rollouts.engine import RefitError, Request, Sampling
from omnigrpo.core.rollouts.engines.megatron.decoder import Decoder
from omnigrpo.core.rollouts.engines.megatron.graphs import EagerSteps, GraphedSteps, GraphPool
from omnigrpo.core.rollouts.engines.megatron.kv_cache import KvCache, fitting_capacity
from omnigrpo.core.rollouts.engines.megatron.model_runner import ModelRunner
from omnigrpo.core.rollouts.engines.megatron.sampler import Sampler
from omnigrpo.core.rollouts.engines.megatron.scheduler import Scheduler
from omnigrpo.core.rollouts.engines.megatron.sizes import Capacity, GroupSizes, prefill_tokens
from omnigrpo.core.rollouts.stream import Demand, Progress, ReplicatedEngine, round_steps
from omnigrpo.core.rollouts.weight_sync import Receiver, Rendezvous, Transport, torch_receiver


class MegatronEngine(ReplicatedEngine):
    """Samples from a policy that somebody else keeps up to date. It is one rank of a `Replica`, too.

    Its cache exists while a stream has sequences. A colocated engine swaps a paused stream out to the host.
    """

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
        self._decoder = decoder = Decoder(policy, settings.dispatcher)
        self.replica, self.replica_count = decoder.groups.dp.rank(), decoder.groups.dp.size()
        self.context, parallel = processor.context, policy.settings.parallel
        self._prefill_tokens = prefill_tokens(policy.settings.row_tokens, parallel.tp, parallel.ep)
        layout = CacheLayout(parallel.tp, parallel.ep, settings.precision == "fp8")
        self._cache = KvCache([layer.spec for layer in decoder.layers], layout, decoder.like)
        self._graphs = GraphPool() if is_fast(decoder.like) else None
        self._runners: dict[Hashable, ModelRunner] = {}
        self._weight_addresses: list[int] = []
        self._paused: dict[int, Scheduler] = {}
        self._in_cache: tuple[int, Demand] | None = None  # a stream, and what the cache was made for

    def call_replicas(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        own = getattr(self, method)(*arguments[self.replica])
        if dist.get_world_size() == 1:
            return [own]
        by_replica = dict(reversed(gather_objects((self.replica, own))))
        return [by_replica[replica] for replica in range(self.replica_count)]

    @torch.no_grad()
    def begin(self, stream: int, sampling: Sampling, demand: Demand, version: int) -> int:
        held, held_for = self._in_cache or (None, demand)
        if held != stream or not held_for.covers(demand):
            self._release()
            self._allocate(
                GroupSizes(sampling.samples, demand.prompt_tokens, demand.new_tokens), demand.groups
            )
            self._in_cache = stream, demand
        self._decoder.cache_weights(self._cache)
        new = Scheduler(self._decoder, self._cache, sampling.samples, self._prefill_tokens)
        self._scheduler, self._runner = self._paused.pop(stream, new), self._runner_for(sampling)
        self._round, self._runner.sampled_tokens = (round_steps(sampling), version), 0
        return self._cache.capacity.slots

    @torch.no_grad()
    def run_round(self, requests: Mapping[int, Request]) -> Progress:
        start = time.perf_counter()
        self._scheduler.add(requests)
        finished = self._scheduler.run(self._runner, *self._round)
        own = finished if self._decoder.groups.replica.rank() == 0 else {}
        return Progress(own, self._scheduler.unfinished, time.perf_counter() - start)

    def pause(self) -> int:
        assert self._in_cache
        if self._scheduler.unfinished:
            self._paused[self._in_cache[0]] = self._scheduler
        if self._settings.colocated or not self._scheduler.unfinished:
            self._release()
        sampled = self._runner.sampled_tokens
        del self._scheduler, self._runner
        return sampled

    def refit(self, tensors: NamedTensors, version: int) -> None:
        """Only note the version: the weights are in place already."""
        self.version = version

    def sleep(self) -> None:
        """Do nothing: a colocated engine gave its memory back when its stream paused."""

    def wake(self) -> None:
        """Do nothing: a stream allocates what it needs."""

    def _allocate(self, group: GroupSizes, count: int) -> None:
        own = fitting_capacity(self._cache.costs, group, count, self._settings, self._make_room)
        self._cache.allocate(Capacity(*self._decoder.groups.replica_min(own.slots, own.pages)))

    def _release(self) -> None:
        if self._in_cache and self._in_cache[0] in self._paused:
            self._paused[self._in_cache[0]].swap_out_all()
        self._in_cache = None
        self._cache.release()

    def _runner_for(self, sampling: Sampling) -> ModelRunner:
        """Return the runner for this way of sampling. Its graphs last until the weights move."""
        decoder, processor = self._decoder, self.processor
        if (addresses := decoder.weight_addresses()) != self._weight_addresses:
            self._runners, self._weight_addresses = {}, addresses
        stop_tokens = () if sampling.ignore_stop else processor.stop_token_ids
        if (key := (replace(sampling, max_new_tokens=0), stop_tokens)) not in self._runners:
            sampler = Sampler(
                sampling, self._settings.logprobs, processor.banned_token_ids, self._cache.device
            )
            steps = GraphedSteps(self._graphs) if self._graphs else EagerSteps()
            self._runners[key] = ModelRunner(decoder, self._cache, sampler, stop_tokens, self.context, steps)
        return self._runners[key]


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
        self.version = version

    def close(self) -> None:
        # NCCL does not close while a graph that captured its collectives is alive.
        self._runners, self._graphs = {}, None
        dist.destroy_process_group()
