"""A Mamba2 step, with one program for each row and a few heads of one group."""

from math import gcd, prod

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.recurrent_decode import add_to_state, convolve_step, decays_since_write
from omnigrpo.core.kernels.cuda.tiles import block_for, load_tile, located
from omnigrpo.core.kernels.segments import Cursors
from omnigrpo.core.layers.state import MambaState, ScanWeights

STEP = {"HEADS": 1, "num_warps": 1, "maxnreg": 168}  # without an axis for heads, the kernel is 14% slower
WRITE = {"HEADS": 4, "num_warps": 4}
TIMED_STATE = 64 * 128  # the entries of a head's state for which these were chosen; more get more warps


def fast_mamba_step(zxbcdt: Tensor, weights: ScanWeights, state: MambaState, cursors: Cursors) -> Tensor:
    z, raw_xbc, _ = state.split(zxbcdt)
    (heads, *widths), out = state.states.shape[2:], z.new_empty(z.shape)
    where = convolve_step(raw_xbc, weights.conv_weight, weights.conv_bias, state, cursors)
    blocks = [block_for(width) for width in widths]
    shared = (weights.dt_bias, weights.a_log, state.states, *where, heads, state.groups, *widths, *blocks)
    for kernel, own, tile in ((_step, (z, weights.d, out), STEP), (_write_states, (), WRITE)):
        tile = tile | {"HEADS": gcd(tile["HEADS"], heads // state.groups)}
        tile["num_warps"] *= triton.cdiv(prod(blocks), TIMED_STATE)
        kernel[heads // tile["HEADS"], len(z)](*own, *shared, **tile)
    return out


@triton.jit
def _step(
    z: tensor, d: tensor, out: tensor, dt_bias: tensor, a_log: tensor, states: tensor,
    recent: tensor, addresses: tensor, slots: tensor, lengths: tensor,
    STRIDE: constexpr, KEPT: constexpr, WIDTH: constexpr,
    H: constexpr, G: constexpr, P: constexpr, N: constexpr, BP: constexpr, BN: constexpr, HEADS: constexpr,
) -> None:  # fmt: skip
    first, row = tl.program_id(0) * HEADS, tl.program_id(1)
    slot, count = tl.load(slots + row), (tl.load(lengths + row) % KEPT).to(tl.int32) + 1
    heads, p = first + tl.arange(0, HEADS), tl.arange(0, BP)
    places, is_inside = heads[:, None] * P + p[None, :], (p < P)[None, :]
    if slot < 0:
        tl.store(out + row * H * P + places, 0.0, is_inside)
        return
    # The states are most of what is read, so they are asked for first.
    states, n = located(states, addresses + 1) + slot * 2 * H * P * N, tl.arange(0, BN)[None, None, :]
    state = tl.load(states + places[:, :, None] * N + n, is_inside[:, :, None] & (n < N), 0.0)
    recent = located(recent, addresses + 2) + slot * KEPT * WIDTH
    keys = recent + H * P + first // (H // G) * N
    c = load_tile(keys + (count - 1) * WIDTH + G * N, 1, 0, N, 1, BN).to(tl.float32)
    likeness = tl.sum(load_tile(keys, count, WIDTH, N, KEPT, BN) * c, 1, keep_dims=True)
    dt, decays, kept = decays_since_write(recent, count, dt_bias, a_log, heads[None, :], KEPT, WIDTH, H)
    tokens = tl.arange(0, KEPT)[:, None]
    weights = dt * decays * likeness + tl.where(tokens == count - 1, tl.load(d + heads)[None, :], 0.0)
    is_filed = (tokens < count)[:, :, None] & is_inside[None]
    y = tl.sum(
        tl.load(recent + tokens[:, :, None] * WIDTH + places[None], is_filed, 0.0) * weights[:, :, None], 0
    )
    y += tl.sum(state * c[None], 2) * kept[:, None]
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
        heads = tl.full((1, 1), head, tl.int32)
        dt, decays, kept = decays_since_write(recent, KEPT, dt_bias, a_log, heads, KEPT, WIDTH, H)
        x = load_tile(recent + head * P, KEPT, WIDTH, P, KEPT, BP)
        add_to_state(states + head * P * N, kept, x * (dt * decays), b, H, P, N)
