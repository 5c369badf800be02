"""A Mamba2 step that reads and writes each slot's state once, where it lies."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.tiles import load_tile, store_tile
from omnigrpo.core.kernels.mamba_step import MambaState, ScanWeights

CHANNELS = 512
STEP = {"BP": 64, "num_warps": 8}


def fast_mamba_step(zxbcdt: Tensor, weights: ScanWeights, state: MambaState, slots: Tensor) -> Tensor:
    z, raw_xbc, raw_dt = state.split(zxbcdt)
    (rows, channels), stride = raw_xbc.shape, zxbcdt.stride(0)
    heads, head_dim, state_dim = state.states.shape[1:]
    xbc, out = z.new_empty(raw_xbc.shape), z.new_zeros(z.shape)
    _convolve[triton.cdiv(channels, CHANNELS), rows](
        raw_xbc, *weights[:2], state.windows, slots, xbc, stride, *weights.conv_weight.shape, CHANNELS
    )
    shape = (heads, state.groups, head_dim, state_dim, triton.next_power_of_2(state_dim))
    _step[triton.cdiv(head_dim, STEP["BP"]), heads, rows](
        xbc, z, raw_dt, *weights[2:], state.states, slots, out, stride, *shape, **STEP
    )
    return out


@triton.jit
def _convolve(
    raw: tensor, weight: tensor, bias: tensor, windows: tensor, slots: tensor, xbc: tensor,
    STRIDE: constexpr, C: constexpr, TAPS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    row, channels = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot, inside = tl.load(slots + row), channels < C
    if slot < 0:
        return
    window = windows + slot * (TAPS - 1) * C + channels
    total = tl.load(bias + channels, inside).to(tl.float32)
    for tap in tl.static_range(TAPS):
        value = tl.load(window + tap * C if tap < TAPS - 1 else raw + row * STRIDE + channels, inside)
        total += value.to(tl.float32) * tl.load(weight + channels * TAPS + tap, inside).to(tl.float32)
        if tap:
            tl.debug_barrier()  # another thread may still have to read what this one overwrites
            tl.store(window + (tap - 1) * C, value, inside)
    tl.store(xbc + row * C + channels, total * tl.sigmoid(total), inside)


@triton.jit
def _step(
    xbc: tensor, z: tensor, raw_dt: tensor, dt_bias: tensor, a_log: tensor, d: tensor,
    states: tensor, slots: tensor, out: tensor,
    STRIDE: constexpr, H: constexpr, G: constexpr, P: constexpr, N: constexpr, BN: constexpr, BP: constexpr,
) -> None:  # fmt: skip
    first, head, row = tl.program_id(0) * BP, tl.program_id(1), tl.program_id(2)
    slot = tl.load(slots + row)
    if slot < 0:
        return
    corner = states + ((slot * H + head) * P + first) * N
    state = load_tile(corner, P - first, N, N, BP, BN)
    xbc += row * (H * P + 2 * G * N)
    x = load_tile(xbc + head * P + first, P - first, 1, 1, BP, 1).to(tl.float32)
    b = load_tile(xbc + H * P + head // (H // G) * N, 1, 0, N, 1, BN).to(tl.float32)
    c = load_tile(xbc + H * P + (G + head // (H // G)) * N, 1, 0, N, 1, BN).to(tl.float32)
    gate = load_tile(z + row * STRIDE + head * P + first, P - first, 1, 1, BP, 1).to(tl.float32)
    raw = tl.load(raw_dt + row * STRIDE + head).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
    grown = tl.exp(raw)  # softplus, as in the chunked scan
    dt = tl.where(raw > 20, raw, tl.where(raw < -7, grown * (1 - grown / 2), tl.log(1 + grown)))

    state = state * tl.exp(-dt * tl.exp(tl.load(a_log + head).to(tl.float32))) + x * dt * b
    store_tile(corner, state, P - first, N, N)
    y = tl.sum(state * c, 1, keep_dims=True) + x * tl.load(d + head).to(tl.float32)
    store_tile(out + (row * H + head) * P + first, y * gate * tl.sigmoid(gate), P - first, 1, 1)
