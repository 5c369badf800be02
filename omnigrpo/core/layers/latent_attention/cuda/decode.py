"""Attention to a paged cache of latents, with one program for each row and block of heads."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.tiles import block_for, load_tile, located, store_tile
from omnigrpo.core.kernels.segments import Cursors
from omnigrpo.core.layers.state import KeyValues

HEADS = 16


def fast_attend_to_latents(
    q: Tensor, entry: Tensor, cache: KeyValues, cursors: Cursors, latent: int, scale: float
) -> Tensor:
    """Takes q [rows, heads, latent + rotary] and each row's new entry. Returns [rows, heads, latent]."""
    (rows, heads, width), tables = q.shape, cursors.page_tables
    out, rotary = q.new_zeros(rows, heads, latent), width - latent
    _attend[triton.cdiv(heads, HEADS), rows](
        q.contiguous(), entry.contiguous(), out, cursors.slots, cursors.prompt_lengths, cursors.own_lengths,
        *cache, tables, tables.stride(0), scale, heads, latent, rotary, block_for(latent), block_for(rotary),
        cache.pages.shape[1], HEADS, num_warps=8, num_stages=2,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    q: tensor, entry: tensor, out: tensor, slots: tensor, prompt_lengths: tensor, own_lengths: tensor,
    pages: tensor, addresses: tensor, tables: tensor, table_stride: tensor, scale: tensor,
    H: constexpr, L: constexpr, R: constexpr, BL: constexpr, BR: constexpr, PAGE: constexpr, BH: constexpr,
) -> None:  # fmt: skip
    first, row = tl.program_id(0) * BH, tl.program_id(1)
    if tl.load(slots + row) < 0:
        return
    W: tl.constexpr = L + R
    pages, table = located(pages, addresses), tables + row * table_stride
    prompt, own = tl.load(prompt_lengths + row).to(tl.int32), tl.load(own_lengths + row).to(tl.int32)
    prompt_pages = tl.cdiv(prompt, PAGE)
    q += (row * H + first) * W
    q_latent, q_rotary = load_tile(q, H - first, W, L, BH, BL), load_tile(q + L, H - first, W, R, BH, BR)
    new_latent = load_tile(entry + row * W, 1, W, L, 1, BL)
    new_rotary = load_tile(entry + row * W + L, 1, W, R, 1, BR)
    if first == 0:  # no program reads this place, as each starts from the new token itself
        filed = pages + (tl.load(table + prompt_pages + own // PAGE) * PAGE + own % PAGE) * W
        store_tile(filed, new_latent, 1, W, L)
        store_tile(filed + L, new_rotary, 1, W, R)

    top = tl.sum(q_latent.to(tl.float32) * new_latent, 1) + tl.sum(q_rotary.to(tl.float32) * new_rotary, 1)
    top, mass, total = (
        top * scale,
        tl.full((BH,), 1.0, tl.float32),
        tl.zeros((BH, BL), tl.float32) + new_latent,
    )
    for at in range(prompt_pages + tl.cdiv(own, PAGE)):
        left = tl.where(at < prompt_pages, prompt, own + prompt_pages * PAGE) - at * PAGE
        page = pages + tl.load(table + at) * (PAGE * W)
        latents, rotary = load_tile(page, left, W, L, PAGE, BL), load_tile(page + L, left, W, R, PAGE, BR)
        scores = tl.dot(q_latent, tl.trans(latents), tl.dot(q_rotary, tl.trans(rotary))) * scale
        scores = tl.where(tl.arange(0, PAGE)[None, :] < left, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = tl.dot(weights.to(latents.dtype), latents, total * kept[:, None])
        top, mass = higher, mass * kept + tl.sum(weights, 1)
    store_tile(out + (row * H + first) * L, total / mass[:, None], H - first, L, L)
