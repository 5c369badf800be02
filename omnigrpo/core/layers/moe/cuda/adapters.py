"""Applies every expert's LoRA adapter in one grouped kernel, to rows that are sorted by expert."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.layers.adapter import Factors
from omnigrpo.core.layers.moe.cuda.weight_gradient import NARROWEST, tile_size, weight_gradient

TILE = {"BM": 64, "BN": 128, "BK": 64, "num_warps": 4, "num_stages": 3}
MOST_RANK = 256


def add_adapters(product: Tensor, rows: Tensor, adapter: Factors, ends: Tensor) -> Tensor:
    """Add `rows @ a.T * scale @ b.T` to `product` in place. Return `rows @ a.T * scale`."""
    a, b, scale = adapter
    experts, rank, inputs = a.shape
    shrunk = rows.new_empty(len(rows), rank)
    # Each expert's last tile may be partly empty.
    _add_adapters[(triton.cdiv(len(rows), TILE["BM"]) + experts,)](
        product, shrunk, rows, a, b, ends, float(scale), *a.stride()[1:], *b.stride()[1:], experts, inputs,
        rank, b.shape[1], triton.next_power_of_2(experts), tile_size(rank, MOST_RANK),
        **for_rank(TILE, rank, "BN"),
    )  # fmt: skip
    return shrunk


def for_rank(tile: dict[str, int], rank: int, short: str) -> dict[str, int]:
    """Shrink a wide adapter's tile until it fits in an L40S's shared memory. Side `short` may be halved."""
    if rank > 128:
        tile = tile | {short: max(tile[short] // 2, NARROWEST)}
    return tile | {"num_stages": 2} if rank > 64 else tile


def factor_gradients(
    adapter: Factors, grad: Tensor, grad_shrunk: Tensor, rows: Tensor, shrunk: Tensor, ends: Tensor
) -> list[Tensor | None]:
    """Return a gradient for each of the adapter's fields. `add_adapters` gave the shrunk tensors."""
    a, b, _ = adapter
    return [weight_gradient(a, grad_shrunk, rows, ends), weight_gradient(b, grad, shrunk, ends), None]


def fast_adapters(product: Tensor, rows: Tensor, adapter: Factors, ends: Tensor) -> Tensor:
    """Return `product` with the adapters' added, with gradients."""
    return _Adapters.apply(product, rows.contiguous(), ends, *adapter)


class _Adapters(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, product: Tensor, rows: Tensor, ends: Tensor, *adapter: Any) -> Tensor:
        ctx.adapter, product = Factors(*adapter), product.clone(memory_format=torch.contiguous_format)
        ctx.save_for_backward(rows, add_adapters(product, rows, ctx.adapter, ends), ends)
        return product

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, shrunk, ends = ctx.saved_tensors
        grad, grad_rows = grad.contiguous(), torch.zeros_like(rows)
        grad_shrunk = add_adapters(grad_rows, grad, ctx.adapter.transposed, ends)
        return grad, grad_rows, None, *factor_gradients(ctx.adapter, grad, grad_shrunk, rows, shrunk, ends)


@triton.jit
def expert_tile(ends: tensor, tile: tensor, E: constexpr, BE: constexpr, BM: constexpr) -> tuple[tensor, ...]:
    """A tile's expert, or at least E after the last; its rows; and which of them are that expert's."""
    every = tl.arange(0, BE)
    stops = tl.load(ends + every, every < E, 0)
    starts = tl.load(ends + every - 1, (every > 0) & (every < E), 0)
    tiles = (stops - starts + BM - 1) // BM
    tiles_so_far = tl.cumsum(tiles, 0)
    expert = tl.sum((tiles_so_far <= tile).to(tl.int32))
    first = tl.sum(tl.where(every == expert, starts + (tile - tiles_so_far + tiles) * BM, 0))
    m = first.to(tl.int64) + tl.arange(0, BM)
    return expert, m, m < tl.sum(tl.where(every == expert, stops, 0))


@triton.jit
def _add_adapters(
    out: tensor, shrunk: tensor, rows: tensor, a: tensor, b: tensor, ends: tensor, scale: tensor,
    A_R: constexpr, A_K: constexpr, B_N: constexpr, B_R: constexpr, E: constexpr, K: constexpr, R: constexpr,
    N: constexpr, BE: constexpr, BR: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    """One program takes a tile of one expert's rows through both factors. A_R to B_R are their strides."""
    expert, m, is_row = expert_tile(ends, tl.program_id(0), E, BE, BM)
    if expert >= E:
        return
    m, is_row, r = m[:, None], is_row[:, None], tl.arange(0, BR)
    a += expert.to(tl.int64) * R * K
    b += expert.to(tl.int64) * N * R
    low = tl.zeros((BM, BR), tl.float32)
    for done in range(0, K, BK):
        k = done + tl.arange(0, BK)
        left = tl.load(rows + m * K + k[None, :], is_row & (k < K)[None, :], 0.0)
        right = tl.load(a + k[:, None] * A_K + r[None, :] * A_R, (k < K)[:, None] & (r < R)[None, :], 0.0)
        low = tl.dot(left, right, low)
    rounded = (low * scale).to(shrunk.dtype.element_ty)
    tl.store(shrunk + m * R + r[None, :], rounded, is_row & (r < R)[None, :])
    for done in range(0, N, BN):
        n = done + tl.arange(0, BN)
        wide = tl.load(b + r[:, None] * B_R + n[None, :] * B_N, (r < R)[:, None] & (n < N)[None, :], 0.0)
        places, is_inside = out + m * N + n[None, :], is_row & (n < N)[None, :]
        tl.store(places, tl.dot(rounded, wide) + tl.load(places, is_inside, 0.0), is_inside)
