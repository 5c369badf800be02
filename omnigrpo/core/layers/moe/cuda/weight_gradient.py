"""Adds every expert's weight gradient to its fp32 sum, in one grouped product."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.tiles import block_for
from omnigrpo.core.kernels.dispatch import has_small_shared_memory
from omnigrpo.core.kernels.gradients import gradient_sum

PRODUCT = {"BM": 128, "BN": 256, "BK": 64, "num_warps": 8, "num_stages": 4}
NARROWEST = 16  # of a tile that Triton multiplies


def weight_gradient(weight: Tensor, grad: Tensor, inputs: Tensor, ends: Tensor) -> Tensor | None:
    """`grad` and `inputs` are contiguous and sorted by expert. Return what `gradient_sum` says to."""
    total, returned = gradient_sum(weight)
    experts, rows, columns = weight.shape
    tile = PRODUCT | {"BM": tile_size(rows, PRODUCT["BM"]), "BN": tile_size(columns, PRODUCT["BN"])}
    if min(tile["BM"], tile["BN"]) < 64:  # an adapter's
        tile["num_warps"] = 4
    tile["num_stages"] -= has_small_shared_memory(grad)
    grid = (triton.cdiv(columns, tile["BN"]), triton.cdiv(rows, tile["BM"]), experts)
    last = last_tile_size(columns, tile["BN"])
    _add_products[grid](total, grad, inputs, ends, rows, columns, last, **tile)
    return returned


def tile_size(size: int, most: int) -> int:
    return min(max(triton.next_power_of_2(size), NARROWEST), most)


def last_tile_size(size: int, tile: int) -> int:
    """Return a tile for what whole ones leave. Omni's experts are 7.25 tiles wide."""
    return min(block_for(size % tile or tile), tile)


@triton.jit
def _add_products(
    total: tensor, left: tensor, right: tensor, ends: tensor,
    M: constexpr, N: constexpr, LAST: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    """total[e] += left[e's rows].T @ right[e's rows], in fp32. PyTorch's grouped product cannot add."""
    if LAST < BN and tl.program_id(0) == N // BN:
        _add_tile(total, left, right, ends, N // BN * BN, M, N, BM, LAST, BK)
    else:
        _add_tile(total, left, right, ends, tl.program_id(0) * BN, M, N, BM, BN, BK)


@triton.jit
def _add_tile(
    total: tensor, left: tensor, right: tensor, ends: tensor, column: tensor,
    M: constexpr, N: constexpr, BM: constexpr, BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    expert = tl.program_id(2)
    start = tl.load(ends + expert - 1, expert > 0, 0)
    count = tl.load(ends + expert) - start
    m, n = tl.program_id(1) * BM + tl.arange(0, BM), column + tl.arange(0, BN)
    k = tl.arange(0, BK)[:, None]
    left += start.to(tl.int64) * M
    right += start.to(tl.int64) * N
    product = tl.zeros((BM, BN), tl.float32)
    for done in range(0, count, BK):
        a = tl.load(left + (k * M + m[None, :]), (k < count - done) & (m < M)[None, :], 0.0)
        b = tl.load(right + (k * N + n[None, :]), (k < count - done) & (n < N)[None, :], 0.0)
        product = tl.dot(tl.trans(a), b, product)
        left += BK * M
        right += BK * N
    total += expert.to(tl.int64) * M * N + (m[:, None] * N + n[None, :])
    # Nobody else writes this tile. The atomic only spares reading it into registers.
    tl.atomic_add(total, product, (m < M)[:, None] & (n < N)[None, :], sem="relaxed")
