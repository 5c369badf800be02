"""A Mamba2 step that reads each slot's state where it lies, and writes it only every few tokens.

In between, it adds the tokens since the last write again, which costs less than the write.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.tiles import load_tile, located, store_tile
from omnigrpo.core.kernels.segments import Cursors
from omnigrpo.core.layers.mamba.cuda.scan import softplus
from omnigrpo.core.layers.state import DeltaState, MambaState, ScanWeights

CHANNELS = 512
STEP = {"BP": 64, "num_warps": 8}


def fast_mamba_step(zxbcdt: Tensor, weights: ScanWeights, state: MambaState, cursors: Cursors) -> Tensor:
    z, raw_xbc, _ = state.split(zxbcdt)
    heads, head_dim, state_dim = state.states.shape[1:]
    rows, out = len(z), z.new_zeros(z.shape)
    where = convolve_step(raw_xbc, weights.conv_weight, weights.conv_bias, state, cursors)
    shape = (heads, state.groups, head_dim, state_dim, triton.next_power_of_2(state_dim))
    _step[triton.cdiv(head_dim, STEP["BP"]), heads, rows](
        z, *weights[2:], state.states, out, *where, *shape, **STEP
    )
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
def _step(
    z: tensor, dt_bias: tensor, a_log: tensor, d: tensor, states: tensor, out: tensor,
    recent: tensor, addresses: tensor, slots: tensor, lengths: tensor,
    STRIDE: constexpr, KEPT: constexpr, WIDTH: constexpr,
    H: constexpr, G: constexpr, P: constexpr, N: constexpr, BN: constexpr, BP: constexpr,
) -> None:  # fmt: skip
    first, head, row = tl.program_id(0) * BP, tl.program_id(1), tl.program_id(2)
    slot, newest = tl.load(slots + row), (tl.load(lengths + row) % KEPT).to(tl.int32)
    if slot < 0:
        return
    states, recent = located(states, addresses + 1), located(recent, addresses + 2)
    corner = states + ((slot * H + head) * P + first) * N
    state = load_tile(corner, P - first, N, N, BP, BN)
    recent += slot * KEPT * WIDTH
    xs, bs = recent + head * P + first, recent + H * P + head // (H // G) * N
    a, bias = -tl.exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)
    for token in tl.static_range(KEPT):
        # Past the newest token, it is read again with a step of zero: a branch would hold up the loads.
        place = tl.minimum(token, newest) * WIDTH
        x = load_tile(xs + place, P - first, 1, 1, BP, 1).to(tl.float32)
        b = load_tile(bs + place, 1, 0, N, 1, BN).to(tl.float32)
        dt = softplus(tl.load(recent + place + WIDTH - H + head).to(tl.float32) + bias)
        dt = tl.where(token <= newest, dt, 0.0)
        state = state * tl.exp(dt * a) + x * dt * b
    c = load_tile(bs + newest * WIDTH + G * N, 1, 0, N, 1, BN).to(tl.float32)
    gate = load_tile(z + row * STRIDE + head * P + first, P - first, 1, 1, BP, 1).to(tl.float32)
    y = tl.sum(state * c, 1, keep_dims=True) + x * tl.load(d + head).to(tl.float32)
    store_tile(corner, state, tl.where(newest == KEPT - 1, P - first, 0), N, N)
    store_tile(out + (row * H + head) * P + first, y * gate * tl.sigmoid(gate), P - first, 1, 1)
