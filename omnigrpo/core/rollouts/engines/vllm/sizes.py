"""How vLLM sizes its batches, its cache and its sleeping weights. Loads no torch, so `plan` can ask."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from omnigrpo.core.layers.spec import ATTENTION, MAMBA, MLP, MOE, LanguageShape

_STATE_BYTES = 4  # we ask for Mamba's state in fp32
_BLOCK_ALIGNMENT = 16  # tokens
_LARGE_GPU_GIB = 70


@dataclass(frozen=True)
class BatchLimits:
    sequences: int  # max_num_seqs
    tokens: int  # max_num_batched_tokens


# Ranks that share a GPU take turns on it, so every collective is slow, also those of the warm-up.
SHARED_GPU_LIMITS = BatchLimits(32, 2048)


def default_limits(gpu_name: str | None, gpu_gib: float | None) -> BatchLimits:
    """Return the limits that `vllm.LLM` chooses. A GPU of unknown size is taken to be large."""
    is_small = gpu_name == "A100" or (gpu_gib or math.inf) < _LARGE_GPU_GIB
    return BatchLimits(256, 8192) if is_small else BatchLimits(1024, 16384)


@dataclass(frozen=True)
class CacheBlocks:
    """One rank's cache: a pool of equal blocks, each holding a page for every layer of one group."""

    block_bytes: int
    per_sequence: int  # at the full context
    least: int  # with fewer, vLLM refuses to start


def cache_blocks(
    shape: LanguageShape, tp: int, value_bytes: int, context: int, sequences: int
) -> CacheBlocks:
    """Return the cache's blocks for an engine whose `max_num_seqs` is `sequences`."""
    attention, mamba = shape.pattern.count(ATTENTION), shape.pattern.count(MAMBA)
    token_bytes = 2 * value_bytes * max(shape.kv_heads // tp, 1) * shape.head_dim
    # An attention page is made long enough to hold a Mamba state, which is then padded to its size.
    steps = math.ceil(_mamba_page_bytes(shape, tp, value_bytes) / (_BLOCK_ALIGNMENT * token_bytes))
    page_tokens = _BLOCK_ALIGNMENT * max(steps, 1)
    counts = [count for count in (attention, mamba) if count] or [1]
    layers = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    per_sequence = math.ceil(attention / layers) * math.ceil(context / page_tokens) + math.ceil(
        mamba / layers
    )
    # One block is never handed out, and decoding's CUDA graphs want a Mamba block for each sequence.
    least = max(per_sequence + 1, sequences if mamba else 0)
    return CacheBlocks(layers * page_tokens * token_bytes, max(per_sequence, 1), least)


def pinning_waste(shape: LanguageShape, tp: int, value_bytes: int) -> int:
    """Return the host bytes that a sleeping rank takes beyond its weights.

    vLLM copies each allocation to pinned memory, which torch rounds up to a power of two.
    """
    sizes = (math.ceil(value_bytes * rows * shape.hidden / tp) for rows in _matrix_rows(shape, tp))
    return sum(2 ** (size - 1).bit_length() - size for size in sizes)


def _mamba_page_bytes(shape: LanguageShape, tp: int, value_bytes: int) -> float:
    if not (mamba := shape.mamba):
        return 0
    rows = mamba.sections
    channels = rows["x"] + 2 * max(mamba.groups, tp) * mamba.state_dim
    return (_STATE_BYTES * rows["x"] * mamba.state_dim + value_bytes * channels * (mamba.conv_width - 1)) / tp


def _matrix_rows(shape: LanguageShape, tp: int) -> Iterator[int]:
    """Yield the rows, over all ranks, of each of the language model's matrices as vLLM fuses them."""
    queries, keys = shape.heads * shape.head_dim, max(shape.kv_heads, tp) * shape.head_dim
    rows = {
        ATTENTION: [queries + 2 * keys, queries],
        MLP: [(1 + shape.gated_mlp) * shape.mlp_width, shape.mlp_width],
    }
    if mamba := shape.mamba:
        rows[MAMBA] = [sum(mamba.sections.values()), mamba.sections["x"]]
    if moe := shape.moe:
        rows[MOE] = 2 * [moe.experts * moe.width, moe.shared_width]
    yield from (2 - shape.tied_head) * [shape.vocab]
    for kind in shape.pattern:
        yield from rows[kind]
