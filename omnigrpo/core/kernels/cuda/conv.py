"""The recurrent layers' causal convolution with SiLU. A branch's window reaches back into its root.

A program takes some channels through one chunk, token by token, with the window of four inputs in registers.
It loads AHEAD tokens at a time, because Triton does not pipeline such loads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.chunks import Chunks, read_run, read_span
from omnigrpo.core.kernels.cuda.tiles import silu_slope

TILE = {"BLOCK": 128, "AHEAD": 4, "num_warps": 1}
TAPS = tl.constexpr(4)


def conv_forward(x: Tensor, weight: Tensor, bias: Tensor, chunks: Chunks) -> Tensor:
    out, grid = x.new_empty(x.shape), (triton.cdiv(len(weight), TILE["BLOCK"]), len(chunks.spans))
    _forward[grid](x, weight, bias, out, chunks.runs, chunks.spans, x.stride(0), len(weight), **TILE)
    return out


def conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, grad_x: Tensor, chunks: Chunks
) -> tuple[Tensor, Tensor]:
    """Fill `grad_x`, which has x's strides, and return the gradients of weight and bias."""
    partials = x.new_empty((len(chunks.spans), TAPS.value + 1, len(weight)), dtype=torch.float32)
    _backward[triton.cdiv(len(weight), TILE["BLOCK"]), len(chunks.spans)](
        grad, x, weight, bias, grad_x, partials, chunks.runs, chunks.spans, x.stride(0), len(weight), **TILE
    )
    sums = partials.sum(dim=0)
    return sums[:-1].T, sums[-1]


@triton.jit
def _read_weights(weight: tensor, bias: tensor, columns: tensor, inside: tensor) -> tuple[tensor, ...]:
    """The four taps, from the oldest input's to the newest's, and then the bias."""
    weight += columns * TAPS
    return (
        tl.load(weight, inside).to(tl.float32),
        tl.load(weight + 1, inside).to(tl.float32),
        tl.load(weight + 2, inside).to(tl.float32),
        tl.load(weight + 3, inside).to(tl.float32),
        tl.load(bias + columns, inside).to(tl.float32),
    )


@triton.jit
def _read_bounds(runs: tensor, run: tensor) -> tuple[tensor, ...]:
    """A run's first token and length, and the end and length of its root. A root's own root is empty."""
    start, length, _, parent, _ = read_run(runs, run)
    root_start, root_length, _, _, _ = read_run(runs, tl.maximum(parent, 0))
    return start, length, root_start + root_length, tl.where(parent >= 0, root_length, 0)


@triton.jit
def _input(x: tensor, inside: tensor, bounds: tensor, place: tensor, STRIDE: constexpr) -> tensor:
    """The input at a place in a run. Negative places count back from its root's end."""
    start, length, root_end, root_length = bounds
    token, exists = place + tl.where(place >= 0, start, root_end), (place >= -root_length) & (place < length)
    return tl.load(x + token * STRIDE, inside & exists, 0.0).to(tl.float32)


