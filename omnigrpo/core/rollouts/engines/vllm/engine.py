"""Runs vLLM in this process, as an EngineRank."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from omnigrpo.core.devices import resolve_dtype
from omnigrpo.core.errors import UserError
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.groups import Completion, Group, Prompt
from omnigrpo.core.hub.tensors import NamedTensors, in_buckets
from omnigrpo.core.layers.language import LanguageSpec
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.recipes.model import ModelSettings
from omnigrpo.core.recipes.train import Precision
from omnigrpo.core.rollouts.engine import Completions, RefitError, Request, Sampling, as_groups, token_limit
from omnigrpo.core.rollouts.engines.vllm.options import engine_options, import_vllm, shared_gpu_options
from omnigrpo.core.rollouts.weight_sync import Receiver, Rendezvous, Transport, torch_receiver


class VllmEngine:
    shares_weights = False

    def __init__(
        self,
        folder: Path,
        model: ModelSettings,
        generation: GenerationSettings,
        precision: Precision,
        load_weights: bool = True,
        sharing_ranks: int = 0,
        routed_experts: bool = False,
    ) -> None:
        """Start vLLM. Without `load_weights` the folder needs none, and the first refit must bring all.

        `sharing_ranks` is the number of ranks that may be on this GPU, if it is not this rank's own.
        Only with `routed_experts` can a `Sampling` ask for them.
        """
        self.processor = Processor(folder, model)
        self._vllm = import_vllm()
        self._max_images = generation.max_images
        self._version = 0
        self._vision_changed = False
        self._cache_asleep = False
        self._vision_tensors = {
            t.name for t in self.processor.family.model_tensors if t.part in ("tower", "projector")
        }
        options = engine_options(
            self.processor.family, model, generation, resolve_dtype(precision), load_weights
        )
        if sharing_ranks:
            options |= shared_gpu_options(generation, sharing_ranks)
        if routed_experts and self.processor.family.language.has_experts:
            # With async scheduling, a step can still be queued at a refit, which its store of routes refuses.
            options |= {"enable_return_routed_experts": True, "async_scheduling": False}
        self._sleeps = options.get("enable_sleep_mode", False)
        self._llm = self._vllm.LLM(os.fspath(folder), **options)
        self._llm.collective_rpc("omnigrpo_start", args=(load_weights, sharing_ranks > 0))

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Group]:
        return as_groups(requests, [self._complete(requests, sampling)], self._version)

    def own_completions(self, requests: Sequence[Request], sampling: Sampling) -> Completions:
        """Return the completions on a replica's first rank only, as all its ranks sample the same tokens."""
        completions = self._complete(requests, sampling)
        return {} if dist.is_initialized() and dist.get_rank() else completions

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
        self._version, self._vision_changed = version, False

    def sleep(self) -> None:
        if self._sleeps:
            self._llm.sleep(level=1)  # weights wait on the host, so frozen ones need no refit
            self._cache_asleep = True

    def wake(self) -> None:
        if self._sleeps:
            self._llm.wake_up(["weights"])  # the trainer's weights still fill the memory of the KV cache

    def close(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()

    def _complete(self, requests: Sequence[Request], sampling: Sampling) -> Completions:
        if self._cache_asleep:
            self._llm.wake_up()
            self._cache_asleep = False
        prompts = [self._engine_prompt(request.prompt) for request in requests]
        parameters = [self._sampling_parameters(request, sampling) for request in requests]
        outputs = zip(requests, self._llm.generate(prompts, parameters, use_tqdm=False), strict=True)
        language, found = self.processor.family.language, {}
        for index, (request, output) in enumerate(outputs):
            found[index] = self._completions(request.prompt, output)
            if sampling.routed_experts and language.has_experts:
                found[index] = _with_routes(found[index], output, language)
        return found

    def _engine_prompt(self, prompt: Prompt) -> dict[str, Any]:
        if len(prompt.media) > self._max_images:
            raise UserError(
                f"Prompt {prompt.id} has {len(prompt.media)} images. Raise generation.max_images."
            )
        if not prompt.media:
            return {"prompt_token_ids": list(prompt.token_ids)}
        # One placeholder per image: vLLM expands them itself, and would expand ours again.
        return {
            "prompt_token_ids": self.processor.tokenize(prompt.text),
            "multi_modal_data": {"image": [media.image for media in prompt.media]},
        }

    def _sampling_parameters(self, request: Request, sampling: Sampling) -> Any:
        return self._vllm.SamplingParams(
            n=sampling.samples,
            seed=request.seed,
            max_tokens=token_limit(request.prompt, sampling, self.processor.context),
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            bad_words=list(self.processor.reserved_tokens),
            ignore_eos=True,  # the processor's stop tokens are the only ones
            stop_token_ids=[] if sampling.ignore_stop else list(self.processor.stop_token_ids),
            logprobs=0,
            detokenize=False,
        )

    def _completions(self, prompt: Prompt, output: Any) -> tuple[Completion, ...]:
        if tuple(output.prompt_token_ids) != prompt.token_ids:
            raise UserError(
                f"vLLM made {len(output.prompt_token_ids)} tokens of prompt {prompt.id}, unlike the "
                f"trainer's {len(prompt.token_ids)}. vLLM shrinks images that nearly fill the context: "
                "raise model.context, or use smaller images."
            )
        return tuple(
            Completion(
                tuple(sample.token_ids),
                tuple(
                    step[token].logprob for token, step in zip(sample.token_ids, sample.logprobs, strict=True)
                ),
                "length" if sample.finish_reason == "length" else "stop",
            )
            for sample in output.outputs
        )


def _with_routes(
    completions: Sequence[Completion], output: Any, language: LanguageSpec
) -> tuple[Completion, ...]:
    """Add vLLM's routed experts. It gives them for every block, and every token but the very last."""
    blocks = [index // len(language.names.block) for index in language.moe_layers]
    shared, routes = len(output.prompt_token_ids) - 1, [sample.routed_experts for sample in output.outputs]
    if any(own is None for own in routes):
        raise UserError("vLLM returned no routed experts. Turn train.router_replay off.")
    of_prompt = routes[0][
        :shared, blocks
    ]  # the trainer runs the prompt once, so the first sample's serve all
    return tuple(
        replace(completion, routed_experts=own[shared:, blocks], prompt_experts=of_prompt)
        for completion, own in zip(completions, routes, strict=True)
    )
