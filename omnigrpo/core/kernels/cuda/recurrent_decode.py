"""What the decoding steps of Mamba and of the delta net share.

A step costs what it reads and writes. So it reads only the rounded half of a state, which is all that the
trainer's scans multiply by, and takes the tokens since the last write by their own terms. Every few tokens,
another kernel adds those to the whole state.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.tiles import load_tile, located, softplus, store_tile
from omnigrpo.core.kernels.segments import Cursors

CHANNELS = 512


def convolve_step(
    raw: Tensor, weight: Tensor, bias: Tensor | None, state: Any, cursors: Cursors
) -> tuple[Any, ...]:
    """File each row's convolved input in `state.recent`. Return the arguments by which a kernel finds it."""
    sizes = (raw.stride(0), *state.recent.shape[1:])
    where = (state.recent, state.addresses, cursors.slots, cursors.own_lengths, *sizes)
    _file_inputs[triton.cdiv(state.recent.shape[2], CHANNELS), len(raw)](
        raw, weight, bias, state.windows, *where, *weight.shape, CHANNELS
    )
    return where


@triton.jit
def _file_inputs(
    raw: tensor, weight: tensor, bias: tensor, windows: tensor,
    recent: tensor, addresses: tensor, slots: tensor, lengths: tensor,
    STRIDE: constexpr, KEPT: constexpr, WIDTH: constexpr,
    C: constexpr, TAPS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """C channels go through the convolution. Each head's raw time step follows, and is filed as it is."""
    row, channels = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot, inside = tl.load(slots + row), channels < C
    if slot < 0:
        return
    windows, recent = located(windows, addresses), located(recent, addresses + 2)
    newest = tl.load(raw + row * STRIDE + channels, channels < WIDTH)
    window = windows + slot * (TAPS - 1) * C + channels
    total = (
        tl.zeros((BLOCK,), tl.float32) if bias is None else tl.load(bias + channels, inside).to(tl.float32)
    )
    for tap in tl.static_range(TAPS):
        value = tl.load(window + tap * C, inside) if tap < TAPS - 1 else newest
        total += value.to(tl.float32) * tl.load(weight + channels * TAPS + tap, inside).to(tl.float32)
        if tap:
            tl.debug_barrier()  # another thread may still have to read what this one overwrites
            tl.store(window + (tap - 1) * C, value, inside)
    filed = recent + (slot * KEPT + tl.load(lengths + row) % KEPT) * WIDTH + channels
    tl.store(filed, tl.where(inside, total * tl.sigmoid(total), newest), channels < WIDTH)


@triton.jit
def decays_since_write(
    recent: tensor, count: tensor, dt_bias: tensor, a_log: tensor, heads: tensor,
    KEPT: constexpr, WIDTH: constexpr, H: constexpr,
) -> tuple[tensor, ...]:  # fmt: skip
    """For a row of heads: each token's time step, its decay since, and the written state's decay."""
    tokens = tl.arange(0, KEPT)[:, None]
    raw = tl.load(recent + tokens * WIDTH + WIDTH - H + heads, tokens < count, 0.0).to(tl.float32)
    dt = tl.where(tokens < count, softplus(raw + tl.load(dt_bias + heads).to(tl.float32)), 0.0)
    log_decay = dt * -tl.exp(tl.load(a_log + heads).to(tl.float32))
    # Triton 3.6 cannot compile a running sum over so narrow a tile.
    since = tl.sum(tl.where((tl.arange(0, KEPT)[None, :] > tokens)[:, :, None], log_decay[None], 0.0), 1)
    return dt, tl.exp(since), tl.exp(tl.sum(log_decay, 0))


@triton.jit
def add_to_state(
    rounded: tensor, kept: tensor, left: tensor, right: tensor, H: constexpr, M: constexpr, N: constexpr
) -> None:
    """One head's state becomes `kept * state + left.T @ right`. `rounded` is where its first half lies."""
    rest = rounded + H * M * N
    state = load_tile(rounded, M, N, N, left.shape[1], right.shape[1]).to(tl.float32)
    state += load_tile(rest, M, N, N, left.shape[1], right.shape[1])
    state = tl.dot(tl.trans(left.to(right.dtype)), right, state * kept)
    store_tile(rounded, state, M, N, N)
    store_tile(rest, state - state.to(right.dtype), M, N, N)
