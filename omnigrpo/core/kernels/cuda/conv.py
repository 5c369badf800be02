"""The recurrent layers' causal convolution with SiLU. A branch's window reaches back into its root."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from omnigrpo.core.kernels.cuda.chunks import CHUNK, Chunks, read_run, read_span
from omnigrpo.core.kernels.cuda.tiles import load_tile, silu_slope, store_tile

BLOCK = 32
WARPS = 2


def conv_forward(x: Tensor, weight: Tensor, bias: Tensor, chunks: Chunks) -> Tensor:
    out = x.new_empty(x.shape)
    grid = (triton.cdiv(x.shape[1], BLOCK), len(chunks.spans))
    _forward[grid](
        x,
        weight,
        bias,
        out,
        chunks.runs,
        chunks.spans,
        x.stride(0),
        *weight.shape,
        BLOCK,
        num_warps=WARPS,
    )
    return out


def conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, grad_x: Tensor, chunks: Chunks
) -> tuple[Tensor, Tensor]:
    """Overwrites `grad`, fills `grad_x`, and returns the gradients of weight and bias."""
    channels, taps = weight.shape
    partials = x.new_empty((len(chunks.spans), taps + 1, channels), dtype=torch.float32)
    grid = (triton.cdiv(channels, BLOCK), len(chunks.spans))
    layout = (chunks.runs, chunks.spans, x.stride(0), channels, taps, BLOCK)
    _backward_weights[grid](grad, x, weight, bias, partials, *layout, num_warps=WARPS)
    _backward_inputs[grid](grad, weight, grad_x, *layout, num_warps=WARPS)
    sums = partials.sum(dim=0)
    return sums[:taps].T, sums[taps]


@triton.jit
def _earlier(
    x: tensor, runs: tensor, spans: tensor, back: constexpr, columns: tensor,
    STRIDE: constexpr, CHANNELS: constexpr,
) -> tensor:  # fmt: skip
    """For each token of this chunk, the input `back` tokens before it."""
    start, count, run = read_span(spans, tl.program_id(1))
    run_start, _, _, parent, _ = read_run(runs, run)
    root_start, root_length, _, _, _ = read_run(runs, tl.maximum(parent, 0))
    rows = tl.arange(0, CHUNK)
    place = (start - run_start).to(tl.int32) + rows - back
    tokens = place + tl.where(place >= 0, run_start, root_start + root_length)
    exists = (rows < count) & (place >= tl.where(parent >= 0, -root_length, 0))
    mask = exists[:, None] & (columns < CHANNELS)[None, :]
    return tl.load(x + tokens[:, None] * STRIDE + columns[None, :], mask, 0.0).to(tl.float32)


@triton.jit
def _tap(weight: tensor, back: constexpr, columns: tensor, CHANNELS: constexpr, TAPS: constexpr) -> tensor:
    return tl.load(weight + columns * TAPS + TAPS - 1 - back, columns < CHANNELS, 0.0).to(tl.float32)[None, :]


@triton.jit
def _convolve(
    x: tensor, weight: tensor, bias: tensor, runs: tensor, spans: tensor, columns: tensor,
    STRIDE: constexpr, CHANNELS: constexpr, TAPS: constexpr,
) -> tensor:  # fmt: skip
    total = tl.load(bias + columns, columns < CHANNELS, 0.0).to(tl.float32)[None, :]
    for back in tl.static_range(TAPS):
        total += _earlier(x, runs, spans, back, columns, STRIDE, CHANNELS) * _tap(
            weight, back, columns, CHANNELS, TAPS
        )
    return total


@triton.jit
def _forward(
    x: tensor, weight: tensor, bias: tensor, out: tensor, runs: tensor, spans: tensor,
    STRIDE: constexpr, CHANNELS: constexpr, TAPS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0) * BLOCK
    start, count, _ = read_span(spans, tl.program_id(1))
    total = _convolve(x, weight, bias, runs, spans, first + tl.arange(0, BLOCK), STRIDE, CHANNELS, TAPS)
    store_tile(out + start * CHANNELS + first, total * tl.sigmoid(total), count, CHANNELS, CHANNELS - first)


@triton.jit
def _backward_weights(
    grad: tensor, x: tensor, weight: tensor, bias: tensor, partials: tensor, runs: tensor, spans: tensor,
    STRIDE: constexpr, CHANNELS: constexpr, TAPS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Takes `grad` back through the SiLU in place, and sums this chunk's share of the weights' gradient."""
    first = tl.program_id(0) * BLOCK
    columns = first + tl.arange(0, BLOCK)
    start, count, _ = read_span(spans, tl.program_id(1))
    corner = grad + start * CHANNELS + first
    slope = silu_slope(_convolve(x, weight, bias, runs, spans, columns, STRIDE, CHANNELS, TAPS))
    slope *= load_tile(corner, count, CHANNELS, CHANNELS - first, CHUNK, BLOCK)
    partials += tl.program_id(1) * (TAPS + 1) * CHANNELS + columns
    for back in tl.static_range(TAPS):
        share = tl.sum(slope * _earlier(x, runs, spans, back, columns, STRIDE, CHANNELS), 0)
        tl.store(partials + (TAPS - 1 - back) * CHANNELS, share, columns < CHANNELS)
    tl.store(partials + TAPS * CHANNELS, tl.sum(slope, 0), columns < CHANNELS)
    store_tile(corner, slope, count, CHANNELS, CHANNELS - first)


@triton.jit
def _from_readers(
    grad: tensor, weight: tensor, start: tensor, length: tensor, place: tensor, columns: tensor,
    CHANNELS: constexpr, TAPS: constexpr,
) -> tensor:  # fmt: skip
    """What the tokens of one run send back to the inputs at `place`, counted from that run's start."""
    total = tl.zeros((CHUNK, columns.shape[0]), tl.float32)
    for back in tl.static_range(TAPS):
        reader = (place + back)[:, None]
        mask = (reader >= 0) & (reader < length) & (columns < CHANNELS)[None, :]
        sent = tl.load(grad + (start + reader) * CHANNELS + columns[None, :], mask, 0.0)
        total += sent * _tap(weight, back, columns, CHANNELS, TAPS)
    return total


@triton.jit
def _backward_inputs(
    grad: tensor, weight: tensor, grad_x: tensor, runs: tensor, spans: tensor,
    STRIDE: constexpr, CHANNELS: constexpr, TAPS: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0) * BLOCK
    columns = first + tl.arange(0, BLOCK)
    start, count, run = read_span(spans, tl.program_id(1))
    run_start, length, _, _, branches = read_run(runs, run)
    offset = (start - run_start).to(tl.int32)
    place = offset + tl.arange(0, CHUNK)
    total = _from_readers(grad, weight, run_start, length, place, columns, CHANNELS, TAPS)
    # The last tokens of a root are also read by the first tokens of each of its branches.
    for branch in range(tl.where(offset + count + TAPS > length, branches, 0)):
        branch_start, branch_length, _, _, _ = read_run(runs, run + 1 + branch)
        total += _from_readers(
            grad, weight, branch_start, branch_length, place - length, columns, CHANNELS, TAPS
        )
    store_tile(grad_x + start * STRIDE + first, total, count, STRIDE, CHANNELS - first)