@triton.jit
def _forward(
    x: tensor, weight: tensor, bias: tensor, out: tensor, runs: tensor, spans: tensor,
    STRIDE: constexpr, CHANNELS: constexpr, BLOCK: constexpr, AHEAD: constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    start, count, run = read_span(spans, tl.program_id(1))
    x, inside, bounds = x + columns, columns < CHANNELS, _read_bounds(runs, run)
    w0, w1, w2, w3, offset = _read_weights(weight, bias, columns, inside)
    first = (start - bounds[0]).to(tl.int32)
    x0 = _input(x, inside, bounds, first - 3, STRIDE)
    x1 = _input(x, inside, bounds, first - 2, STRIDE)
    x2 = _input(x, inside, bounds, first - 1, STRIDE)
    for done in range(0, count, AHEAD):
        loaded: tl.tuple = ()
        for step in tl.static_range(AHEAD):
            loaded += (tl.load(x + (start + done + step) * STRIDE, inside & (done + step < count)),)
        for step in tl.static_range(AHEAD):
            x3, at = loaded[step].to(tl.float32), (start + done + step) * CHANNELS + columns
            total = offset + w3 * x3 + w2 * x2 + w1 * x1 + w0 * x0
            tl.store(out + at, total * tl.sigmoid(total), inside & (done + step < count))
            x0, x1, x2 = x1, x2, x3


@triton.jit
def _walk_back(
    grad: tensor, x: tensor, grad_x: tensor, weights: tensor, inside: tensor, bounds: tensor,
    end: tensor, count: tensor, owed: tensor, STRIDE: constexpr, CHANNELS: constexpr, AHEAD: constexpr,
) -> tuple[tensor, ...]:  # fmt: skip
    """Take the gradient through the `count` tokens before a run's place `end`, and store it in any `grad_x`.

    `owed` is what later tokens send to the three inputs before `end`, the nearest first. Return that for the
    inputs before this walk, and its share of the weights' gradients.
    """
    w0, w1, w2, w3, offset = weights
    to_x3, to_x2, to_x1 = owed
    x3 = _input(x, inside, bounds, end - 1, STRIDE)
    x2 = _input(x, inside, bounds, end - 2, STRIDE)
    x1 = _input(x, inside, bounds, end - 3, STRIDE)
    zero = tl.zeros_like(offset)
    to_w0, to_w1, to_w2, to_w3, to_offset = zero, zero, zero, zero, zero
    for done in range(0, count, AHEAD):
        loaded: tl.tuple = ()
        for step in tl.static_range(AHEAD):
            place = end - 1 - done - step
            exists = (done + step < count) & (place >= 0) & (place < bounds[1])
            upstream = tl.load(grad + (bounds[0] + place) * CHANNELS, inside & exists, 0.0)
            loaded += (upstream, _input(x, inside, bounds, place - 3, STRIDE))
        for step in tl.static_range(AHEAD):
            x0, token = loaded[2 * step + 1], bounds[0] + end - 1 - done - step
            slope = loaded[2 * step] * silu_slope(offset + w3 * x3 + w2 * x2 + w1 * x1 + w0 * x0)
            if grad_x is not None:
                tl.store(grad_x + token * STRIDE, to_x3 + w3 * slope, inside & (done + step < count))
            to_w0, to_w1, to_w2 = to_w0 + x0 * slope, to_w1 + x1 * slope, to_w2 + x2 * slope
            to_w3, to_offset = to_w3 + x3 * slope, to_offset + slope
            to_x3, to_x2, to_x1 = to_x2 + w2 * slope, to_x1 + w1 * slope, w0 * slope
            x3, x2, x1 = x2, x1, x0
    return (to_x3, to_x2, to_x1), (to_w0, to_w1, to_w2, to_w3, to_offset)


@triton.jit
def _backward(
    grad: tensor, x: tensor, weight: tensor, bias: tensor, grad_x: tensor, partials: tensor, runs: tensor,
    spans: tensor, STRIDE: constexpr, CHANNELS: constexpr, BLOCK: constexpr, AHEAD: constexpr,
) -> None:  # fmt: skip
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    start, count, run = read_span(spans, tl.program_id(1))
    run_start, length, _, _, branches = read_run(runs, run)
    grad, x, inside = grad + columns, x + columns, columns < CHANNELS
    weights, zero = _read_weights(weight, bias, columns, inside), tl.zeros((BLOCK,), tl.float32)
    end, near, middle, far = (start - run_start).to(tl.int32) + count, zero, zero, zero
    # The chunk's last inputs are also read by the run's next tokens, and near a root's end by its branches'.
    for reader in range(run, run + 1 + tl.where(end + 3 > length, branches, 0)):
        beyond = end + 3 - tl.where(reader > run, length, 0)
        sent = _walk_back(
            grad, x, None, weights, inside, _read_bounds(runs, reader), beyond, 3, (zero, zero, zero),
            STRIDE, CHANNELS, 3,
        )[0]  # fmt: skip
        near, middle, far = near + sent[0], middle + sent[1], far + sent[2]
    shares = _walk_back(
        grad, x, grad_x + columns, weights, inside, _read_bounds(runs, run), end, count, (near, middle, far),
        STRIDE, CHANNELS, AHEAD,
    )[1]  # fmt: skip
    for part in tl.static_range(TAPS + 1):
        tl.store(partials + (tl.program_id(1) * (TAPS + 1) + part) * CHANNELS + columns, shares[part], inside)
