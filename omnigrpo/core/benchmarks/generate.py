"""Times sampling with the Megatron engine, beside transformers' `generate`."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt

from omnigrpo.core.benchmarks.measuring import device_name, release_memory, seconds_of, summarise, write_trace
from omnigrpo.core.benchmarks.peer_kernels import fast_kernels
from omnigrpo.core.benchmarks.subject import GroupSize, build_trainer, load_processor
from omnigrpo.core.benchmarks.transformers_peer import TransformersPeer
from omnigrpo.core.benchmarks.workload import make_groups
from omnigrpo.core.devices import compute_device
from omnigrpo.core.families.processor import Processor
from omnigrpo.core.groups import Group
from omnigrpo.core.hardware import find_gpu
from omnigrpo.core.layers.spec import CacheLayout
from omnigrpo.core.recipes.generation import GenerationSettings
from omnigrpo.core.rollouts.engine import Request, Sampling
from omnigrpo.core.rollouts.engines.megatron.sizes import CacheCosts
from omnigrpo.core.seeds import derive_seed
from omnigrpo.core.training.checkpoint_trainer import engine_on
from omnigrpo.core.training.packing import GroupChunk
from omnigrpo.core.training.trainer import Trainer


def run(
    model: str = "random:omni-slice",
    groups: PositiveInt = 8,
    group_size: GroupSize = 16,
    tokens: PositiveInt = 256,
    steps: PositiveInt = 3,
    peer: bool = True,
    trace: Path | None = None,
) -> dict[str, Any]:
    """Time sampling at temperature 1. Each side's TMPE is measured against its own forward pass."""
    processor = load_processor(model)
    workload = make_groups(processor, groups, group_size, tokens)
    ours = _time_ours(processor, workload, steps, trace)
    result: dict[str, Any] = {"device": device_name(), "model": model, "ours": ours}
    if peer:
        theirs = _time_peer(processor, workload, steps)
        result |= {"peer": theirs, "speedup": theirs["median_s"] / ours["median_s"]}
    return result


def _time_ours(
    processor: Processor, workload: Sequence[Group], steps: int, trace: Path | None
) -> dict[str, Any]:
    trainer = build_trainer(processor.family, optimizer={"state": "compact"})
    engine = engine_on(trainer, processor, GenerationSettings(logprobs="raw"))
    requests = [Request(group.prompt, derive_seed(group.prompt.id)) for group in workload]
    completions = workload[0].completions
    sampling = Sampling(len(completions), len(completions[0].token_ids), ignore_stop=True)
    sampled, result = _timed(lambda: engine.generate(requests, sampling), steps)
    result |= _tmpe(_our_gaps(trainer, sampled).view(-1, sampling.max_new_tokens))
    result["needed_gb"] = _needed_bytes(trainer, workload, sampling) / 1e9
    if gpu := find_gpu(device_name()):
        result["share_of_bandwidth_limit"] = result["needed_gb"] / gpu.memory_gb_per_s / result["median_s"]
    if trace:
        result["kernel_seconds"] = write_trace(lambda: engine.generate(requests, sampling), trace)
    return result


def _time_peer(processor: Processor, workload: Sequence[Group], steps: int) -> dict[str, Any]:
    release_memory()
    with fast_kernels(processor.family, compute_device()), torch.no_grad():
        peer = TransformersPeer(processor.family, compute_device())
        peer.model.eval()
        banned = processor.banned_token_ids
        # Only the warm-up keeps its logits, for the TMPE.
        calls = iter([True, *[False] * steps])
        sampled, result = _timed(lambda: peer.generate(workload, banned, with_logprobs=next(calls)), steps)
        gaps = peer.logprobs(sampled) - torch.tensor([c.logprobs for g in sampled for c in g.completions])
        return result | _tmpe(gaps)


def _timed(generate: Callable[[], list[Group]], steps: int) -> tuple[list[Group], dict[str, Any]]:
    """Time `generate`, and return the warm-up's samples with the timings."""
    outputs: list[list[Group]] = []
    seconds = summarise([seconds_of(lambda: outputs.append(generate())) for _ in range(1 + steps)], warmup=1)
    tokens = sum(len(completion.token_ids) for group in outputs[-1] for completion in group.completions)
    return outputs[0], seconds | {"tokens": tokens, "tokens_per_s": tokens / seconds["median_s"]}


def _tmpe(gaps: torch.Tensor) -> dict[str, float]:
    """Return the TMPE of [completions, tokens] gaps. Tokens correlate, so its error is by completion."""
    each = gaps.abs().exp().mean(dim=1)
    return {"tmpe": each.mean().item(), "tmpe_standard_error": each.std().item() / math.sqrt(len(each))}


def _our_gaps(trainer: Trainer, groups: Sequence[Group]) -> torch.Tensor:
    (rows,) = trainer.batch_builder.packer.pack([GroupChunk.whole(group) for group in groups])
    found = torch.cat([logprobs for logprobs in trainer.logprobs(rows) if logprobs is not None]).cpu()
    return found - torch.cat([row.targets.sampler_logprobs for row in rows])


def _needed_bytes(trainer: Trainer, workload: Sequence[Group], sampling: Sampling) -> float:
    """Count the bytes that decoding must move: each step's weights and cache."""
    language, shape = trainer.policy.language, trainer.policy.family.language
    table = language.embedding.word_embeddings.weight  # as large as the output layer, which may be tied to it
    weights = sum(weight.nbytes for weight in language.decoder.parameters()) + table.nbytes
    costs = CacheCosts.of(shape.layers, CacheLayout(), table.itemsize)
    halfway = len(workload[0].prompt.token_ids) + sampling.samples * (sampling.max_new_tokens // 2)
    cache = sampling.samples * costs.slot_traffic + halfway * costs.page / costs.page_tokens
    return (sampling.max_new_tokens - 1) * (weights + len(workload) * cache)
