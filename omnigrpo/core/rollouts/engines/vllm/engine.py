"""Runs vLLM in this process, as an EngineRank."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from omnigrpo.core.devices import resolve_dtype
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.hub.tensors import NamedTensors, in_buckets
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.train import Precision
from omnigrpo.core.rollouts.engine import RefitError, Request, Sampling
from omnigrpo.core.rollouts.engines.vllm.options import engine_options, import_vllm, shared_gpu_options
from omnigrpo.core.rollouts.engines.vllm.requests import VllmRequests
from omnigrpo.core.rollouts.stream import Demand, Progress, ReplicatedEngine
from omnigrpo.core.rollouts.weight_sync import Receiver, Rendezvous, Transport, torch_receiver


class VllmEngine(ReplicatedEngine):
    shares_weights = False
    replica, replica_count = 0, 1

    def __init__(
        self,
        folder: Path,
        model: ModelSettings,
        generation: GenerationSettings,
        precision: Precision,
        load_weights: bool = True,
        sharing_ranks: int = 0,
        routed_experts: bool = False,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        """Start vLLM. Without `load_weights` the folder needs none, and the first refit must bring all.

        `sharing_ranks` is the number of ranks that may be on this GPU, if it is not this rank's own.
        Only with `routed_experts` can a `Sampling` ask for them. `overrides` are vLLM's own options.
        """
        self.processor = Processor(folder, model)
        vllm = import_vllm()
        self._max_images = generation.max_images
        self.context = model.context
        self._current: tuple[int, VllmRequests] | None = None
        self._paused: dict[int, VllmRequests] = {}
        self._vision_changed = False
        self._cache_asleep = False
        self._vision_tensors = {
            t.name for t in self.processor.family.model_tensors if t.part in ("tower", "projector")
        }
        options = engine_options(
            self.processor.family, folder, model, generation, resolve_dtype(precision), load_weights
        )
        if sharing_ranks:
            options |= shared_gpu_options(generation, sharing_ranks)
        if routed_experts and self.processor.family.language.has_experts:
            # With async scheduling, a step can still be queued at a refit, which its store of routes refuses.
            options |= {"enable_return_routed_experts": True, "async_scheduling": False}
        self._sleeps = options.get("enable_sleep_mode", False)
        self._llm = vllm.LLM(os.fspath(folder), **options | dict(overrides or {}))
        self._llm.collective_rpc("omnigrpo_start", args=(load_weights, sharing_ranks > 0))

    def call_replicas(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        return [getattr(self, method)(*arguments[0])]

    def begin(self, stream: int, sampling: Sampling, demand: Demand, version: int) -> int:
        if self._current:  # an error ended its stream
            self._current[1].pause()
        if self._cache_asleep:
            self._llm.wake_up()
            self._cache_asleep = False
        new = VllmRequests(self._llm, self.processor, sampling)
        self._current, self._stream_version = (stream, self._paused.pop(stream, new)), version
        return new.capacity

    def run_round(self, requests: Mapping[int, Request]) -> Progress:
        assert self._current
        start, own = time.perf_counter(), self._current[1]
        for request in requests.values():
            if (images := len(request.prompt.media)) > self._max_images:
                raise UserError(
                    f"Prompt {request.prompt.id} has {images} images. Raise generation.max_images."
                )
        finished = own.run(requests, self._stream_version)
        is_first = not (dist.is_initialized() and dist.get_rank())  # all ranks sample the same tokens
        return Progress(finished if is_first else {}, own.unfinished, time.perf_counter() - start)

    def pause(self) -> int:
        assert self._current
        (stream, own), self._current = self._current, None
        tokens = own.pause()
        if own.unfinished:
            self._paused[stream] = own
        return tokens

    def refit(self, tensors: NamedTensors, version: int) -> None:
        for bucket in in_buckets(tensors):
            self.load_bucket(bucket)
        self.finish_refit(version)

    def receiver(self, transport: Transport, rendezvous: Rendezvous | None) -> Receiver:
        if rendezvous and transport == "torch":
            return torch_receiver(rendezvous)
        from omnigrpo.core.rollouts.engines.vllm.transfer import ipc_receiver, nccl_receiver

        config = self._llm.llm_engine.vllm_config
        return nccl_receiver(config, rendezvous) if rendezvous else ipc_receiver(config)

    def load_bucket(self, bucket: Sequence[tuple[str, torch.Tensor]]) -> None:
        self._vision_changed |= any(name in self._vision_tensors for name, _ in bucket)
        for skipped in self._llm.collective_rpc("omnigrpo_load", args=(bucket,)):
            if skipped:
                raise RefitError(f"vLLM skipped {len(skipped)} tensors of a refit: {', '.join(skipped[:8])}.")

    def finish_refit(self, version: int) -> None:
        for unwritten in self._llm.collective_rpc("omnigrpo_unwritten"):
            if unwritten:
                raise RefitError(
                    f"{len(unwritten)} of vLLM's parameters were never sent: {', '.join(unwritten[:8])}."
                )
        # Both caches hold what the old weights computed. A frozen tower's features stay good.
        if not self._llm.reset_prefix_cache():
            raise RefitError("vLLM kept its prefix cache, which holds the old weights' results.")
        if self._vision_changed:
            self._llm.llm_engine.reset_encoder_cache()
        self.version, self._vision_changed = version, False

    def sleep(self) -> None:
        if self._sleeps:
            self._llm.sleep(level=1)  # weights wait on the host, so frozen ones need no refit
            self._cache_asleep = True

    def wake(self) -> None:
        if self._sleeps:
            self._llm.wake_up(["weights"])  # the trainer's weights still fill the memory of the KV cache

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()
