"""Causal packed attention for Hopper, whose asynchronous products PyTorch's flash kernel does not use.

A tile of a branch's queries walks its root's keys and then its own, so a shared prompt needs no second pass.
A tile that is read may reach into the next run. Only the tiles where that can happen are masked.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from omnigrpo.core.kernels.cuda.tiles import load_tile, store_tile
from omnigrpo.core.kernels.segments import ROOT, Segments, index_tensor

WIDTHS = (64, 128)
FORWARD = {"BQ": 64, "BK": 64, "num_warps": 4, "num_stages": 3}
TO_QUERIES = {"BQ": 64, "BK": 64, "num_warps": 4, "num_stages": 2}
TO_KEYS = {"BQ": 64, "BK": 64, "num_warps": 4, "num_stages": 2}
_LOG2_E = tl.constexpr(math.log2(math.e))


def hopper_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float | None = None
) -> Tensor:
    heads = (it.contiguous() for it in (q, k, v))
    return _Attention.apply(*heads, segments, scale or q.shape[2] ** -0.5)


def _query_tiles(segments: Segments, size: int, device: torch.device) -> Tensor:
    """Return each tile's first query, its run's bounds and its root's. The longest walks come first."""
    tiles = []
    for start, length, parent in zip(segments.starts, segments.lengths, segments.parents, strict=True):
        root = (0, 0) if parent == ROOT else (segments.starts[parent], segments.lengths[parent])
        tiles += [(first, start, start + length, *root) for first in range(start, start + length, size)]
    return index_tensor(sorted(tiles, key=lambda it: it[1] - it[0] - it[4]), device, torch.int32)


def _key_tiles(segments: Segments, size: int, device: torch.device) -> Tensor:
    """Return the bounds of a tile of keys and of queries that see it. A root's has one for each branch."""
    ends = [start + length for start, length in zip(segments.starts, segments.lengths, strict=True)]
    tiles = []
    for run, (start, end) in enumerate(zip(segments.starts, ends, strict=True)):
        branches = [(segments.starts[it], ends[it]) for it in segments.branches.get(run, ())]
        for first in range(start, end, size):
            tiles += [(first, end, *seers) for seers in ((first, end), *branches)]
    return index_tensor(sorted(tiles, key=lambda it: it[2] - it[3]), device, torch.int32)


