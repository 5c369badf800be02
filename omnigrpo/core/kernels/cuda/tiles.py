"""What the Triton kernels share."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


def block_for(width: int) -> int:
    """Triton's tiles are powers of two. Below 64, Triton 3.6 miscompiles some products for Hopper."""
    return max(64, triton.next_power_of_2(width))


@triton.jit
def located(like: tensor, address: tensor) -> tensor:
    """Where a cache tensor is now. A CUDA graph remembers `like`, which gives only the type."""
    return tl.multiple_of(tl.load(address).to(like.dtype), 16)


@triton.jit
def load_tile(
    corner: tensor, rows: tensor, stride: constexpr, width: constexpr, ROWS: constexpr, COLUMNS: constexpr
) -> tensor:
    """A ROWS x COLUMNS tile, zero outside its first `rows` x `width` entries."""
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return tl.load(corner + i * stride + j, (i < rows) & (j < width), 0.0)


@triton.jit
def store_tile(corner: tensor, tile: tensor, rows: tensor, stride: constexpr, width: constexpr) -> None:
    i, j = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    tl.store(corner + i * stride + j, tile, (i < rows) & (j < width))


@triton.jit
def silu_slope(x: tensor) -> tensor:
    gate = tl.sigmoid(x)
    return gate * (1 + x * (1 - gate))


@triton.jit
def softplus(raw: tensor) -> tensor:
    """Far below zero, 1 + exp(raw) would round away most of exp(raw)."""
    grown = tl.exp(raw)
    return tl.where(raw > 20, raw, tl.where(raw < -7, grown * (1 - grown / 2), tl.log(1 + grown)))
