"""Takes the sampler's heads out of their fused projection, normed and rotated, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.tiles import load_tile, store_tile
from omnigrpo.core.kernels.norms import NormWeights


def fast_prepare_heads(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    norms: tuple[NormWeights, NormWeights] | None,
    cos_sin: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, kv_heads, queries, width = q.shape
    out = q.new_empty(tokens, kv_heads * queries, width), k.new_empty(k.shape), v.new_empty(v.shape)
    gains = (norms[0].weight, *norms[1]) if norms else (None, None, 0.0, False)
    angles = (*(it.contiguous() for it in cos_sin), cos_sin[0].shape[-1]) if cos_sin else (None, None, 0)
    blocks = triton.next_power_of_2(queries), triton.next_power_of_2(width)
    _prepare_heads[tokens, kv_heads](
        q, k, v, *out, *gains, *angles, *k.stride()[:2], kv_heads, queries, width, *blocks,
        num_warps=1 if queries * width <= 512 else 4,
    )  # fmt: skip
    return out


@triton.jit
def _prepare_heads(
    q: tensor, k: tensor, v: tensor, q_out: tensor, k_out: tensor, v_out: tensor,
    q_gain: tensor, k_gain: tensor, eps: tensor, ZERO_CENTRED: constexpr, cos: tensor, sin: tensor,
    HALF: constexpr, TOKEN_STRIDE: constexpr, HEAD_STRIDE: constexpr,
    H: constexpr, Q: constexpr, D: constexpr, BQ: constexpr, BD: constexpr,
) -> None:  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    source, target = token * TOKEN_STRIDE + head * HEAD_STRIDE, (token * H + head) * D
    queries = _normed_and_rotated(q + source, q_gain, eps, ZERO_CENTRED, cos, sin, token, HALF, Q, D, BQ, BD)
    key = _normed_and_rotated(k + source, k_gain, eps, ZERO_CENTRED, cos, sin, token, HALF, 1, D, 1, BD)
    value = load_tile(v + source, 1, D, D, 1, BD)
    store_tile(q_out + target * Q, queries, Q, D, D)
    store_tile(k_out + target, key, 1, D, D)
    store_tile(v_out + target, value, 1, D, D)


@triton.jit
def _normed_and_rotated(
    heads: tensor, gain: tensor, eps: tensor, ZERO_CENTRED: constexpr, cos: tensor, sin: tensor,
    token: tensor, HALF: constexpr, COUNT: constexpr, D: constexpr, ROWS: constexpr, BD: constexpr,
) -> tensor:  # fmt: skip
    """Each channel is loaded beside the one that it turns with."""
    head, own = tl.arange(0, ROWS)[:, None], tl.arange(0, BD)[None, :]
    other, turns = tl.where(own < HALF, own + HALF, own - HALF), own < 2 * HALF
    values = load_tile(heads, COUNT, D, D, ROWS, BD).to(tl.float32)
    partners = tl.load(heads + head * D + other, (head < COUNT) & turns, 0.0).to(tl.float32)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / D + eps)
        values = _gained(values * scale, gain + own, own < D, ZERO_CENTRED, heads)
        partners = _gained(partners * scale, gain + other, turns, ZERO_CENTRED, heads)
    if cos is not None:
        angle = token * HALF + own % HALF
        sine = tl.load(sin + angle, turns, 0.0)
        values = values * tl.load(cos + angle, turns, 1.0) + partners * tl.where(own < HALF, -sine, sine)
    return values


@triton.jit
def _gained(normed: tensor, gain: tensor, mask: tensor, ZERO_CENTRED: constexpr, like: tensor) -> tensor:
    """Rounded, as the trainer's norm is before its rotation."""
    gained = normed * (tl.load(gain, mask, 0.0).to(tl.float32) + (1.0 if ZERO_CENTRED else 0.0))
    return gained.to(like.dtype.element_ty).to(tl.float32)
