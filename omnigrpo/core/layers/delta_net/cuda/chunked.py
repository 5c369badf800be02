"""The kernels of the chunked delta rule, forward and backward.

In a chunk, let s be the running sum of the log decay, D[i, j] = exp(s[i] - s[j]) for j <= i, and S the state
that enters it. With q and k normalised, and L the part of beta (k k') D below the diagonal:

    W  = inverse(I + L) (beta (v - exp(s) k S))      what the tokens write
    o  = exp(s) q S + ((q k') D) W
    S <- exp(s[-1]) S + (exp(s[-1] - s) k)' W

H value heads of width V share a query and a key of width K in runs of R. BK and BV are their tile sizes.
q and k are never stored normalised: `factors` holds [chunk, head, 4, CHUNK], which are what normalises q and
k, beta and s. `mixing` holds [chunk, head, 2, CHUNK, CHUNK], which are inverse(I + L) and (q k') D.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.chunks import CHUNK, decay_between, read_run, read_span
from omnigrpo.core.kernels.cuda.tiles import load_tile, store_tile


@triton.jit
def _load_qk(
    qkv: tensor, start: tensor, count: tensor, head: tensor,
    H: constexpr, R: constexpr, K: constexpr, V: constexpr, BK: constexpr,
) -> tuple[tensor, ...]:  # fmt: skip
    STRIDE: tl.constexpr = H // R * (2 * K + R * V)
    qkv += start * STRIDE + head // R * (2 * K + R * V)
    return load_tile(qkv, count, STRIDE, K, CHUNK, BK), load_tile(qkv + K, count, STRIDE, K, CHUNK, BK)


@triton.jit
def _value_offset(
    start: tensor, head: tensor, H: constexpr, R: constexpr, K: constexpr, V: constexpr
) -> tensor:
    return (start * (H // R) + head // R) * (2 * K + R * V) + 2 * K + head % R * V


@triton.jit
def _read_factors(factors: tensor, entry: tensor) -> tuple[tensor, ...]:
    """Return the four factors as columns, and the last s."""
    own = factors + entry * 4 * CHUNK + tl.arange(0, CHUNK)[:, None]
    last = tl.load(factors + (entry + 1) * 4 * CHUNK - 1)
    return tl.load(own), tl.load(own + CHUNK), tl.load(own + 2 * CHUNK), tl.load(own + 3 * CHUNK), last


@triton.jit
def _read_mixing(mixing: tensor, entry: tensor) -> tuple[tensor, ...]:
    rows = tl.arange(0, CHUNK)
    own = mixing + entry * 2 * CHUNK * CHUNK + rows[:, None] * CHUNK + rows[None, :]
    return tl.load(own), tl.load(own + CHUNK * CHUNK)


@triton.jit
def _row_sums(a: tensor, b: tensor) -> tensor:
    return tl.sum(a.to(tl.float32) * b.to(tl.float32), 1, keep_dims=True)


@triton.jit
def prepare(
    qkv: tensor, betas: tensor, log_decays: tensor, factors: tensor, mixing: tensor, spans: tensor,
    eps: tensor, H: constexpr, R: constexpr, K: constexpr, V: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    """Fill `factors` and `mixing`, which depend on no state."""
    head, chunk = tl.program_id(0), tl.program_id(1).to(tl.int64)
    start, count, _ = read_span(spans, chunk)
    q, k = _load_qk(qkv, start, count, head, H, R, K, V, BK)
    rows, entry = tl.arange(0, CHUNK), chunk * H + head
    i, j = rows[:, None], rows[None, :]
    beta = tl.load(betas + (start + i) * H + head, i < count, 0.0)
    s = tl.cumsum(tl.load(log_decays + (start + rows) * H + head, rows < count, 0.0), 0)
    of_q, of_k = tl.rsqrt((_row_sums(q, q) + eps) * K), tl.rsqrt(_row_sums(k, k) + eps)
    own = factors + entry * 4 * CHUNK + i
    tl.store(own, of_q)
    tl.store(own + CHUNK, of_k)
    tl.store(own + 2 * CHUNK, beta)
    tl.store(own + 3 * CHUNK, s[:, None])

    decay = decay_between(s, True) * tl.trans(of_k)
    own = mixing + entry * 2 * CHUNK * CHUNK + i * CHUNK + j
    tl.store(own + CHUNK * CHUNK, tl.dot(q, tl.trans(k)) * of_q * decay)
    lower = tl.dot(k, tl.trans(k)) * (beta * of_k) * decay
    # Each round joins the inverses of two neighbouring diagonal blocks. A power series would take as many
    # products, but its terms grow beyond fp32's precision when the keys are alike.
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0))
    for level in tl.static_range(1, 6):
        inverse -= tl.dot(tl.dot(inverse, tl.where((i ^ j) >> level == 1, lower, 0.0)), inverse)
    tl.store(own, inverse)


@triton.jit
def forward(
    qkv: tensor, factors: tensor, mixing: tensor, out: tensor, written: tensor, states: tensor, ends: tensor,
    runs: tensor, chosen: tensor,
    H: constexpr, R: constexpr, K: constexpr, V: constexpr, BK: constexpr, BV: constexpr,
) -> None:  # fmt: skip
    """Walk some columns of one head's state through one run. A branch starts from its root's end."""
    first, head, run = tl.program_id(0) * BV, tl.program_id(1), tl.load(chosen + tl.program_id(2))
    run_start, length, first_chunk, parent, _ = read_run(runs, run)
    ends += head * K * V + first
    state = load_tile(
        ends + parent.to(tl.int64) * H * K * V, tl.where(parent < 0, 0, K), V, V - first, BK, BV
    )
    for at in range(tl.cdiv(length, CHUNK)):
        start, count, entry = run_start + at * CHUNK, length - at * CHUNK, (first_chunk + at) * H + head
        q, k = _load_qk(qkv, start, count, head, H, R, K, V, BK)
        own = qkv + _value_offset(start, head, H, R, K, V) + first
        v = load_tile(own, count, H // R * (2 * K + R * V), V - first, CHUNK, BV)
        of_q, of_k, beta, s, last = _read_factors(factors, entry)
        inverse, scores = _read_mixing(mixing, entry)
        entering, corner = state.to(k.dtype), (start * H + head) * V + first
        store_tile(states + entry * K * V + first, entering, K, V, V - first)
        w = tl.dot(inverse, (beta * (v - of_k * tl.exp(s) * tl.dot(k, entering))).to(k.dtype))
        store_tile(written + corner, w, count, H * V, V - first)
        o = tl.dot(scores, w.to(k.dtype), of_q * tl.exp(s) * tl.dot(q, entering))
        store_tile(out + corner, o, count, H * V, V - first)
        state = tl.dot(tl.trans(k), (of_k * tl.exp(last - s) * w).to(k.dtype), state * tl.exp(last))
    store_tile(ends + run.to(tl.int64) * H * K * V, state, K, V, V - first)


@triton.jit
def backward(
    qkv: tensor, factors: tensor, mixing: tensor, grad_out: tensor, grad_errors: tensor, grad_states: tensor,
    ends: tensor, runs: tensor, chosen: tensor,
    H: constexpr, R: constexpr, K: constexpr, V: constexpr, BK: constexpr, BV: constexpr,
) -> None:  # fmt: skip
    """Walk the state's gradient back. A root starts from the sum of what reached its branches' starts.

    It notes the gradient of each chunk's leaving state, and that of the errors, beta (v - exp(s) k S).
    """
    first, head, run = tl.program_id(0) * BV, tl.program_id(1), tl.load(chosen + tl.program_id(2))
    run_start, length, first_chunk, _, branches = read_run(runs, run)
    ends += (run.to(tl.int64) * H + head) * K * V + first
    state = tl.zeros((BK, BV), tl.float32)
    for branch in range(1, 1 + branches):
        state += load_tile(ends + tl.cast(branch, tl.int64) * H * K * V, K, V, V - first, BK, BV)
    chunks = tl.cdiv(length, CHUNK)
    for turn in range(chunks):
        at = chunks - 1 - turn
        start, count, entry = run_start + at * CHUNK, length - at * CHUNK, (first_chunk + at) * H + head
        q, k = _load_qk(qkv, start, count, head, H, R, K, V, BK)
        of_q, of_k, beta, s, last = _read_factors(factors, entry)
        inverse, scores = _read_mixing(mixing, entry)
        leaving, corner = state.to(k.dtype), (start * H + head) * V + first
        o = load_tile(grad_out + corner, count, H * V, V - first, CHUNK, BV)
        store_tile(grad_states + entry * K * V + first, leaving, K, V, V - first)
        w = tl.dot(tl.trans(scores), o, of_k * tl.exp(last - s) * tl.dot(k, leaving))
        errors = tl.dot(tl.trans(inverse), w.to(k.dtype))
        store_tile(grad_errors + corner, errors, count, H * V, V - first)
        state = tl.dot(tl.trans(q), (of_q * tl.exp(s) * o).to(k.dtype), state * tl.exp(last))
        state = tl.dot(tl.trans(k), (-beta * of_k * tl.exp(s) * errors).to(k.dtype), state)
    store_tile(ends, state, K, V, V - first)


@triton.jit
def to_inputs(
    qkv: tensor, factors: tensor, written: tensor, states: tensor,
    grad_out: tensor, grad_errors: tensor, grad_states: tensor,
    grad_qkv: tensor, grad_qk: tensor, grad_betas: tensor, grad_log_decays: tensor, spans: tensor,
    H: constexpr, R: constexpr, K: constexpr, V: constexpr, BK: constexpr, BV: constexpr,
) -> None:  # fmt: skip
    """Write one chunk's gradients. v's go into `grad_qkv`, and this head's share of q's and k's apart."""
    head, chunk = tl.program_id(0), tl.program_id(1).to(tl.int64)
    start, count, _ = read_span(spans, chunk)
    rows, entry, corner = tl.arange(0, CHUNK), chunk * H + head, (start * H + head) * V
    q, k = _load_qk(qkv, start, count, head, H, R, K, V, BK)
    of_q, of_k, beta, s, last = _read_factors(factors, entry)
    w = load_tile(written + corner, count, H * V, V, CHUNK, BV)
    o = load_tile(grad_out + corner, count, H * V, V, CHUNK, BV)
    errors = load_tile(grad_errors + corner, count, H * V, V, CHUNK, BV)
    STRIDE: tl.constexpr = H // R * (2 * K + R * V)
    values = _value_offset(start, head, H, R, K, V)
    to_beta = _row_sums(errors, load_tile(qkv + values, count, STRIDE, V, CHUNK, BV))
    store_tile(grad_qkv + values, beta * errors, count, STRIDE, V)

    # Within the chunk: the gradients of q k' and of k k'.
    decay, across = decay_between(tl.reshape(s, (CHUNK,)), True), tl.trans(of_k)
    to_scores = tl.dot(o, tl.trans(w)) * decay
    to_lower = tl.where(rows[:, None] > rows[None, :], -tl.dot(errors, tl.trans(w)) * decay, 0.0)
    shares = to_lower * tl.dot(k, tl.trans(k)) * of_k * across
    to_beta += tl.sum(shares, 1, keep_dims=True)
    shares = beta * shares + to_scores * tl.dot(q, tl.trans(k)) * of_q * across
    to_s = tl.sum(shares, 1, keep_dims=True) - tl.sum(shares, 0)[:, None]
    to_lower = ((beta * to_lower + tl.trans(beta * to_lower)) * across).to(k.dtype)

    # Through the states.
    entering = load_tile(states + entry * K * V, K, V, V, BK, BV)
    to_q = tl.exp(s) * tl.dot(o, tl.trans(entering))
    to_s += of_q * _row_sums(to_q, q)
    to_q = tl.dot((to_scores * across).to(k.dtype), k, to_q)
    grad_qk += (start * H + head) * 2 * K
    store_tile(grad_qk, of_q * (to_q - q * (K * of_q * of_q * _row_sums(to_q, q))), count, H * 2 * K, K)
    to_k = -tl.exp(s) * tl.dot(errors, tl.trans(entering))
    recalled = of_k * _row_sums(to_k, k)
    leaving = load_tile(grad_states + entry * K * V, K, V, V, BK, BV)
    kept = tl.exp(last - s) * tl.dot(w, tl.trans(leaving))
    to_end = of_k * _row_sums(kept, k)
    to_k = tl.dot(to_lower, k, tl.dot(tl.trans((to_scores * of_q).to(k.dtype)), q, beta * to_k + kept))
    store_tile(grad_qk + K, of_k * (to_k - k * (of_k * of_k * _row_sums(to_k, k))), count, H * 2 * K, K)

    to_last = tl.sum(to_end) + tl.exp(last) * tl.sum(_row_sums(entering, leaving))
    to_s = tl.cumsum(tl.reshape(to_s + beta * recalled - to_end, (CHUNK,)), 0, reverse=True)
    gates = (start + rows) * H + head
    tl.store(grad_log_decays + gates, to_s + to_last, rows < count)
    tl.store(grad_betas + gates, tl.reshape(to_beta + recalled, (CHUNK,)), rows < count)
