"""The backward kernels of Mamba2's chunked scan; `scan.py` has the formulas and the names."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.chunks import CHUNK, decay_between, read_span
from omnigrpo.core.kernels.cuda.tiles import load_tile, silu_slope, store_tile
from omnigrpo.core.layers.mamba.cuda.scan import load_xbc, read_steps


@triton.jit
def through_gate(
    grad: tensor, y: tensor, z: tensor, grad_y: tensor, grad_z: tensor,
    Z_STRIDE: constexpr, WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, z_at, mask = token * WIDTH + columns, token * Z_STRIDE + columns, columns < WIDTH
    upstream, gate = tl.load(grad + at, mask).to(tl.float32), tl.load(z + z_at, mask).to(tl.float32)
    tl.store(grad_z + z_at, upstream * tl.load(y + at, mask) * silu_slope(gate), mask)
    tl.store(grad_y + at, upstream * gate * tl.sigmoid(gate), mask)


@triton.jit
def to_values(
    grad_y: tensor, xbc: tensor, d: tensor, steps: tensor, states: tensor, grad_states: tensor,
    grad_xbc: tensor, grad_steps: tensor, partials: tensor, spans: tensor,
    H: constexpr, G: constexpr, P: constexpr, N: constexpr, BP: constexpr, BN: constexpr,
) -> None:  # fmt: skip
    """The gradients of x, dt, s and D, for one chunk and head. Square tiles are indexed [j, i]."""
    head, chunk = tl.program_id(0), tl.program_id(1).to(tl.int64)
    start, count, _ = read_span(spans, chunk)
    STRIDE: tl.constexpr = H * P + 2 * G * N
    x, b, c = load_xbc(xbc, start, count, head, H, G, P, N, BP, BN)
    dy = load_tile(grad_y + start * H * P + head * P, count, H * P, P, CHUNK, BP)
    state = load_tile(states + (chunk * H + head) * P * N, P, N, N, BP, BN)
    grad_state = load_tile(grad_states + (chunk * H + head) * P * N, P, N, N, BP, BN)
    dt, s, last = read_steps(steps, chunk, head, H)

    grad_last = tl.sum(state.to(tl.float32) * grad_state) * tl.exp(last)
    tl.store(partials + (chunk * 3 + 2) * H + head, tl.sum(dy.to(tl.float32) * x))
    grad_s = tl.sum(tl.dot(c, tl.trans(state)) * dy, 1) * tl.exp(s)
    dx = tl.dot(b, tl.trans(grad_state)) * tl.exp(last - s)[:, None]
    to_state = tl.sum(dx * x, 1)

    mixing = tl.dot(b, tl.trans(c)) * decay_between(s, False)
    # Both sums come from this one fp32 tile, so that they cancel where they should.
    pairs = tl.dot(x, tl.trans(dy)) * mixing
    grad_dt = tl.sum(pairs, 1) + to_state
    grad_s += tl.sum(pairs * dt[:, None], 0) - grad_dt * dt
    rows = tl.arange(0, CHUNK)
    grad_s += tl.where(rows == CHUNK - 1, grad_last + tl.sum(to_state * dt), 0.0)
    grad_steps += (chunk * H + head) * 2 * CHUNK + rows
    tl.store(grad_steps, grad_dt)
    tl.store(grad_steps + CHUNK, grad_s)

    dx = tl.dot(mixing.to(x.dtype), dy, dx) * dt[:, None] + dy * tl.load(d + head).to(tl.float32)
    store_tile(grad_xbc + start * STRIDE + head * P, dx, count, STRIDE, P)


@triton.jit
def to_keys(
    grad_y: tensor, xbc: tensor, steps: tensor, states: tensor, grad_xbc: tensor, spans: tensor,
    FOR_C: constexpr, H: constexpr, G: constexpr, P: constexpr, N: constexpr, BP: constexpr, BN: constexpr,
) -> None:  # fmt: skip
    """The gradient of C (given the states) or of B (given theirs), summed over the heads of one group."""
    group, chunk = tl.program_id(0), tl.program_id(1).to(tl.int64)
    start, count, _ = read_span(spans, chunk)
    STRIDE: tl.constexpr = H * P + 2 * G * N
    total = tl.zeros((CHUNK, BN), tl.float32)
    pairs = tl.zeros((CHUNK, CHUNK), tl.float32)
    for member in range(H // G):
        head = group * (H // G) + member
        x = load_tile(xbc + start * STRIDE + head * P, count, STRIDE, P, CHUNK, BP)
        dy = load_tile(grad_y + start * H * P + head * P, count, H * P, P, CHUNK, BP)
        state = load_tile(states + (chunk * H + head) * P * N, P, N, N, BP, BN)
        dt, s, last = read_steps(steps, chunk, head, H)
        if FOR_C:
            pairs += tl.dot(dy, tl.trans(x)) * decay_between(s, True) * dt[None, :]
            total = tl.dot((dy * tl.exp(s)[:, None]).to(x.dtype), state, total)
        else:
            pairs += tl.dot(x, tl.trans(dy)) * decay_between(s, False) * dt[:, None]
            total = tl.dot((x * (tl.exp(last - s) * dt)[:, None]).to(x.dtype), state, total)
    b_corner = start * STRIDE + H * P + group * N
    partner = load_tile(xbc + b_corner + (0 if FOR_C else G * N), count, STRIDE, N, CHUNK, BN)
    total = tl.dot(pairs.to(partner.dtype), partner, total)
    store_tile(grad_xbc + b_corner + (G * N if FOR_C else 0), total, count, STRIDE, N)


@triton.jit
def through_steps(
    raw_dt: tensor, dt_bias: tensor, a: tensor, steps: tensor, grad_steps: tensor, grad_raw_dt: tensor,
    partials: tensor, spans: tensor,
    STRIDE: constexpr, H: constexpr, BH: constexpr,
) -> None:  # fmt: skip
    """From the gradients of dt and s to those of the projected dt, its bias and a."""
    chunk, first = tl.program_id(0), tl.program_id(1) * BH
    start, count, _ = read_span(spans, chunk)
    rows, heads = tl.arange(0, CHUNK)[:, None], first + tl.arange(0, BH)[None, :]
    at = (chunk * H + heads) * 2 * CHUNK + rows
    grad_s = tl.load(grad_steps + at + CHUNK, heads < H, 0.0)
    grad_log_decay = tl.sum(grad_s, 0, keep_dims=True) - tl.cumsum(grad_s, 0) + grad_s
    grad_dt = tl.load(grad_steps + at, heads < H, 0.0) + grad_log_decay * tl.load(a + heads, heads < H, 0.0)
    raw = load_tile(raw_dt + start * STRIDE + first, count, STRIDE, H - first, CHUNK, BH).to(tl.float32)
    grad_raw = tl.where(
        rows < count, grad_dt * tl.sigmoid(raw + tl.load(dt_bias + heads, heads < H, 0.0)), 0.0
    )
    store_tile(grad_raw_dt + start * STRIDE + first, grad_raw, count, STRIDE, H - first)
    grad_a = grad_log_decay * tl.load(steps + at, heads < H, 0.0)
    tl.store(partials + chunk * 3 * H + heads, tl.sum(grad_raw, 0, keep_dims=True), heads < H)
    tl.store(partials + (chunk * 3 + 1) * H + heads, tl.sum(grad_a, 0, keep_dims=True), heads < H)
