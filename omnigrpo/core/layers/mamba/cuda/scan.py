"""The forward kernels of Mamba2's chunked scan.

With s the running sum of a * dt inside a chunk, and S the state that enters it:

    y[i] = sum over j <= i of (C[i] . B[j]) exp(s[i] - s[j]) dt[j] x[j]  +  exp(s[i]) S C[i]  +  D x[i]
    S   <- exp(s[-1]) S  +  sum over j of exp(s[-1] - s[j]) dt[j] x[j] B[j]

H heads of width P share B and C, of width N, within each of G groups. BP and BN are P and N as tile sizes.
`steps` holds dt and s as [chunk, head, 2, CHUNK]; dt is zero past a chunk's end, so s stays level there.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.chunks import CHUNK, decay_between, read_run, read_span
from omnigrpo.core.kernels.cuda.tiles import load_tile, softplus, store_tile


@triton.jit
def read_steps(steps: tensor, chunk: tensor, head: tensor, H: constexpr) -> tuple[tensor, ...]:
    """dt, s and the last s of one chunk and head."""
    steps += (chunk * H + head) * 2 * CHUNK
    rows = tl.arange(0, CHUNK)
    return tl.load(steps + rows), tl.load(steps + CHUNK + rows), tl.load(steps + 2 * CHUNK - 1)


@triton.jit
def load_xbc(
    xbc: tensor, start: tensor, count: tensor, head: tensor,
    H: constexpr, G: constexpr, P: constexpr, N: constexpr, BP: constexpr, BN: constexpr,
) -> tuple[tensor, ...]:  # fmt: skip
    STRIDE: tl.constexpr = H * P + 2 * G * N
    xbc += start * STRIDE
    x = load_tile(xbc + head * P, count, STRIDE, P, CHUNK, BP)
    b = load_tile(xbc + H * P + head // (H // G) * N, count, STRIDE, N, CHUNK, BN)
    c = load_tile(xbc + H * P + (G + head // (H // G)) * N, count, STRIDE, N, CHUNK, BN)
    return x, b, c


@triton.jit
def make_steps(
    raw_dt: tensor, dt_bias: tensor, a: tensor, steps: tensor, spans: tensor,
    STRIDE: constexpr, H: constexpr, BH: constexpr,
) -> None:  # fmt: skip
    chunk, first = tl.program_id(0), tl.program_id(1) * BH
    start, count, _ = read_span(spans, chunk)
    rows, heads = tl.arange(0, CHUNK)[:, None], first + tl.arange(0, BH)[None, :]
    raw = load_tile(raw_dt + start * STRIDE + first, count, STRIDE, H - first, CHUNK, BH).to(tl.float32)
    raw += tl.load(dt_bias + heads, heads < H, 0.0)
    dt = softplus(raw)
    dt = tl.where(rows < count, dt, 0.0)
    steps += (chunk * H + heads) * 2 * CHUNK + rows
    tl.store(steps, dt, heads < H)
    tl.store(steps + CHUNK, tl.cumsum(dt * tl.load(a + heads, heads < H, 0.0), 0), heads < H)


@triton.jit
def pass_states(
    values: tensor, keys: tensor, steps: tensor, states: tensor, ends: tensor, runs: tensor, chosen: tensor,
    VALUE_STRIDE: constexpr, BACKWARD: constexpr, H: constexpr, G: constexpr, P: constexpr, N: constexpr,
    BP: constexpr, BN: constexpr,
) -> None:  # fmt: skip
    """Walks one head of one run, noting the state before each chunk and, in `ends`, after the last.

    Forward, values and keys are x and B, and a branch starts from its root's end. Backward, they are y's
    gradient and C, the state is S's gradient, and a root starts from the sum of its branches' ends.
    """
    head, run = tl.program_id(0), tl.load(chosen + tl.program_id(1))
    start, length, first_chunk, parent, branches = read_run(runs, run)
    KEY_STRIDE: tl.constexpr = H * P + 2 * G * N
    if BACKWARD:
        first_source, sources = run + 1, branches
    else:
        first_source, sources = parent, (parent >= 0).to(tl.int32)
    state = tl.zeros((BP, BN), tl.float32)
    for source in range(first_source, first_source + sources):
        state += load_tile(ends + tl.cast(source * H + head, tl.int64) * P * N, P, N, N, BP, BN)

    values += start * VALUE_STRIDE + head * P
    keys += start * KEY_STRIDE + head // (H // G) * N
    chunks = tl.cdiv(length, CHUNK)
    for turn in range(chunks):
        at = chunks - 1 - turn if BACKWARD else turn
        store_tile(states + ((first_chunk + at) * H + head) * P * N, state, P, N, N)
        dt, s, last = read_steps(steps, first_chunk + at, head, H)
        token, count = tl.cast(at, tl.int64) * CHUNK, length - at * CHUNK
        value = load_tile(values + token * VALUE_STRIDE, count, VALUE_STRIDE, P, CHUNK, BP)
        key = load_tile(keys + token * KEY_STRIDE, count, KEY_STRIDE, N, CHUNK, BN)
        weight = tl.exp(s) if BACKWARD else tl.exp(last - s) * dt
        state = tl.dot(tl.trans((value * weight[:, None]).to(key.dtype)), key, state * tl.exp(last))
    store_tile(ends + (run * H + head).to(tl.int64) * P * N, state, P, N, N)


@triton.jit
def make_outputs(
    xbc: tensor, z: tensor, d: tensor, steps: tensor, states: tensor, y: tensor, gated: tensor, spans: tensor,
    Z_STRIDE: constexpr, H: constexpr, G: constexpr, P: constexpr, N: constexpr, BP: constexpr, BN: constexpr,
) -> None:  # fmt: skip
    head, chunk = tl.program_id(0), tl.program_id(1).to(tl.int64)
    start, count, _ = read_span(spans, chunk)
    x, b, c = load_xbc(xbc, start, count, head, H, G, P, N, BP, BN)
    state = load_tile(states + (chunk * H + head) * P * N, P, N, N, BP, BN)
    gate = load_tile(z + start * Z_STRIDE + head * P, count, Z_STRIDE, P, CHUNK, BP).to(tl.float32)
    dt, s, _ = read_steps(steps, chunk, head, H)

    mixing = tl.dot(c, tl.trans(b)) * decay_between(s, True) * dt[None, :]
    out = tl.dot(mixing.to(x.dtype), x, tl.dot(c, tl.trans(state)) * tl.exp(s)[:, None])
    out += x * tl.load(d + head).to(tl.float32)
    corner = start * H * P + head * P
    store_tile(y + corner, out, count, H * P, P)
    store_tile(gated + corner, out * gate * tl.sigmoid(gate), count, H * P, P)
