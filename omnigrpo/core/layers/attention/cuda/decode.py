"""One program for each row and KV head: it files the new key and value, and walks the cached ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.tiles import block_for, load_tile, store_tile
from omnigrpo.core.kernels.segments import Cursors
from omnigrpo.core.layers.state import KeyValues

TOKENS = tl.constexpr(64)


def fast_attend_to_cache(q: Tensor, k: Tensor, v: Tensor, cache: KeyValues, cursors: Cursors) -> Tensor:
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    (rows, heads, width), out = k.shape, torch.zeros_like(q)
    queries = q.shape[1] // heads
    sizes = (len(cache.of_slots) // len(cache.of_prompts), cache.of_prompts.shape[1], cache.of_slots.shape[1])
    blocks = (max(16, triton.next_power_of_2(queries)), block_for(width))
    _attend[rows, heads](q, k, v, out, *cache, *cursors, *sizes, width**-0.5, heads, queries, width, *blocks)
    return out


@triton.jit(do_not_specialize=["samples", "prompt_room", "own_room"])
def _attend(
    q: tensor, k: tensor, v: tensor, out: tensor, of_prompts: tensor, of_slots: tensor,
    slots: tensor, prompt_lengths: tensor, own_lengths: tensor,
    samples: tensor, prompt_room: tensor, own_room: tensor, scale: tensor,
    H: constexpr, Q: constexpr, D: constexpr, BQ: constexpr, BD: constexpr,
) -> None:  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    slot = tl.load(slots + row)
    if slot < 0:
        return
    prompt = of_prompts + (slot // samples * prompt_room * 2 * H + head) * D
    own, own_length = of_slots + (slot * own_room * 2 * H + head) * D, tl.load(own_lengths + row)
    queries = load_tile(q + (row * H + head) * Q * D, Q, D, D, BQ, BD)
    key = load_tile(k + (row * H + head) * D, 1, D, D, 1, BD)
    value = load_tile(v + (row * H + head) * D, 1, D, D, 1, BD)
    store_tile(own + own_length * 2 * H * D, key, 1, D, D)
    store_tile(own + (own_length * 2 + 1) * H * D, value, 1, D, D)

    # The running softmax starts from the new token, so that nothing waits for the stores above.
    top = tl.sum(queries.to(tl.float32) * key.to(tl.float32), 1) * scale
    mass, total = tl.full((BQ,), 1.0, tl.float32), tl.zeros((BQ, BD), tl.float32) + value.to(tl.float32)
    top, mass, total = _walk(
        queries, prompt, tl.load(prompt_lengths + row), top, mass, total, scale, H, D, BD
    )
    top, mass, total = _walk(queries, own, own_length, top, mass, total, scale, H, D, BD)
    store_tile(out + (row * H + head) * Q * D, total / mass[:, None], Q, D, D)


@triton.jit
def _walk(
    queries: tensor, cached: tensor, length: tensor, top: tensor, mass: tensor, total: tensor, scale: tensor,
    H: constexpr, D: constexpr, BD: constexpr,
) -> tuple[tensor, ...]:  # fmt: skip
    length = length.to(tl.int32)
    for done in range(0, length, TOKENS):
        keys = load_tile(cached + done * 2 * H * D, length - done, 2 * H * D, D, TOKENS, BD)
        values = load_tile(cached + (done * 2 + 1) * H * D, length - done, 2 * H * D, D, TOKENS, BD)
        scores = tl.dot(queries, tl.trans(keys)) * scale
        scores = tl.where(tl.arange(0, TOKENS)[None, :] < length - done, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = tl.dot(weights.to(values.dtype), values, total * kept[:, None])
        top, mass = higher, mass * kept + tl.sum(weights, 1)
    return top, mass, total
