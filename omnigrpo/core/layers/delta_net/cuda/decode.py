"""A step of the delta rule, with one program for each row and value head.

Among a slot's recent tokens, what each has written to the state takes the place of its value.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.recurrent_decode import add_to_state, convolve_step, decays_since_write
from omnigrpo.core.kernels.cuda.tiles import block_for, load_tile, located, store_tile
from omnigrpo.core.kernels.segments import Cursors
from omnigrpo.core.layers.delta_net.spec import NORM_EPS, DeltaNetSpec
from omnigrpo.core.layers.state import DeltaState, DeltaWeights

STEP = {"num_warps": 2}
WRITE = {"num_warps": 8}
_EPS = tl.constexpr(NORM_EPS)


def fast_delta_step(
    qkv: Tensor,
    b: Tensor,
    a: Tensor,
    weights: DeltaWeights,
    spec: DeltaNetSpec,
    state: DeltaState,
    at: Cursors,
) -> Tensor:
    where = convolve_step(torch.cat([qkv, a], dim=1), weights.conv_weight, None, state, at)
    (rows, heads), out = b.shape, qkv.new_empty(*b.shape, spec.value_dim)
    widths, repeats = (spec.key_dim, spec.value_dim), spec.value_heads // spec.key_heads
    shared = (
        weights.dt_bias,
        weights.a_log,
        state.states,
        *where,
        heads,
        repeats,
        *widths,
        *map(block_for, widths),
    )
    _step[heads, rows](b.contiguous(), out, *shared, **STEP)
    _write_states[heads // repeats, rows](*shared, **WRITE)
    return out


@triton.jit
def _inverse_lengths(rows: tensor) -> tensor:
    return tl.rsqrt(tl.sum(rows.to(tl.float32) * rows, 1, keep_dims=True) + _EPS)


@triton.jit
def _step(
    b: tensor, out: tensor, dt_bias: tensor, a_log: tensor, states: tensor,
    recent: tensor, addresses: tensor, slots: tensor, lengths: tensor,
    STRIDE: constexpr, KEPT: constexpr, WIDTH: constexpr,
    H: constexpr, R: constexpr, K: constexpr, V: constexpr, BK: constexpr, BV: constexpr,
) -> None:  # fmt: skip
    head, row = tl.program_id(0), tl.program_id(1)
    slot, newest = tl.load(slots + row), (tl.load(lengths + row) % KEPT).to(tl.int32)
    out += (row * H + head) * V
    if slot < 0:
        store_tile(out, tl.zeros((1, BV), tl.float32), 1, 0, V)
        return
    state = load_tile(located(states, addresses + 1) + (slot * 2 * H + head) * K * V, K, V, V, BK, BV)
    recent = located(recent, addresses + 2) + slot * KEPT * WIDTH
    queries = recent + head // R * (2 * K + R * V)
    values = queries + 2 * K + head % R * V
    probes = load_tile(queries + newest * WIDTH, 2, K, K, KEPT, BK)  # the query, and then the key
    keys = load_tile(queries + K, newest + 1, WIDTH, K, KEPT, BK)
    written, v = (
        load_tile(values, newest, WIDTH, V, KEPT, BV),
        load_tile(values + newest * WIDTH, 1, 0, V, 1, BV),
    )
    heads, tokens = tl.full((1, 1), head, tl.int32), tl.arange(0, KEPT)
    _, decays, kept = decays_since_write(recent, newest + 1, dt_bias, a_log, heads, KEPT, WIDTH, H)
    scores = tl.dot(probes, tl.trans(keys)) * tl.trans(_inverse_lengths(keys) * decays)
    recalled = tl.dot(scores.to(keys.dtype), written, kept * tl.dot(probes, state))
    scales = _inverse_lengths(probes)
    by_query, by_key = (
        tl.where(tokens[:, None] == 0, scales * K**-0.5, 0.0),
        tl.where(tokens[:, None] == 1, scales, 0.0),
    )
    beta = tl.sigmoid(tl.load(b + row * H + head).to(tl.float32))
    writes = beta * (v - tl.sum(recalled * by_key, 0, keep_dims=True))
    of_newest = tl.sum(tl.where(tokens[None, :] == newest, scores * by_query, 0.0))
    store_tile(out, tl.sum(recalled * by_query, 0, keep_dims=True) + of_newest * writes, 1, 0, V)
    tl.debug_barrier()  # another thread may still have to read the value
    store_tile(values + newest * WIDTH, writes, 1, 0, V)


@triton.jit
def _write_states(
    dt_bias: tensor, a_log: tensor, states: tensor,
    recent: tensor, addresses: tensor, slots: tensor, lengths: tensor,
    STRIDE: constexpr, KEPT: constexpr, WIDTH: constexpr,
    H: constexpr, R: constexpr, K: constexpr, V: constexpr, BK: constexpr, BV: constexpr,
) -> None:  # fmt: skip
    key_head, row = tl.program_id(0), tl.program_id(1)
    slot = tl.load(slots + row)
    if (slot < 0) | (tl.load(lengths + row) % KEPT < KEPT - 1):
        return
    states = located(states, addresses + 1) + slot * 2 * H * K * V
    recent = located(recent, addresses + 2) + slot * KEPT * WIDTH
    own = recent + key_head * (2 * K + R * V)
    keys = load_tile(own + K, KEPT, WIDTH, K, KEPT, BK)
    for head in range(key_head * R, key_head * R + R):
        heads = tl.full((1, 1), head, tl.int32)
        _, decays, kept = decays_since_write(recent, KEPT, dt_bias, a_log, heads, KEPT, WIDTH, H)
        written = load_tile(own + 2 * K + head % R * V, KEPT, WIDTH, V, KEPT, BV)
        add_to_state(states + head * K * V, kept, keys * (_inverse_lengths(keys) * decays), written, H, K, V)
