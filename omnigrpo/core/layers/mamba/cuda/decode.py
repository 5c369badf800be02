"""A Mamba2 step that reads only the leading half of each slot's state, and writes it every few tokens.

A step costs what it reads and writes. The output needs the state only in bf16, as the trainer's scan has it,
and the tokens since the last write enter it by their own terms. A write adds them to the whole state.
"""

from math import gcd
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.tiles import block_for, load_tile, located, store_tile
from omnigrpo.core.kernels.segments import Cursors
from omnigrpo.core.layers.mamba.cuda.scan import softplus
from omnigrpo.core.layers.state import DeltaState, MambaState, ScanWeights

CHANNELS = 512
STEP = {"HEADS": 8, "AHEAD": 3, "num_warps": 4}
WRITE = {"HEADS": 4, "num_warps": 8}


def fast_mamba_step(zxbcdt: Tensor, weights: ScanWeights, state: MambaState, cursors: Cursors) -> Tensor:
    z, raw_xbc, _ = state.split(zxbcdt)
    (heads, *widths), out = state.states.shape[2:], z.new_empty(z.shape)
    where = convolve_step(raw_xbc, weights.conv_weight, weights.conv_bias, state, cursors)
    shared = (weights.dt_bias, weights.a_log, state.states, *where, heads, state.groups, *widths)
    for kernel, own, tile in ((_step, (z, weights.d, out), STEP), (_write_states, (), WRITE)):
        tile = tile | {"HEADS": gcd(tile["HEADS"], heads // state.groups)}
        kernel[heads // tile["HEADS"], len(z)](*own, *shared, *map(block_for, widths), **tile)
    return out


def convolve_step(
    raw: Tensor, weight: Tensor, bias: Tensor | None, state: MambaState | DeltaState, cursors: Cursors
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
    """x, B and C go through the convolution. dt, which follows them, is filed as it is."""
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
def _pending(
    recent: tensor, count: tensor, dt_bias: tensor, a_log: tensor, head: tensor,
    KEPT: constexpr, WIDTH: constexpr, H: constexpr,
) -> tuple[tensor, tensor]:  # fmt: skip
    """The weight that each token since the last write now has in a head's state, and the old state's."""
    tokens = tl.arange(0, KEPT)[:, None]
    raw = tl.load(recent + tokens * WIDTH + WIDTH - H + head, tokens < count, 0.0).to(tl.float32)
    dt = tl.where(tokens < count, softplus(raw + tl.load(dt_bias + head).to(tl.float32)), 0.0)
    log_decay = dt * -tl.exp(tl.load(a_log + head).to(tl.float32))
    whole = tl.sum(log_decay, 0)
    return dt * tl.exp(whole - tl.cumsum(log_decay, 0)), tl.exp(whole)


@triton.jit
def _step(
    z: tensor, d: tensor, out: tensor, dt_bias: tensor, a_log: tensor, states: tensor,
    recent: tensor, addresses: tensor, slots: tensor, lengths: tensor,
    STRIDE: constexpr, KEPT: constexpr, WIDTH: constexpr,
    H: constexpr, G: constexpr, P: constexpr, N: constexpr, BP: constexpr, BN: constexpr, HEADS: constexpr,
    AHEAD: constexpr,
) -> None:  # fmt: skip
    first, row = tl.program_id(0) * HEADS, tl.program_id(1)
    slot, count = tl.load(slots + row), (tl.load(lengths + row) % KEPT).to(tl.int32) + 1
    heads, p = first + tl.arange(0, HEADS), tl.arange(0, BP)
    places, is_inside = heads[:, None] * P + p[None, :], (p < P)[None, :]
    if slot < 0:
        tl.store(out + row * H * P + places, 0.0, is_inside)
        return
    states = located(states, addresses + 1) + (slot * 2 * H + first) * P * N
    recent = located(recent, addresses + 2) + slot * KEPT * WIDTH
    keys = recent + H * P + first // (H // G) * N
    c = load_tile(keys + (count - 1) * WIDTH + G * N, 1, 0, N, 1, BN).to(tl.float32)
    likeness = tl.sum(load_tile(keys, count, WIDTH, N, KEPT, BN) * c, 1, keep_dims=True)
    weights, kept = _pending(recent, count, dt_bias, a_log, heads[None, :], KEPT, WIDTH, H)
    tokens = tl.arange(0, KEPT)[:, None]
    weights = weights * likeness + tl.where(tokens == count - 1, tl.load(d + heads)[None, :], 0.0)
    x = tl.load(
        recent + tokens[:, :, None] * WIDTH + places[None],
        (tokens < count)[:, :, None] & is_inside[None],
        0.0,
    )
    y = tl.sum(x * weights[:, :, None], 0)
    for head in tl.range(HEADS, num_stages=AHEAD):
        read = tl.sum(load_tile(states + head * P * N, P, N, N, BP, BN) * c, 1)
        y += tl.where((heads == first + head)[:, None], read[None, :] * kept[:, None], 0.0)
    gate = tl.load(z + row * STRIDE + places, is_inside).to(tl.float32)
    tl.store(out + row * H * P + places, y * gate * tl.sigmoid(gate), is_inside)


@triton.jit
def _write_states(
    dt_bias: tensor, a_log: tensor, states: tensor,
    recent: tensor, addresses: tensor, slots: tensor, lengths: tensor,
    STRIDE: constexpr, KEPT: constexpr, WIDTH: constexpr,
    H: constexpr, G: constexpr, P: constexpr, N: constexpr, BP: constexpr, BN: constexpr, HEADS: constexpr,
) -> None:  # fmt: skip
    first, row = tl.program_id(0) * HEADS, tl.program_id(1)
    slot = tl.load(slots + row)
    if (slot < 0) | (tl.load(lengths + row) % KEPT < KEPT - 1):
        return
    states = located(states, addresses + 1) + slot * 2 * H * P * N
    recent = located(recent, addresses + 2) + slot * KEPT * WIDTH
    b = load_tile(recent + H * P + first // (H // G) * N, KEPT, WIDTH, N, KEPT, BN)
    for head in range(first, first + HEADS):
        leading, rest = states + head * P * N, states + (H + head) * P * N
        state = load_tile(leading, P, N, N, BP, BN).to(tl.float32) + load_tile(rest, P, N, N, BP, BN)
        weights, kept = _pending(
            recent, KEPT, dt_bias, a_log, tl.full((1, 1), head, tl.int32), KEPT, WIDTH, H
        )
        x = load_tile(recent + head * P, KEPT, WIDTH, P, KEPT, BP) * weights
        state = tl.dot(tl.trans(x.to(b.dtype)), b, state * kept)
        store_tile(leading, state, P, N, N)
        store_tile(rest, state - state.to(b.dtype), P, N, N)
