"""How vLLM sizes its batches, its cache and its sleeping weights. Loads no torch, so `plan` can ask."""

import math
from dataclasses import dataclass

from omnigrpo.core.layers.language import LanguageSpec

_BLOCK_ALIGNMENT = 16  # tokens
_LARGE_GPU_GIB = 70


@dataclass(frozen=True)
class BatchLimits:
    sequences: int  # max_num_seqs
    tokens: int  # max_num_batched_tokens


LARGE_GPU_LIMITS = BatchLimits(1024, 16384)
# Ranks that share a GPU take turns on it, so every collective is slow, also those of the warm-up.
SHARED_GPU_LIMITS = BatchLimits(32, 2048)


def default_limits(gpu_name: str | None, gpu_gib: float | None) -> BatchLimits:
    """Return the limits that `vllm.LLM` chooses. A GPU of unknown size is taken to be large."""
    is_small = gpu_name == "A100" or (gpu_gib or math.inf) < _LARGE_GPU_GIB
    return BatchLimits(256, 8192) if is_small else LARGE_GPU_LIMITS


@dataclass(frozen=True)
class CacheBlocks:
    """One rank's cache: a pool of equal blocks, each holding a page for every layer of one group."""

    block_bytes: int
    per_sequence: int  # at the full context
    least: int  # with fewer, vLLM refuses to start


def cache_blocks(
    language: LanguageSpec, tp: int, value_bytes: int, context: int, sequences: int
) -> CacheBlocks:
    """Return the cache's blocks for an engine whose `max_num_seqs` is `sequences`."""
    by_token, by_sequence = zip(
        *(it.vllm_cache_bytes(tp, value_bytes) for it in language.layers), strict=True
    )
    attention, mamba, token_bytes = sum(map(bool, by_token)), sum(map(bool, by_sequence)), max(1, *by_token)
    # An attention page is made long enough to hold a Mamba state, which is then padded to its size.
    page_tokens = _BLOCK_ALIGNMENT * max(math.ceil(max(by_sequence) / (_BLOCK_ALIGNMENT * token_bytes)), 1)
    counts = [count for count in (attention, mamba) if count] or [1]
    layers = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    per_sequence = math.ceil(attention / layers) * math.ceil(context / page_tokens) + math.ceil(
        mamba / layers
    )
    # One block is never handed out, and decoding's CUDA graphs want a Mamba block for each sequence.
    least = max(per_sequence + 1, sequences if mamba else 0)
    return CacheBlocks(layers * page_tokens * token_bytes, max(per_sequence, 1), least)


def pinning_waste(language: LanguageSpec, tp: int, value_bytes: int) -> int:
    """Return the host bytes that a sleeping rank takes beyond its weights.

    vLLM copies each allocation to pinned memory, which torch rounds up to a power of two.
    """
    matrices = [it.size for layer in language.layers for it in layer.weights if it.role == "linear"]
    matrices += (2 - language.tied_head) * [language.vocab * language.hidden]
    sizes = (math.ceil(value_bytes * size / tp) for size in matrices)
    return sum(2 ** (size - 1).bit_length() - size for size in sizes)
