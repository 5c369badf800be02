"""Attention to a paged cache, in two kernels.

The first reads a prompt once for several rows of its group. The second has a program for each row and KV
head: it files the new key and value, and carries the first's running softmax on through the row's own pages.
With a window, the second alone reads what little is left of the prompt.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.tiles import block_for, load_tile, located, store_tile
from omnigrpo.core.kernels.segments import Cursors
from omnigrpo.core.layers.state import USUAL_SOFTMAX, KeyValues, Softmax

# That one program takes through a prompt; the group's other programs find it in L2. Of heads wider than 128
# it takes half as many, which is what its registers and an L40S's shared memory hold.
SHARED_QUERIES = 64


def fast_attend_to_cache(
    q: Tensor, k: Tensor, v: Tensor, cache: KeyValues, cursors: Cursors, softmax: Softmax = USUAL_SOFTMAX
) -> Tensor:
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    (rows, heads, width), out = k.shape, torch.empty_like(q)
    queries = q.shape[1] // heads
    to_prompt, log_mass = (
        torch.empty_like(q, dtype=torch.float32),
        q.new_empty(q.shape[:2], dtype=torch.float32),
    )
    pages = (*cache, cursors.page_tables, cursors.prompt_lengths, cursors.page_tables.stride(0))
    sizes = (softmax.scale or width**-0.5, heads, queries, width, block_for(width), cache.pages.shape[1])
    tile = triton.next_power_of_2(queries)
    if not softmax.window:
        shared = max(SHARED_QUERIES // (2 if width > 128 else 1), tile)
        _attend_to_prompt[rows, heads](q, to_prompt, log_mass, cursors.places, *pages, *sizes, shared)
    _attend_to_own[rows, heads](
        q, k, v, softmax.sinks, to_prompt, log_mass, out, cursors.slots, cursors.own_lengths, *pages, *sizes,
        max(16, tile), softmax.window, num_warps=2, num_stages=2,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["table_stride"])
def _attend_to_prompt(
    q: tensor, out: tensor, log_mass: tensor, places: tensor,
    pages: tensor, addresses: tensor, tables: tensor, prompt_lengths: tensor, table_stride: tensor,
    scale: tensor, H: constexpr, Q: constexpr, D: constexpr, BD: constexpr, PAGE: constexpr, BQ: constexpr,
) -> None:  # fmt: skip
    first, head = tl.program_id(0), tl.program_id(1)
    place, length = tl.load(places + first), tl.load(prompt_lengths + first)
    if (place % (BQ // Q) != 0) | (length == 0):  # an earlier row's program has it, or it only pads
        return
    ahead, columns = tl.arange(0, BQ) // Q, tl.arange(0, BD)[None, :]
    in_batch = (ahead < BQ // Q) & (first + ahead < tl.num_programs(0))
    in_group = tl.load(places + first + ahead, in_batch, -1) == place + ahead
    at = ((first + ahead) * H + head) * Q + tl.arange(0, BQ) % Q
    inside = in_group[:, None] & (columns < D)
    queries = tl.load(q + at[:, None] * D + columns, inside, 0.0)
    top, mass = tl.full((BQ,), float("-inf"), tl.float32), tl.zeros((BQ,), tl.float32)
    top, mass, total = _walk(
        queries, located(pages, addresses) + head * D, tables + first * table_stride, 0, length,
        top, mass, tl.zeros((BQ, BD), tl.float32), scale, H, D, BD, PAGE,
    )  # fmt: skip
    tl.store(out + at[:, None] * D + columns, total / mass[:, None], inside)
    tl.store(log_mass + at, top + tl.log(mass), in_group)


@triton.jit(do_not_specialize=["table_stride"])
def _attend_to_own(
    q: tensor, k: tensor, v: tensor, sinks: tensor, to_prompt: tensor, log_mass: tensor, out: tensor,
    slots: tensor, own_lengths: tensor,
    pages: tensor, addresses: tensor, tables: tensor, prompt_lengths: tensor, table_stride: tensor,
    scale: tensor, H: constexpr, Q: constexpr, D: constexpr, BD: constexpr, PAGE: constexpr, BQ: constexpr,
    WINDOW: constexpr,
) -> None:  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    at = (row * H + head) * Q
    if tl.load(slots + row) < 0:
        store_tile(out + at * D, tl.zeros((BQ, BD), tl.float32), Q, D, D)
        return
    pages, length = located(pages, addresses) + head * D, tl.load(own_lengths + row)
    prompt_table, prompt_length = tables + row * table_stride, tl.load(prompt_lengths + row)
    table = prompt_table + tl.cdiv(prompt_length, PAGE)
    queries = load_tile(q + at * D, Q, D, D, BQ, BD)
    key = load_tile(k + (row * H + head) * D, 1, D, D, 1, BD)
    value = load_tile(v + (row * H + head) * D, 1, D, D, 1, BD)
    filed = pages + (tl.load(table + length // PAGE) * PAGE + length % PAGE) * 2 * H * D
    store_tile(filed, key, 1, D, D)
    store_tile(filed + H * D, value, 1, D, D)

    # The new token joins the running softmax from here, so that nothing waits for the stores above.
    score = tl.sum(queries.to(tl.float32) * key.to(tl.float32), 1) * scale
    own = tl.arange(0, BQ)
    if WINDOW:
        first = length + 1 - WINDOW
        top, mass, total = _walk(
            queries, pages, prompt_table, first + prompt_length, prompt_length, score,
            tl.full((BQ,), 1.0, tl.float32), tl.zeros((BQ, BD), tl.float32) + value, scale, H, D, BD, PAGE,
        )  # fmt: skip
    else:
        first, earlier = 0, tl.load(log_mass + at + own, own < Q, 0.0)
        top = tl.maximum(score, earlier)
        of_new, of_prompt = tl.exp(score - top), tl.exp(earlier - top)
        total = load_tile(to_prompt + at * D, Q, D, D, BQ, BD) * of_prompt[:, None]
        mass, total = of_new + of_prompt, total + value.to(tl.float32) * of_new[:, None]
    top, mass, total = _walk(queries, pages, table, first, length, top, mass, total, scale, H, D, BD, PAGE)
    if sinks is not None:
        mass += tl.exp(tl.load(sinks + head * Q + own, own < Q, 0.0) - top)
    store_tile(out + at * D, total / mass[:, None], Q, D, D)


@triton.jit
def _walk(
    queries: tensor, pages: tensor, table: tensor, first: tensor, length: tensor,
    top: tensor, mass: tensor, total: tensor, scale: tensor,
    H: constexpr, D: constexpr, BD: constexpr, PAGE: constexpr,
) -> tuple[tensor, ...]:  # fmt: skip
    first, length = tl.cast(tl.maximum(first, 0), tl.int32), length.to(tl.int32)
    for done in range(first // PAGE * PAGE, length, PAGE):
        page = pages + tl.load(table + done // PAGE) * (PAGE * 2 * H * D)
        keys = load_tile(page, length - done, 2 * H * D, D, PAGE, BD)
        values = load_tile(page + H * D, length - done, 2 * H * D, D, PAGE, BD)
        scores = tl.dot(queries, tl.trans(keys)) * scale
        places = done + tl.arange(0, PAGE)[None, :]
        scores = tl.where((places >= first) & (places < length), scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = tl.dot(weights.to(values.dtype), values, total * kept[:, None])
        top, mass = higher, mass * kept + tl.sum(weights, 1)
    return top, mass, total