def _by_tile(heads: Tensor, tokens: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(heads.flatten(1), [tokens, heads.shape[2]])


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
        ctx.segments, ctx.sizes = segments, (scale, q.shape[1], k.shape[1], q.shape[2])
        out, log_mass = torch.empty_like(q), q.new_empty(q.shape[1], len(q), dtype=torch.float32)
        tiles = segments.plan(_query_tiles, FORWARD["BQ"], q.device)
        keys, values = (_by_tile(it, FORWARD["BK"]) for it in (k, v))
        _forward[q.shape[1], len(tiles)](q, keys, values, out, log_mass, tiles, len(q), *ctx.sizes, **FORWARD)
        ctx.save_for_backward(q, k, v, out, log_mass)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_mass = ctx.saved_tensors
        grad, grad_q, along = grad.contiguous(), torch.empty_like(q), torch.empty_like(log_mass)
        tiles = ctx.segments.plan(_query_tiles, TO_QUERIES["BQ"], q.device)
        keys, values = (_by_tile(it, TO_QUERIES["BK"]) for it in (k, v))
        _to_queries[q.shape[1], len(tiles)](
            q, keys, values, out, grad, log_mass, along, grad_q, tiles, len(q), *ctx.sizes, **TO_QUERIES
        )
        sums = k.new_zeros(2, *k.shape, dtype=torch.float32)
        tiles = ctx.segments.plan(_key_tiles, TO_KEYS["BK"], q.device)
        queries, grads = (_by_tile(it, TO_KEYS["BQ"]) for it in (q, grad))
        # A long root has tiles for each branch, which can be more than a grid's second axis takes.
        _to_keys[(k.shape[1] * len(tiles),)](
            queries, k, v, grads, log_mass, along, *sums, tiles, len(q), *ctx.sizes, **TO_KEYS
        )
        return grad_q, *sums.to(k.dtype), None, None


@triton.jit
def _read_tile(tiles: tensor, BQ: constexpr, BK: constexpr) -> tuple[tensor, ...]:
    """This program's first query and their count, its walk, and how many steps are unmasked and masked."""
    tiles += tl.program_id(1) * 5
    first, start, end = tl.load(tiles), tl.load(tiles + 1), tl.load(tiles + 2)
    root, root_length = tl.load(tiles + 3), tl.load(tiles + 4)
    limits = tl.minimum(first + tl.arange(0, BQ) + 1, end)
    in_root, in_own = root_length // BK, (first - start) // BK
    rest_of_root = tl.cdiv(root_length, BK) - in_root
    rest_of_own = tl.cdiv(tl.minimum(first + BQ, end) - start, BK) - in_own
    unmasked = root, in_root, start, in_root + in_own
    masked = root + in_root * BK, rest_of_root, start + in_own * BK, rest_of_root + rest_of_own
    return first, end - first, (unmasked, masked), root + root_length, limits


@triton.jit
def _scores(
    queries: tensor, keys: tensor, column: tensor, step: tensor, walk: tensor, root_end: tensor,
    limits: tensor, MASKED: constexpr, BK: constexpr,
) -> tuple[tensor, ...]:  # fmt: skip
    """One step of a walk: its first key's place, its keys, and their products with the queries."""
    root, in_root, own, _ = walk
    at = tl.where(step < in_root, root + step * BK, own + (step - in_root) * BK)
    key = keys.load([at, column])
    scores = tl.dot(queries, key.T)
    if MASKED:
        is_seen = at + tl.arange(0, BK)[None, :] < tl.where(step < in_root, root_end, limits)[:, None]
        scores = tl.where(is_seen, scores, float("-inf"))
    return at, key, scores


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    q: tensor, keys: tensor, values: tensor, out: tensor, log_mass: tensor, tiles: tensor, tokens: tensor,
    scale: tensor, H: constexpr, KV: constexpr, D: constexpr, BQ: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    first, count, walks, root_end, limits = _read_tile(tiles, BQ, BK)
    head, rate = tl.program_id(0), scale * _LOG2_E
    corner, column = (first.to(tl.int64) * H + head) * D, head // (H // KV) * D
    queries = load_tile(q + corner, count, H * D, D, BQ, D)
    top, mass = tl.full((BQ,), float("-inf"), tl.float32), tl.zeros((BQ,), tl.float32)
    total = tl.zeros((BQ, D), tl.float32)
    for MASKED in tl.static_range(2):
        for step in range(walks[MASKED][3]):
            at, _, scores = _scores(queries, keys, column, step, walks[MASKED], root_end, limits, MASKED, BK)
            higher = tl.maximum(top, tl.max(scores, 1) * rate)
            weights, kept = tl.exp2(scores * rate - higher[:, None]), tl.exp2(top - higher)
            total = tl.dot(weights.to(queries.dtype), values.load([at, column]), total * kept[:, None])
            top, mass = higher, mass * kept + tl.sum(weights, 1)
    store_tile(out + corner, total * (1 / mass)[:, None], count, H * D, D)
    rows = tl.arange(0, BQ)
    tl.store(log_mass + head * tokens + first + rows, top + tl.log2(mass), rows < count)


@triton.jit(do_not_specialize=["tokens"])
def _to_queries(
    q: tensor, keys: tensor, values: tensor, out: tensor, grad: tensor, log_mass: tensor, along: tensor,
    grad_q: tensor, tiles: tensor, tokens: tensor,
    scale: tensor, H: constexpr, KV: constexpr, D: constexpr, BQ: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    """It also writes `along`, each output's product with its gradient."""
    first, count, walks, root_end, limits = _read_tile(tiles, BQ, BK)
    head, rate, rows = tl.program_id(0), scale * _LOG2_E, tl.arange(0, BQ)
    corner, column = (first.to(tl.int64) * H + head) * D, head // (H // KV) * D
    queries = load_tile(q + corner, count, H * D, D, BQ, D)
    upstream = load_tile(grad + corner, count, H * D, D, BQ, D)
    mean = tl.sum(upstream.to(tl.float32) * load_tile(out + corner, count, H * D, D, BQ, D), 1)
    tl.store(along + head * tokens + first + rows, mean, rows < count)
    normaliser = tl.load(log_mass + head * tokens + first + rows, rows < count, float("inf"))
    total = tl.zeros((BQ, D), tl.float32)
    for MASKED in tl.static_range(2):
        for step in range(walks[MASKED][3]):
            at, key, scores = _scores(
                queries, keys, column, step, walks[MASKED], root_end, limits, MASKED, BK
            )
            slopes = tl.dot(upstream, values.load([at, column]).T) - mean[:, None]
            total = tl.dot((tl.exp2(scores * rate - normaliser[:, None]) * slopes).to(key.dtype), key, total)
    store_tile(grad_q + corner, total * scale, count, H * D, D)


@triton.jit(do_not_specialize=["tokens"])
def _to_keys(
    queries: tensor, k: tensor, v: tensor, grads: tensor, log_mass: tensor, along: tensor,
    grad_k: tensor, grad_v: tensor, tiles: tensor, tokens: tensor,
    scale: tensor, H: constexpr, KV: constexpr, D: constexpr, BQ: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    """Add the share of some queries, in every head that reads this KV head."""
    kv_head = tl.program_id(0) % KV
    tiles += tl.program_id(0) // KV * 4
    first, key_end, start, end = tl.load(tiles), tl.load(tiles + 1), tl.load(tiles + 2), tl.load(tiles + 3)
    corner, rate = (first.to(tl.int64) * KV + kv_head) * D, scale * _LOG2_E
    keys = load_tile(k + corner, key_end - first, KV * D, D, BK, D)
    values = load_tile(v + corner, key_end - first, KV * D, D, BK, D)
    to_keys, to_values = tl.zeros((BK, D), tl.float32), tl.zeros((BK, D), tl.float32)
    steps, places = tl.cdiv(end - start, BQ), tl.arange(0, BK)[:, None]
    on_diagonal = tl.minimum(steps, tl.cdiv(BK, BQ)) * (start == first)
    for MASKED in tl.static_range(2):
        for step in range((on_diagonal if MASKED else steps - on_diagonal) * (H // KV)):
            head = kv_head * (H // KV) + step % (H // KV)
            at = start + (step // (H // KV) + (0 if MASKED else on_diagonal)) * BQ
            rows = at + tl.arange(0, BQ)
            query, upstream = queries.load([at, head * D]), grads.load([at, head * D])
            normaliser = tl.load(log_mass + head * tokens + rows, rows < end, float("inf"))
            weights = tl.exp2(tl.dot(keys, query.T) * rate - normaliser[None, :])
            if MASKED:
                weights = tl.where(first + places <= rows[None, :], weights, 0.0)
            to_values = tl.dot(weights.to(query.dtype), upstream, to_values)
            mean = tl.load(along + head * tokens + rows, rows < end, 0.0)
            slopes = weights * (tl.dot(values, upstream.T) - mean[None, :])
            to_keys = tl.dot(slopes.to(query.dtype), query, to_keys)
    offsets, is_key = corner + (places * KV * D + tl.arange(0, D)[None, :]), places < key_end - first
    tl.atomic_add(grad_k + offsets, to_keys * scale, is_key, sem="relaxed")
    tl.atomic_add(grad_v + offsets, to_values, is_key, sem="relaxed")
