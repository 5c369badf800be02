"""A step of the delta rule, with one program for each row and value head."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.tiles import load_tile, located, store_tile
from omnigrpo.core.kernels.segments import Cursors
from omnigrpo.core.layers.delta_net.spec import NORM_EPS, DeltaNetSpec
from omnigrpo.core.layers.mamba.cuda.decode import convolve_step
from omnigrpo.core.layers.mamba.cuda.scan import softplus
from omnigrpo.core.layers.state import DeltaState, DeltaWeights


def fast_delta_step(
    qkv: Tensor,
    b: Tensor,
    a: Tensor,
    weights: DeltaWeights,
    spec: DeltaNetSpec,
    state: DeltaState,
    at: Cursors,
) -> Tensor:
    convolve_step(qkv.contiguous(), weights.conv_weight, None, state, at)
    (rows, heads), out = b.shape, qkv.new_zeros(*b.shape, spec.value_dim)
    widths = spec.key_dim, spec.value_dim
    sizes = heads, spec.value_heads // spec.key_heads, *widths, *map(triton.next_power_of_2, widths)
    _step[heads, rows](
        b.contiguous(), a.contiguous(), weights.a_log, weights.dt_bias, out, state.states, state.recent,
        state.addresses, at.slots, NORM_EPS, spec.key_dim**-0.5, *sizes, num_warps=8,
    )  # fmt: skip
    return out


@triton.jit
def _step(
    b: tensor, a: tensor, a_log: tensor, dt_bias: tensor, out: tensor,
    states: tensor, recent: tensor, addresses: tensor, slots: tensor, eps: tensor, scale: tensor,
    H: constexpr, R: constexpr, K: constexpr, V: constexpr, BK: constexpr, BV: constexpr,
) -> None:  # fmt: skip
    head, row = tl.program_id(0), tl.program_id(1)
    slot = tl.load(slots + row)
    if slot < 0:
        return
    corner = located(states, addresses + 1) + (slot * H + head) * K * V
    own = located(recent, addresses + 2) + (slot * (H // R) + head // R) * (2 * K + R * V)
    q, k = load_tile(own, K, 1, 1, BK, 1).to(tl.float32), load_tile(own + K, K, 1, 1, BK, 1).to(tl.float32)
    v = load_tile(own + 2 * K + head % R * V, 1, 0, V, 1, BV).to(tl.float32)
    q, k = q * scale * tl.rsqrt(tl.sum(q * q) + eps), k * tl.rsqrt(tl.sum(k * k) + eps)
    step = softplus(tl.load(a + row * H + head).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32))
    state = load_tile(corner, K, V, V, BK, BV) * tl.exp(-tl.exp(tl.load(a_log + head).to(tl.float32)) * step)
    beta = tl.sigmoid(tl.load(b + row * H + head).to(tl.float32))
    state += k * (beta * (v - tl.sum(k * state, 0, keep_dims=True)))
    store_tile(corner, state, K, V, V)
    store_tile(out + (row * H + head) * V, tl.sum(q * state, 0, keep_dims=True), 1, 0, V)
